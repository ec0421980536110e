//! `W·x` for BF16, row-int8 and MXFP4 weights. No matrix is ever expanded whole.
//!
//! [`gemv`] serves a few rows and [`gemm`] many. Both feed each output's 16 lanes in the same
//! order, so a row's result does not depend on which of them ran.

mod format;
mod gemm;
mod gemv;
mod heads;
mod pack;

use std::marker::PhantomData;
use std::ops::Range;

use candle_core::{Result, Tensor};

pub(crate) use self::format::Order;
use self::format::{Bf16, Format, Int8, Mxfp4};
pub(crate) use self::pack::Packed;
use crate::Backend;
use crate::buffer::Scattered;
use crate::matrix::{Encoding, Matrix};
use crate::op::{self, Rows, ensure};
use crate::simd::{Kernel, Simd};

/// The smallest task, in bytes of weights.
const MIN_TASK_BYTES: usize = 32 << 10;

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

    /// Scales and stores the sums of the weight rows from `first` on.
    ///
    /// # Safety
    /// The calling task must be the only one with these weight rows.
    #[inline(always)]
    unsafe fn write(&self, x_row: usize, first: usize, sums: &[f32]) {
        // SAFETY: the caller's promise.
        let out = unsafe { self.out.part(x_row * self.stride + self.offset + first, sums.len()) };
        out.copy_from_slice(sums);
        if let Encoding::Int8(scales) = self.matrix.encoding {
            out.iter_mut()
                .zip(&scales[first..][..sums.len()])
                .for_each(|(sum, scale)| *sum *= scale);
        }
    }
}

impl Backend {
    /// `W·x` for each row of `x`.
    pub fn linear(&self, x: &Tensor, matrix: Matrix<'_>) -> Result<Tensor> {
        if let Some(gpu) = &self.gpu {
            return Ok(gpu.linears(x, &[matrix])?.remove(0));
        }
        op::apply("linear", x, matrix.rows, |x, out| {
            self.multiply(&[Matmul::new(matrix, &self.pack(x, &matrix), out)])
        })
    }

    /// Several matmuls of the same `x`, which share one packing and one parallel job. The matrices
    /// must have one encoding.
    pub fn linears<const N: usize>(
        &self,
        x: &Tensor,
        matrices: [Matrix<'_>; N],
    ) -> Result<[Tensor; N]> {
        if let Some(gpu) = &self.gpu {
            let outs = gpu.linears(x, &matrices)?;
            return Ok(std::array::from_fn(|index| outs[index].clone()));
        }
        let packed = op::borrow(&[x], |x| Ok(self.pack(x[0], &matrices[0])))?;
        let mut outs = matrices.map(|matrix| vec![0.0; packed.rows * matrix.rows]);
        let pairs = matrices.iter().zip(&mut outs);
        self.multiply(
            &pairs.map(|(&matrix, out)| Matmul::new(matrix, &packed, out)).collect::<Vec<_>>(),
        )?;
        let mut tensors = std::array::from_fn(|_| x.clone());
        for (tensor, out) in tensors.iter_mut().zip(outs) {
            *tensor = Tensor::from_vec(out, (packed.rows, ()), self.device())?;
        }
        Ok(tensors)
    }

    fn pack(&self, x: Rows<'_>, matrix: &Matrix<'_>) -> Packed {
        let rows: Vec<_> = x.values.chunks(x.width).collect();
        Packed::new(self.isa, &self.pool, &rows, Order::of(matrix))
    }

    /// Runs the matmuls as one parallel job.
    pub(crate) fn multiply(&self, matmuls: &[Matmul<'_>]) -> Result<()> {
        let mut left: usize = matmuls.iter().map(|matmul| matmul.matrix.bytes.len()).sum();
        let mut tasks = Vec::new();
        for matmul in matmuls {
            let matrix = &matmul.matrix;
            ensure!(matrix.place.is_none());
            ensure!(matmul.x.cols == matrix.cols && matmul.x.order == Order::of(matrix));
            let mut start = 0;
            while start < matrix.rows {
                // Long tasks stream best, and short ones at the end let the threads finish together.
                let bytes = (left / (3 * self.pool.threads())).max(MIN_TASK_BYTES);
                let unit = if matmul.is_gemm() { gemm::TASK_ROWS } else { 4 };
                let rows = bytes.div_ceil(matrix.row_bytes()).next_multiple_of(unit);
                let end = matrix.rows.min(start + rows);
                tasks.push((matmul, start..end));
                left -= (end - start) * matrix.row_bytes();
                start = end;
            }
        }
        self.pool.run(tasks.len(), &|index| {
            let (matmul, range) = tasks[index].clone();
            match matmul.matrix.encoding {
                Encoding::Bf16 => self.isa.run(Task::<Bf16>(matmul, range, PhantomData)),
                Encoding::Int8(_) => self.isa.run(Task::<Int8>(matmul, range, PhantomData)),
                Encoding::Mxfp4(_) => self.isa.run(Task::<Mxfp4>(matmul, range, PhantomData)),
            }
        });
        Ok(())
    }
}

struct Task<'a, F>(&'a Matmul<'a>, Range<usize>, PhantomData<F>);

impl<F: Format> Kernel for Task<'_, F> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        // SAFETY: `multiply` checked the shapes, chose `F` by the encoding and gave each task rows
        // of its own. One backend both packs and multiplies.
        unsafe {
            if self.0.is_gemm() {
                gemm::run::<S, F>(self.0, self.1);
            } else {
                gemv::run::<S, F>(self.0, self.1);
            }
        }
    }
}
