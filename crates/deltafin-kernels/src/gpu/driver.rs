//! What the operations need of a GPU. CUDA, Metal and the simulated card each implement it.

use std::any::Any;
use std::sync::Arc;

use candle_core::{Device, Tensor};

use super::catalog::Kernel;
use super::{Arithmetic, Contents, addressed};

type Result<T, E = candle_core::Error> = std::result::Result<T, E>;

/// What does not change about a GPU.
pub(super) struct DeviceProperties {
    /// For people, such as "NVIDIA H100 (CUDA)".
    pub(super) name: String,
    /// Whether kernels read [wrapped](Driver::wrap) host memory where it lies.
    pub(super) shares_memory: bool,
    pub(super) arithmetic: Arithmetic,
    /// Whether its [tuned](super::catalog::Library::Tuned) kernels have compiled, if it has any.
    pub(super) tuned: Option<Result<(), String>>,
    /// What the fast kernels need of the address of weights, in bytes. See `load_words`.
    pub(super) alignment: usize,
    /// Each runs a kernel's [`Kernel::resident_groups`] at once.
    pub(super) processors: usize,
    /// See [`Gpu::granule`](super::Gpu::granule).
    pub(super) granule: u64,
    /// See [`Gpu::margin`](super::Gpu::margin).
    pub(super) margin: u64,
    /// See [`Gpu::slots_in_a_buffer`](super::Gpu::slots_in_a_buffer).
    pub(super) slots_in_a_buffer: usize,
}

/// Bytes that kernels read. Dropping the last handle must not disturb work that is queued.
pub(super) trait Memory: Any + Send + Sync {
    /// Waits until an [upload](Driver::upload) has read its host bytes.
    fn wait(&self) -> Result<()> {
        Ok(())
    }
}

pub(super) type Buffer = Arc<dyn Memory>;

