//! The product for many rows. Arithmetic is the limit, so each weight is decoded once for many.
//!
//! Columns are cut into chunks. One chunk of a block of strips is decoded into a *panel* that stays
//! in L2, and streams past each tile of digits in turn.

use std::cell::RefCell;
use std::ops::Range;
use std::slice::Chunks;

use super::Task;
use super::strips::Strips;
use crate::buffer::Aligned;
use crate::simd::integer::{Tile, Unit};

/// The most rows of x that share a panel. This keeps their sums in L2.
const MOST_ROWS: usize = 256;

/// How many strips ahead the weights are prefetched.
const AHEAD: usize = 4;

thread_local! {
    static SCRATCH: RefCell<(Strips, Aligned, Vec<i64>)> = RefCell::default();
}

/// # Safety
/// `T` must be present and have made the digits, and `MXFP4` must tell the matrix's encoding.
#[inline(always)]
pub(super) unsafe fn run<T: Tile, const MXFP4: bool>(task: Task<'_, MXFP4>) {
    let (mut strips, mut panel, mut totals) = SCRATCH.take();
    let (count, steps) = (task.x.rows.len(), task.matmul.matrix.cols.div_ceil(T::Unit::STEP));
    let chunk = steps.div_ceil(steps.div_ceil(T::CHUNK / T::Unit::STEP));
    let tiles = count.div_ceil(T::HEIGHT);
    let together = tiles.div_ceil(tiles.div_ceil(MOST_ROWS.div_ceil(T::HEIGHT)));
    let step_bytes = T::Unit::PARTS * T::Unit::BYTES;
    for first in task.rows.clone().step_by(T::BLOCK) {
        strips.set(&task, first..task.rows.end.min(first + T::BLOCK));
        let padded = strips.len().next_multiple_of(T::ROWS);
        let panel = panel.first(padded * chunk * step_bytes / size_of::<f32>()).as_mut_ptr().cast();
        // An expert has few rows of x, so reading its next block must not wait for the arithmetic.
        let (end, matrix) = (first + T::BLOCK, &task.matmul.matrix);
        let next =
            task.rows.end.min(end)..task.rows.end.min(end + if MXFP4 { T::BLOCK } else { 0 });
        let next = &matrix.bytes[next.start * matrix.row_bytes()..next.end * matrix.row_bytes()];
        let calls = tiles * steps.div_ceil(chunk) * padded / T::ROWS;
        let mut ahead = next.chunks(next.len().div_ceil(calls).max(1).next_multiple_of(64));
        for first_tile in (0..tiles).step_by(together) {
            totals.clear();
            totals.resize(together.min(tiles - first_tile) * padded * T::HEIGHT, 0);
            for start in (0..steps).step_by(chunk) {
                let len = chunk.min(steps - start);
                // SAFETY: the panel holds a chunk of every strip, and each tile of digits has all steps.
                unsafe {
                    decode::<T, MXFP4>(&task, &strips, start..start + len, panel);
                    for (tile, totals) in (first_tile..).zip(totals.chunks_mut(padded * T::HEIGHT))
                    {
                        let at = start * T::SLOTS * step_bytes;
                        let digits =
                            [tile, tile + 1].map(|tile| task.x.tile(tile).wrapping_add(at));
                        multiply::<T>(panel, digits, len * T::Unit::PARTS, totals, &mut ahead);
                    }
                }
            }
            for (tile, totals) in (first_tile..).zip(totals.chunks(padded * T::HEIGHT)) {
                for x_row in tile * T::HEIGHT..count.min((tile + 1) * T::HEIGHT) {
                    // SAFETY: the rows are the task's.
                    unsafe { strips.write(&task, x_row, &totals[x_row % T::HEIGHT..], T::HEIGHT) };
                }
            }
        }
    }
    // What rows of many windows have made larger than usual is not kept.
    if size_of_val(&panel[..]) <= T::BLOCK * T::CHUNK / T::Unit::STEP * step_bytes {
        SCRATCH.set((strips, panel, totals));
    }
}

/// Fills the panel, which lies as `[group of ROWS strips][operand][strip]`.
#[inline(always)]
unsafe fn decode<T: Tile, const MXFP4: bool>(
    task: &Task<'_, MXFP4>,
    strips: &Strips,
    steps: Range<usize>,
    panel: *mut <T::Unit as Unit>::Operand,
) {
    let (matrix, parts) = (&task.matmul.matrix, T::Unit::PARTS);
    let (whole, ahead) = (steps.end.min(matrix.cols / T::Unit::STEP), AHEAD * matrix.row_bytes());
    for index in 0..strips.len().next_multiple_of(T::ROWS) {
        let strip = strips.get(task, index);
        // SAFETY: the steps are in the row or in its padded copy, and the panel holds them.
        unsafe {
            let mut to =
                panel.add(index / T::ROWS * T::ROWS * steps.len() * parts + index % T::ROWS);
            for step in steps.start..whole {
                strip.prefetch::<T::Unit>(step, ahead);
                // All are decoded before any is stored, so that they can share their work.
                let mut operands = [strip.operand::<T::Unit>(step, 0); 4];
                for (part, operand) in operands.iter_mut().enumerate().take(parts) {
                    *operand = strip.operand::<T::Unit>(step, part);
                }
                for operand in operands.into_iter().take(parts) {
                    to.write(operand);
                    to = to.wrapping_add(T::ROWS);
                }
            }
            if whole < steps.end {
                let mut padded = [0; 128];
                let tail = strip.tail::<T::Unit>(matrix.cols, &mut padded);
                for part in 0..parts {
                    to.add(part * T::ROWS).write(tail.operand::<T::Unit>(0, part));
                }
            }
        }
    }
}

/// The whole panel times one tile. The next tile, and the weights `ahead`, are fetched a little at a
/// time behind the arithmetic.
#[inline(always)]
unsafe fn multiply<T: Tile>(
    panel: *mut <T::Unit as Unit>::Operand,
    [digits, next]: [*const u8; 2],
    operands: usize,
    totals: &mut [i64],
    ahead: &mut Chunks<'_, u8>,
) {
    const MOST_LINES: usize = 16;
    let groups = totals.chunks_exact_mut(T::ROWS * T::HEIGHT);
    let lines = (operands * T::SLOTS * T::Unit::BYTES).div_ceil(64 * groups.len()).min(MOST_LINES);
    for (group, totals) in groups.enumerate() {
        // SAFETY: the caller's promise, and a prefetch takes any address.
        unsafe {
            for line in group * lines..(group + 1) * lines {
                T::Unit::prefetch(next.wrapping_add(64 * line));
            }
            T::add(
                panel.add(group * T::ROWS * operands).cast(),
                digits,
                operands,
                totals,
                ahead.next().unwrap_or_default(),
            );
        }
    }
}
