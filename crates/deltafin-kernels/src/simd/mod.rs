//! Instruction sets, chosen at run time. A kernel is written once, against [`Simd`] for floats
//! or against the traits of [`integer`].

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
pub(crate) mod integer;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use std::sync::LazyLock;

use self::integer::IntegerKernel;

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(Kind);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    AvxVnni,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni,
    #[cfg(target_arch = "x86_64")]
    Amx,
    #[cfg(target_arch = "aarch64")]
    Neon,
    #[cfg(target_arch = "aarch64")]
    Sdot,
    #[cfg(target_arch = "aarch64")]
    Smmla,
}

/// Slowest first.
static AVAILABLE: LazyLock<Vec<Isa>> = LazyLock::new(|| {
    let mut sets = vec![(Kind::Portable, true)];
    #[cfg(target_arch = "x86_64")]
    {
        let vnni = avx512::detected() && is_x86_feature_detected!("avx512vnni");
        sets.extend([
            (Kind::Avx2, avx2::detected()),
            (Kind::AvxVnni, avx2::detected() && is_x86_feature_detected!("avxvnni")),
            (Kind::Avx512, avx512::detected()),
            (Kind::Avx512Vnni, vnni),
            (Kind::Amx, vnni && integer::amx::detected()),
        ]);
    }
    #[cfg(target_arch = "aarch64")]
    {
        let sdot = std::arch::is_aarch64_feature_detected!("dotprod");
        let smmla = sdot && std::arch::is_aarch64_feature_detected!("i8mm");
        sets.extend([(Kind::Neon, true), (Kind::Sdot, sdot), (Kind::Smmla, smmla)]);
    }
    sets.into_iter().filter_map(|(kind, present)| present.then_some(Isa(kind))).collect()
});

impl Isa {
    /// All that can run here, slowest first.
    pub fn available() -> Vec<Self> {
        AVAILABLE.clone()
    }

    /// The fastest that can run here.
    pub fn best() -> Self {
        Self::available().pop().unwrap_or(Self(Kind::Portable))
    }

    /// The name that people know it by.
    pub fn name(self) -> &'static str {
        match self.0 {
            Kind::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => "AVX2",
            #[cfg(target_arch = "x86_64")]
            Kind::AvxVnni => "AVX-VNNI",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512Vnni => "AVX-512 VNNI",
            #[cfg(target_arch = "x86_64")]
            Kind::Amx => "AMX",
            #[cfg(target_arch = "aarch64")]
            Kind::Neon => "NEON",
            #[cfg(target_arch = "aarch64")]
            Kind::Sdot => "NEON with sdot",
            #[cfg(target_arch = "aarch64")]
            Kind::Smmla => "NEON with smmla",
        }
    }

    /// Runs `kernel` compiled for this instruction set.
    #[inline]
    pub(crate) fn run<K: Kernel>(self, kernel: K) -> K::Output {
        // SAFETY: only `AVAILABLE` makes an `Isa`, and only for what the processor has.
        unsafe {
            match self.0 {
                Kind::Portable => kernel.run::<portable::Portable>(),
                #[cfg(target_arch = "x86_64")]
                Kind::Avx2 | Kind::AvxVnni => avx2::run(kernel),
                #[cfg(target_arch = "x86_64")]
                Kind::Avx512 | Kind::Avx512Vnni | Kind::Amx => avx512::run(kernel),
                #[cfg(target_arch = "aarch64")]
                Kind::Neon | Kind::Sdot | Kind::Smmla => kernel.run::<neon::Neon>(),
            }
        }
    }

    /// The same for work on integers.
    #[inline]
    pub(crate) fn run_integers<K: IntegerKernel>(self, kernel: K) -> K::Output {
        // SAFETY: as in `run`.
        unsafe {
            match self.0 {
                Kind::Portable => kernel.run::<integer::portable::PortableTile>(),
                #[cfg(target_arch = "x86_64")]
                Kind::Avx2 => integer::x86::run_avx2(kernel),
                #[cfg(target_arch = "x86_64")]
                Kind::AvxVnni => integer::x86::run_avx_vnni(kernel),
                #[cfg(target_arch = "x86_64")]
                Kind::Avx512 => integer::x86::run_avx512(kernel),
                #[cfg(target_arch = "x86_64")]
                Kind::Avx512Vnni => integer::x86::run_avx512_vnni(kernel),
                #[cfg(target_arch = "x86_64")]
                Kind::Amx => integer::amx::run(kernel),
                #[cfg(target_arch = "aarch64")]
                Kind::Neon => kernel.run::<integer::neon::NeonTile>(),
                #[cfg(target_arch = "aarch64")]
                Kind::Sdot => integer::neon::run_sdot(kernel),
                #[cfg(target_arch = "aarch64")]
                Kind::Smmla => integer::neon::run_smmla(kernel),
            }
        }
    }

    /// Lets the compiler vectorise `body`, an `#[inline(always)]` closure, for this instruction set.
    #[inline]
    pub(crate) fn vectorise<T>(self, body: impl FnOnce() -> T) -> T {
        struct Body<F>(F);
        impl<T, F: FnOnce() -> T> Kernel for Body<F> {
            type Output = T;

            #[inline(always)]
            unsafe fn run<S: Simd>(self) -> T {
                self.0()
            }
        }
        self.run(Body(body))
    }
}