/// One buffer of a launch.
#[derive(Clone, Copy)]
pub(super) enum Arg<'a> {
    /// Contiguous, and bound from its layout's start offset on.
    Tensor(&'a Tensor),
    /// Bound from its start.
    Buffer(&'a Buffer),
}

/// The size of a launch.
#[derive(Clone, Copy)]
pub(super) struct Grid {
    pub(super) groups: u32,
    /// See [`Params::work`](super::catalog::Params::work).
    pub(super) work: u64,
}

/// A point in the queue of kernels.
pub(super) trait Fence: Send {
    /// Waits until all that was launched before it has finished. Fails if work has been lost since.
    fn wait(&self) -> Result<()>;

    /// Whether that is known to have happened.
    fn has_passed(&self) -> bool {
        false
    }
}

/// A GPU with one queue. Its tensors are [addressed](addressed), unless it says otherwise.
///
/// Any thread may call. An error for lack of memory must say [`OUT_OF_MEMORY`].
pub(super) trait Driver: Any + Send + Sync {
    fn properties(&self) -> &DeviceProperties;

    fn device(&self) -> &Device {
        &Device::Cpu
    }

    /// Whether `tensor` is one of its own.
    fn holds(&self, tensor: &Tensor) -> bool {
        addressed::address(tensor).is_some()
    }

    /// The bytes that can still be allocated or, where memory is shared, kept resident.
    fn free_memory(&self) -> Result<u64>;

    /// See [`Gpu::unused_memory`](super::Gpu::unused_memory).
    fn unused_memory(&self) -> Result<u64> {
        self.free_memory()
    }

    /// See [`Gpu::excess`](super::Gpu::excess).
    fn excess(&self) -> u64 {
        0
    }

    /// Waits for all work, and gives back the memory that it keeps for reuse.
    fn trim(&self) -> Result<()>;

    /// A `[rows, width]` tensor of `f32` whose values are left over.
    fn tensor(&self, rows: usize, width: usize) -> Result<Tensor>;

    /// The same for one that outlasts its pass. It must not lie among the temporaries, whose memory
    /// it would keep from being given back.
    fn lasting_tensor(&self, rows: usize, width: usize) -> Result<Tensor>;

    /// A tensor of `values`.
    fn tensor_of(&self, values: &[f32], rows: usize) -> Result<Tensor>;

    /// A buffer of `len` bytes, whose memory anything can have again once it is dropped.
    fn reserve(&self, len: usize) -> Result<Buffer>;

    /// Starts copying `parts` into a [reserved](Self::reserve) buffer, each at its offset. The copy
    /// may overlap kernels. Those that use the result, which is the same memory, run after it.
    ///
    /// # Safety
    /// The parts must lie within the buffer, where no queued work reads, and stay as they are until
    /// [`Memory::wait`] returns.
    unsafe fn fill(&self, buffer: &Buffer, parts: &[(usize, &[u8])]) -> Result<Buffer>;

    /// The same into a new buffer of `len` bytes, for a short use.
    ///
    /// # Safety
    /// As for [`fill`](Self::fill).
    unsafe fn upload(&self, len: usize, parts: &[(usize, &[u8])]) -> Result<Buffer> {
        // SAFETY: the caller's promise, and the buffer is new.
        unsafe { self.fill(&self.reserve(len)?, parts) }
    }

    /// A buffer of `words`, made without waiting for the work that is queued.
    fn table(&self, words: &[u32]) -> Result<Buffer> {
        upload_now(self, bytemuck::cast_slice(words))
    }

    /// As [`tensor_of`](Self::tensor_of), without waiting for the uploads that are queued.
    fn send(&self, values: &[f32], rows: usize) -> Result<Tensor> {
        self.tensor_of(values, rows)
    }

    /// The values of one of its contiguous tensors. It does not wait for any work.
    ///
    /// # Safety
    /// The work that writes them must have finished.
    unsafe fn download(&self, tensor: &Tensor) -> Result<Vec<f32>> {
        // SAFETY: the caller's promise.
        unsafe { addressed::read(tensor) }
    }

    /// Opens host memory to the GPU without a copy, and returns where `bytes` start in the buffer,
    /// which may cover whole pages around them. Where memory is not shared this only pins them,
    /// so that uploads from them are fast, and the buffer is never bound.
    ///
    /// # Safety
    /// The pages must stay mapped until the buffer is dropped, and by then no queued work may
    /// use it. The host may write to them whenever no queued work does.
    unsafe fn wrap(&self, bytes: *const [u8], contents: Contents) -> Result<(Buffer, usize)>;

    /// See [`Gpu::wire`](super::Gpu::wire).
    fn wire(&self) {}

    /// Queues groups of `kernel.threads` threads. `args` match [`Kernel::buffers`], whose
    /// roles say which are written. One buffer may be bound several times, and `params` come last.
    ///
    /// # Safety
    /// The parameters must keep the kernel within its buffers, and nothing else may be using those
    /// that it writes.
    unsafe fn launch(
        &self,
        kernel: &'static Kernel,
        args: &[Arg<'_>],
        params: &[u8],
        grid: Grid,
    ) -> Result<()>;

    /// Marks the present end of the queue.
    fn fence(&self) -> Result<Box<dyn Fence>>;

    /// How often it has lost work and gone on. `None` if it never goes on after a failure.
    fn losses(&self) -> Option<u64> {
        None
    }

    /// Fails with [`LOST_WORK`] if it has had more than these [`losses`](Self::losses).
    fn check(&self, _losses: u64) -> Result<()> {
        Ok(())
    }
}

pub(super) fn upload_now(driver: &(impl Driver + ?Sized), bytes: &[u8]) -> Result<Buffer> {
    // SAFETY: the one part is the whole, and is borrowed until the wait has ended.
    let buffer = unsafe { driver.upload(bytes.len(), &[(0, bytes)]) }?;
    buffer.wait().map(|()| buffer)
}

/// CUDA's words for it, which candle's own allocations pass on too.
pub(super) const OUT_OF_MEMORY: &str = "OUT_OF_MEMORY";

/// How an error for a [loss](Driver::losses) begins.
pub(super) const LOST_WORK: &str = "the GPU has lost work";
