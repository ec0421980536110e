//! Intel's matrix unit, for many rows. Stable Rust has no intrinsics for it.

use std::arch::asm;
use std::arch::x86_64::{__cpuid_count, __m512i};

use super::x86::Bytes;
use super::{IntegerKernel, MOST_COLUMNS, Tile};

/// Palette 1, with eight tiles of 16 rows of 64 bytes.
static CONFIG: [u8; 64] = {
    let (mut config, mut tile) = ([0; 64], 0);
    config[0] = 1;
    while tile < 8 {
        (config[16 + 2 * tile], config[48 + tile]) = (64, 16);
        tile += 1;
    }
    config
};

/// Only to be asked of a processor with AVX-512, which has the leaf that tells.
pub(in crate::simd) fn detected() -> bool {
    const TILE_AND_INT8: u32 = 0b11 << 24;
    __cpuid_count(7, 0).edx & TILE_AND_INT8 == TILE_AND_INT8 && deltafin_sys::machine::enable_amx()
}

/// # Safety
/// AMX must have been [`detected`].
#[target_feature(enable = "avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
pub(in crate::simd) unsafe fn run<K: IntegerKernel>(kernel: K) -> K::Output {
    // SAFETY: the caller's promise, and this function can only be called with its features.
    unsafe { kernel.run::<Amx>() }
}

/// Two tiles of weights by two of digits, of whose 32 slots 30 are used.
struct Amx;

impl Tile for Amx {
    type Unit = Bytes<__m512i>;
    const ROWS: usize = 32;
    const HEIGHT: usize = 10;
    const SIDE: usize = 16;
    const CHUNK: usize = MOST_COLUMNS;
    const BLOCK: usize = 128;

    #[inline(always)]
    unsafe fn in_use(work: impl FnOnce()) {
        // SAFETY: the caller's promise, and the compiler keeps nothing in tiles.
        unsafe { asm!("ldtilecfg [{}]", in(reg) CONFIG.as_ptr(), options(nostack, readonly)) };
        work();
        // SAFETY: as above. Released tiles need not be saved when the thread is interrupted.
        unsafe { asm!("tilerelease", options(nostack)) };
    }

    #[inline(always)]
    unsafe fn add(
        weights: *const u8,
        digits: *const u8,
        operands: usize,
        totals: &mut [i64],
        ahead: &[u8],
    ) {
        let mut sums = std::mem::MaybeUninit::<[[i32; 32]; 32]>::uninit();
        // SAFETY: each operand is 2 KiB of either side, the four stores fill `sums`, and a prefetch
        // takes any address.
        let sums = unsafe {
            asm!(
                "tilezero tmm0", "tilezero tmm1", "tilezero tmm2", "tilezero tmm3",
                "2:",
                "tileloadd tmm4, [{weights} + {pitch}]",
                "tileloadd tmm6, [{digits} + {pitch}]",
                "tdpbusd tmm0, tmm4, tmm6",
                "tileloadd tmm7, [{digits} + {pitch} + 1024]",
                "tdpbusd tmm1, tmm4, tmm7",
                "tileloadd tmm5, [{weights} + {pitch} + 1024]",
                "tdpbusd tmm2, tmm5, tmm6",
                "tdpbusd tmm3, tmm5, tmm7",
                ".rept 16",
                "prefetcht1 [{ahead}]",
                "add {ahead}, {step}",
                ".endr",
                "add {weights}, 2048",
                "add {digits}, 2048",
                "dec {operands}",
                "jnz 2b",
                "tilestored [{sums} + 2 * {pitch}], tmm0",
                "tilestored [{sums} + 2 * {pitch} + 64], tmm1",
                "tilestored [{sums} + 2 * {pitch} + 2048], tmm2",
                "tilestored [{sums} + 2 * {pitch} + 2112], tmm3",
                ahead = inout(reg) if ahead.is_empty() { digits } else { ahead.as_ptr() } => _,
                step = in(reg) ahead.len().div_ceil(16 * operands).min(64),
                pitch = in(reg) 64usize,
                sums = in(reg) sums.as_mut_ptr(),
                weights = inout(reg) weights => _,
                digits = inout(reg) digits => _,
                operands = inout(reg) operands => _,
                out("tmm0") _, out("tmm1") _, out("tmm2") _, out("tmm3") _,
                out("tmm4") _, out("tmm5") _, out("tmm6") _, out("tmm7") _,
                options(nostack),
            );
            sums.assume_init_ref()
        };
        for (totals, sums) in totals.as_chunks_mut::<{ Self::HEIGHT }>().0.iter_mut().zip(sums) {
            for (x_row, total) in totals.iter_mut().enumerate() {
                let digit = |digit: usize| i64::from(sums[digit * Self::HEIGHT + x_row]);
                *total += digit(0) + (digit(1) << 8) + (digit(2) << 16);
            }
        }
    }
}