/// Work that is compiled once for each instruction set. Everything it calls in its hot loops must
/// be `#[inline(always)]`, or that code is built for the baseline processor.
pub(crate) trait Kernel {
    type Output;

    /// # Safety
    /// The processor must have the instructions of `S`.
    unsafe fn run<S: Simd>(self) -> Self::Output;
}

/// Floats that are worked on side by side.
///
/// Every method needs its instruction set to be present, and pointers to `WIDTH` floats.
pub(crate) trait Vector: Copy {
    const WIDTH: usize;
    unsafe fn splat(value: f32) -> Self;
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn store(self, to: *mut f32);
    unsafe fn mul(self, other: Self) -> Self;
    /// `self · other + sum`, rounded once.
    unsafe fn fma(self, other: Self, sum: Self) -> Self;
}

/// One instruction set. Every method needs it to be present, and pointers to the bytes it names.
pub(crate) trait Simd {
    /// One register.
    type Register: Vector;
    /// The 16 running sums of a dot product, in as many registers as that takes.
    type Lanes: Vector;
    /// How many registers there are, which bounds the size of a tile.
    const REGISTERS: usize;
    /// Whether `Lanes` is a single register, so that many fit.
    const WIDE: bool = <Self::Register as Vector>::WIDTH == crate::math::LANES;

    /// As [`crate::math::fold`].
    unsafe fn fold(lanes: Self::Lanes) -> f32;
    /// The same for four sets of lanes that lie one after another.
    unsafe fn fold_four(from: *const f32) -> [f32; 4];
    /// 32 floats: the even ones, then the odd.
    unsafe fn unzip(from: *const f32) -> [Self::Lanes; 2];
    /// 32 BF16 values: the even ones, then the odd.
    unsafe fn bf16(from: *const u8) -> [Self::Lanes; 2];
    /// Asks for a cache line in L2, which has room for more misses in flight than L1. The address need not be valid.
    unsafe fn prefetch(address: *const u8);
}

/// One register's worth of the lanes. `S` must be present, and have this `part`.
#[inline(always)]
pub(crate) unsafe fn register<S: Simd>(lanes: &S::Lanes, part: usize) -> S::Register {
    // SAFETY: `Lanes` is 16 floats in order.
    unsafe { S::Register::load((&raw const *lanes).cast::<f32>().add(part * S::Register::WIDTH)) }
}

/// Implements unsafe trait methods by one expression each, whose contract is the method's own.
macro_rules! forward {
    ($(fn $name:ident($($arguments:tt)*) $(-> $output:ty)? $body:block)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        unsafe fn $name($($arguments)*) $(-> $output)? {
            // SAFETY: the caller has checked the instruction set and the pointers.
            unsafe { $body }
        }
    )*};
}
use forward;

impl<V: Vector, const N: usize> Vector for [V; N] {
    const WIDTH: usize = N * V::WIDTH;

    forward! {
        fn splat(value: f32) -> Self { [V::splat(value); N] }
        fn load(from: *const f32) -> Self {
            let mut out = Self::splat(0.0);
            for (index, part) in out.iter_mut().enumerate() {
                *part = V::load(from.add(index * V::WIDTH));
            }
            out
        }
        fn store(self, to: *mut f32) {
            for (index, part) in self.iter().enumerate() {
                part.store(to.add(index * V::WIDTH));
            }
        }
        fn mul(self, other: Self) -> Self {
            let mut out = self;
            for (index, part) in out.iter_mut().enumerate() {
                *part = part.mul(other[index]);
            }
            out
        }
        fn fma(self, other: Self, sum: Self) -> Self {
            let mut out = self;
            for (index, part) in out.iter_mut().enumerate() {
                *part = part.fma(other[index], sum[index]);
            }
            out
        }
    }
}
