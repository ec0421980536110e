//! Products with BF16 weights, in `f32`.
//!
//! Lane `i` of an output takes columns `2i` and `2i + 1` of each step. [`gemv`] serves a few rows and
//! [`gemm`] many. Both feed the lanes in that order, so a result does not depend on which of them ran.

mod gemm;
mod gemv;
mod pack;
mod row;

use std::ops::Range;

pub(super) use self::pack::Floats;
use super::Matmul;
use crate::simd::{Kernel, Simd};

/// Columns in a step.
const STEP: usize = 32;

/// The outputs of these weight rows, which no other task may have.
pub(super) struct Task<'a> {
    pub(super) matmul: &'a Matmul<'a>,
    pub(super) x: &'a Floats,
    pub(super) rows: Range<usize>,
}

impl Task<'_> {
    /// Stores the sums of the weight rows from `first` on.
    ///
    /// # Safety
    /// They must be among its rows.
    #[inline(always)]
    unsafe fn write(&self, x_row: usize, first: usize, sums: &[f32]) {
        // SAFETY: the caller's promise.
        unsafe { self.matmul.outputs(x_row, first..first + sums.len()) }.copy_from_slice(sums);
    }
}

impl Kernel for Task<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        // SAFETY: `multiply` checked the shapes and the encoding, and one backend both packs and
        // multiplies.
        unsafe { if self.x.is_tiled() { gemm::run::<S>(&self) } else { gemv::run::<S>(&self) } }
    }
}
