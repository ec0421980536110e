//! The calls to Metal. A Mac has them in `bindings`, and tests have them in `simulator`.

use std::ops::Range;
use std::sync::Arc;

use candle_core::Error;

use crate::gpu::catalog::Kernel;

/// Of every Mac with Apple Silicon.
pub(super) const PAGE: usize = 16 << 10;

/// The residency sets that a queue can have.
pub(super) const MOST_SETS: usize = 32;

/// What a GPU says of itself.
pub(in crate::gpu) struct Description {
    pub(super) name: String,
    /// About two for each of its cores.
    pub(super) processors: usize,
    /// The bytes that it can keep resident.
    pub(super) working_set: u64,
    pub(super) largest_buffer: usize,
}

/// Some of a kernel's groups.
pub(in crate::gpu) struct Launch<B> {
    pub(super) kernel: &'static Kernel,
    /// Each with an offset in bytes. The parameters follow them, and then the first group's number.
    pub(super) buffers: Vec<(Arc<B>, usize)>,
    pub(super) params: Vec<u8>,
    pub(super) groups: Range<u32>,
    /// Without a barrier it may run at the same time as the launches before it, or ahead of them.
    pub(super) follows_barrier: bool,
}

/// Any thread may call, but only one at a time for each set.
pub(in crate::gpu) trait Api: Send + Sync + 'static {
    type Buffer: Send + Sync;
    type Queue: Send;
    type ResidencySet: Send;
    type CommandBuffer: Send + Sync;

    fn describe(&self) -> Description;

    /// The size of all the buffers that exist.
    fn allocated(&self) -> u64;

    /// Compiles one library, whose `kernels` can then be launched.
    fn compile(&mut self, source: &str, kernels: &[&'static Kernel]) -> Result<(), Error>;

    /// A buffer that the host shares, and its address there. Command buffers that use it take effect
    /// in the order in which they were committed.
    fn allocate(&self, len: usize) -> Option<(Self::Buffer, usize)>;

    /// A buffer that is these whole pages, for kernels to read.
    ///
    /// # Safety
    /// They must stay mapped until it is dropped.
    unsafe fn wrap(&self, pages: Range<usize>) -> Option<Self::Buffer>;

    fn new_queue(&self) -> Option<Self::Queue>;

    /// `None` where there are none, as in some virtual machines.
    fn new_set(&self) -> Option<Self::ResidencySet>;

    fn attach(&self, queue: &Self::Queue, set: &Self::ResidencySet);

    /// Changes a set and commits it, which is the expensive part.
    fn change_set(
        &self,
        set: &Self::ResidencySet,
        added: &[Arc<Self::Buffer>],
        removed: &[Arc<Self::Buffer>],
    );

    fn request_residency(&self, set: &Self::ResidencySet);

    /// Commits a command buffer, which keeps the buffers of its launches until it has ended.
    ///
    /// # Safety
    /// As for [`Driver::launch`](crate::gpu::driver::Driver::launch).
    unsafe fn commit(
        &self,
        queue: &Self::Queue,
        launches: Vec<Launch<Self::Buffer>>,
    ) -> Option<Self::CommandBuffer>;

    /// `None` until it has ended. An error gives Metal's reason for losing it.
    fn outcome(&self, commands: &Self::CommandBuffer) -> Option<Result<(), String>>;

    /// Waits until it has ended.
    fn wait(&self, commands: &Self::CommandBuffer);
}
