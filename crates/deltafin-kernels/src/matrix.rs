//! Weight matrices, borrowed in the form in which they are stored.

use std::ops::Range;

use candle_core::{Result, bail};

use crate::gpu::Place;
use crate::op::ensure;

/// A row-major `[rows, cols]` matrix, applied as `W·x`. Its bytes need no alignment.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    pub(crate) bytes: &'a [u8],
    pub(crate) encoding: Encoding<'a>,
    /// Where it is on a GPU. Its bytes and scales are then empty.
    pub(crate) place: Option<&'a Place>,
}

#[derive(Clone, Copy)]
pub(crate) enum Encoding<'a> {
    Bf16,
    /// A scale for each row, applied to the finished sum.
    Int8(&'a [f32]),
    /// An exponent byte for each 32 columns of a row.
    Mxfp4(&'a [u8]),
}

/// An [`Encoding`] without its scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Bf16,
    Int8,
    Mxfp4,
}

impl<'a> Matrix<'a> {
    /// A row-int8 or MXFP4 matrix has fewer columns than this, so that a GPU's 32-bit sums hold.
    pub const MOST_COLUMNS: usize = 1 << 17;

    /// Little-endian BF16 values.
    pub fn bf16(bytes: &'a [u8], cols: usize) -> Result<Self> {
        Self::new(bytes, cols, cols * 2, Encoding::Bf16)
    }

    /// Signed bytes, each standing for itself times the scale of its row.
    pub fn int8(bytes: &'a [u8], scales: &'a [f32], cols: usize) -> Result<Self> {
        ensure!(bytes.len() == scales.len() * cols);
        Self::new(bytes, cols, cols, Encoding::Int8(scales))
    }

    /// E2M1 codes, low nibble first, with an E8M0 scale for each 32.
    pub fn mxfp4(packed: &'a [u8], scales: &'a [u8], cols: usize) -> Result<Self> {
        ensure!(cols.is_multiple_of(32) && packed.len() == scales.len() * 16);
        Self::new(packed, cols, cols / 2, Encoding::Mxfp4(scales))
    }

    fn new(bytes: &'a [u8], cols: usize, row_bytes: usize, encoding: Encoding<'a>) -> Result<Self> {
        ensure!(!bytes.is_empty() && bytes.len().is_multiple_of(row_bytes));
        if cols >= Self::MOST_COLUMNS && !matches!(encoding, Encoding::Bf16) {
            bail!(
                "a quantised matrix has fewer than {} columns, not {cols}; use BF16",
                Self::MOST_COLUMNS
            );
        }
        Ok(Self { rows: bytes.len() / row_bytes, cols, bytes, encoding, place: None })
    }

    /// How many outputs it has.
    pub fn rows(&self) -> usize {
        self.rows
    }

    pub(crate) fn format(&self) -> Format {
        match self.encoding {
            Encoding::Bf16 => Format::Bf16,
            Encoding::Int8(_) => Format::Int8,
            Encoding::Mxfp4(_) => Format::Mxfp4,
        }
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.bytes.len() / self.rows
    }

    /// The matrix of some of these rows.
    pub(crate) fn narrow(&self, rows: Range<usize>) -> Self {
        let scaled = |each: usize| rows.start * each..rows.end * each;
        let encoding = match self.encoding {
            Encoding::Bf16 => Encoding::Bf16,
            Encoding::Int8(scales) => Encoding::Int8(&scales[scaled(1)]),
            Encoding::Mxfp4(scales) => Encoding::Mxfp4(&scales[scaled(self.cols / 32)]),
        };
        let bytes = &self.bytes[scaled(self.row_bytes())];
        Self { rows: rows.len(), cols: self.cols, bytes, encoding, place: None }
    }

    /// What the finished sum of a row is multiplied by.
    #[inline(always)]
    pub(crate) fn row_scale(&self, row: usize) -> f32 {
        match self.encoding {
            Encoding::Int8(scales) => scales[row],
            Encoding::Bf16 | Encoding::Mxfp4(_) => 1.0,
        }
    }
}
