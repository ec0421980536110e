//! What the operations need of a GPU. CUDA, Metal and the host run each implement it.

use std::any::Any;
use std::sync::Arc;

use candle_core::{Device, Result, Tensor};

use super::Arithmetic;
use super::catalog::Kernel;

/// What does not change about a GPU.
pub(super) struct DeviceProperties {
    /// For people, such as "NVIDIA H100 (CUDA)".
    pub(super) name: String,
    /// Whether kernels read [wrapped](Driver::wrap) host memory where it lies.
    pub(super) shares_memory: bool,
    pub(super) arithmetic: Arithmetic,
    /// What the fast kernels need of the address of weights, in bytes. See `load_words`.
    pub(super) alignment: usize,
    /// Each runs a kernel's [`Kernel::resident_groups`] at once.
    pub(super) processors: usize,
    /// See [`Gpu::granule`](super::Gpu::granule).
    pub(super) granule: u64,
    /// See [`Gpu::margin`](super::Gpu::margin).
    pub(super) margin: u64,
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
    /// Contiguous, of 4-byte elements, and bound from its layout's start offset on.
    Tensor(&'a Tensor),
    /// Bound from its start.
    Buffer(&'a Buffer),
}

/// A point in the queue of kernels.
pub(super) trait Fence: Send {
    /// Waits until all that was launched before it has finished.
    fn wait(&self) -> Result<()>;

    /// Whether that is known to have happened.
    fn has_passed(&self) -> bool {
        false
    }
}

/// A GPU with one queue, which it shares with candle's own operations on [`Self::device`].
///
/// Any thread may call. An error for lack of memory must say [`OUT_OF_MEMORY`].
pub(super) trait Driver: Send + Sync {
    fn properties(&self) -> &DeviceProperties;

    fn device(&self) -> &Device;

    /// The bytes that can still be allocated or, where memory is shared, kept resident.
    fn free_memory(&self) -> Result<u64>;

    /// Waits for all work, and gives back the memory that it keeps for reuse.
    fn trim(&self) -> Result<()> {
        Ok(())
    }

    /// A `[rows, width]` tensor of `f32` whose values are left over.
    fn tensor(&self, rows: usize, width: usize) -> Result<Tensor>;

    /// The same for one that outlasts its pass. It must not lie among the temporaries, whose memory
    /// it would keep from being given back.
    fn lasting_tensor(&self, rows: usize, width: usize) -> Result<Tensor> {
        self.tensor(rows, width)
    }

    /// Is given each tensor that candle has allocated, so that a simulation can count it.
    fn adopt(&self, tensor: Tensor) -> Result<Tensor> {
        Ok(tensor)
    }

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

    /// A tensor of `values`, made without waiting for the uploads that are queued.
    fn send(&self, values: &[f32], rows: usize) -> Result<Tensor> {
        self.adopt(Tensor::from_slice(values, (rows, ()), self.device())?)
    }

    /// The values of one of its [tensors](Self::tensor) whose work has finished. A GPU does not
    /// wait for later work.
    fn download(&self, tensor: &Tensor) -> Result<Vec<f32>> {
        let values = tensor.flatten_all()?.to_vec1()?;
        self.check().map(|()| values)
    }

    /// Opens host memory to the GPU without a copy, and returns where `bytes` start in the buffer,
    /// which may cover whole pages around them. Where memory is not shared this only pins them,
    /// so that uploads from them are fast, and the buffer is never bound.
    ///
    /// # Safety
    /// The pages must stay mapped until the buffer is dropped, and by then no queued work may
    /// use it. The host may write to them whenever no queued work does.
    unsafe fn wrap(&self, bytes: &[u8]) -> Result<(Buffer, usize)>;

    /// Queues `groups` groups of `kernel.threads` threads. `args` match [`Kernel::buffers`], whose
    /// roles say which are written. One buffer may be bound several times, and `params` come last.
    ///
    /// # Safety
    /// The parameters must keep the kernel within its buffers, and nothing else may be using those
    /// that it writes.
    unsafe fn launch(
        &self,
        kernel: &Kernel,
        args: &[Arg<'_>],
        params: &[u8],
        groups: u32,
    ) -> Result<()>;

    /// Marks the present end of the queue.
    fn fence(&self) -> Result<Box<dyn Fence>>;

    /// Called after a tensor has been read. Fails if work was lost without that read failing.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Runs `work` once. See [`Gpu::take_turn`](super::Gpu::take_turn).
    fn take_turn(&self, work: &mut dyn FnMut()) {
        work();
    }
}

pub(super) fn upload_now(driver: &(impl Driver + ?Sized), bytes: &[u8]) -> Result<Buffer> {
    // SAFETY: the one part is the whole, and is borrowed until the wait has ended.
    let buffer = unsafe { driver.upload(bytes.len(), &[(0, bytes)]) }?;
    buffer.wait().map(|()| buffer)
}

/// CUDA's words for it, which candle's own allocations pass on too.
pub(super) const OUT_OF_MEMORY: &str = "OUT_OF_MEMORY";
