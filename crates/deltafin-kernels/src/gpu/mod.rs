//! The operations on a GPU. One source in `kernels/` serves CUDA and Metal.
//!
//! NVIDIA's exact products give the CPU's bits. Every other sum has a fixed order, though not the CPU's.

#[cfg_attr(not(feature = "host-run"), allow(dead_code, reason = "each driver uses a part"))]
mod addressed;
mod attention;
mod carry;
#[cfg_attr(not(feature = "host-run"), allow(dead_code, reason = "each driver uses a part"))]
mod catalog;
mod check;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg_attr(not(feature = "host-run"), allow(dead_code, reason = "each driver uses a part"))]
mod driver;
#[cfg(feature = "host-run")]
mod host;
mod indexer;
mod kda;
mod matmul;
mod memory;
#[cfg(any(feature = "host-run", all(target_os = "macos", target_arch = "aarch64")))]
mod metal;
mod mixture;
mod rowwise;
mod slots;
#[allow(dead_code, reason = "each driver uses one language")]
mod source;
#[cfg(test)]
mod tests;
mod weights;

use std::panic::{UnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};

use candle_core::{DType, Device, Error, Result, bail};
use parking_lot::Mutex;

pub(crate) use self::attention::Entries;
use self::catalog::{Kernel, Library, Params};
#[cfg(all(feature = "cuda", feature = "emulation"))]
pub use self::cuda::pacing::pace_uploads;
use self::driver::{Arg, Driver, Grid, LOST_WORK};
pub use self::memory::Reclaim;
#[cfg(feature = "host-run")]
pub use self::metal::simulator::{MetalCounts, Simulator};
pub(crate) use self::mixture::Pairs;
pub(crate) use self::rowwise::Choice;
pub use self::slots::{VramSlot, VramSlots};
pub(crate) use self::weights::Place;
pub use self::weights::{Contents, DeviceWeights, RegisteredMemory};
use crate::op::ensure;

/// How a GPU multiplies by row-int8 and MXFP4 weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Arithmetic {
    /// In `f32`, as Apple's GPU does.
    Floats,
    /// With exact integer sums, which give the CPU's bits.
    Dp4a,
    /// The same on tensor cores, which then take attention too.
    TensorCores,
}

/// A GPU to open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Target {
    /// An NVIDIA GPU, by its number.
    Cuda(usize),
    /// For tests: the first NVIDIA GPU, standing in for another kind.
    CudaLike {
        /// Whether it reads host memory in place, as an integrated one does.
        shares_memory: bool,
        /// The most that it uses.
        arithmetic: Arithmetic,
    },
    /// Apple's GPU.
    Metal,
    /// For tests: a simulated Metal. Each number is a GPU of its own.
    SimulatedMetal(u32),
    /// For tests: a card whose kernels run slowly on the processor.
    Host {
        /// Which kernels it runs.
        arithmetic: Arithmetic,
        /// The size of its simulated memory. Each size is a GPU of its own.
        bytes: u64,
    },
}

impl Target {
    /// The real GPUs that this build can drive.
    pub fn built() -> Vec<Self> {
        let metal = cfg!(all(target_os = "macos", target_arch = "aarch64")).then_some(Self::Metal);
        metal.into_iter().chain(cfg!(feature = "cuda").then_some(Self::Cuda(0))).collect()
    }

    /// What tests run on: the real GPUs, or else simulated ones.
    ///
    /// # Panics
    /// If this build has neither, since tests would then pass without having run.
    pub fn tested() -> Vec<Self> {
        use Arithmetic::{Dp4a, Floats, TensorCores};

        let mut targets = Self::built();
        if cfg!(feature = "cuda") {
            let like = |(shares_memory, arithmetic)| Self::CudaLike { shares_memory, arithmetic };
            targets.extend([(true, TensorCores), (false, Dp4a), (true, Floats)].map(like));
        }
        if targets.is_empty() && cfg!(feature = "host-run") {
            targets
                .extend([Self::Host { arithmetic: Dp4a, bytes: 1 << 30 }, Self::SimulatedMetal(0)]);
        }
        assert!(!targets.is_empty(), "this build has no GPU to test");
        targets
    }

    fn driver(self) -> Result<Arc<dyn Driver>> {
        match self {
            #[cfg(feature = "cuda")]
            Self::Cuda(ordinal) => {
                Ok(Arc::new(cuda::Cuda::open(ordinal, false, Arithmetic::TensorCores)?))
            }
            #[cfg(feature = "cuda")]
            Self::CudaLike { shares_memory, arithmetic } => {
                Ok(Arc::new(cuda::Cuda::open(0, shares_memory, arithmetic)?))
            }
            #[cfg(not(feature = "cuda"))]
            Self::Cuda(_) | Self::CudaLike { .. } => bail!("this build lacks the `cuda` feature"),
            #[cfg(all(target_os = "macos", target_arch = "aarch64"))]
            Self::Metal => Ok(Arc::new(metal::Metal::open(metal::bindings::Bindings::open()?)?)),
            #[cfg(not(all(target_os = "macos", target_arch = "aarch64")))]
            Self::Metal => bail!("it needs a Mac with Apple Silicon, and a build for that"),
            #[cfg(feature = "host-run")]
            Self::SimulatedMetal(_) => Ok(Arc::new(metal::Metal::open(Simulator::default())?)),
            #[cfg(feature = "host-run")]
            Self::Host { arithmetic, bytes } => Ok(Arc::new(host::Host::open(arithmetic, bytes)?)),
            #[cfg(not(feature = "host-run"))]
            Self::SimulatedMetal(_) | Self::Host { .. } => {
                bail!("this build lacks the `host-run` feature")
            }
        }
    }
}

