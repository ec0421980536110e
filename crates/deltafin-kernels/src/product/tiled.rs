//! The product for many rows. Arithmetic is the limit, so each weight is decoded once per block.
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

use super::Product;
use super::format::{Format, Row, STEP};
use crate::buffer::Aligned;
use crate::math::LANES;
use crate::simd::{Simd, Vector};

/// A multiple of every tile's height and of every panel's.
pub(super) const ROW_GROUP: usize = 12;

/// Weight rows in a task. With [`BLOCK`], this keeps the resting lanes and a chunk of the
/// activations inside L2.
pub(super) const TASK_ROWS: usize = 4 * ROW_GROUP;

/// Rows of activations that share one decoding of the weights.
const BLOCK: usize = 8 * ROW_GROUP;

/// Steps in a chunk.
const CHUNK: usize = 16;

thread_local! {
    static SCRATCH: RefCell<Aligned> = RefCell::default();
}

/// Rows of activations in a tile.
#[inline(always)]
pub(super) fn height<S: Simd>() -> usize {
    if S::REGISTERS == 32 { 4 } else { 3 }
}

/// The steps of each chunk of a row.
#[inline(always)]
pub(super) fn chunks<S: Simd>(cols: usize) -> impl Iterator<Item = Range<usize>> {
    let steps = cols.div_ceil(STEP);
    (0..steps).step_by(CHUNK).map(move |start| start..steps.min(start + CHUNK))
}

/// Computes the outputs of the weight rows `range`, at most [`TASK_ROWS`] of them.
///
/// # Safety
/// `S` must be present and have packed the activations, `F` must be the matrix's format, and no
/// other task may have these rows.
#[inline(always)]
pub(super) unsafe fn run<S: Simd, F: Format>(product: &Product<'_>, range: Range<usize>) {
    const PANEL: usize = ROW_GROUP * CHUNK * STEP;
    assert!(range.len() <= TASK_ROWS);
    let mut scratch = SCRATCH.take();
    let (panel, lanes) = scratch.first(PANEL + TASK_ROWS * BLOCK * LANES).split_at_mut(PANEL);
    let (panel, lanes) = (panel.as_mut_ptr(), lanes.as_mut_ptr());
    let rows = product.x.rows;
    let even = rows.div_ceil(rows.div_ceil(BLOCK)).next_multiple_of(ROW_GROUP);
    for start in (0..rows).step_by(even) {
        let x = start..rows.min(start + even);
        // SAFETY: the caller's promise; the scratch holds a panel, and the lanes of a block.
        unsafe {
            match height::<S>() {
                4 => block::<S, F, 6, 4>(product, range.clone(), x, panel, lanes),
                _ => block::<S, F, 4, 3>(product, range.clone(), x, panel, lanes),
            }
        }
    }
    SCRATCH.set(scratch);
}

/// The outputs of weight rows `w` for activation rows `x`, in tiles of `W` by `X`.
#[inline(always)]
unsafe fn block<S: Simd, F: Format, const W: usize, const X: usize>(
    product: &Product<'_>,
    w: Range<usize>,
    x: Range<usize>,
    panel: *mut f32,
    lanes: *mut f32,
) {
    let (matrix, width) = (&product.matrix, S::Register::WIDTH);
    let total = product.x.rows.next_multiple_of(ROW_GROUP);
    // SAFETY: offsets follow the layouts in the module's description, inside what `run` sized.
    unsafe {
        for chunk in chunks::<S>(matrix.cols) {
            let (depth, floats) = (2 * chunk.len(), chunk.len() * STEP);
            let packed = product.x.values.as_ptr().add(chunk.start * STEP * total);
            let mut resting = lanes;
            for first in w.clone().step_by(W) {
                // The panel after this one: the next rows, or the first rows' next chunk.
                let next =
                    if first + W < w.end { (first + W, chunk.start) } else { (w.start, chunk.end) };
                for row in 0..W {
                    let ahead = Row::of::<F>(matrix, next.0 + row);
                    for line in 0..=CHUNK * F::BYTES / 64 {
                        S::prefetch(ahead.bytes.wrapping_add(next.1 * F::BYTES + line * 64));
                    }
                    let weights = Row::of::<F>(matrix, first + row);
                    decode::<S, F, W>(weights, matrix.cols, &chunk, panel.add(row * width));
                }
                for top in x.clone().step_by(X) {
                    for part in 0..LANES / width {
                        let offset = part * depth * width;
                        let operands =
                            (panel.add(offset * W), packed.add(top * floats + offset * X));
                        let (sums, fresh) = (resting.add(part * width), chunk.start == 0);
                        match x.end - top {
                            1 => tile::<S::Register, W, X, 1>(operands, depth, sums, fresh),
                            2 => tile::<S::Register, W, X, 2>(operands, depth, sums, fresh),
                            3 => tile::<S::Register, W, X, 3>(operands, depth, sums, fresh),
                            _ => tile::<S::Register, W, X, X>(operands, depth, sums, fresh),
                        }
                    }
                    if chunk.end * STEP >= matrix.cols {
                        for index in 0..X.min(x.end - top) {
                            for row in 0..W.min(w.end - first) {
                                let sums = S::Lanes::load(resting.add((index * W + row) * LANES));
                                product.write(top + index, first + row, S::fold(sums));
                            }
                        }
                    }
                    resting = resting.add(W * X * LANES);
                }
            }
        }
    }
}

/// Writes one row's chunk into a panel of `W` rows.
#[inline(always)]
unsafe fn decode<S: Simd, F: Format, const W: usize>(
    row: Row,
    cols: usize,
    chunk: &Range<usize>,
    panel: *mut f32,
) {
    let (width, depth) = (S::Register::WIDTH, 2 * chunk.len());
    for (index, step) in chunk.clone().enumerate() {
        // SAFETY: the step is in the row, `Lanes` is 16 floats in order, and the panel holds a chunk.
        unsafe {
            let halves =
                if step < cols / STEP { row.step::<S, F>(step) } else { row.tail::<S, F>(cols) };
            for (half, lanes) in halves.iter().enumerate() {
                for part in 0..LANES / width {
                    let register =
                        S::Register::load((&raw const *lanes).cast::<f32>().add(part * width));
                    register.store(panel.add((part * depth + 2 * index + half) * W * width));
                }
            }
        }
    }
}

/// Feeds one part of the lanes of `W` by `LIVE` outputs from a panel and a tile of height `X`.
#[inline(always)]
unsafe fn tile<V: Vector, const W: usize, const X: usize, const LIVE: usize>(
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
            let values = <[V; LIVE]>::load(x.add(level * X * V::WIDTH));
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
