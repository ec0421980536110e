//! The handle through which every operation runs.

use candle_core::Device;

use crate::pool::Pool;
use crate::simd::Isa;

/// A device, an instruction set and a pool of threads. Operations take and return `f32` tensors
/// of shape `[rows, width]`.
pub struct Backend {
    device: Device,
    pub(crate) isa: Isa,
    pub(crate) pool: Pool,
}

impl Backend {
    /// Runs on `threads` CPU threads, the caller's included.
    pub fn cpu(isa: Isa, threads: usize) -> std::io::Result<Self> {
        Ok(Self { device: Device::Cpu, isa, pool: Pool::new(threads)? })
    }

    /// Where tensors must live.
    pub fn device(&self) -> &Device {
        &self.device
    }
}
