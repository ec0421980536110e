//! A simulated Metal, on which tests run everything but the bindings.
//!
//! It does the worst that Metal may. A command buffer runs only when the host waits for it or has got
//! far ahead, so memory that is refilled too early gives wrong results. Launches that no barrier parts
//! run last to first. New buffers are full of NaN. It panics at what Apple's validation would refuse.

use std::any::Any;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use candle_core::{Error, bail};
use parking_lot::Mutex;

use super::Metal;
use super::api::{Api, Description, Launch, MOST_SETS, PAGE};
use crate::gpu::catalog::{Kernel, Library};
use crate::gpu::{Gpu, host};

const WORKING_SET: u64 = 4 << 30;
/// The command buffers that are committed after one before it runs by itself.
const LAG: usize = 6;

/// For tests: what a [simulated Metal](crate::Target::SimulatedMetal) has been asked to do.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct MetalCounts {
    /// Of kernels.
    pub launches: u64,
    /// Those that have been committed.
    pub command_buffers: u64,
    /// The times that the host has waited for one.
    pub waits: u64,
    /// The changes of a residency set.
    pub residency_commits: u64,
    /// The requests to keep one wired.
    pub residency_requests: u64,
    /// The size of the buffers that have been allocated.
    pub fresh_bytes: u64,
    /// The most that there was of all allocated buffers after any of those.
    pub peak_bytes: u64,
    /// The buffers that have been made of host memory.
    pub wraps: u64,
    /// The sizes of the buffers that are in each residency set now.
    pub sets: Vec<Vec<usize>>,
}

/// Something that a real Mac, or a bug in the host code, might do.
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(test), allow(dead_code))]
pub(in crate::gpu) enum Fault {
    /// The barriers before this kernel are missing.
    NoBarrier(usize),
    /// This kernel does nothing.
    Skipped(usize),
    /// The first value that this kernel writes is off in its last bit.
    OneBit(usize),
    RefusesTunedLibrary,
    NoResidencySets,
}

/// For tests: the controls of a [simulated Metal](crate::Target::SimulatedMetal).
#[derive(Default)]
pub struct Simulator {
    pub(in crate::gpu) fault: Option<Fault>,
    compiled: Vec<usize>,
    state: Mutex<State>,
    /// The bytes of the allocated buffers, and of the wrapped ones.
    held: Arc<[AtomicU64; 2]>,
}

#[derive(Default)]
struct State {
    counts: MetalCounts,
    waiting: VecDeque<(Arc<CommandBuffer>, Vec<Launch<Buffer>>)>,
    /// The command buffers that are still to be committed before the one that is lost.
    until_loss: Option<u64>,
    is_dry: bool,
    /// Work is lost while the buffers are larger than this in all.
    most_resident: Option<u64>,
}

pub(in crate::gpu) struct Buffer {
    addresses: Range<usize>,
    /// `None` if it is wrapped.
    values: Option<Vec<f32>>,
    held: Arc<[AtomicU64; 2]>,
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let held = &self.held[usize::from(self.values.is_none())];
        held.fetch_sub(self.addresses.len() as u64, Ordering::Relaxed);
    }
}

#[derive(Default)]
pub(in crate::gpu) struct Queue {
    has_failed: Arc<AtomicBool>,
    sets: AtomicU64,
}

pub(in crate::gpu) struct ResidencySet {
    number: usize,
    buffers: Mutex<Vec<Arc<Buffer>>>,
}

pub(in crate::gpu) struct CommandBuffer {
    is_lost: bool,
    queue_has_failed: Arc<AtomicBool>,
    outcome: Mutex<Option<Result<(), String>>>,
}

impl Gpu {
    /// For tests: present if it is a simulated Metal.
    pub fn simulator(&self) -> Option<&Simulator> {
        let metal = (&*self.driver as &dyn Any).downcast_ref::<Metal<Simulator>>();
        metal.map(|metal| &metal.queue.api)
    }
}

impl Simulator {
    #[cfg(test)]
    pub(in crate::gpu) fn with(fault: Fault) -> Self {
        Self { fault: Some(fault), ..Self::default() }
    }

