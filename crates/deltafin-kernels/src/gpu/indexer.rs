//! Launching K3.1's indexer. Its scores are one fused kernel on tensor cores, and elsewhere a matmul
//! with the keys and a sum over the heads.

use candle_core::{Result, Tensor, bail};

use super::attention::MOST_SCORES;
use super::catalog::{
    ADD_HEADS, AddHeads, CENTRED_NORM, CHOOSE_POSITIONS, CentredNorm, ChoosePositions, F32,
    INDEX_SCORES, IndexScores, Matmul, RANK_RUN, WIDE,
};
use super::driver::Arg;
use super::matmul::Task;
use super::{Arithmetic, Gpu};
use crate::op::ensure;
use crate::{KvCache, Vector};

/// A group of the fused kernel has this many teams of 32 lanes, each of which takes 16 heads.
const TEAMS: usize = WIDE / 32;

impl Gpu {
    /// The caller has checked that the weight and the bias are as wide as x.
    pub(crate) fn centred_norm(
        &self,
        x: &Tensor,
        weight: &Vector,
        bias: &Vector,
        eps: f32,
    ) -> Result<Tensor> {
        let (rows, width) = x.dims2()?;
        let out = self.tensor(rows, width)?;
        let args = [x, weight.on(self)?, bias.on(self)?, &out].map(Arg::Tensor);
        let params = CentredNorm { rows: rows as u32, width: width as u32, eps };
        // SAFETY: all have this width, and `out` has the rows of x.
        unsafe { self.launch(CENTRED_NORM, &args, params) }?;
        Ok(out)
    }

    /// The caller has checked the shapes, and that every row sees `top_k` positions.
    pub(crate) fn choose_positions(
        &self,
        q: &Tensor,
        weights: &Tensor,
        keys: &KvCache,
        top_k: usize,
    ) -> Result<Tensor> {
        let Some(entries) = &keys.entries else { bail!("the cache is not on this GPU") };
        let (rows, heads) = weights.dims2()?;
        let is_fused = self.arithmetic() == Arithmetic::TensorCores
            && keys.key_width.is_multiple_of(32)
            && heads <= 16 * TEAMS;
        // Room for the scores of the pass's last rows, since memory of one size can be used again.
        let pitch = keys.len.max(keys.expected).next_multiple_of(RANK_RUN);
        let step = (MOST_SCORES / pitch / if is_fused { 1 } else { heads + 1 }).clamp(1, rows);
        let (out, scores) = (self.tensor(rows, top_k)?, self.tensor(step, pitch)?);
        let products = if is_fused { None } else { Some(self.tensor(step * heads, pitch)?) };
        for start in (0..rows).step_by(step) {
            let count = step.min(rows - start);
            let [q, weights, out] = [q, weights, &out].map(|all| all.narrow(0, start, count));
            let (q, weights, out) = (q?, weights?, out?);
            let first_sees = keys.len - rows + start + 1;
            let [rows, heads, seen, pitch] =
                [count, heads, first_sees + count - 1, pitch].map(|n| n as u32);
            let (key_width, stride) = (keys.key_width as u32, keys.stride as u32);
            if let Some(products) = &products {
                let matmul = Matmul {
                    format: F32 as u32,
                    row_bytes: stride * size_of::<f32>() as u32,
                    depth: key_width,
                    span: key_width,
                    x_stride: key_width,
                    ..Matmul::single()
                };
                let task = Task {
                    weights: (Arg::Tensor(entries), 0),
                    scales: (Arg::Tensor(entries), 0),
                    outputs: seen as usize,
                    first_x: 0,
                    count: (rows * heads) as usize,
                    out_at: 0,
                    out_stride: pitch as usize,
                };
                let args = [products, &weights, &scores].map(Arg::Tensor);
                // SAFETY: there are `seen` keys, and each head and each row has `pitch` outputs.
                unsafe {
                    self.multiply(matmul, &[task], &q, None, products)?;
                    self.launch(ADD_HEADS, &args, AddHeads { rows, heads, seen, pitch })?;
                }
            } else {
                ensure!(q.layout().start_offset().is_multiple_of(4));
                let together = TEAMS as u32 / heads.div_ceil(16);
                let params = IndexScores { rows, together, heads, key_width, stride, seen, pitch };
                let args = [&q, &weights, entries, &scores].map(Arg::Tensor);
                // SAFETY: there are `seen` keys, and each row has `pitch` scores.
                unsafe { self.launch(INDEX_SCORES, &args, params) }?;
            }
            let params =
                ChoosePositions { rows, first_sees: first_sees as u32, top_k: top_k as u32, pitch };
            // SAFETY: each row has whole runs of scores, and sees at least the `top_k` that it writes.
            unsafe { self.launch(CHOOSE_POSITIONS, &[&scores, &out].map(Arg::Tensor), params) }?;
        }
        Ok(out)
    }
}
