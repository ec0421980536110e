//! Plain Rust.

use std::array::from_fn;

use super::{DOUBLED, Dots, Unit};
use crate::simd::forward;

pub(in crate::simd) type PortableTile = Dots<Portable, 2, 2, 2048>;

pub(in crate::simd) struct Portable;

impl Unit for Portable {
    type Operand = [i8; 16];
    type Sums = i32;
    const DIGITS: usize = 3;
    const BIASES: [i64; 2] = [0, 0];
    const REGISTERS: usize = 16;

    forward! {
        fn zero() -> i32 { 0 }
        fn int8(from: *const u8, part: usize) -> [i8; 16] { from.cast::<[i8; 16]>().add(part).read() }
        fn mxfp4(codes: *const u8, shifts: *const u8, part: usize) -> [i8; 16] {
            let doubled = |index| DOUBLED[usize::from(*codes.add(index) >> (4 * part) & 15)];
            from_fn(|index| doubled(index).unbounded_shl((*shifts).into()))
        }
        fn dot(sum: i32, weights: [i8; 16], digits: [i8; 16]) -> i32 {
            (0..16).fold(sum, |sum, index| sum + i32::from(weights[index]) * i32::from(digits[index]))
        }
        fn total(sum: i32) -> i32 { sum }
        fn prefetch(_address: *const u8) {}
    }
}
