//! Activations, rearranged once so that the kernels read them front to back.

use super::format::{Order, STEP};
use super::{Product, direct, tiled};
use crate::buffer::{Aligned, Scattered};
use crate::math::LANES;
use crate::pool::Pool;
use crate::simd::{Isa, Kernel, Simd, Vector};

/// Rows of activations in the lane order of one encoding, padded with zeros to whole steps.
///
/// A few rows lie as `[row][step][2][lane]`, and more in the tiles that [`tiled`] describes.
pub(crate) struct Packed {
    pub(super) values: Aligned,
    pub(super) rows: usize,
    pub(super) cols: usize,
    pub(super) order: Order,
}

impl Packed {
    /// Packs `rows`, which are all of one width.
    pub(crate) fn new(isa: Isa, pool: &Pool, rows: &[&[f32]], order: Order) -> Self {
        let cols = rows[0].len();
        assert!(rows.iter().all(|row| row.len() == cols));
        let padded = cols.next_multiple_of(STEP);
        let values = if rows.len() <= direct::MAX_ROWS {
            let mut values = Aligned::zeros(rows.len() * padded);
            isa.vectorise(
                #[inline(always)]
                || {
                    for (row, out) in rows.iter().zip(values.chunks_mut(padded)) {
                        for (step, out) in out.chunks_mut(STEP).enumerate() {
                            out.copy_from_slice(arrange(row, step, order).as_flattened());
                        }
                    }
                },
            );
            values
        } else {
            let total = rows.len().next_multiple_of(tiled::ROW_GROUP);
            let mut values = Aligned::zeros(total * padded);
            let out = Scattered::new(&mut values);
            pool.run(total / tiled::ROW_GROUP, &|group| {
                isa.run(PackGroup { rows, first: group * tiled::ROW_GROUP, order, out });
            });
            values
        };
        Self { values, rows: rows.len(), cols, order }
    }
}

impl Product<'_> {
    pub(super) fn is_tiled(&self) -> bool {
        self.x.rows > direct::MAX_ROWS
    }
}

#[inline(always)]
fn arrange(row: &[f32], step: usize, order: Order) -> [[f32; LANES]; 2] {
    let rest = &row[step * STEP..];
    let columns = rest.first_chunk::<STEP>().copied().unwrap_or_else(|| {
        let mut padded = [0.0; STEP];
        padded[..rest.len()].copy_from_slice(rest);
        padded
    });
    let mut out = [[0.0; LANES]; 2];
    for lane in 0..LANES {
        (out[0][lane], out[1][lane]) = match order {
            Order::Halves => (columns[lane], columns[lane + LANES]),
            Order::Pairs => (columns[2 * lane], columns[2 * lane + 1]),
        };
    }
    out
}

struct PackGroup<'a> {
    rows: &'a [&'a [f32]],
    first: usize,
    order: Order,
    out: Scattered<'a>,
}

impl Kernel for PackGroup<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        let (height, width) = (tiled::height::<S>(), S::Register::WIDTH);
        let total = self.rows.len().next_multiple_of(tiled::ROW_GROUP);
        for chunk in tiled::chunks::<S>(self.rows[0].len()) {
            let floats = chunk.len() * STEP;
            let start = chunk.start * STEP * total + self.first * floats;
            // SAFETY: within a chunk, each group of rows has a range of its own.
            let out = unsafe { self.out.part(start, tiled::ROW_GROUP * floats) };
            let rows = self.rows[self.first..].iter().take(tiled::ROW_GROUP);
            for (index, row) in rows.enumerate() {
                let tile = &mut out[index / height * height * floats..];
                for step in 0..chunk.len() {
                    let halves = arrange(row, chunk.start + step, self.order);
                    for (half, lanes) in halves.iter().enumerate() {
                        for (part, register) in lanes.chunks_exact(width).enumerate() {
                            let depth = part * 2 * chunk.len() + 2 * step + half;
                            tile[(depth * height + index % height) * width..][..width]
                                .copy_from_slice(register);
                        }
                    }
                }
            }
        }
    }
}
