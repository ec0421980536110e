//! The matmul for a few rows. Memory is the limit, so weights go straight into registers.

use std::ops::Range;

use super::Matmul;
use super::format::{Format, Mxfp4, Row, STEP};
use crate::math::LANES;
use crate::simd::{Simd, Vector};

/// The most rows of activations that this kernel takes.
pub(super) const MAX_ROWS: usize = 4;

/// How far ahead each stream of weights is prefetched, in bytes.
const AHEAD: usize = 2048;

/// Computes the outputs of the weight rows `range`.
///
/// # Safety
/// `S` must be present, `F` must be the matrix's format, and no other task may have these rows.
#[inline(always)]
pub(super) unsafe fn run<S: Simd, F: Format>(matmul: &Matmul<'_>, range: Range<usize>) {
    // SAFETY: the caller's promise, and `X` is the number of packed rows.
    unsafe {
        match (matmul.x.rows, S::WIDE) {
            // Decoding MXFP4 leaves 16 registers no room for the sums of four streams.
            (1, _) if S::REGISTERS == 16 && F::BYTES == Mxfp4::BYTES => {
                streams::<S, F, 2, 1>(matmul, range)
            }
            (1, _) => streams::<S, F, 4, 1>(matmul, range),
            (2, true) => streams::<S, F, 4, 2>(matmul, range),
            (3, true) => streams::<S, F, 4, 3>(matmul, range),
            (_, true) => streams::<S, F, 4, MAX_ROWS>(matmul, range),
            (2, false) => streams::<S, F, 2, 2>(matmul, range),
            (3, false) => streams::<S, F, 1, 3>(matmul, range),
            (_, false) => streams::<S, F, 1, MAX_ROWS>(matmul, range),
        }
    }
}

/// Cuts the range into `W` runs of rows and walks them side by side. Each run is one long
/// sequential read, however short a row is, and `W` sums hide the latency of the multiply-add.
#[inline(always)]
unsafe fn streams<S: Simd, F: Format, const W: usize, const X: usize>(
    matmul: &Matmul<'_>,
    range: Range<usize>,
) {
    let matrix = &matmul.matrix;
    let (run, steps) = (range.len().div_ceil(W), matrix.cols / STEP);
    let (x, stride) = (matmul.x.start(), matrix.cols.next_multiple_of(STEP));
    let per_line = 64 / F::BYTES;
    for first in range.start..range.start + run {
        let mut rows = [Row::of::<F>(matrix, first); W];
        for (stream, row) in rows.iter_mut().enumerate() {
            *row = Row::of::<F>(matrix, first + stream * run);
        }
        // SAFETY: steps stay inside the rows, `x` holds `X` padded rows, and the outputs are ours.
        unsafe {
            let mut sums = [[S::Lanes::splat(0.0); X]; W];
            for step in 0..steps {
                if step % per_line == 0 {
                    for row in rows {
                        S::prefetch(row.bytes.wrapping_add(step * F::BYTES + AHEAD));
                    }
                }
                for (row, sums) in rows.iter().zip(&mut sums) {
                    feed(sums, row.step::<S, F>(step), x.add(step * STEP), stride);
                }
            }
            if stride != matrix.cols {
                for (row, sums) in rows.iter().zip(&mut sums) {
                    feed(sums, row.tail::<S, F>(matrix.cols), x.add(steps * STEP), stride);
                }
            }
            for (stream, sums) in sums.iter().enumerate() {
                let row = first + stream * run;
                for (index, &lanes) in sums.iter().enumerate() {
                    let sum = S::fold(lanes);
                    if row < range.end {
                        matmul.write(index, row, &[sum]);
                    }
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn feed<V: Vector, const X: usize>(
    sums: &mut [V; X],
    weights: [V; 2],
    x: *const f32,
    stride: usize,
) {
    for (index, sum) in sums.iter_mut().enumerate() {
        // SAFETY: `x` leads to a step in each of `X` rows that are `stride` apart.
        unsafe {
            let x = x.add(index * stride);
            *sum = weights[1].fma(V::load(x.add(LANES)), weights[0].fma(V::load(x), *sum));
        }
    }
}
