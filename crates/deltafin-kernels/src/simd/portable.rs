//! Plain Rust, for processors with none of the other instruction sets.

use std::array::from_fn;

use super::{Simd, Vector, forward};
use crate::math::{self, LANES};

pub(super) struct Portable;

impl Vector for f32 {
    const WIDTH: usize = 1;

    forward! {
        fn splat(value: f32) -> Self { value }
        fn load(from: *const f32) -> Self { *from }
        fn store(self, to: *mut f32) { *to = self }
        fn mul(self, other: Self) -> Self { self * other }
        fn fma(self, other: Self, sum: Self) -> Self { self.mul_add(other, sum) }
    }
}

impl Simd for Portable {
    type Register = f32;
    type Lanes = [f32; LANES];
    const REGISTERS: usize = 16;

    forward! {
        fn fold(lanes: Self::Lanes) -> f32 { math::fold(lanes) }
        fn fold_four(from: *const f32) -> [f32; 4] { from.cast::<[Self::Lanes; 4]>().read().map(math::fold) }
        fn unzip(from: *const f32) -> [Self::Lanes; 2] {
            let pairs = from.cast::<[[f32; 2]; LANES]>().read();
            from_fn(|odd| pairs.map(|pair| pair[odd]))
        }
        fn bf16(from: *const u8) -> [Self::Lanes; 2] {
            let pairs = from.cast::<[[[u8; 2]; 2]; LANES]>().read();
            from_fn(|odd| pairs.map(|pair| f32::from_le_bytes([0, 0, pair[odd][0], pair[odd][1]])))
        }
        fn prefetch(_address: *const u8) {}
    }
}
