//! Kimi K3's text model, and K3.1's, which adds an [`indexer`] to each MLA layer.
//!
//! There is no ordinary residual stream. A row carries the finished `blocks` and a running `sum`,
//! and each sublayer reads a softmax-weighted average of them (AttnRes):
//!
//! ```text
//! sum = embedding;  blocks = []
//! for each layer:
//!     h = mix(blocks, sum)
//!     if the layer starts a block:  blocks.push(sum);  sum = 0
//!     sum += attention(norm(h))                  KDA or MLA
//!     sum += ffn(norm(mix(blocks, sum)))         a dense MLP or the latent MoE
//! logits = head · norm(mix(blocks, sum))
//! ```

mod config;
mod indexer;
mod kda;
mod mla;
mod moe;

use candle_core::Tensor;
use deltafin_kernels::{MixWeights, Routing};
use deltafin_storage::{ExpertSpec, Table};

use self::config::{AttentionKind, Config, IndexerConfig};
use self::kda::Kda;
use self::mla::Mla;
use self::moe::Moe;
use super::catalog::{Catalog, Linear};
use super::config::ConfigFile;
use super::graph::{Context, Graph, Mlp, ModelShape, Residual, RoutedExperts};
use crate::Result;
use crate::state::LayerState;
use crate::state::batch::Batch;

pub(crate) struct K3 {
    shape: ModelShape,
    embedding: Table,
    layers: Vec<Layer>,
    output: SublayerInput,
    head: Linear,
}

struct Layer {
    starts_block: bool,
    attention_input: SublayerInput,
    attention: Attention,
    ffn_input: SublayerInput,
    ffn: Ffn,
}

enum Attention {
    Kda(Kda),
    Mla(Mla),
}

enum Ffn {
    Dense(Mlp),
    Moe(Moe),
}

/// How a sublayer reads the residual stream: `norm(mix(blocks, sum))`.
struct SublayerInput(MixWeights);

impl SublayerInput {
    fn new(catalog: &mut Catalog, mix: &str, norm: &str, config: &Config) -> Result<Self> {
        let (hidden, eps) = (config.common.hidden, config.common.eps);
        let gain = catalog.vector(&format!("{mix}_res_norm.weight"), &[hidden])?;
        let projection = catalog.vector(&format!("{mix}_res_proj.weight"), &[1, hidden])?;
        let query: Vec<_> =
            gain.iter().zip(projection).map(|(gain, weight)| gain * weight).collect();
        let norm = catalog.vector(&format!("{norm}.weight"), &[hidden])?;
        Ok(Self(MixWeights { query: query.into(), norm: norm.into(), eps }))
    }

    fn read(&self, cx: &Context<'_>, residual: &Residual) -> Result<Tensor> {
        Ok(cx.ops.mix_and_norm(&residual.blocks, &mut residual.sum.clone(), None, &self.0)?)
    }

    /// `sum += y`, and then the same.
    fn add_and_read(&self, cx: &Context<'_>, residual: &mut Residual, y: Tensor) -> Result<Tensor> {
        Ok(cx.ops.mix_and_norm(&residual.blocks, &mut residual.sum, Some(y), &self.0)?)
    }
}

impl Layer {
    fn new(catalog: &mut Catalog, index: usize, config: &Config) -> Result<Self> {
        let name = |part: &str| format!("language_model.model.layers.{index}.{part}");
        Ok(Self {
            starts_block: index.is_multiple_of(config.block_size),
            attention_input: SublayerInput::new(
                catalog,
                &name("self_attention"),
                &name("input_layernorm"),
                config,
            )?,
            attention: match config.attention[index] {
                AttentionKind::Kda => {
                    Attention::Kda(Kda::new(catalog, &name("self_attn"), config)?)
                }
                AttentionKind::Mla => {
                    Attention::Mla(Mla::new(catalog, &name("self_attn"), config)?)
                }
            },
            ffn_input: SublayerInput::new(
                catalog,
                &name("mlp"),
                &name("post_attention_layernorm"),
                config,
            )?,
            ffn: if index < config.dense_layers {
                let shape = (config.common.hidden, config.dense_width);
                Ffn::Dense(Mlp::new(catalog, &name("mlp"), shape, config.activation)?)
            } else {
                Ffn::Moe(Moe::new(catalog, &name("block_sparse_moe"), config)?)
            },
        })
    }
}

