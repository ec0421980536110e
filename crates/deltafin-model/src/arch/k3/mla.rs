//! Gated multi-head latent attention, without positions, in the absorbed form.

use candle_core::Tensor;
use deltafin_kernels::KvCache;

use super::config::{Config, MlaConfig};
use super::indexer::Indexer;
use crate::Result;
use crate::arch::catalog::{Catalog, Linear};
use crate::arch::graph::{Context, Norm};
use crate::state::LayerState;
use crate::state::batch::Tile;
use crate::state::indexed::IndexedCache;

/// The two inner norms use this, not the config's `rms_norm_eps`.
const INNER_EPS: f32 = 1e-6;

pub(super) struct Mla {
    config: MlaConfig,
    q_down: Linear,
    q_norm: Norm,
    q_up: Linear,
    kv_down: Linear,
    kv_norm: Norm,
    /// For each head, the rows of `Uk` and then those of `Uv`.
    kv_up: Linear,
    gate: Linear,
    out: Linear,
    indexer: Option<Box<Indexer>>,
}

impl Mla {
    pub(super) fn new(catalog: &mut Catalog, prefix: &str, config: &Config) -> Result<Self> {
        let MlaConfig { heads, q_rank, kv_rank, nope, rope, value } = config.mla;
        let (name, hidden) = (|part: &str| format!("{prefix}.{part}"), config.common.hidden);
        Ok(Self {
            config: config.mla,
            q_down: catalog.linear(&name("q_a_proj"), q_rank, hidden)?,
            q_norm: Norm::new(catalog, &name("q_a_layernorm"), q_rank, INNER_EPS)?,
            q_up: catalog.linear(&name("q_b_proj"), heads * (nope + rope), q_rank)?,
            kv_down: catalog.linear(&name("kv_a_proj_with_mqa"), kv_rank + rope, hidden)?,
            kv_norm: Norm::new(catalog, &name("kv_a_layernorm"), kv_rank, INNER_EPS)?,
            kv_up: catalog.by_head(&name("kv_b_proj"), heads * (nope + value), kv_rank)?,
            gate: catalog.linear(&name("g_proj"), heads * value, hidden)?,
            out: catalog.linear(&name("o_proj"), hidden, heads * value)?,
            indexer: Indexer::new(catalog, &name("indexer"), config)?.map(Box::new),
        })
    }

    pub(super) fn empty_state(&self) -> Box<dyn LayerState> {
        let entries = KvCache::latent(self.config.kv_rank, self.config.rope);
        match &self.indexer {
            Some(indexer) => Box::new(IndexedCache { entries, keys: indexer.empty_keys() }),
            None => Box::new(entries),
        }
    }

    /// `out · (o ⊙ σ(gate·x))`. Only the latent `c` and the shared key `kr` are cached, and for
    /// each head
    ///
    /// ```text
    /// score_t = ((Ukᵀ·qn)·c_t + qr·kr_t) / √(nope + rope)
    /// o       = Uv · Σ_t softmax(score)_t · c_t
    /// ```
    ///
    /// `t` runs over all positions so far, or in K3.1 over those that the indexer chooses.
    pub(super) fn forward(
        &self,
        cx: &Context<'_>,
        x: &Tensor,
        tile: &mut Tile<'_>,
    ) -> Result<Tensor> {
        let MlaConfig { heads, kv_rank, nope, rope, value, .. } = self.config;
        let [q, kv, gate] = cx.linears(x, [self.q_down, self.kv_down, self.gate])?;
        let cq = self.q_norm.forward(cx, &q)?;
        let q = cx.linear(&cq, self.q_up)?;
        let c = self.kv_norm.forward(cx, &cx.ops.columns(&kv, 0, kv_rank)?)?;
        let kr = cx.ops.columns(&kv, kv_rank, rope)?;

        let kv_up = cx.matrix(self.kv_up)?;
        let q = cx.ops.head_absorb(&q, kv_up, heads, nope)?;
        let scale = 1.0 / ((nope + rope) as f32).sqrt();
        let latents = match &self.indexer {
            Some(indexer) => {
                let index = indexer.forward(cx, x, &cq, tile)?;
                tile.attend_by_index(cx.ops, q, [c, kr], &index, scale)?
            }
            None => tile.attend(cx.ops, q, [c, kr], scale)?,
        };
        let o = cx.ops.head_linear(&latents, kv_up, heads, nope..nope + value)?;
        cx.linear(&cx.ops.sigmoid_gate(&o, &gate)?, self.out)
    }
}
