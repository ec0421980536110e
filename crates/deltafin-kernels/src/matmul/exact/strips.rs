//! Rows of weights as signed bytes, and the outputs that their sums make.
//!
//! A byte holds the MXFP4 weights of four neighbouring exponents, which is a *window*. A *strip* is
//! a row with all other blocks set to zero. Nearly every row is one strip, and a row whose exponents
//! lie further apart has one for each window in use.

use std::ops::Range;

use super::{Task, scale_band, scale_int8};
use crate::matrix::Encoding;
use crate::simd::integer::{OUTSIDE, Unit};

#[derive(Default)]
pub(super) struct Strips {
    rows: Range<usize>,
    /// Each row's highest exponent.
    tops: Vec<u8>,
    /// The strips after each row's first, as a row among `rows` and a window.
    further: Vec<(usize, u8)>,
    /// For each strip, the shift of each block.
    shifts: Vec<u8>,
}

/// Where one strip lies.
#[derive(Clone, Copy)]
pub(super) struct Strip<const MXFP4: bool> {
    bytes: *const u8,
    shifts: *const u8,
}

impl Strips {
    /// Becomes the strips of `rows`: the first of each row, then the further ones.
    #[inline(always)]
    pub(super) fn set<const MXFP4: bool>(&mut self, task: &Task<'_, MXFP4>, rows: Range<usize>) {
        self.rows = rows;
        self.further.clear();
        let Encoding::Mxfp4(scales) = task.matmul.matrix.encoding else { return };
        let blocks = task.matmul.matrix.cols / 32;
        let scales = &scales[self.rows.start * blocks..self.rows.end * blocks];
        self.tops.clear();
        self.shifts.resize(scales.len(), 0);
        let rows = scales.chunks_exact(blocks).zip(self.shifts.chunks_exact_mut(blocks));
        for (row, (scales, shifts)) in rows.enumerate() {
            let top = scales.iter().fold(0, |top, &scale| top.max(scale));
            self.tops.push(top);
            if !shift_into(scales, top, shifts) {
                let used = scales.iter().fold(0u64, |used, scale| used | 1 << ((top - scale) / 4));
                self.further.extend((1..64).filter(|n| used >> n & 1 == 1).map(|n| (row, n)));
            }
        }
        // A step reads four shifts, wherever the row ends.
        self.shifts.resize(self.len() * blocks + 4, 0);
        let rest = self.shifts[scales.len()..].chunks_exact_mut(blocks);
        for (&(row, window), shifts) in self.further.iter().zip(rest) {
            shift_into(&scales[row * blocks..][..blocks], self.tops[row] - 4 * window, shifts);
        }
    }

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.rows.len() + self.further.len()
    }

    /// Strips past the end repeat the last, so that a tile is always full.
    #[inline(always)]
    pub(super) fn get<const MXFP4: bool>(
        &self,
        task: &Task<'_, MXFP4>,
        index: usize,
    ) -> Strip<MXFP4> {
        let (matrix, index) = (&task.matmul.matrix, index.min(self.len() - 1));
        let row = index.checked_sub(self.rows.len()).map_or(index, |n| self.further[n].0);
        let row_bytes = if MXFP4 { matrix.cols / 2 } else { matrix.cols };
        Strip {
            bytes: matrix.bytes.as_ptr().wrapping_add((self.rows.start + row) * row_bytes),
            shifts: self.shifts.as_ptr().wrapping_add(index * (matrix.cols / 32)),
        }
    }

    /// Writes the outputs for one row of x. `totals` has each strip's sum, `stride` apart.
    ///
    /// # Safety
    /// Its rows must be among those of the task.
    #[inline(always)]
    pub(super) unsafe fn write<const MXFP4: bool>(
        &self,
        task: &Task<'_, MXFP4>,
        x_row: usize,
        totals: &[i64],
        stride: usize,
    ) {
        // SAFETY: the caller's promise.
        let out = unsafe { task.matmul.outputs(x_row, self.rows.clone()) };
        let x = task.x.rows[x_row];
        let sum = |strip: usize| totals[strip * stride] - x.excess;
        if let Encoding::Int8(scales) = task.matmul.matrix.encoding {
            for (row, (out, &scale)) in out.iter_mut().zip(&scales[self.rows.clone()]).enumerate() {
                *out = scale_int8(sum(row), scale, x.exponent);
            }
            return;
        }
        for (row, (out, &top)) in out.iter_mut().zip(&self.tops).enumerate() {
            *out = 0.0 + scale_band(sum(row) << 4, top.into(), x.exponent);
        }
        let mut next = self.rows.len();
        for strips in self.further.chunk_by(|a, b| a.0 == b.0) {
            let (row, mut bands) = (strips[0].0, [0; 32]);
            bands[0] = sum(row) << 4;
            for (strip, &(_, window)) in (next..).zip(strips) {
                bands[usize::from(window / 2)] += sum(strip) << (4 - window % 2 * 4);
            }
            let tops = (0..=u32::from(self.tops[row])).rev().step_by(8);
            out[row] = bands
                .into_iter()
                .zip(tops)
                .fold(0.0, |all, (sum, top)| all + scale_band(sum, top, x.exponent));
            next += strips.len();
        }
    }
}

