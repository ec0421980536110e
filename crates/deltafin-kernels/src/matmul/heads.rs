//! Matmuls in which each attention head has its own rows of one matrix, as absorbed MLA needs.

use std::ops::Range;

use candle_core::{Result, Tensor, bail};

use super::Matmul;
use crate::Backend;
use crate::buffer::{Aligned, Scattered};
use crate::matrix::{Encoding, Matrix};
use crate::op::{self, Rows, ensure};
use crate::outer;
use crate::simd::{Kernel, Simd};

/// Weight rows that the transposed matmul decodes at a time.
const SLAB: usize = 16;

/// The rows `within` of each head's equal share of `matrix`.
fn split<'a>(matrix: Matrix<'a>, heads: usize, within: &Range<usize>) -> Result<Vec<Matrix<'a>>> {
    ensure!(matrix.place.is_none() && heads > 0 && matrix.rows.is_multiple_of(heads));
    let share = matrix.rows / heads;
    ensure!(!within.is_empty() && within.end <= share);
    let rows = |head| head * share + within.start..head * share + within.end;
    Ok((0..heads).map(|head| matrix.narrow(rows(head))).collect())
}

impl Backend {
    /// `W_h·x_h` for each head, where `W_h` is the rows `within` of the head's share of `matrix`.
    pub fn head_linear(
        &self,
        x: &Tensor,
        matrix: Matrix<'_>,
        heads: usize,
        within: Range<usize>,
    ) -> Result<Tensor> {
        if let Some(gpu) = &self.gpu {
            return gpu.head_linear(x, matrix, heads, within);
        }
        let matrices = split(matrix, heads, &within)?;
        let stride = heads * within.len();
        op::apply("head_linear", x, stride, |x, out| {
            ensure!(x.width == heads * matrix.cols);
            let of_head = |head: usize| -> Vec<_> {
                (0..x.count).map(|row| &x.row(row)[head * matrix.cols..][..matrix.cols]).collect()
            };
            let sets: Vec<_> = (0..heads).map(of_head).collect();
            let packed = self.pack(&sets.iter().map(Vec::as_slice).collect::<Vec<_>>(), &matrix);
            let out = Scattered::new(out);
            let matmuls = matrices.iter().zip(&packed).enumerate().map(|(head, (&matrix, x))| {
                Matmul { matrix, x, out, stride, offset: head * within.len() }
            });
            self.multiply(&matmuls.collect::<Vec<_>>())
        })
    }

    /// `[W_hᵀ·a_h; b_h]` for each head `[a_h; b_h]` of `x`, where `W_h` is the first `taken` rows of
    /// the head's share of `matrix` and `a_h` is that long. Sums run over the rows of `W_h` in order.
    pub fn head_absorb(
        &self,
        x: &Tensor,
        matrix: Matrix<'_>,
        heads: usize,
        taken: usize,
    ) -> Result<Tensor> {
        if let Some(gpu) = &self.gpu {
            return gpu.head_absorb(x, matrix, heads, taken);
        }
        let matrices = split(matrix, heads, &(0..taken))?;
        let width = x.dim(1)?;
        ensure!(width.is_multiple_of(heads) && width / heads >= taken);
        if let Encoding::Mxfp4(_) = matrix.encoding {
            bail!("the transposed matmul takes BF16 or row-int8 weights");
        }
        op::apply("head_absorb", x, width + heads * matrix.cols - heads * taken, |x, out| {
            let out = Scattered::new(out);
            self.pool.run(heads, &|head| {
                self.isa.run(Absorb { matrix: matrices[head], x, head, heads, out });
            });
            Ok(())
        })
    }
}

struct Absorb<'a> {
    matrix: Matrix<'a>,
    x: Rows<'a>,
    head: usize,
    heads: usize,
    out: Scattered<'a>,
}

impl Kernel for Absorb<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        let Self { matrix, x, head, heads, out } = self;
        let (cols, share) = (matrix.cols, x.width / heads);
        let of_head = |row| &x.row(row)[head * share..][..share];
        let mut sums = Aligned::zeros(x.count * cols);
        let (mut weights, mut factors) = (Aligned::zeros(SLAB * cols), vec![0.0; x.count * SLAB]);
        for start in (0..matrix.rows).step_by(SLAB) {
            let slab = matrix.narrow(start..matrix.rows.min(start + SLAB));
            if let Encoding::Int8(_) = slab.encoding {
                for (value, &byte) in weights.iter_mut().zip(slab.bytes) {
                    *value = f32::from(byte as i8);
                }
            } else {
                for (value, &pair) in weights.iter_mut().zip(slab.bytes.as_chunks().0) {
                    *value = f32::from_bits(u32::from(u16::from_le_bytes(pair)) << 16);
                }
            }
            for (row, factors) in factors.chunks_mut(SLAB).enumerate() {
                for (index, factor) in factors[..slab.rows].iter_mut().enumerate() {
                    *factor = of_head(row)[start + index] * slab.row_scale(index);
                }
            }
            let terms = outer::Terms { values: &weights, stride: cols, count: slab.rows };
            // SAFETY: the caller has checked `S`.
            unsafe {
                outer::add::<S>(&mut sums[..x.count * cols], cols, Rows::new(&factors, SLAB), terms)
            };
        }
        let width = cols + share - matrix.rows;
        for row in 0..x.count {
            // SAFETY: only this task has this head.
            let out = unsafe { out.part((row * heads + head) * width, width) };
            out[..cols].copy_from_slice(&sums[row * cols..][..cols]);
            out[cols..].copy_from_slice(&of_head(row)[matrix.rows..]);
        }
    }
}
