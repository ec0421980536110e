//! How each encoding turns a step of 32 columns into two vectors of lanes.

use crate::matrix::{Encoding, Matrix};
use crate::simd::Simd;

/// Columns in a step.
pub(super) const STEP: usize = 32;

/// Which column of a step feeds which lane: whatever is cheapest to decode.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Order {
    /// Lane `i` takes column `i`, then column `i + 16`.
    Halves,
    /// Lane `i` takes column `2i`, then column `2i + 1`.
    Pairs,
}

impl Order {
    pub(crate) fn of(matrix: &Matrix<'_>) -> Self {
        match matrix.encoding {
            Encoding::Int8(_) => Self::Halves,
            Encoding::Bf16 | Encoding::Mxfp4(_) => Self::Pairs,
        }
    }
}

pub(super) trait Format {
    /// Bytes in a step.
    const BYTES: usize;

    /// # Safety
    /// `S` must be present, and the pointers must lead to one step of this format.
    unsafe fn decode<S: Simd>(bytes: *const u8, scale: *const u8) -> [S::Lanes; 2];
}

pub(super) struct Bf16;
pub(super) struct Int8;
pub(super) struct Mxfp4;

impl Format for Bf16 {
    const BYTES: usize = 64;

    #[inline(always)]
    unsafe fn decode<S: Simd>(bytes: *const u8, _: *const u8) -> [S::Lanes; 2] {
        // SAFETY: the caller's promise.
        unsafe { S::bf16(bytes) }
    }
}

impl Format for Int8 {
    const BYTES: usize = 32;

    #[inline(always)]
    unsafe fn decode<S: Simd>(bytes: *const u8, _: *const u8) -> [S::Lanes; 2] {
        // SAFETY: the caller's promise.
        unsafe { [S::int8(bytes), S::int8(bytes.add(16))] }
    }
}

impl Format for Mxfp4 {
    const BYTES: usize = 16;

    #[inline(always)]
    unsafe fn decode<S: Simd>(bytes: *const u8, scale: *const u8) -> [S::Lanes; 2] {
        // SAFETY: the caller's promise.
        unsafe { S::mxfp4(bytes, *scale) }
    }
}

/// One row of a matrix.
#[derive(Clone, Copy)]
pub(super) struct Row {
    pub(super) bytes: *const u8,
    /// Only meaningful for MXFP4.
    pub(super) scales: *const u8,
}

impl Row {
    /// Rows past the end repeat the last, so that a tile is always full.
    #[inline(always)]
    pub(super) fn of<F: Format>(matrix: &Matrix<'_>, row: usize) -> Self {
        let row = row.min(matrix.rows - 1);
        let scales = match matrix.encoding {
            Encoding::Mxfp4(scales) => scales.as_ptr().wrapping_add(row * (matrix.cols / STEP)),
            Encoding::Bf16 | Encoding::Int8(_) => std::ptr::null(),
        };
        let row_bytes = matrix.cols * F::BYTES / STEP;
        Self { bytes: matrix.bytes.as_ptr().wrapping_add(row * row_bytes), scales }
    }

    /// # Safety
    /// `S` must be present, and the row must be of format `F` and hold the whole step.
    #[inline(always)]
    pub(super) unsafe fn step<S: Simd, F: Format>(self, step: usize) -> [S::Lanes; 2] {
        // SAFETY: the caller's promise.
        unsafe { F::decode::<S>(self.bytes.add(step * F::BYTES), self.scales.wrapping_add(step)) }
    }

    /// Asks for the weights of `steps` steps from `first` on, wherever the row ends.
    ///
    /// # Safety
    /// `S` must be present.
    #[inline(always)]
    pub(super) unsafe fn prefetch<S: Simd, F: Format>(self, first: usize, steps: usize) {
        // SAFETY: a prefetch takes any address.
        unsafe {
            for line in 0..=steps * F::BYTES / 64 {
                S::prefetch(self.bytes.wrapping_add(first * F::BYTES + line * 64));
            }
            if !self.scales.is_null() {
                S::prefetch(self.scales.wrapping_add(first + steps));
            }
        }
    }

    /// The unfinished last step, filled up with zeros. MXFP4 never has one.
    ///
    /// # Safety
    /// `S` must be present, and the row must be of format `F` and `cols` wide.
    #[inline(always)]
    pub(super) unsafe fn tail<S: Simd, F: Format>(self, cols: usize) -> [S::Lanes; 2] {
        let mut padded = [0u8; 64];
        // SAFETY: the copy ends with the row, and `padded` holds a step of any format.
        unsafe {
            let start = self.bytes.add(cols / STEP * F::BYTES);
            start.copy_to_nonoverlapping(padded.as_mut_ptr(), cols % STEP * F::BYTES / STEP);
            F::decode::<S>(padded.as_ptr(), &0)
        }
    }
}
