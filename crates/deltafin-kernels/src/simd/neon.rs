//! NEON: the 16 lanes are four registers.

use std::arch::aarch64::*;

use super::{Simd, Vector, forward};

pub(super) struct Neon;

type Lanes = [float32x4_t; 4];

impl Vector for float32x4_t {
    const WIDTH: usize = 4;

    forward! {
        fn splat(value: f32) -> Self { vdupq_n_f32(value) }
        fn load(from: *const f32) -> Self { vld1q_f32(from) }
        fn store(self, to: *mut f32) { vst1q_f32(to, self) }
        fn mul(self, other: Self) -> Self { vmulq_f32(self, other) }
        fn fma(self, other: Self, sum: Self) -> Self { vfmaq_f32(sum, self, other) }
    }
}

impl Neon {
    forward! {
        fn low_words(words: uint8x16_t) -> float32x4_t {
            vreinterpretq_f32_u32(vshlq_n_u32::<16>(vreinterpretq_u32_u8(words)))
        }
        fn high_words(words: uint8x16_t) -> float32x4_t {
            vreinterpretq_f32_u32(vandq_u32(vreinterpretq_u32_u8(words), vdupq_n_u32(0xffff_0000)))
        }
    }
}

impl Simd for Neon {
    type Register = float32x4_t;
    type Lanes = Lanes;
    const REGISTERS: usize = 32;

    forward! {
        fn fold(lanes: Lanes) -> f32 {
            let four = vaddq_f32(vaddq_f32(lanes[0], lanes[2]), vaddq_f32(lanes[1], lanes[3]));
            vpadds_f32(vadd_f32(vget_low_f32(four), vget_high_f32(four)))
        }
        fn fold_four(from: *const f32) -> [f32; 4] {
            let [a, b, c, d] = <[Lanes; 4]>::load(from);
            [Self::fold(a), Self::fold(b), Self::fold(c), Self::fold(d)]
        }
        fn unzip(from: *const f32) -> [Lanes; 2] {
            let (a, b) = (vld2q_f32(from), vld2q_f32(from.add(8)));
            let (c, d) = (vld2q_f32(from.add(16)), vld2q_f32(from.add(24)));
            [[a.0, b.0, c.0, d.0], [a.1, b.1, c.1, d.1]]
        }
        fn bf16(from: *const u8) -> [Lanes; 2] {
            let uint8x16x4_t(a, b, c, d) = vld1q_u8_x4(from);
            [
                [Self::low_words(a), Self::low_words(b), Self::low_words(c), Self::low_words(d)],
                [Self::high_words(a), Self::high_words(b), Self::high_words(c), Self::high_words(d)],
            ]
        }
        fn prefetch(address: *const u8) {
            std::arch::asm!("prfm pldl2keep, [{0}]", in(reg) address, options(nostack, readonly, preserves_flags))
        }
    }
}
