//! Exact integer products, for row-int8 and MXFP4 weights.
//!
//! 1. A row of activations is scaled by the power of two that puts its largest magnitude in
//!    [2²¹, 2²²), and each value is rounded to the nearest integer, ties to even.
//! 2. A row-int8 weight is an integer already. An MXFP4 weight is one after doubling, and a shift by
//!    its block's exponent.
//! 3. An output is the exact sum, rounded once to `f32`, times the scales.
//!
//! An exact sum has no order, so every processor gives the same bits. The exponents of an MXFP4 row
//! may lie too far apart for 64 bits. They are therefore taken in *bands* of eight, from the highest
//! down. Each band has its own exact sum, and the results are added in that order.
//!
//! [`few`] serves a few rows and [`many`] the rest. `gpu/kernels/exact.h` is the same on a GPU.

mod digits;
mod few;
mod many;
mod strips;

use std::ops::Range;

pub(crate) use self::digits::Digits;
use super::Matmul;
use crate::simd::integer::{IntegerKernel, Tile};

/// The biased exponent of a value that is not finite, and the MXFP4 scale that means NaN.
const NOT_FINITE: u32 = 255;

/// The outputs of these weight rows, which no other task may have.
pub(super) struct Task<'a, const MXFP4: bool> {
    pub(super) matmul: &'a Matmul<'a>,
    pub(super) x: &'a Digits,
    pub(super) rows: Range<usize>,
}

impl<const MXFP4: bool> IntegerKernel for Task<'_, MXFP4> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<T: Tile>(self) {
        // SAFETY: `multiply` checked the shapes and the encoding, and one backend both makes the
        // digits and multiplies.
        unsafe {
            if self.x.is_tiled() {
                T::in_use(
                    #[inline(always)]
                    || many::run::<T, MXFP4>(self),
                )
            } else {
                few::run::<T::Unit, MXFP4>(self)
            }
        }
    }
}

#[inline(always)]
fn power_of_two(biased: u32) -> f32 {
    f32::from_bits(biased << 23)
}

/// An output of a row-int8 matrix, for activations whose [exponent](Digits) is `exponent`.
#[inline(always)]
fn scale_int8(sum: i64, row_scale: f32, exponent: u32) -> f32 {
    let unit = if exponent == NOT_FINITE { f32::NAN } else { power_of_two(exponent - 21) };
    sum as f32 * row_scale * unit
}

/// A band's part of an output of an MXFP4 matrix. `sum` counts in halves of the band's lowest power.
#[inline(always)]
fn scale_band(sum: i64, top: u32, exponent: u32) -> f32 {
    // In two factors, since one float cannot hold every power that can occur.
    let both = top + exponent - 29;
    let value = sum as f32 * power_of_two(both / 2) * power_of_two(both - both / 2);
    if top == NOT_FINITE || exponent == NOT_FINITE { f32::NAN } else { value }
}