impl K3 {
    pub(crate) fn new(file: &ConfigFile, catalog: &mut Catalog) -> Result<Self> {
        let config = Config::read(file)?;
        let (common, moe) = (config.common, config.moe);
        let layers =
            catalog.layers(common.layers, |catalog, index| Layer::new(catalog, index, &config))?;
        let name = |part: &str| format!("language_model.model.{part}");
        let routed = config.dense_layers..common.layers;
        let (kda, mla) = (config.kda, config.mla);
        let mla_layers =
            config.attention.iter().filter(|kind| matches!(kind, AttentionKind::Mla)).count();
        let mut mla_floats =
            mla.heads * (2 * mla.kv_rank + mla.nope + 2 * mla.rope + 4 * mla.value);
        let mut position_flops = 2 * mla.heads * (2 * mla.kv_rank + mla.rope);
        if let Some(IndexerConfig { heads, dim, top_k }) = config.indexer {
            // A tile that crosses `top_k` has its latents twice while their two parts are joined.
            mla_floats += heads * (dim + 1)
                + 2 * dim
                + top_k.min(common.max_positions)
                + mla.heads * mla.kv_rank;
            // Attention itself stops growing at `top_k` positions.
            position_flops = 2 * heads * dim;
        }
        let k3 = Self {
            embedding: catalog.table(&name("embed_tokens"), common.vocab, common.hidden)?,
            output: SublayerInput::new(catalog, &name("output_attn"), &name("norm"), &config)?,
            head: catalog.linear("language_model.lm_head", common.vocab, common.hidden)?,
            layers,
            shape: ModelShape {
                common,
                experts: (!routed.is_empty())
                    .then(|| ExpertSpec::k3(routed, moe.experts, moe.latent, moe.inner)),
                top_k: moe.top_k,
                // The blocks, six trunk-wide vectors, the latent and its sum, and the router's logits.
                row_floats: (common.layers.div_ceil(config.block_size) + 6) * common.hidden
                    + 2 * moe.latent
                    + moe.experts,
                attention_flops: mla_layers * position_flops,
                residual_floats: (common.layers.div_ceil(config.block_size) + 1) * common.hidden,
                tile_floats: (9 * kda.heads * kda.dim)
                    .max(mla_floats)
                    .max(2 * config.dense_width + 2 * common.hidden)
                    .max(2 * moe.inner * moe.shared_experts + (moe.top_k + 2) * moe.latent),
            },
        };
        let is_for_images =
            |name: &str| name.starts_with("vision_tower.") || name.starts_with("mm_projector.");
        catalog.refuse_unclaimed(file, is_for_images)?;
        Ok(k3)
    }
}

impl Graph for K3 {
    fn shape(&self) -> &ModelShape {
        &self.shape
    }

    fn embedding(&self) -> &Table {
        &self.embedding
    }

    fn head(&self) -> Linear {
        self.head
    }

    fn empty_state(&self) -> Vec<Box<dyn LayerState>> {
        let state = |layer: &Layer| match &layer.attention {
            Attention::Kda(kda) => kda.empty_state(),
            Attention::Mla(mla) => mla.empty_state(),
        };
        self.layers.iter().map(state).collect()
    }

    fn predict_routes(
        &self,
        cx: &Context<'_>,
        index: usize,
        residual: &Residual,
    ) -> Result<Option<Routing>> {
        let layer = &self.layers[index];
        let Ffn::Moe(moe) = &layer.ffn else { return Ok(None) };
        Ok(Some(moe.route(cx, &layer.ffn_input.read(cx, residual)?)?))
    }

    fn layer(
        &self,
        cx: &Context<'_>,
        index: usize,
        residual: &mut Residual,
        batch: &mut Batch<'_>,
        experts: &mut dyn RoutedExperts,
    ) -> Result<()> {
        let layer = &self.layers[index];
        let x = layer.attention_input.read(cx, residual)?;
        let attended = batch.by_tile(cx.ops, x, |x, tile| match &layer.attention {
            Attention::Kda(kda) => kda.forward(cx, x, tile),
            Attention::Mla(mla) => mla.forward(cx, x, tile),
        })?;
        let x = if layer.starts_block {
            residual.blocks.push(std::mem::replace(&mut residual.sum, attended));
            layer.ffn_input.read(cx, residual)?
        } else {
            layer.ffn_input.add_and_read(cx, residual, attended)?
        };
        residual.sum = match &layer.ffn {
            Ffn::Dense(mlp) => cx.ops.add(&residual.sum, &mlp.forward(cx, &x)?)?,
            Ffn::Moe(moe) => cx.ops.add_sum(&residual.sum, &moe.forward(cx, &x, experts)?)?,
        };
        Ok(())
    }

    fn logits(&self, cx: &Context<'_>, residual: &Residual) -> Result<Tensor> {
        cx.linear(&self.output.read(cx, residual)?, self.head)
    }
}
