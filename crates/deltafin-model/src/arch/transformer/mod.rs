//! The ordinary decoder: GraniteMoe (the starter model), Qwen3 and Llama.
//!
//! ```text
//! x = embedding_scale · embedding
//! for each layer:
//!     x += residual_scale · attention(norm(x))     grouped queries, rotary positions
//!     x += residual_scale · ffn(norm(x))           a dense MLP or routed experts
//! logits = head · norm(x) / logit_divisor
//! ```

mod config;

use candle_core::Tensor;
use deltafin_kernels::{Activation, Backend, KvCache, Routing, Scoring};
use deltafin_storage::{ExpertSpec, Table};

use self::config::Config;
use super::catalog::{Catalog, Linear};
use super::config::ConfigFile;
use super::graph::{Context, Graph, Mlp, ModelShape, Norm, Residual, RoutedExperts};
use crate::state::LayerState;
use crate::state::batch::{Batch, Tile};
use crate::{Family, Result};

pub(crate) struct Transformer {
    config: Config,
    shape: ModelShape,
    embedding: Table,
    layers: Vec<Layer>,
    norm: Norm,
    head: Linear,
}

struct Layer {
    attention_norm: Norm,
    qkv: [Linear; 3],
    /// For each head of q and of k.
    head_norms: Option<[Norm; 2]>,
    out: Linear,
    ffn_norm: Norm,
    ffn: Ffn,
}

enum Ffn {
    Dense(Mlp),
    Routed(Linear),
}

impl Layer {
    fn new(catalog: &mut Catalog, index: usize, config: &Config) -> Result<Self> {
        let name = |part: &str| format!("model.layers.{index}.{part}");
        let (hidden, dim) = (config.common.hidden, config.head_dim);
        let mut norm = |part, width| Norm::new(catalog, &name(part), width, config.common.eps);
        Ok(Self {
            attention_norm: norm("input_layernorm", hidden)?,
            ffn_norm: norm("post_attention_layernorm", hidden)?,
            head_norms: match config.norms_heads {
                true => Some([norm("self_attn.q_norm", dim)?, norm("self_attn.k_norm", dim)?]),
                false => None,
            },
            qkv: [
                catalog.linear(&name("self_attn.q_proj"), config.heads * dim, hidden)?,
                catalog.linear(&name("self_attn.k_proj"), config.kv_heads * dim, hidden)?,
                catalog.linear(&name("self_attn.v_proj"), config.kv_heads * dim, hidden)?,
            ],
            out: catalog.linear(&name("self_attn.o_proj"), hidden, config.heads * dim)?,
            ffn: match config.experts {
                0 => Ffn::Dense(Mlp::new(
                    catalog,
                    &name("mlp"),
                    (hidden, config.inner),
                    Activation::Silu,
                )?),
                experts => Ffn::Routed(catalog.router(
                    &name("block_sparse_moe.router.layer"),
                    experts,
                    hidden,
                )?),
            },
        })
    }
}

impl Transformer {
    pub(crate) fn new(file: &ConfigFile, family: Family, catalog: &mut Catalog) -> Result<Self> {
        let config = Config::read(file, family)?;
        let Config { common, experts, inner, top_k, .. } = config;
        let head = if config.tied_head { "model.embed_tokens" } else { "lm_head" };
        let layers =
            catalog.layers(common.layers, |catalog, index| Layer::new(catalog, index, &config))?;
        let transformer = Self {
            layers,
            embedding: catalog.table("model.embed_tokens", common.vocab, common.hidden)?,
            norm: Norm::new(catalog, "model.norm", common.hidden, common.eps)?,
            head: catalog.linear(head, common.vocab, common.hidden)?,
            shape: ModelShape {
                common,
                experts: (experts > 0)
                    .then(|| ExpertSpec::granite(0..common.layers, experts, common.hidden, inner)),
                top_k,
                row_floats: 6 * common.hidden + experts,
                attention_flops: 4 * common.layers * config.heads * config.head_dim,
                residual_floats: common.hidden,
                tile_floats: (8 * config.heads * config.head_dim)
                    .max(2 * inner + (top_k + 2) * common.hidden),
            },
            config,
        };
        let stacks = transformer.shape.experts.as_ref().map(ExpertSpec::stack_names);
        catalog.refuse_unclaimed(file, |name| {
            // Older checkpoints hold their rotary frequencies, and some a copy of a tied head.
            name.ends_with("rotary_emb.inv_freq")
                || name == "lm_head.weight"
                || stacks.iter().flatten().any(|stack| stack == name)
        })?;
        Ok(transformer)
    }

