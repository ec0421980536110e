//! Activations as integers, cut into the digits that the processor multiplies.

use std::mem::MaybeUninit;

use super::NOT_FINITE;
use crate::pool::Pool;
use crate::simd::Isa;
use crate::simd::integer::{IntegerKernel, Tile, Unit};

/// The most rows that [`few`](super::few) takes.
const FEW_ROWS: usize = 4;

/// A row of still smaller values is rounded as if it reached this, which keeps every scale a normal float.
const LEAST_EXPONENT: u32 = 32;

/// Rows of activations, padded with zeros to whole steps and tiles.
///
/// A few rows lie as `[row][operand][digit]`, and more as a [`Tile`] wants them.
pub(crate) struct Digits {
    lines: Box<[MaybeUninit<Line>]>,
    tile_bytes: usize,
    pub(super) rows: Vec<Row>,
}

#[repr(C, align(64))]
struct Line([u8; 64]);

#[derive(Clone, Copy, Default)]
pub(super) struct Row {
    /// The biased exponent of its largest magnitude.
    pub(super) exponent: u32,
    /// What the bias of the weights adds to each sum.
    pub(super) excess: i64,
}

impl Digits {
    /// The digits of each set of rows, as one parallel job. All rows of a set have one width.
    pub(crate) fn of_each(isa: Isa, pool: &Pool, sets: &[&[&[f32]]], mxfp4: bool) -> Vec<Self> {
        let sizes: Vec<_> =
            sets.iter().map(|rows| isa.run_integers(Sizes(rows.len(), rows[0].len()))).collect();
        let empty = |(rows, &(height, tile_bytes)): (&&[&[f32]], &(usize, usize))| Self {
            lines: Box::new_uninit_slice(rows.len().div_ceil(height) * tile_bytes / 64),
            tile_bytes,
            rows: vec![Row::default(); rows.len()],
        };
        let mut all: Vec<_> = sets.iter().zip(&sizes).map(empty).collect();
        let tiles =
            all.iter_mut().zip(sets).zip(sizes).flat_map(|((digits, values), (height, bytes))| {
                assert!(values.iter().all(|row| row.len() == values[0].len()));
                let is_tiled = digits.is_tiled();
                let rows = values.chunks(height).zip(digits.rows.chunks_mut(height));
                rows.zip(digits.lines.chunks_mut(bytes / 64))
                    .map(move |((values, rows), out)| Fill { values, rows, out, is_tiled, mxfp4 })
            });
        pool.each(tiles, |fill| isa.run_integers(fill));
        all
    }

    pub(crate) fn is_tiled(&self) -> bool {
        self.rows.len() > FEW_ROWS
    }

    /// Of a few rows, each is a tile.
    #[inline(always)]
    pub(super) fn tile(&self, index: usize) -> *const u8 {
        self.lines.as_ptr().cast::<u8>().wrapping_add(index * self.tile_bytes)
    }
}

/// The rows and the bytes of a tile, for this many rows and columns.
struct Sizes(usize, usize);

impl IntegerKernel for Sizes {
    type Output = (usize, usize);

    #[inline(always)]
    unsafe fn run<T: Tile>(self) -> (usize, usize) {
        let (height, slots) =
            if self.0 > FEW_ROWS { (T::HEIGHT, T::SLOTS) } else { (1, T::Unit::DIGITS) };
        let operands = self.1.div_ceil(T::Unit::STEP) * T::Unit::PARTS;
        (height, (operands * slots * T::Unit::BYTES).next_multiple_of(64))
    }
}

/// Writes one tile.
struct Fill<'a> {
    values: &'a [&'a [f32]],
    rows: &'a mut [Row],
    out: &'a mut [MaybeUninit<Line>],
    is_tiled: bool,
    mxfp4: bool,
}

impl IntegerKernel for Fill<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<T: Tile>(self) {
        let Self { values, rows, out, is_tiled, mxfp4 } = self;
        let (len, out) = (size_of_val(out), out.as_mut_ptr().cast::<u8>());
        // SAFETY: `out` is as long as `Sizes` says, which holds every slot of every operand.
        unsafe {
            out.write_bytes(0, len);
            for (index, (values, row)) in values.iter().zip(rows).enumerate() {
                *row = match (is_tiled, mxfp4) {
                    (false, false) => write_row::<T, false, false>(values, index, out),
                    (false, true) => write_row::<T, false, true>(values, index, out),
                    (true, false) => write_row::<T, true, false>(values, index, out),
                    (true, true) => write_row::<T, true, true>(values, index, out),
                };
            }
        }
    }
}

/// # Safety
/// `out` must be a tile of zeros that is as wide as `values`, and has a row `index`.
#[inline(always)]
unsafe fn write_row<T: Tile, const TILED: bool, const MXFP4: bool>(
    values: &[f32],
    index: usize,
    out: *mut u8,
) -> Row {
    // Adding 1.5·2²³ rounds to an integer and leaves it in the low bits.
    const ROUND: f32 = 12_582_912.0;
    let (digits, parts, bytes) = (T::Unit::DIGITS, T::Unit::PARTS, T::Unit::BYTES);
    let (height, slots, side) = if TILED { (T::HEIGHT, T::SLOTS, T::SIDE) } else { (1, digits, 1) };
    let largest = values.iter().fold(0, |most, value| most.max(value.to_bits() << 1));
    let exponent = (largest >> 24).max(LEAST_EXPONENT);
    if exponent == NOT_FINITE {
        return Row { exponent, excess: 0 };
    }
    let (factor, each, mut sum) = (super::power_of_two(275 - exponent), T::Unit::STEP / parts, 0);
    for (step, values) in values.chunks(T::Unit::STEP).enumerate() {
        let mut integers = [0i32; 128];
        for (integer, value) in integers.iter_mut().zip(values) {
            *integer = (value * factor + ROUND).to_bits().wrapping_sub(ROUND.to_bits()) as i32;
        }
        sum += i64::from(integers[..T::Unit::STEP].iter().sum::<i32>());
        for (part, digit) in (0..parts * digits).map(|n| (n / digits, n % digits)) {
            let mut operand = [0u8; 64];
            for at in 0..each {
                let integer = integers[if MXFP4 { at * parts + part } else { part * each + at }];
                // Digits are signed, so each rounds the next to the nearest.
                if digits == 3 {
                    operand[at] = ((integer + 0x80_8080) >> (8 * digit)) as u8 ^ 0x80;
                } else {
                    let word =
                        if digit == 0 { integer << 20 >> 20 } else { (integer + 2048) >> 12 };
                    operand.as_chunks_mut().0[at] = (word as i16).to_ne_bytes();
                }
            }
            let slot = digit * height + index;
            let start = ((step * parts + part) * slots + slot - slot % side) * bytes;
            for (number, piece) in operand[..bytes].chunks_exact(bytes / side).enumerate() {
                let at = start + number * bytes + slot % side * piece.len();
                // SAFETY: the caller's promise.
                unsafe { out.add(at).copy_from_nonoverlapping(piece.as_ptr(), piece.len()) };
            }
        }
    }
    Row { exponent, excess: sum * T::Unit::BIASES[usize::from(MXFP4)] }
}
