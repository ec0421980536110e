//! Launching KDA.

use candle_core::{Result, Tensor, bail};

use super::Gpu;
use super::catalog::{KDA_PREPARE, KDA_SCAN, KdaPrepare, KdaScan, NARROW};
use super::driver::Arg;
use crate::kda::L2_EPS;
use crate::op::ensure;
use crate::{KdaInput, KdaWeights};

impl Gpu {
    /// Replaces `state` and never writes to the old one, so a copy of a state costs nothing.
    pub(crate) fn kda(
        &self,
        input: &KdaInput,
        weights: &KdaWeights,
        state: &mut Option<Tensor>,
    ) -> Result<Tensor> {
        let (KdaInput { qkv: [q, k, v], decay, beta }, &KdaWeights { heads, dim, .. }) =
            (input, weights);
        if dim > NARROW {
            bail!("a GPU takes KDA heads of up to {NARROW} values, not {dim}; use the CPU");
        }
        let (rows, floats) = (q.dim(0)?, weights.state_bytes() / size_of::<f32>());
        ensure!([q, k, v, decay].iter().all(|part| part.dims() == [rows, heads * dim]));
        ensure!(beta.dims() == [rows, heads]);
        ensure!(state.as_ref().is_none_or(|state| state.elem_count() == floats));
        let (tokens, out) = (
            self.tensor(rows * heads, 4 * dim.next_multiple_of(4) + 4)?,
            self.tensor(rows, heads * dim)?,
        );
        let (before, after) = (state.as_ref().unwrap_or(q), self.lasting_tensor(1, floats)?);
        let (rows, heads, dim, fresh) =
            (rows as u32, heads as u32, dim as u32, state.is_none().into());
        let (taps, lower_bound) = (weights.taps as u32, weights.lower_bound);
        let prepare = KdaPrepare { rows, heads, dim, taps, fresh, lower_bound, eps: L2_EPS };
        let args = [q, k, v, decay, beta, weights.on(self)?, before, &after, &tokens];
        // SAFETY: the shapes agree, and a fresh state is not read.
        unsafe {
            self.launch(KDA_PREPARE, &args.map(Arg::Tensor), prepare)?;
            let args = [&tokens, before, &after, &out].map(Arg::Tensor);
            self.launch(KDA_SCAN, &args, KdaScan { rows, heads, dim, fresh })?;
        }
        *state = Some(after);
        Ok(out)
    }
}
