//! Apple's GPU, which shares the host's memory.

mod api;
#[cfg(all(target_os = "macos", target_arch = "aarch64"))]
pub(super) mod bindings;
mod heap;
mod queue;
mod residency;
#[cfg(feature = "host-run")]
pub(super) mod simulator;
#[cfg(all(test, feature = "host-run"))]
mod tests;

use std::any::Any;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use candle_core::{Result, Tensor, bail};
use parking_lot::Mutex;

use self::api::{Api, Description, Launch, PAGE};
use self::heap::Heap;
use self::queue::{Accesses, Queue};
use super::catalog::{Kernel, Library, Role, kernels, tuned_kernels};
use super::driver::{Arg, Buffer, DeviceProperties, Driver, Fence, Grid, Memory, OUT_OF_MEMORY};
use super::{Arithmetic, Contents, addressed, source};

/// Well within the second after which macOS unwires an idle GPU's memory.
const RENEW_EVERY: Duration = Duration::from_millis(500);

pub(super) struct Metal<A: Api> {
    properties: DeviceProperties,
    description: Description,
    queue: Arc<Queue<A>>,
    heaps: Arc<Mutex<Heaps<A::Buffer>>>,
}

struct Heaps<B> {
    /// Only kernels write here. A block is used again at once, since barriers order them.
    temporaries: Heap<B>,
    /// For what outlasts a pass, and for all that the host writes.
    lasting: Heap<B>,
    /// Its blocks that queued work may still use, each with the number of the last command buffer.
    freeing: VecDeque<(u64, Range<usize>)>,
}

/// A share of a heap.
struct Block<A: Api> {
    addresses: Range<usize>,
    is_lasting: bool,
    queue: Arc<Queue<A>>,
    heaps: Arc<Mutex<Heaps<A::Buffer>>>,
}

impl<A: Api> Memory for Block<A> {}

impl<A: Api> Drop for Block<A> {
    fn drop(&mut self) {
        if self.is_lasting {
            let last_use = self.queue.position();
            self.heaps.lock().freeing.push_back((last_use, self.addresses.clone()));
        } else {
            self.heaps.lock().temporaries.give_back(self.addresses.clone());
        }
    }
}

/// Host memory that is read in place.
struct Wrapped<A: Api> {
    buffer: Arc<A::Buffer>,
    len: usize,
    set: Option<usize>,
    queue: Arc<Queue<A>>,
}

impl<A: Api> Memory for Wrapped<A> {}

impl<A: Api> Drop for Wrapped<A> {
    fn drop(&mut self) {
        if let Some(set) = self.set {
            self.queue.residency.lock().remove(&self.queue.api, self.buffer.clone(), self.len, set);
        }
    }
}

impl<A: Api> Metal<A> {
    pub(super) fn open(mut api: A) -> Result<Self> {
        let plain: Vec<_> = kernels(Arithmetic::Floats).collect();
        api.compile(&source::metal(Library::Plain), &plain)?;
        let tuned: Vec<_> = tuned_kernels().collect();
        let tuned = api.compile(&source::metal(Library::Tuned), &tuned);
        let description = api.describe();
        let properties = DeviceProperties {
            name: format!("{} (Metal)", description.name),
            shares_memory: true,
            arithmetic: Arithmetic::Floats,
            tuned: Some(tuned.map_err(|error| error.to_string())),
            alignment: 4,
            processors: description.processors,
            granule: 1,
            margin: 0,
            slots_in_a_buffer: 64,
        };
        let queue = Arc::new(Queue::new(api, description.working_set)?);
        let watched = Arc::downgrade(&queue);
        thread::Builder::new().name("residency".into()).spawn(move || {
            while let Some(queue) = watched.upgrade() {
                queue.residency.lock().renew(&queue.api);
                drop(queue);
                thread::sleep(RENEW_EVERY);
            }
        })?;
        let heaps =
            Heaps { temporaries: Heap::default(), lasting: Heap::default(), freeing: [].into() };
        Ok(Self { properties, description, queue, heaps: Arc::new(heaps.into()) })
    }

    /// The heaps, with all the blocks that the GPU has finished with.
    fn heaps(&self) -> parking_lot::MutexGuard<'_, Heaps<A::Buffer>> {
        let (ended, mut heaps) = (self.queue.ended(), self.heaps.lock());
        while let Some((_, block)) = heaps.freeing.pop_front_if(|(last_use, _)| *last_use <= ended)
        {
            heaps.lasting.give_back(block);
        }
        heaps
    }

    /// The host may write to a lasting block at once.
    fn block(&self, len: usize, is_lasting: bool) -> Result<Block<A>> {
        let allocate = |len| self.queue.api.allocate(len);
        let taken = match is_lasting {
            true => self.heaps().lasting.take(len, allocate),
            false => self.heaps.lock().temporaries.take(len, allocate),
        };
        let Some(addresses) = taken else { bail!("{OUT_OF_MEMORY}: Metal refuses {len} bytes") };
        Ok(Block { addresses, is_lasting, queue: self.queue.clone(), heaps: self.heaps.clone() })
    }

    fn new_tensor(&self, rows: usize, width: usize, is_lasting: bool) -> Result<Tensor> {
        let block = self.block(rows * width * size_of::<f32>(), is_lasting)?;
        addressed::tensor(block.addresses.start, (rows, width), block)
    }

    /// A buffer, and an offset in bytes.
    fn binding(&self, arg: &Arg<'_>) -> Option<(Arc<A::Buffer>, usize)> {
        let address = match *arg {
            Arg::Tensor(tensor) => addressed::address(tensor)?,
            Arg::Buffer(buffer) => match (&**buffer as &dyn Any).downcast_ref::<Wrapped<A>>() {
                Some(wrapped) => return Some((wrapped.buffer.clone(), 0)),
                None => (&**buffer as &dyn Any).downcast_ref::<Block<A>>()?.addresses.start,
            },
        };
        let heaps = self.heaps.lock();
        heaps.temporaries.find(address).or_else(|| heaps.lasting.find(address))
    }
}

