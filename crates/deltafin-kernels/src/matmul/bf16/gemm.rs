//! The matmul for many rows. Arithmetic is the limit, so each weight is decoded once per block.
//!
//! Columns are cut into chunks. A few weight rows of one chunk are decoded into a *panel* that stays
//! in L1, and tiles of activations stream past it from L2. The lanes of each output rest in memory
//! between chunks, so the sums are those of the one-row kernel.
//!
//! Lanes never mix before the end, so a processor with narrow registers takes one *part* of the 16
//! at a time and keeps a full tile. Panels and tiles both lie as `[part][depth][row][register]`,
//! and the packed activations as `[chunk][tile]`.

use std::cell::RefCell;
use std::ops::Range;

use super::row::Row;
use super::{STEP, Task};
use crate::buffer::Aligned;
use crate::math::LANES;
use crate::simd::{Simd, Vector, register};

/// Rows of activations in a tile.
pub(super) const HEIGHT: usize = 3;

/// The most weight rows in a block.
const BLOCK_ROWS: usize = 48;

/// Outputs in a block. This keeps their resting lanes and a chunk of activations inside L2.
const BLOCK: usize = BLOCK_ROWS * 96;

/// Steps in a chunk.
const CHUNK: usize = 16;

/// Floats in the largest panel.
const PANEL: usize = 8 * CHUNK * STEP;

thread_local! {
    static SCRATCH: RefCell<Aligned> = RefCell::default();
}

/// The steps of each chunk of a row.
#[inline(always)]
pub(super) fn chunks(cols: usize) -> impl Iterator<Item = Range<usize>> {
    let steps = cols.div_ceil(STEP);
    (0..steps).step_by(CHUNK).map(move |start| start..steps.min(start + CHUNK))
}

/// Where the tile that starts at row `top` lies among `rows` packed rows, in floats.
#[inline(always)]
pub(super) fn tile_offset(rows: usize, chunk: &Range<usize>, top: usize) -> usize {
    (chunk.start * rows.next_multiple_of(HEIGHT) + top * chunk.len()) * STEP
}

/// # Safety
/// `S` must be present and have packed the activations, and the matrix must be BF16.
#[inline(always)]
pub(super) unsafe fn run<S: Simd>(task: &Task<'_>) {
    let range = &task.rows;
    let mut scratch = SCRATCH.take();
    let (panel, lanes) = scratch.first(PANEL + BLOCK * LANES).split_at_mut(PANEL);
    let (panel, lanes) = (panel.as_mut_ptr(), lanes.as_mut_ptr());
    // Short rows of activations stay in L2 whole, so a block can take more of them and decode less
    // often. Long ones come from further away, and more weight rows must share the trip.
    let w_rows =
        if task.matmul.matrix.cols <= 2 * CHUNK * STEP { BLOCK_ROWS / 2 } else { BLOCK_ROWS };
    let rows = task.x.rows;
    let x_rows = rows.div_ceil(rows.div_ceil(BLOCK / w_rows)).next_multiple_of(HEIGHT);
    for first in range.clone().step_by(w_rows) {
        let w = first..range.end.min(first + w_rows);
        for top in (0..rows).step_by(x_rows) {
            let x = top..rows.min(top + x_rows);
            let next = if x.end < rows { w.start } else { w.end };
            let block = Block { task, w: w.clone(), x, next, panel, lanes };
            // SAFETY: the caller's promise; the scratch holds a panel, and the lanes of a block.
            unsafe { if S::REGISTERS == 32 { block.run::<S, 8>() } else { block.run::<S, 4>() } }
        }
    }
    SCRATCH.set(scratch);
}

/// The outputs of weight rows `w` for activation rows `x`.
struct Block<'a> {
    task: &'a Task<'a>,
    w: Range<usize>,
    x: Range<usize>,
    /// The first weight row of the block after this one.
    next: usize,
    panel: *mut f32,
    lanes: *mut f32,
}

