//! The handle through which every operation runs.

use candle_core::{Device, Result, Tensor};

use crate::pool::Pool;
use crate::simd::Isa;
use crate::{Arithmetic, Gpu, Split};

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
        Ok(Self { device: gpu.device().clone(), gpu: Some(gpu), ..Self::cpu(Isa::best(), 1)? })
    }

    /// The same, except that `threads` of the CPU multiply the row-int8 and MXFP4 matrices that lie
    /// in RAM. If the GPU would give other bits than they do, it keeps all the work.
    pub fn beside(gpu: Gpu, threads: usize, split: Split) -> std::io::Result<Self> {
        if gpu.arithmetic() == Arithmetic::Floats {
            return Self::on(gpu);
        }
        let (device, cpu) = (gpu.device().clone(), Self::cpu(Isa::best(), threads)?);
        Ok(Self { device, gpu: Some(gpu), split: Some(split), ..cpu })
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

    /// Runs `work`, on a GPU [in its turn](Gpu::take_turn).
    pub fn take_turn<T>(&self, work: impl FnOnce() -> T) -> T {
        match &self.gpu {
            Some(gpu) => gpu.take_turn(work),
            None => work(),
        }
    }

    /// The rows of `tensor`. Unlike `to_vec2`, it fails if a GPU has lost any of the work before it.
    pub fn read(&self, tensor: &Tensor) -> Result<Vec<Vec<f32>>> {
        self.gpu.as_ref().map_or_else(|| tensor.to_vec2(), |gpu| gpu.read(tensor))
    }

    /// Where tensors must live.
    pub fn device(&self) -> &Device {
        &self.device
    }
}
