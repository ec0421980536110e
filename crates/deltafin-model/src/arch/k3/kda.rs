//! Kimi Delta Attention: a fixed-size memory per head, decayed and rewritten by each token.

use std::sync::Arc;

use candle_core::Tensor;
use deltafin_kernels::{KdaInput, KdaWeights};

use super::config::{Config, KdaConfig};
use crate::Result;
use crate::arch::catalog::{Catalog, Linear};
use crate::arch::graph::{Context, Norm};
use crate::state::LayerState;
use crate::state::batch::Tile;
use crate::state::kda::Recurrent;

pub(super) struct Kda {
    q: Linear,
    k: Linear,
    v: Linear,
    decay_down: Linear,
    decay_up: Linear,
    beta: Linear,
    recurrence: Arc<KdaWeights>,
    norm: Norm,
    gate: Linear,
    out: Linear,
}

impl Kda {
    pub(super) fn new(catalog: &mut Catalog, prefix: &str, config: &Config) -> Result<Self> {
        let (hidden, KdaConfig { heads, dim, conv_size, lower_bound }) =
            (config.common.hidden, config.kda);
        let (name, width) = (|part: &str| format!("{prefix}.{part}"), heads * dim);
        let mut conv =
            |part| catalog.vector(&name(&format!("{part}_conv1d.weight")), &[width, 1, conv_size]);
        let conv = [conv("q")?, conv("k")?, conv("v")?];
        let dt_bias = catalog.vector(&name("dt_bias"), &[width])?;
        // One value for each head. The release pads them with zeros to the length of a head.
        let a_log = catalog.vector_prefix(&name("A_log"), heads)?;
        Ok(Self {
            q: catalog.linear(&name("q_proj"), width, hidden)?,
            k: catalog.linear(&name("k_proj"), width, hidden)?,
            v: catalog.linear(&name("v_proj"), width, hidden)?,
            decay_down: catalog.linear(&name("f_a_proj"), dim, hidden)?,
            decay_up: catalog.linear(&name("f_b_proj"), width, dim)?,
            beta: catalog.linear(&name("b_proj"), heads, hidden)?,
            recurrence: Arc::new(KdaWeights::new(
                conv.each_ref().map(Vec::as_slice),
                dt_bias,
                &a_log,
                lower_bound,
            )?),
            norm: Norm::new(catalog, &name("o_norm"), dim, config.common.eps)?,
            gate: catalog.linear(&name("g_proj"), width, hidden)?,
            out: catalog.linear(&name("o_proj"), hidden, width)?,
        })
    }

    pub(super) fn empty_state(&self) -> Box<dyn LayerState> {
        Box::new(Recurrent::new(Arc::clone(&self.recurrence)))
    }

    /// `out · (norm(o) ⊙ σ(gate·x))`, where for each head
    ///
    /// ```text
    /// q, k, v = silu(conv(W·x)), with k of length 1 and q of length 1/√d
    /// α = exp(lower_bound · σ(exp(A_log) · (decay·x + dt_bias)));  β = σ(beta·x)
    /// S ← α·S;  S ← S + k · β(v − Sᵀk)ᵀ;  o = Sᵀq
    /// ```
    pub(super) fn forward(
        &self,
        cx: &Context<'_>,
        x: &Tensor,
        tile: &mut Tile<'_>,
    ) -> Result<Tensor> {
        let [q, k, v, decay, beta, gate] =
            cx.linears(x, [self.q, self.k, self.v, self.decay_down, self.beta, self.gate])?;
        let decay = cx.linear(&decay, self.decay_up)?;
        let o = tile.recur(cx.ops, KdaInput { qkv: [q, k, v], decay, beta })?;
        cx.linear(&self.norm.gated(cx, &o, &gate)?, self.out)
    }
}
