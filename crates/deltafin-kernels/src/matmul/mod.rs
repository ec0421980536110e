//! `W·x` for BF16, row-int8 and MXFP4 weights. No matrix is ever expanded whole.
//!
//! [`exact`] sums integers, for row-int8 and MXFP4, and [`bf16`] sums floats.

mod bf16;
mod exact;
mod heads;

use std::ops::Range;

use candle_core::{Result, Tensor};

use self::bf16::Floats;
use self::exact::Digits;
use crate::Backend;
use crate::buffer::Scattered;
use crate::matrix::{Format, Matrix};
use crate::op::{self, Rows, ensure};

/// The smallest task, in bytes of weights.
const MIN_TASK_BYTES: usize = 64 << 10;

/// Rows of activations, in the form that matrices of one encoding multiply.
pub(crate) struct Packed {
    rows: usize,
    cols: usize,
    format: Format,
    values: Values,
}

enum Values {
    Floats(Floats),
    Digits(Digits),
}

/// One matrix times some rows. Output `(row of x, row of W)` is `out[row of x · stride + offset + row of W]`.
pub(crate) struct Matmul<'a> {
    matrix: Matrix<'a>,
    x: &'a Packed,
    out: Scattered<'a>,
    stride: usize,
    offset: usize,
}

impl<'a> Matmul<'a> {
    /// Fills all of `out`, which is `[rows of x, rows of the matrix]`.
    pub(crate) fn new(matrix: Matrix<'a>, x: &'a Packed, out: &'a mut [f32]) -> Self {
        Self { matrix, x, out: Scattered::new(out), stride: matrix.rows, offset: 0 }
    }

    /// The outputs of these weight rows for one row of x.
    ///
    /// # Safety
    /// The calling task must be the only one with these weight rows.
    #[inline(always)]
    unsafe fn outputs(&self, x_row: usize, rows: Range<usize>) -> &'a mut [f32] {
        // SAFETY: the caller's promise.
        unsafe { self.out.part(x_row * self.stride + self.offset + rows.start, rows.len()) }
    }

    /// Tasks are made of multiples of this many weight rows. With many rows of x, more must share
    /// each reading of them.
    fn task_rows(&self) -> usize {
        match &self.x.values {
            Values::Floats(x) if x.is_tiled() => 48,
            Values::Digits(x) if x.is_tiled() => 32 * self.x.rows.div_ceil(64).min(3),
            _ => 4,
        }
    }
}

impl Backend {
    /// `W·x` for each row of `x`.
    pub fn linear(&self, x: &Tensor, matrix: Matrix<'_>) -> Result<Tensor> {
        self.linears(x, [matrix]).map(|[out]| out)
    }

    /// Several matmuls of the same `x`, which share one packing and one parallel job. The matrices
    /// must have one encoding.
    pub fn linears<const N: usize>(
        &self,
        x: &Tensor,
        matrices: [Matrix<'_>; N],
    ) -> Result<[Tensor; N]> {
        let outs = match &self.gpu {
            Some(gpu) => self.linears_beside(gpu, x, &matrices)?,
            None => {
                let outs = op::borrow(&[x], |x| self.linears_on_cpu(x[0], &matrices))?;
                let tensor = |out| Tensor::from_vec(out, (x.dim(0)?, ()), self.device());
                outs.into_iter().map(tensor).collect::<Result<_>>()?
            }
        };
        Ok(std::array::from_fn(|index| outs[index].clone()))
    }

    pub(crate) fn linears_on_cpu(
        &self,
        x: Rows<'_>,
        matrices: &[Matrix<'_>],
    ) -> Result<Vec<Vec<f32>>> {
        let rows: Vec<_> = x.values.chunks(x.width).collect();
        let packed = self.pack(&[&rows], &matrices[0]);
        let mut outs: Vec<_> =
            matrices.iter().map(|matrix| vec![0.0; x.count * matrix.rows]).collect();
        let pairs = matrices.iter().zip(&mut outs);
        self.multiply(
            &pairs.map(|(&matrix, out)| Matmul::new(matrix, &packed[0], out)).collect::<Vec<_>>(),
        )?;
        Ok(outs)
    }

    /// Packs each set of rows for matrices like `matrix`.
    pub(crate) fn pack(&self, sets: &[&[&[f32]]], matrix: &Matrix<'_>) -> Vec<Packed> {
        let (isa, pool) = (self.isa, &self.pool);
        let digits =
            |mxfp4| Digits::of_each(isa, pool, sets, mxfp4).into_iter().map(Values::Digits);
        let values: Vec<_> = match matrix.format() {
            Format::Bf16 => {
                sets.iter().map(|rows| Values::Floats(Floats::new(isa, pool, rows))).collect()
            }
            Format::Int8 => digits(false).collect(),
            Format::Mxfp4 => digits(true).collect(),
        };
        let packed = |(rows, values): (&&[&[f32]], _)| Packed {
            rows: rows.len(),
            cols: rows[0].len(),
            format: matrix.format(),
            values,
        };
        sets.iter().zip(values).map(packed).collect()
    }

    /// Runs the matmuls as one parallel job.
    pub(crate) fn multiply(&self, matmuls: &[Matmul<'_>]) -> Result<()> {
        let mut left: usize = matmuls.iter().map(|matmul| matmul.matrix.bytes.len()).sum();
        let mut tasks = Vec::new();
        for matmul in matmuls {
            let matrix = &matmul.matrix;
            ensure!(matrix.place.is_none());
            ensure!(matmul.x.cols == matrix.cols && matmul.x.format == matrix.format());
            let mut start = 0;
            while start < matrix.rows {
                // Long tasks stream best, and short ones at the end let the threads finish together.
                let bytes = (left / (3 * self.pool.threads())).max(MIN_TASK_BYTES);
                let rows = bytes.div_ceil(matrix.row_bytes()).next_multiple_of(matmul.task_rows());
                let end = matrix.rows.min(start + rows);
                tasks.push((matmul, start..end));
                left -= (end - start) * matrix.row_bytes();
                start = end;
            }
        }
        self.pool.run(tasks.len(), &|index| {
            let (matmul, rows) = tasks[index].clone();
            match (&matmul.x.values, matmul.x.format) {
                (Values::Floats(x), _) => self.isa.run(bf16::Task { matmul, x, rows }),
                (Values::Digits(x), Format::Mxfp4) => {
                    self.isa.run_integers(exact::Task::<true> { matmul, x, rows })
                }
                (Values::Digits(x), _) => {
                    self.isa.run_integers(exact::Task::<false> { matmul, x, rows })
                }
            }
        });
        Ok(())
    }
}
