//! The handle through which every operation runs.

use candle_core::{Device, Result};

use crate::pool::Pool;
use crate::simd::Isa;
use crate::{Arithmetic, Gpu, Losses, Split};

/// A device, an instruction set and a pool of threads. Operations take and return `f32` tensors
/// of shape `[rows, width]`.
pub struct Backend {
    device: Device,
    pub(crate) isa: Isa,
    pub(crate) pool: Pool,
    pub(crate) gpu: Option<Gpu>,
    split: Option<Split>,
}

impl Backend {
    /// Runs on `threads` CPU threads, the caller's included.
    pub fn cpu(isa: Isa, threads: usize) -> std::io::Result<Self> {
        Ok(Self { device: Device::Cpu, isa, pool: Pool::new(threads)?, gpu: None, split: None })
    }

    /// Runs on a GPU, where tensors and states then stay.
    pub fn on(gpu: Gpu) -> std::io::Result<Self> {
        Self::beside(gpu, 1, None)
    }

    /// The same with `threads` of the CPU. Beside Apple's GPU they choose the experts. Beside another
    /// they multiply the row-int8 and MXFP4 matrices that lie in RAM, if there is a `split`.
    pub fn beside(gpu: Gpu, threads: usize, split: Option<Split>) -> std::io::Result<Self> {
        // Its bits are not the CPU's, so the two cannot share a product.
        let is_apples = gpu.arithmetic() == Arithmetic::Floats;
        let split = split.filter(|_| !is_apples);
        let cpu = Self::cpu(Isa::best(), if is_apples || split.is_some() { threads } else { 1 })?;
        Ok(Self { device: gpu.device().clone(), gpu: Some(gpu), split, ..cpu })
    }

    /// Has no more than `threads` of its threads compute from now on.
    pub fn limit_threads(&self, threads: usize) {
        self.pool.limit(threads);
    }

    /// Present if the CPU works [beside](Self::beside) a GPU.
    pub fn split(&self) -> Option<&Split> {
        self.split.as_ref()
    }

    /// The GPU, if it runs on one.
    pub fn gpu(&self) -> Option<&Gpu> {
        self.gpu.as_ref()
    }

    /// See [`Gpu::losses`]. The CPU has none.
    pub fn losses(&self) -> Losses {
        self.gpu().map(Gpu::losses).unwrap_or_default()
    }

    /// See [`Gpu::check`].
    pub fn check(&self, losses: Losses) -> Result<()> {
        self.gpu().map_or(Ok(()), |gpu| gpu.check(losses))
    }

    /// See [`Gpu::confirm`].
    pub fn confirm(&self, losses: Losses) -> Result<()> {
        self.gpu().map_or(Ok(()), |gpu| gpu.confirm(losses))
    }

    /// candle's device. Only on CUDA and the CPU can candle itself make tensors that operations take.
    pub fn device(&self) -> &Device {
        &self.device
    }
}
