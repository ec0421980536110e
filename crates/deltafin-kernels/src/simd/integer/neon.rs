//! NEON: widening multiplies, `sdot` and `smmla`. Stable Rust has no intrinsics for the last two.

use std::arch::aarch64::*;
use std::arch::asm;

use super::{DOUBLED, Dots, IntegerKernel, Tile, Unit};
use crate::simd::{Simd, forward};

pub(in crate::simd) type NeonTile = Dots<Neon<false>, 4, 2, 3584>;

#[target_feature(enable = "dotprod")]
pub(in crate::simd) fn run_sdot<K: IntegerKernel>(kernel: K) -> K::Output {
    // SAFETY: this function can only be called where its features are present.
    unsafe { kernel.run::<Dots<Neon<true>, 4, 2, 3584>>() }
}

#[target_feature(enable = "dotprod,i8mm")]
pub(in crate::simd) fn run_smmla<K: IntegerKernel>(kernel: K) -> K::Output {
    // SAFETY: as in `run_sdot`.
    unsafe { kernel.run::<Smmla>() }
}

macro_rules! instruction {
    ($name:ident, $feature:literal, $text:literal) => {
        #[inline]
        #[target_feature(enable = $feature)]
        fn $name(mut sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
            // SAFETY: the feature is present, and the instruction touches only these registers.
            unsafe { asm!($text, inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack)) };
            sums
        }
    };
}

instruction!(sdot, "dotprod", "sdot {:v}.4s, {:v}.16b, {:v}.16b");
instruction!(smmla, "i8mm", "smmla {:v}.4s, {:v}.16b, {:v}.16b");

pub(in crate::simd) struct Neon<const SDOT: bool>;

impl<const SDOT: bool> Unit for Neon<SDOT> {
    type Operand = int8x16_t;
    type Sums = int32x4_t;
    const DIGITS: usize = 3;
    const BIASES: [i64; 2] = [0, 0];
    const REGISTERS: usize = 32;

    forward! {
        fn zero() -> int32x4_t { vdupq_n_s32(0) }
        fn int8(from: *const u8, part: usize) -> int8x16_t { vld1q_s8(from.add(16 * part).cast()) }
        fn mxfp4(codes: *const u8, shifts: *const u8, part: usize) -> int8x16_t {
            let (table, codes) = (vshlq_s8(vld1q_s8(DOUBLED.as_ptr()), vld1q_dup_s8(shifts.cast())), vld1q_u8(codes));
            vqtbl1q_s8(table, if part == 0 { vandq_u8(codes, vdupq_n_u8(15)) } else { vshrq_n_u8::<4>(codes) })
        }
        fn dot(sums: int32x4_t, weights: int8x16_t, digits: int8x16_t) -> int32x4_t {
            if SDOT {
                return sdot(sums, weights, digits);
            }
            let low = vmull_s8(vget_low_s8(weights), vget_low_s8(digits));
            vpadalq_s16(vpadalq_s16(sums, low), vmull_high_s8(weights, digits))
        }
        fn total(sums: int32x4_t) -> i32 { vaddvq_s32(sums) }
        fn prefetch(address: *const u8) { crate::simd::neon::Neon::prefetch(address) }
    }
}

/// Each instruction multiplies eight columns of two weight rows and of two slots.
struct Smmla;

impl Tile for Smmla {
    type Unit = Neon<true>;
    const ROWS: usize = 4;
    const HEIGHT: usize = 8;
    const SIDE: usize = 2;
    const CHUNK: usize = 1024;

    #[inline(always)]
    unsafe fn add(
        weights: *const u8,
        digits: *const u8,
        operands: usize,
        totals: &mut [i64],
        ahead: &[u8],
    ) {
        const PAIRS: usize = Smmla::SLOTS / 2;
        // SAFETY: the caller's promise. An operand is 64 bytes of weights, and 32 for each pair of slots.
        let sums: [[[i32; 4]; 2]; PAIRS] = unsafe {
            for line in ahead.chunks(64) {
                Self::Unit::prefetch(line.as_ptr());
            }
            let mut sums = [[vdupq_n_s32(0); 2]; PAIRS];
            for operand in 0..operands {
                let int64x2x4_t(a, b, c, d) = vld1q_s64_x4(weights.add(64 * operand).cast());
                let pieces =
                    [[vzip1q_s64(a, b), vzip1q_s64(c, d)], [vzip2q_s64(a, b), vzip2q_s64(c, d)]];
                for (piece, weights) in pieces.into_iter().enumerate() {
                    for (pair, sums) in sums.iter_mut().enumerate() {
                        let x =
                            vld1q_s8(digits.add(32 * (operand * PAIRS + pair) + 16 * piece).cast());
                        for (sum, weights) in sums.iter_mut().zip(weights) {
                            *sum = smmla(*sum, vreinterpretq_s8_s64(weights), x);
                        }
                    }
                }
            }
            std::mem::transmute(sums)
        };
        for (index, total) in totals[..Self::ROWS * Self::HEIGHT].iter_mut().enumerate() {
            let (row, x_row) = (index / Self::HEIGHT, index % Self::HEIGHT);
            for digit in 0..3 {
                let four = sums[(digit * Self::HEIGHT + x_row) / 2][row / 2];
                *total += i64::from(four[row % 2 * 2 + x_row % 2]) << (8 * digit);
            }
        }
    }
}