impl<A: Api> Driver for Metal<A> {
    fn properties(&self) -> &DeviceProperties {
        &self.properties
    }

    fn free_memory(&self) -> Result<u64> {
        Ok(self.queue.working_set().saturating_sub(self.queue.api.allocated()))
    }

    fn excess(&self) -> u64 {
        self.queue.api.allocated().saturating_sub(self.queue.working_set())
    }

    fn trim(&self) -> Result<()> {
        // A loss is for the owners of the work to find.
        _ = self.queue.fence().wait();
        let mut heaps = self.heaps();
        heaps.temporaries.trim();
        heaps.lasting.trim();
        Ok(())
    }

    fn tensor(&self, rows: usize, width: usize) -> Result<Tensor> {
        self.new_tensor(rows, width, false)
    }

    fn lasting_tensor(&self, rows: usize, width: usize) -> Result<Tensor> {
        self.new_tensor(rows, width, true)
    }

    fn tensor_of(&self, values: &[f32], rows: usize) -> Result<Tensor> {
        let tensor = self.lasting_tensor(rows, values.len() / rows)?;
        // SAFETY: the tensor is new, and no queued work uses a new lasting block.
        unsafe { addressed::write(&tensor, values) }.map(|()| tensor)
    }

    fn reserve(&self, len: usize) -> Result<Buffer> {
        Ok(Arc::new(self.block(len, true)?))
    }

    unsafe fn fill(&self, buffer: &Buffer, parts: &[(usize, &[u8])]) -> Result<Buffer> {
        let Some(block) = (&**buffer as &dyn Any).downcast_ref::<Block<A>>() else {
            bail!("a buffer was not reserved");
        };
        for &(at, bytes) in parts {
            let to = (block.addresses.start + at) as *mut u8;
            // SAFETY: the host shares the block, and the caller vouches for the parts.
            unsafe { to.copy_from(bytes.as_ptr(), bytes.len()) };
        }
        Ok(buffer.clone())
    }

    unsafe fn wrap(&self, bytes: *const [u8], contents: Contents) -> Result<(Buffer, usize)> {
        let (start, most) = (bytes.cast::<u8>() as usize, self.description.largest_buffer);
        let pages = start / PAGE * PAGE..(start + bytes.len()).next_multiple_of(PAGE);
        let len = pages.len();
        if !(1..=most).contains(&len) {
            bail!("a Metal buffer has 1 to {most} bytes, not {len}");
        }
        // SAFETY: these are the whole pages under `bytes`, which the caller keeps mapped.
        let Some(buffer) = (unsafe { self.queue.api.wrap(pages) }).map(Arc::new) else {
            bail!("Metal refuses to read {len} bytes in place");
        };
        let set = self.queue.keep_resident(buffer.clone(), len, contents);
        Ok((Arc::new(Wrapped { buffer, len, set, queue: self.queue.clone() }), start % PAGE))
    }

    fn wire(&self) {
        self.queue.residency.lock().commit(&self.queue.api);
    }

    unsafe fn launch(
        &self,
        kernel: &'static Kernel,
        args: &[Arg<'_>],
        params: &[u8],
        Grid { groups, work }: Grid,
    ) -> Result<()> {
        let Some(buffers) = args.iter().map(|arg| self.binding(arg)).collect() else {
            bail!("a tensor or a matrix is not on this GPU");
        };
        let mut accesses = Accesses::default();
        for (arg, role) in args.iter().zip(kernel.buffers()) {
            // Kernels write only to tensors.
            let Arg::Tensor(tensor) = arg else { continue };
            let start = addressed::address(tensor).unwrap_or_default();
            let list = if role == Role::Out { &mut accesses.writes } else { &mut accesses.reads };
            list.push(start..start + tensor.elem_count() * size_of::<f32>());
        }
        accesses.reads.dedup();
        let (params, groups) = (params.to_vec(), 0..groups);
        let launch = Launch { kernel, buffers, params, groups, follows_barrier: false };
        // SAFETY: the caller's promise, which keeps the kernel within its tensors.
        unsafe { self.queue.launch(launch, accesses, work) };
        Ok(())
    }

    fn fence(&self) -> Result<Box<dyn Fence>> {
        Ok(Box::new(self.queue.fence()))
    }

    fn losses(&self) -> Option<u64> {
        Some(self.queue.losses())
    }

    fn check(&self, losses: u64) -> Result<()> {
        self.queue.check(losses)
    }
}
