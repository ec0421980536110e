//! K3.1's indexer, which chooses the positions that an MLA layer attends to.

use candle_core::Tensor;
use deltafin_kernels::{KvCache, Vector};

use super::config::{Config, IndexerConfig};
use crate::Result;
use crate::arch::catalog::{Catalog, Linear};
use crate::arch::graph::Context;
use crate::state::batch::Tile;
use crate::state::indexed::IndexInput;

pub(super) struct Indexer {
    config: IndexerConfig,
    query: Linear,
    key: Linear,
    key_gain: Vector,
    key_bias: Vector,
    eps: f32,
    head_weights: Linear,
}

impl Indexer {
    /// `None` for K3, which has none.
    pub(super) fn new(
        catalog: &mut Catalog,
        prefix: &str,
        config: &Config,
    ) -> Result<Option<Self>> {
        let Some(own @ IndexerConfig { heads, dim, .. }) = config.indexer else { return Ok(None) };
        let (name, hidden) = (|part: &str| format!("{prefix}.{part}"), config.common.hidden);
        Ok(Some(Self {
            config: own,
            query: catalog.released(&name("wq_b"), heads * dim, config.mla.q_rank)?,
            key: catalog.released(&name("wk"), dim, hidden)?,
            key_gain: catalog.vector(&name("k_norm.weight"), &[dim])?.into(),
            key_bias: catalog.vector(&name("k_norm.bias"), &[dim])?.into(),
            eps: config.common.eps,
            head_weights: catalog.released(&name("weights_proj"), heads, hidden)?,
        }))
    }

    pub(super) fn empty_keys(&self) -> KvCache {
        KvCache::keys(self.config.dim)
    }

    /// What chooses the `top_k` positions `s ≤ t` with the largest `I(s)`. `cq` is the latent that MLA's
    /// own query comes from.
    ///
    /// ```text
    /// k    = layernorm(key·x)                 cached, and shared by the heads
    /// q    = query·cq
    /// a    = head_weights·x
    /// I(s) = Σ_h a_h · max(0, q_h·k_s)
    /// ```
    ///
    /// `I` only ranks, so its constant factor `1/√(heads·dim)` is left out.
    pub(super) fn forward(
        &self,
        cx: &Context<'_>,
        x: &Tensor,
        cq: &Tensor,
        tile: &Tile<'_>,
    ) -> Result<IndexInput> {
        let top_k = self.config.top_k;
        let [key, weights] = cx.linears(x, [self.key, self.head_weights])?;
        let key = cx.ops.centred_norm(&key, &self.key_gain, &self.key_bias, self.eps)?;
        let chooses = tile.positions().iter().any(|&position| position >= top_k);
        let query = if chooses { Some(cx.linear(cq, self.query)?) } else { None };
        Ok(IndexInput { key, query, weights, top_k })
    }
}
