//! The matmul for a few rows. Memory is the limit, so weights go straight into registers.

use super::row::Row;
use super::{STEP, Task};
use crate::math::LANES;
use crate::simd::{Simd, Vector};

/// The most rows of activations that this kernel takes.
pub(super) const MAX_ROWS: usize = 4;

/// How far ahead each stream of weights is prefetched, in steps.
const AHEAD: usize = 32;

/// # Safety
/// `S` must be present, and the matrix must be BF16.
#[inline(always)]
pub(super) unsafe fn run<S: Simd>(task: &Task<'_>) {
    // SAFETY: the caller's promise, and `X` is the number of packed rows.
    unsafe {
        match (task.x.rows, S::WIDE) {
            (1, _) => streams::<S, 4, 1>(task),
            (2, true) => streams::<S, 4, 2>(task),
            (3, true) => streams::<S, 4, 3>(task),
            (_, true) => streams::<S, 4, MAX_ROWS>(task),
            (2, false) => streams::<S, 2, 2>(task),
            (3, false) => streams::<S, 1, 3>(task),
            (_, false) => streams::<S, 1, MAX_ROWS>(task),
        }
    }
}

/// Cuts the rows into `W` runs of rows and walks them side by side. Each run is one long
/// sequential read, however short a row is, and `W` sums hide the latency of the multiply-add.
#[inline(always)]
unsafe fn streams<S: Simd, const W: usize, const X: usize>(task: &Task<'_>) {
    let (matrix, range) = (&task.matmul.matrix, &task.rows);
    let (run, steps) = (range.len().div_ceil(W), matrix.cols / STEP);
    let (x, stride) = (task.x.start(), matrix.cols.next_multiple_of(STEP));
    for first in range.start..range.start + run {
        let mut rows = [Row::of(matrix, first); W];
        for (stream, row) in rows.iter_mut().enumerate() {
            *row = Row::of(matrix, first + stream * run);
        }
        // SAFETY: steps stay inside the rows, `x` holds `X` padded rows, and the outputs are ours.
        unsafe {
            let mut sums = [[S::Lanes::splat(0.0); X]; W];
            for step in 0..steps {
                for (row, sums) in rows.iter().zip(&mut sums) {
                    row.prefetch::<S>(step + AHEAD, 1);
                    feed(sums, row.step::<S>(step), x.add(step * STEP), stride);
                }
            }
            if stride != matrix.cols {
                for (row, sums) in rows.iter().zip(&mut sums) {
                    feed(sums, row.tail::<S>(matrix.cols), x.add(steps * STEP), stride);
                }
            }
            for (stream, sums) in sums.iter().enumerate() {
                let row = first + stream * run;
                for (index, &lanes) in sums.iter().enumerate() {
                    let sum = S::fold(lanes);
                    if row < range.end {
                        task.write(index, row, &[sum]);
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