impl Block<'_> {
    /// Works in panels of `W` rows, a multiple of four.
    #[inline(always)]
    unsafe fn run<S: Simd, const W: usize>(self) {
        let Self { task, w, x, next, panel, lanes } = self;
        let (matrix, width) = (task.matmul.matrix, S::Register::WIDTH);
        // The next panel's weights are fetched a few rows at a time, behind the arithmetic.
        let fetch_rows = W.div_ceil(x.len().div_ceil(HEIGHT));
        for chunk in chunks(matrix.cols) {
            let (depth, fresh, last) =
                (2 * chunk.len(), chunk.start == 0, chunk.end * STEP >= matrix.cols);
            let mut resting = lanes;
            for first in w.clone().step_by(W) {
                let (mut ahead, ahead_step) = match (first + W < w.end, last) {
                    (true, _) => (first + W..first + 2 * W, chunk.start),
                    (false, false) => (w.start..w.start + W, chunk.end),
                    (false, true) => (next..next + W, 0),
                };
                // SAFETY: offsets follow the layouts in the module's description, inside what `run`
                // and `Floats` allocated.
                unsafe {
                    for row in 0..W {
                        let weights = Row::of(&matrix, first + row);
                        decode::<S, W>(weights, matrix.cols, &chunk, panel.add(row * width));
                    }
                    for top in x.clone().step_by(HEIGHT) {
                        for row in ahead.by_ref().take(fetch_rows) {
                            Row::of(&matrix, row).prefetch::<S>(ahead_step, CHUNK + 1);
                        }
                        let packed = task.x.start().add(tile_offset(task.x.rows, &chunk, top));
                        let live = HEIGHT.min(x.end - top);
                        for part in 0..LANES / width {
                            let offset = part * depth * width;
                            let operands = (panel.add(offset * W), packed.add(offset * HEIGHT));
                            let sums = resting.add(part * width);
                            match live {
                                1 => tile::<S::Register, W, 1>(operands, depth, sums, fresh),
                                2 => tile::<S::Register, W, 2>(operands, depth, sums, fresh),
                                _ => tile::<S::Register, W, HEIGHT>(operands, depth, sums, fresh),
                            }
                        }
                        if last {
                            for index in 0..live {
                                let mut sums = [0.0; W];
                                for (four, sums) in sums.as_chunks_mut().0.iter_mut().enumerate() {
                                    *sums =
                                        S::fold_four(resting.add((index * W + 4 * four) * LANES));
                                }
                                match w.end - first {
                                    few if few < W => task.write(top + index, first, &sums[..few]),
                                    _ => task.write(top + index, first, &sums),
                                }
                            }
                        }
                        if !(fresh && last) {
                            resting = resting.add(W * HEIGHT * LANES);
                        }
                    }
                }
            }
        }
    }
}

/// Writes one row's chunk into a panel of `W` rows.
#[inline(always)]
unsafe fn decode<S: Simd, const W: usize>(
    row: Row,
    cols: usize,
    chunk: &Range<usize>,
    panel: *mut f32,
) {
    let whole = chunk.end.min(cols / STEP);
    // SAFETY: the steps are in the row, and the panel holds a chunk.
    unsafe {
        for step in chunk.start..whole {
            place::<S, W>(row.step::<S>(step), step - chunk.start, chunk.len(), panel);
        }
        if whole < chunk.end {
            place::<S, W>(row.tail::<S>(cols), whole - chunk.start, chunk.len(), panel);
        }
    }
}

#[inline(always)]
unsafe fn place<S: Simd, const W: usize>(
    halves: [S::Lanes; 2],
    step: usize,
    steps: usize,
    panel: *mut f32,
) {
    let width = S::Register::WIDTH;
    for (half, lanes) in halves.iter().enumerate() {
        for part in 0..LANES / width {
            // SAFETY: `decode` passes a step of its chunk.
            unsafe {
                register::<S>(lanes, part)
                    .store(panel.add((2 * (part * steps + step) + half) * W * width))
            };
        }
    }
}

/// Feeds one part of the lanes of `W` by `LIVE` outputs from a panel and a tile.
#[inline(always)]
unsafe fn tile<V: Vector, const W: usize, const LIVE: usize>(
    (panel, x): (*mut f32, *const f32),
    depth: usize,
    resting: *mut f32,
    fresh: bool,
) {
    // SAFETY: the operands are `depth` deep, and `resting` holds the lanes of a whole tile.
    unsafe {
        let mut sums = [[V::splat(0.0); W]; LIVE];
        if !fresh {
            for (index, sum) in sums.as_flattened_mut().iter_mut().enumerate() {
                *sum = V::load(resting.add(index * LANES));
            }
        }
        for level in 0..depth {
            let values = <[V; LIVE]>::load(x.add(level * HEIGHT * V::WIDTH));
            for row in 0..W {
                let weight = V::load(panel.add((level * W + row) * V::WIDTH));
                for (sums, value) in sums.iter_mut().zip(values) {
                    sums[row] = weight.fma(value, sums[row]);
                }
            }
        }
        for (index, sum) in sums.as_flattened().iter().enumerate() {
            sum.store(resting.add(index * LANES));
        }
    }
}
