//! The product for a few rows. Memory is the limit, so weights go straight into registers.

use std::array::from_fn;

use super::Task;
use super::strips::{Strip, Strips};
use crate::simd::integer::{MOST_COLUMNS, Unit, total_of};

/// How far ahead each stream of weights is prefetched, in bytes.
const AHEAD: usize = 4096;

/// The weight rows that are taken at once. Their shifts and sums stay in L2.
const BLOCK: usize = 512;

/// # Safety
/// `U` must be present and have made the digits, and `MXFP4` must tell the matrix's encoding.
#[inline(always)]
pub(super) unsafe fn run<U: Unit, const MXFP4: bool>(task: Task<'_, MXFP4>) {
    let (mut strips, mut totals, count) = (Strips::default(), Vec::new(), task.x.rows.len());
    for first in task.rows.clone().step_by(BLOCK) {
        strips.set(&task, first..task.rows.end.min(first + BLOCK));
        totals.resize(strips.len() * count, 0);
        // SAFETY: the caller's promise, and the rows are the task's.
        unsafe {
            // Decoding MXFP4, or a second row, leaves 16 registers no room for four streams.
            match U::REGISTERS == 32 || count == 1 && !MXFP4 {
                true => streams::<U, MXFP4, 4>(&task, &strips, &mut totals),
                false => streams::<U, MXFP4, 2>(&task, &strips, &mut totals),
            }
            for x_row in 0..count {
                strips.write(&task, x_row, &totals[x_row..], count);
            }
        }
    }
}

/// Cuts the strips into `W` runs and walks them side by side. Each run is one long sequential read,
/// however short a row is.
#[inline(always)]
unsafe fn streams<U: Unit, const MXFP4: bool, const W: usize>(
    task: &Task<'_, MXFP4>,
    strips: &Strips,
    totals: &mut [i64],
) {
    let (run, count) = (strips.len().div_ceil(W), task.x.rows.len());
    for first in 0..run {
        let indices: [_; W] = from_fn(|stream| (first + stream * run).min(strips.len() - 1));
        let weights = indices.map(|index| strips.get(task, index));
        for x_row in (0..count).step_by(2) {
            let mut keep = |stream: usize, sums: &[i64]| {
                totals[indices[stream] * count + x_row..][..sums.len()].copy_from_slice(sums);
            };
            // SAFETY: the caller's promise, and x has these rows.
            unsafe {
                if x_row + 1 == count {
                    let sums = dots::<U, MXFP4, W, 1>(task, weights, x_row);
                    sums.iter().enumerate().for_each(|(stream, sums)| keep(stream, sums));
                } else {
                    let sums = dots::<U, MXFP4, W, 2>(task, weights, x_row);
                    sums.iter().enumerate().for_each(|(stream, sums)| keep(stream, sums));
                }
            }
        }
    }
}

/// Each strip times the `X` rows from `x_row` on.
#[inline(always)]
unsafe fn dots<U: Unit, const MXFP4: bool, const W: usize, const X: usize>(
    task: &Task<'_, MXFP4>,
    mut weights: [Strip<MXFP4>; W],
    x_row: usize,
) -> [[i64; X]; W] {
    let (cols, mut totals, mut padded) = (task.matmul.matrix.cols, [[0; X]; W], None);
    let mut x: [_; X] = from_fn(|index| task.x.tile(x_row + index).cast::<U::Operand>());
    let (whole, mut start) = (cols / U::STEP, 0);
    while start * U::STEP < cols {
        let mut steps = start..whole.min(start + MOST_COLUMNS / U::STEP);
        start = steps.end.max(start + 1);
        // SAFETY: the steps stay inside the rows or their padded copies, and x has whole steps.
        unsafe {
            if steps.is_empty() {
                for (strip, padded) in weights.iter_mut().zip(padded.insert([[0; 128]; W])) {
                    *strip = strip.tail::<U>(cols, padded);
                }
                (x, steps) = (x.map(|x| x.add(whole * U::PARTS * U::DIGITS)), 0..1);
            }
            let mut sums = [[[U::zero(); 3]; X]; W];
            for step in steps {
                for (strip, sums) in weights.iter().zip(&mut sums) {
                    strip.prefetch::<U>(step, AHEAD);
                    for part in 0..U::PARTS {
                        let operand = strip.operand::<U>(step, part);
                        for (x, sums) in x.iter().zip(&mut *sums) {
                            for (digit, sum) in sums.iter_mut().enumerate().take(U::DIGITS) {
                                let at = (step * U::PARTS + part) * U::DIGITS + digit;
                                *sum = U::dot(*sum, operand, x.add(at).read_unaligned());
                            }
                        }
                    }
                }
            }
            for (total, &sums) in totals.as_flattened_mut().iter_mut().zip(sums.as_flattened()) {
                *total += total_of::<U>(sums);
            }
        }
    }
    totals
}