/// The shifts for the window that reaches up to `top`. Returns whether it holds every block.
#[inline(always)]
fn shift_into(scales: &[u8], top: u8, shifts: &mut [u8]) -> bool {
    let mut all = 0;
    for (shift, &scale) in shifts.iter_mut().zip(scales) {
        let below = top.wrapping_sub(scale);
        *shift = if below < 4 && scale <= top { 3 - below } else { OUTSIDE };
        all |= *shift;
    }
    all < OUTSIDE
}

impl<const MXFP4: bool> Strip<MXFP4> {
    /// Bytes in a step of `U`.
    #[inline(always)]
    pub(super) const fn step_bytes<U: Unit>() -> usize {
        if MXFP4 { U::STEP / 2 } else { U::STEP }
    }

    /// # Safety
    /// `U` must be present, and the row must hold the whole step.
    #[inline(always)]
    pub(super) unsafe fn operand<U: Unit>(self, step: usize, part: usize) -> U::Operand {
        // SAFETY: the caller's promise, and `Strips` pads its shifts.
        unsafe {
            let bytes = self.bytes.add(step * Self::step_bytes::<U>());
            match MXFP4 {
                true => U::mxfp4(bytes, self.shifts.add(step * (U::STEP / 32)), part),
                false => U::int8(bytes, part),
            }
        }
    }

    /// Copies the unfinished last step to `padded`, and returns that as a strip of one step.
    ///
    /// # Safety
    /// The row must be `cols` wide.
    #[inline(always)]
    pub(super) unsafe fn tail<U: Unit>(self, cols: usize, padded: &mut [u8; 128]) -> Self {
        let (whole, bytes) = (cols / U::STEP, Self::step_bytes::<U>());
        // SAFETY: the copy ends with the row, and `padded` holds a step of any unit.
        unsafe {
            let len = cols % U::STEP * bytes / U::STEP;
            self.bytes.add(whole * bytes).copy_to_nonoverlapping(padded.as_mut_ptr(), len);
        }
        Self { bytes: padded.as_ptr(), shifts: self.shifts.wrapping_add(whole * (U::STEP / 32)) }
    }

    /// Asks for the step that lies `ahead` bytes after this one, wherever the row ends.
    ///
    /// # Safety
    /// `U` must be present.
    #[inline(always)]
    pub(super) unsafe fn prefetch<U: Unit>(self, step: usize, ahead: usize) {
        let bytes = Self::step_bytes::<U>();
        for line in 0..bytes.div_ceil(64) {
            // SAFETY: a prefetch takes any address.
            unsafe { U::prefetch(self.bytes.wrapping_add(step * bytes + ahead + 64 * line)) };
        }
    }
}
