//! One row of a BF16 matrix, a step at a time.

use super::STEP;
use crate::matrix::Matrix;
use crate::simd::Simd;

/// A step is a cache line.
const BYTES: usize = 2 * STEP;

#[derive(Clone, Copy)]
pub(super) struct Row(*const u8);

impl Row {
    /// Rows past the end repeat the last, so that a tile is always full.
    #[inline(always)]
    pub(super) fn of(matrix: &Matrix<'_>, row: usize) -> Self {
        Self(matrix.bytes.as_ptr().wrapping_add(row.min(matrix.rows - 1) * 2 * matrix.cols))
    }

    /// # Safety
    /// `S` must be present, and the row must hold the whole step.
    #[inline(always)]
    pub(super) unsafe fn step<S: Simd>(self, step: usize) -> [S::Lanes; 2] {
        // SAFETY: the caller's promise.
        unsafe { S::bf16(self.0.add(step * BYTES)) }
    }

    /// Asks for the weights of `steps` steps from `first` on, wherever the row ends.
    ///
    /// # Safety
    /// `S` must be present.
    #[inline(always)]
    pub(super) unsafe fn prefetch<S: Simd>(self, first: usize, steps: usize) {
        for step in first..first + steps {
            // SAFETY: a prefetch takes any address.
            unsafe { S::prefetch(self.0.wrapping_add(step * BYTES)) };
        }
    }

    /// The unfinished last step, filled up with zeros.
    ///
    /// # Safety
    /// `S` must be present, and the row must be `cols` wide.
    #[inline(always)]
    pub(super) unsafe fn tail<S: Simd>(self, cols: usize) -> [S::Lanes; 2] {
        let mut padded = [0u8; BYTES];
        // SAFETY: the copy ends with the row, and `padded` holds a step.
        unsafe {
            let start = self.0.add(cols / STEP * BYTES);
            start.copy_to_nonoverlapping(padded.as_mut_ptr(), cols % STEP * 2);
            S::bf16(padded.as_ptr())
        }
    }
}
