//! Choosing where to compute.

use deltafin_kernels::{Backend, Gpu, Isa, Split, Target};

use crate::{Error, Result};

/// What computes on `gpu`, or else on this many threads of the CPU. With a `split`, both do.
pub(crate) fn backend(gpu: Option<Gpu>, threads: usize, split: Option<Split>) -> Result<Backend> {
    let backend = match gpu {
        Some(gpu) => Backend::beside(gpu, threads, split),
        None => Backend::cpu(Isa::best(), threads),
    };
    backend.map_err(Error::Thread)
}

/// Where a model computes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// A GPU if this build has one that works, and otherwise the processor.
    #[default]
    Auto,
    /// The processor.
    Cpu,
    /// Apple's GPU.
    Metal,
    /// An NVIDIA GPU, by its number. It needs the `cuda` feature.
    Cuda(usize),
    /// For tests: a simulated GPU, or a real one that stands in for another kind.
    #[doc(hidden)]
    StandIn(Target),
}

impl Device {
    /// The GPUs that this build's tests run on.
    #[doc(hidden)]
    pub fn tested() -> Vec<Self> {
        Target::tested().into_iter().map(Self::of).collect()
    }

    /// The GPU to try. [`Device::Auto`] falls back to the processor if it fails.
    pub(crate) fn gpu(self) -> Option<Self> {
        match self {
            Self::Auto => Target::built().first().copied().map(Self::of),
            Self::Cpu => None,
            named => Some(named),
        }
    }

    /// Opens the GPU that this names, which checks its kernels.
    pub(crate) fn open(self, has_indexer: bool) -> Result<Option<Gpu>> {
        let (device, target) = match self {
            Self::Auto | Self::Cpu => return Ok(None),
            Self::Metal => ("Metal", Target::Metal),
            Self::Cuda(number) => ("CUDA", Target::Cuda(number)),
            Self::StandIn(target) => ("the stand-in", target),
        };
        let refuse =
            |error: candle_core::Error| Error::NoDevice { device, reason: error.to_string() };
        let open = if has_indexer { Gpu::open_with_indexer } else { Gpu::open };
        open(target).map(Some).map_err(refuse)
    }

    fn of(target: Target) -> Self {
        match target {
            Target::Cuda(number) => Self::Cuda(number),
            Target::Metal => Self::Metal,
            other => Self::StandIn(other),
        }
    }
}