    fn attention(
        &self,
        cx: &Context<'_>,
        layer: &Layer,
        x: &Tensor,
        tile: &mut Tile<'_>,
    ) -> Result<Tensor> {
        let [mut q, mut k, v] = cx.linears(x, layer.qkv)?;
        if let Some([q_norm, k_norm]) = &layer.head_norms {
            (q, k) = (q_norm.forward(cx, &q)?, k_norm.forward(cx, &k)?);
        }
        let turns = cx.ops.rotations(&tile.positions(), self.config.head_dim, self.config.theta)?;
        let (q, k) = (cx.ops.rotate(&q, &turns)?, cx.ops.rotate(&k, &turns)?);
        cx.linear(&tile.attend(cx.ops, q, [k, v], self.config.attention_scale)?, layer.out)
    }

    /// The `top_k` largest logits, weighted by their own softmax.
    fn route(&self, cx: &Context<'_>, router: Linear, x: &Tensor) -> Result<Routing> {
        Ok(cx.ops.start_routing(&cx.linear(x, router)?, Scoring::Softmax, self.config.top_k)?)
    }
}

impl Graph for Transformer {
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
        let cache = KvCache::grouped(self.config.kv_heads, self.config.head_dim);
        self.layers.iter().map(|_| Box::new(cache.clone()) as _).collect()
    }

    fn enter(&self, ops: &Backend, embeddings: Tensor) -> Result<Tensor> {
        Ok(ops.scale(&embeddings, f64::from(self.config.embedding_scale))?)
    }

    fn predict_routes(
        &self,
        cx: &Context<'_>,
        index: usize,
        residual: &Residual,
    ) -> Result<Option<Routing>> {
        let layer = &self.layers[index];
        let Ffn::Routed(router) = layer.ffn else { return Ok(None) };
        Ok(Some(self.route(cx, router, &layer.ffn_norm.forward(cx, &residual.sum)?)?))
    }

    fn layer(
        &self,
        cx: &Context<'_>,
        index: usize,
        residual: &mut Residual,
        batch: &mut Batch<'_>,
        experts: &mut dyn RoutedExperts,
    ) -> Result<()> {
        let (layer, scale) = (&self.layers[index], f64::from(self.config.residual_scale));
        let x = layer.attention_norm.forward(cx, &residual.sum)?;
        let attended = batch.by_tile(cx.ops, x, |x, tile| self.attention(cx, layer, x, tile))?;
        residual.add(cx, cx.scaled(&attended, scale)?)?;
        let x = layer.ffn_norm.forward(cx, &residual.sum)?;
        let y = match &layer.ffn {
            Ffn::Dense(mlp) => mlp.forward(cx, &x)?,
            Ffn::Routed(router) => {
                experts.request(self.route(cx, *router, &x)?)?;
                experts.mix(x, Activation::Silu)?
            }
        };
        residual.add(cx, cx.scaled(&y, scale)?)
    }

    fn logits(&self, cx: &Context<'_>, residual: &Residual) -> Result<Tensor> {
        let logits = cx.linear(&self.norm.forward(cx, &residual.sum)?, self.head)?;
        cx.scaled(&logits, 1.0 / f64::from(self.config.logit_divisor))
    }
}