/// A GPU whose kernels have passed their check. Clones are cheap.
#[derive(Clone)]
pub struct Gpu {
    driver: Arc<dyn Driver>,
    /// Whether it uses its [tuned](Library::Tuned) kernels.
    is_tuned: bool,
    /// Those who are asked for memory when there is none.
    lenders: Arc<Mutex<Vec<Weak<dyn Reclaim>>>>,
}

/// A point in a GPU's queue of work.
pub struct Fence(Box<dyn driver::Fence>);

impl Fence {
    /// Waits until the work before it has finished.
    pub fn wait(&self) -> Result<()> {
        self.0.wait()
    }

    /// Whether that is known to have happened.
    pub fn has_passed(&self) -> bool {
        self.0.has_passed()
    }
}

/// How often a GPU had lost work at some moment. Nothing that was under way at a loss may be used.
#[derive(Clone, Copy, Debug, Default)]
pub struct Losses(Option<u64>);

impl Gpu {
    /// Kernels count elements in 32 bits, so every tensor has fewer than this.
    pub const MOST_ELEMENTS: usize = 1 << 31;

    fn new(driver: Arc<dyn Driver>) -> Self {
        Self { driver, is_tuned: false, lenders: Arc::default() }
    }

    /// Compiles the kernels and checks each against the CPU, but for those of K3.1's indexer. A process
    /// does that once for a target.
    pub fn open(target: Target) -> Result<Self> {
        static OPEN: Mutex<Vec<(Target, Gpu)>> = Mutex::new(Vec::new());
        Self::once(&OPEN, target, || {
            let suite =
                if check::is_simulated(target) { check::small_shapes } else { check::all_shapes };
            check::start_up(Self::new(target.driver()?), suite)
        })
    }

    /// The same with the indexer's kernels, whose failure thus costs no other model its GPU.
    pub fn open_with_indexer(target: Target) -> Result<Self> {
        static OPEN: Mutex<Vec<(Target, Gpu)>> = Mutex::new(Vec::new());
        Self::once(&OPEN, target, || {
            let suite = if check::is_simulated(target) {
                check::small_indexers
            } else {
                check::all_indexers
            };
            check::further(Self::open(target)?, suite)
        })
    }

    fn once(
        open: &Mutex<Vec<(Target, Gpu)>>,
        target: Target,
        check: impl FnOnce() -> Result<Self> + UnwindSafe,
    ) -> Result<Self> {
        let mut open = open.lock();
        if let Some((_, gpu)) = open.iter().find(|(known, _)| *known == target) {
            return Ok(gpu.clone());
        }
        // The bindings to a GPU's libraries panic at what they do not expect of a system.
        let gpu = catch_unwind(check).unwrap_or_else(|_| bail!("its library has panicked"))?;
        open.push((target, gpu.clone()));
        Ok(gpu)
    }

    /// For people.
    pub fn name(&self) -> &str {
        &self.driver.properties().name
    }

    /// Whether its memory is the machine's, so that it can read weights where they lie.
    pub fn shares_memory(&self) -> bool {
        self.driver.properties().shares_memory
    }

    /// How it multiplies by quantised weights.
    pub fn arithmetic(&self) -> Arithmetic {
        self.driver.properties().arithmetic
    }

    /// Marks the work that is queued so far.
    pub fn fence(&self) -> Result<Fence> {
        self.driver.fence().map(Fence)
    }

    /// The count so far, for [`check`](Self::check).
    pub fn losses(&self) -> Losses {
        Losses(self.driver.losses())
    }

    /// Fails if it is known to have lost work since `losses`. It takes new work even so.
    pub fn check(&self, Losses(losses): Losses) -> Result<()> {
        losses.map_or(Ok(()), |losses| self.driver.check(losses))
    }

    /// The same, after waiting for all work if it is a GPU that can lose any.
    pub fn confirm(&self, losses: Losses) -> Result<()> {
        if losses.0.is_some() {
            self.fence()?.wait()?;
        }
        self.check(losses)
    }

    /// Why a GPU has lost work, if that is what made an operation fail.
    pub fn reason_for_loss(error: &Error) -> Option<String> {
        let message = error.to_string();
        let reason = message.split_once(LOST_WORK)?.1.trim_start_matches(": ");
        Some(reason.lines().next().unwrap_or_default().to_owned())
    }

    pub(crate) fn device(&self) -> &Device {
        self.driver.device()
    }

    /// # Safety
    /// As for [`Driver::launch`].
    unsafe fn launch<P: Params>(
        &self,
        kernel: &'static Kernel,
        args: &[Arg<'_>],
        params: P,
    ) -> Result<()> {
        ensure!(kernel.params == P::NAME && kernel.buffers().count() == args.len());
        ensure!(kernel.arithmetics.contains(&self.arithmetic()));
        ensure!(kernel.library == Library::Plain || self.is_tuned);
        for arg in args {
            if let Arg::Tensor(tensor) = arg {
                ensure!(
                    tensor.is_contiguous() && tensor.dtype() == DType::F32 && self.holds(tensor)
                );
                ensure!(tensor.elem_count() < Self::MOST_ELEMENTS);
            }
        }
        ensure!((1..Self::MOST_ELEMENTS).contains(&params.groups()));
        let grid = Grid { groups: params.groups() as u32, work: params.work() };
        // SAFETY: the caller's promise.
        unsafe { self.driver.launch(kernel, args, bytemuck::bytes_of(&params), grid) }
    }
}

/// A full bank, whose unused places repeat the first, and then `rest`.
fn with_bank<'a>(bank: &[Arg<'a>], rest: &[Arg<'a>]) -> Vec<Arg<'a>> {
    let unused = std::iter::repeat_n(bank[0], catalog::BANK_SIZE - bank.len());
    bank.iter().copied().chain(unused).chain(rest.iter().copied()).collect()
}