    /// The counts since the last call, with the residency sets as they are.
    pub fn take_counts(&self) -> MetalCounts {
        let state = &mut *self.state.lock();
        let next = MetalCounts { sets: state.counts.sets.clone(), ..MetalCounts::default() };
        std::mem::replace(&mut state.counts, next)
    }

    /// Loses a command buffer halfway, after this many more have been committed. Its queue ignores
    /// all that follow.
    pub fn lose_after(&self, command_buffers: u64) {
        self.state.lock().until_loss = Some(command_buffers);
    }

    /// From now on it can keep only `share` of the buffers that exist resident.
    pub fn limit_residency(&self, share: f64) {
        self.state.lock().most_resident = Some((self.allocated() as f64 * share) as u64);
    }

    /// Whether a loss is still to come.
    pub fn will_lose(&self) -> bool {
        self.state.lock().until_loss.is_some()
    }

    /// From now on kernels do nothing, and new buffers hold noise. That is enough to count what a pass
    /// does that would take hours to compute.
    pub fn run_dry(&self) {
        self.state.lock().is_dry = true;
    }

    fn buffer(&self, addresses: Range<usize>, values: Option<Vec<f32>>) -> Buffer {
        let held = &self.held[usize::from(values.is_none())];
        held.fetch_add(addresses.len() as u64, Ordering::Relaxed);
        Buffer { addresses, values, held: self.held.clone() }
    }

    fn run_next(&self, state: &mut State) {
        let Some((commands, mut launches)) = state.waiting.pop_front() else { return };
        let outcome = if commands.queue_has_failed.load(Ordering::Relaxed) {
            launches.clear();
            Err("Ignored (for causing prior/excessive GPU errors)".into())
        } else if state.most_resident.is_some_and(|most| self.allocated() > most) {
            launches.clear();
            Err("Insufficient Memory (kIOGPUCommandBufferCallbackErrorOutOfMemory)".into())
        } else if commands.is_lost {
            launches.truncate(launches.len() / 2);
            Err("Impacting Interactivity".into())
        } else {
            Ok(())
        };
        let is_parted = |next: &Launch<Buffer>| {
            next.follows_barrier && self.fault != Some(Fault::NoBarrier(next.kernel.index))
        };
        for together in launches.chunk_by(|_, next| !is_parted(next)).filter(|_| !state.is_dry) {
            together.iter().rev().for_each(|launch| self.run(launch));
        }
        commands.queue_has_failed.store(outcome.is_err(), Ordering::Relaxed);
        *commands.outcome.lock() = Some(outcome);
    }

    fn run(&self, Launch { kernel, buffers, params, groups, .. }: &Launch<Buffer>) {
        if self.fault == Some(Fault::Skipped(kernel.index)) {
            return;
        }
        let addresses: Vec<_> =
            buffers.iter().map(|(buffer, offset)| buffer.addresses.start + offset).collect();
        // SAFETY: `commit` was promised the same.
        unsafe { host::run(kernel, &addresses, params, groups.clone()) }.expect("a sound kernel");
        if self.fault == Some(Fault::OneBit(kernel.index)) {
            // SAFETY: a kernel's last buffer is a tensor that it writes.
            unsafe { *(addresses[addresses.len() - 1] as *mut u32) ^= 1 };
        }
    }
}

impl Api for Simulator {
    type Buffer = Buffer;
    type Queue = Queue;
    type ResidencySet = ResidencySet;
    type CommandBuffer = Arc<CommandBuffer>;

    fn describe(&self) -> Description {
        Description {
            name: "a simulated GPU".into(),
            processors: 3,
            working_set: WORKING_SET,
            largest_buffer: WORKING_SET as usize / 2,
        }
    }

    fn allocated(&self) -> u64 {
        self.held.iter().map(|held| held.load(Ordering::Relaxed)).sum()
    }

