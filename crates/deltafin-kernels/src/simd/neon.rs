//! NEON: the 16 lanes are four registers.

use std::arch::aarch64::*;

use super::{Simd, Vector, e2m1, forward};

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
        fn look_up(codes: uint8x16_t, scale: u8) -> Lanes {
            let [low, high] = &e2m1::BF16_BYTES.0[usize::from(scale)];
            let low = vqtbl1q_u8(vld1q_u8(low.as_ptr()), codes);
            let high = vqtbl1q_u8(vld1q_u8(high.as_ptr()), codes);
            let (a, b) = (vzip1q_u8(low, high), vzip2q_u8(low, high));
            [Self::low_words(a), Self::high_words(a), Self::low_words(b), Self::high_words(b)]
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
        fn int8(from: *const u8) -> Lanes {
            let bytes = vld1q_s8(from.cast());
            let (a, b) = (vmovl_s8(vget_low_s8(bytes)), vmovl_high_s8(bytes));
            [
                vcvtq_f32_s32(vmovl_s16(vget_low_s16(a))),
                vcvtq_f32_s32(vmovl_high_s16(a)),
                vcvtq_f32_s32(vmovl_s16(vget_low_s16(b))),
                vcvtq_f32_s32(vmovl_high_s16(b)),
            ]
        }
        fn bf16(from: *const u8) -> [Lanes; 2] {
            let uint8x16x4_t(a, b, c, d) = vld1q_u8_x4(from);
            [
                [Self::low_words(a), Self::low_words(b), Self::low_words(c), Self::low_words(d)],
                [Self::high_words(a), Self::high_words(b), Self::high_words(c), Self::high_words(d)],
            ]
        }
        fn mxfp4(from: *const u8, scale: u8) -> [Lanes; 2] {
            // Bytes i and i + 4 side by side, so that they end up as the two words of one lane.
            const ORDER: [u8; 16] = [0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15];
            let bytes = vqtbl1q_u8(vld1q_u8(from), vld1q_u8(ORDER.as_ptr()));
            [Self::look_up(vandq_u8(bytes, vdupq_n_u8(15)), scale), Self::look_up(vshrq_n_u8::<4>(bytes), scale)]
        }
        fn prefetch(address: *const u8) {
            std::arch::asm!("prfm pldl2keep, [{0}]", in(reg) address, options(nostack, readonly, preserves_flags))
        }
    }
}
