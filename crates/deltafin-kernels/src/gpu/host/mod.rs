//! A card like NVIDIA's that runs its kernels on the processor, for tests on machines without one.
//!
//! New tensors are full of NaN, so an output that is never written shows.

mod library;
mod vram;

use std::any::Any;
use std::sync::Arc;

use candle_core::{Result, Tensor, bail};

pub(super) use self::library::{check_syntax, run};
use self::vram::{Block, GRANULE, MARGIN, Source, Vram};
use super::catalog::Kernel;
use super::driver::{Arg, Buffer, DeviceProperties, Driver, Fence, Grid, Memory};
use super::{Arithmetic, Contents, addressed};

pub(super) struct Host {
    pub(super) properties: DeviceProperties,
    pub(super) vram: Vram,
    /// A kernel that does nothing, for testing the start-up check.
    pub(super) skipped: Option<usize>,
}

impl Host {
    pub(super) fn open(arithmetic: Arithmetic, bytes: u64) -> Result<Self> {
        library::check()?;
        let properties = DeviceProperties {
            name: format!("the kernels on the processor ({arithmetic:?})"),
            shares_memory: false,
            arithmetic,
            tuned: None,
            alignment: 4,
            processors: 3,
            granule: GRANULE,
            margin: MARGIN,
            slots_in_a_buffer: 1,
        };
        Ok(Self { properties, vram: Vram::new(bytes), skipped: None })
    }

    fn bytes(&self, source: Source, len: usize) -> Result<Bytes> {
        let _block = self.vram.allocate(source, len)?;
        // As floats they are NaN.
        let mut _words = vec![u128::MAX; len.div_ceil(size_of::<u128>())];
        Ok(Bytes { address: _words.as_mut_ptr() as usize, _words, _block })
    }

    fn new_tensor(&self, source: Source, rows: usize, width: usize) -> Result<Tensor> {
        let bytes = self.bytes(source, rows * width * size_of::<f32>())?;
        addressed::tensor(bytes.address, (rows, width), bytes)
    }
}

struct Bytes {
    address: usize,
    _words: Vec<u128>,
    _block: Block,
}

impl Memory for Bytes {}

/// Host memory is never read in place, and needs no pinning.
struct Pinned;

impl Memory for Pinned {}

/// Launches return when they have run, and only frees are late.
impl Fence for Vram {
    fn wait(&self) -> Result<()> {
        self.complete_frees();
        Ok(())
    }
}

impl Driver for Host {
    fn properties(&self) -> &DeviceProperties {
        &self.properties
    }

    fn free_memory(&self) -> Result<u64> {
        Ok(self.vram.trim())
    }

    fn trim(&self) -> Result<()> {
        self.free_memory().map(drop)
    }

    fn tensor(&self, rows: usize, width: usize) -> Result<Tensor> {
        self.new_tensor(Source::Temporaries, rows, width)
    }

    fn lasting_tensor(&self, rows: usize, width: usize) -> Result<Tensor> {
        self.new_tensor(Source::Lasting, rows, width)
    }

    fn tensor_of(&self, values: &[f32], rows: usize) -> Result<Tensor> {
        let tensor = self.tensor(rows, values.len() / rows)?;
        // SAFETY: the tensor is new.
        unsafe { addressed::write(&tensor, values) }.map(|()| tensor)
    }

    fn reserve(&self, len: usize) -> Result<Buffer> {
        Ok(Arc::new(self.bytes(Source::Pages, len)?))
    }

    unsafe fn fill(&self, buffer: &Buffer, parts: &[(usize, &[u8])]) -> Result<Buffer> {
        let start = address(&Arg::Buffer(buffer))? as *mut u8;
        for &(at, bytes) in parts {
            // SAFETY: the caller's promise.
            unsafe { start.add(at).copy_from(bytes.as_ptr(), bytes.len()) };
        }
        Ok(buffer.clone())
    }

    unsafe fn upload(&self, len: usize, parts: &[(usize, &[u8])]) -> Result<Buffer> {
        let buffer: Buffer = Arc::new(self.bytes(Source::Temporaries, len)?);
        // SAFETY: the caller's promise, and the buffer is new.
        unsafe { self.fill(&buffer, parts) }
    }

    unsafe fn wrap(&self, _: *const [u8], _: Contents) -> Result<(Buffer, usize)> {
        Ok((Arc::new(Pinned), 0))
    }

    unsafe fn launch(
        &self,
        kernel: &'static Kernel,
        args: &[Arg<'_>],
        params: &[u8],
        grid: Grid,
    ) -> Result<()> {
        if self.skipped == Some(kernel.index) {
            return Ok(());
        }
        let addresses = args.iter().map(address).collect::<Result<Vec<_>>>()?;
        // SAFETY: the caller's promise.
        unsafe { run(kernel, &addresses, params, 0..grid.groups) }
    }

    fn fence(&self) -> Result<Box<dyn Fence>> {
        Ok(Box::new(self.vram.clone()))
    }
}

fn address(arg: &Arg<'_>) -> Result<usize> {
    let address = match *arg {
        Arg::Tensor(tensor) => addressed::address(tensor),
        Arg::Buffer(buffer) => (&**buffer as &dyn Any).downcast_ref().map(|it: &Bytes| it.address),
    };
    let Some(address) = address else { bail!("a tensor or a matrix is not on this GPU") };
    Ok(address)
}