    fn compile(&mut self, source: &str, kernels: &[&'static Kernel]) -> Result<(), Error> {
        if self.fault == Some(Fault::RefusesTunedLibrary) && kernels[0].library == Library::Tuned {
            bail!("no member named 'thread_elements'");
        }
        host::check_syntax(source)?;
        for kernel in kernels {
            assert!(source.contains(&format!("kernel void {}(", kernel.name)));
            assert!(kernel.scratch_floats * 4 <= 32 << 10, "{}: threadgroup memory", kernel.name);
            assert!(kernel.threads <= 1024 && kernel.threads.is_multiple_of(32));
            self.compiled.push(kernel.index);
        }
        Ok(())
    }

    fn allocate(&self, len: usize) -> Option<(Buffer, usize)> {
        let state = &mut *self.state.lock();
        if self.allocated() + len as u64 > WORKING_SET {
            return None;
        }
        let mut values = vec![f32::NAN; (len + PAGE) / size_of::<f32>()];
        if state.is_dry {
            for (value, index) in values.iter_mut().zip(0u32..) {
                *value = (index.wrapping_mul(index).wrapping_mul(0x9e37_79b9) >> 8) as f32 / 4e6;
            }
        }
        let start = (values.as_mut_ptr() as usize).next_multiple_of(PAGE);
        let buffer = self.buffer(start..start + len, Some(values));
        state.counts.fresh_bytes += len as u64;
        state.counts.peak_bytes = state.counts.peak_bytes.max(self.held[0].load(Ordering::Relaxed));
        Some((buffer, start))
    }

    unsafe fn wrap(&self, pages: Range<usize>) -> Option<Buffer> {
        assert!(pages.start.is_multiple_of(PAGE) && pages.end.is_multiple_of(PAGE));
        self.state.lock().counts.wraps += 1;
        Some(self.buffer(pages, None))
    }

    fn new_queue(&self) -> Option<Queue> {
        Some(Queue::default())
    }

    fn new_set(&self) -> Option<ResidencySet> {
        if self.fault == Some(Fault::NoResidencySets) {
            return None;
        }
        let sets = &mut self.state.lock().counts.sets;
        sets.push(Vec::new());
        Some(ResidencySet { number: sets.len() - 1, buffers: Mutex::default() })
    }

    fn attach(&self, queue: &Queue, _: &ResidencySet) {
        assert!(queue.sets.fetch_add(1, Ordering::Relaxed) < MOST_SETS as u64);
    }

    fn change_set(&self, set: &ResidencySet, added: &[Arc<Buffer>], removed: &[Arc<Buffer>]) {
        let (counts, mut buffers) = (&mut self.state.lock().counts, set.buffers.lock());
        buffers.extend_from_slice(added);
        for buffer in removed {
            let place = buffers.iter().position(|other| Arc::ptr_eq(other, buffer));
            buffers.remove(place.expect("a buffer that is in the set"));
        }
        counts.residency_commits += 1;
        counts.sets[set.number] = buffers.iter().map(|buffer| buffer.addresses.len()).collect();
    }

    fn request_residency(&self, _: &ResidencySet) {
        self.state.lock().counts.residency_requests += 1;
    }

    unsafe fn commit(
        &self,
        queue: &Queue,
        launches: Vec<Launch<Buffer>>,
    ) -> Option<Arc<CommandBuffer>> {
        let state = &mut *self.state.lock();
        assert!(queue.sets.load(Ordering::Relaxed) == state.counts.sets.len() as u64);
        for Launch { kernel, buffers, params, groups, .. } in &launches {
            assert!(self.compiled.contains(&kernel.index) && !groups.is_empty());
            assert!(buffers.len() + 2 <= 31 && params.len() <= 4096, "{}: arguments", kernel.name);
            for (buffer, offset) in buffers {
                assert!(offset.is_multiple_of(4) && *offset < buffer.addresses.len());
            }
        }
        state.counts.launches += launches.len() as u64;
        state.counts.command_buffers += 1;
        let is_lost = state.until_loss == Some(0);
        state.until_loss = state.until_loss.and_then(|left| left.checked_sub(1));
        let commands = Arc::new(CommandBuffer {
            is_lost,
            queue_has_failed: queue.has_failed.clone(),
            outcome: Mutex::default(),
        });
        state.waiting.push_back((commands.clone(), launches));
        if state.waiting.len() > LAG {
            self.run_next(state);
        }
        Some(commands)
    }

    fn outcome(&self, commands: &Arc<CommandBuffer>) -> Option<Result<(), String>> {
        commands.outcome.lock().clone()
    }

    fn wait(&self, commands: &Arc<CommandBuffer>) {
        let state = &mut *self.state.lock();
        state.counts.waits += 1;
        while commands.outcome.lock().is_none() {
            self.run_next(state);
        }
    }
}
