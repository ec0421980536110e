//! DSpark's maths. It never reads the earlier tokens, only what K3 made of them:
//!
//! ```text
//! for each past position:  c = norm(context · hidden states);  every layer caches entry(c)
//! x = embedding of [anchor, mask × 6]
//! for each layer:
//!     x += attention(norm(x))       over the cache and the whole block, without a mask
//!     x += mlp(norm(x))
//! h = norm(x)
//! for each row k, with d₀ = anchor:
//!     e = markov_in[dₖ];   dₖ₊₁ = argmax(head·hₖ + markov_out·e);   confidence = σ(w·[hₖ; e] + b)
//! ```

pub(crate) mod config;

use candle_core::Tensor;
use deltafin_kernels::{Activation, KvCache};
use deltafin_storage::Table;

use self::config::Config;
use super::catalog::{Catalog, Linear};
use super::graph::{Context, Mlp, Norm};
use crate::Result;

pub(crate) struct DSparkGraph {
    pub(crate) config: Config,
    context: Linear,
    context_norm: Norm,
    layers: Vec<Layer>,
    norm: Norm,
    markov_in: Table,
    markov_out: Linear,
    confidence: Vec<f32>,
    confidence_bias: f32,
}

struct Layer {
    attention_norm: Norm,
    q_down: Linear,
    q_norm: Norm,
    q_up: Linear,
    kv_down: Linear,
    kv_norm: Norm,
    kv_up: Linear,
    out: Linear,
    mlp_norm: Norm,
    mlp: Mlp,
}

impl Layer {
    fn new(catalog: &mut Catalog, index: usize, config: &Config) -> Result<Self> {
        let &Config { heads, q_rank, kv_rank, nope, rope, value, inner, common, .. } = config;
        let (hidden, eps) = (common.hidden, common.eps);
        let name = |part: &str| format!("layers.{index}.{part}");
        let attention = |part: &str| format!("layers.{index}.self_attn.{part}");
        Ok(Self {
            attention_norm: Norm::new(catalog, &name("input_layernorm"), hidden, eps)?,
            q_down: catalog.linear(&attention("q_a_proj"), q_rank, hidden)?,
            q_norm: Norm::new(catalog, &attention("q_a_layernorm"), q_rank, eps)?,
            q_up: catalog.linear(&attention("q_b_proj"), heads * (nope + rope), q_rank)?,
            kv_down: catalog.linear(&attention("kv_a_proj_with_mqa"), kv_rank + rope, hidden)?,
            kv_norm: Norm::new(catalog, &attention("kv_a_layernorm"), kv_rank, eps)?,
            kv_up: catalog.linear(&attention("kv_b_proj"), heads * (nope + value), kv_rank)?,
            out: catalog.linear(&attention("o_proj"), hidden, heads * value)?,
            mlp_norm: Norm::new(catalog, &name("post_attention_layernorm"), hidden, eps)?,
            mlp: Mlp::new(catalog, &name("mlp"), (hidden, inner), Activation::Silu)?,
        })
    }
}

impl DSparkGraph {
    pub(crate) fn new(config: Config, catalog: &mut Catalog) -> Result<Self> {
        let Config { common, markov_rank, .. } = config;
        let (vocab, hidden, eps) = (common.vocab, common.hidden, common.eps);
        let layers = (0..common.layers).map(|index| Layer::new(catalog, index, &config));
        Ok(Self {
            layers: layers.collect::<Result<_>>()?,
            context: catalog.linear(
                "context_proj",
                hidden,
                config.target_layer_ids.len() * hidden,
            )?,
            context_norm: Norm::new(catalog, "context_norm", hidden, eps)?,
            norm: Norm::new(catalog, "final_norm", hidden, eps)?,
            markov_in: catalog.table("markov_head.markov_w1", vocab, markov_rank)?,
            markov_out: catalog.linear("markov_head.markov_w2", vocab, markov_rank)?,
            confidence: catalog
                .vector("confidence_head.proj.weight", &[1, hidden + markov_rank])?,
            confidence_bias: catalog.vector("confidence_head.proj.bias", &[1])?[0],
            config,
        })
    }

    pub(crate) fn empty_caches(&self) -> Vec<KvCache> {
        vec![KvCache::latent(self.config.kv_rank, self.config.rope); self.layers.len()]
    }

    /// Adds a position to each layer's cache for each row of `hidden`, the target's hidden states.
    pub(crate) fn append(
        &self,
        cx: &Context<'_>,
        hidden: &Tensor,
        caches: &mut [KvCache],
    ) -> Result<()> {
        let c = self.context_norm.forward(cx, &cx.linear(hidden, self.context)?)?;
        let turns = self.turns(cx, &c, &caches[0])?;
        for (layer, cache) in self.layers.iter().zip(caches) {
            self.remember(cx, layer, &c, &turns, cache)?;
        }
        Ok(())
    }

    /// The block's final hidden states. It leaves its own rows in `caches`.
    pub(crate) fn block(
        &self,
        cx: &Context<'_>,
        mut x: Tensor,
        caches: &mut [KvCache],
    ) -> Result<Tensor> {
        let Config { heads, nope, rope, value, ref yarn, .. } = self.config;
        let scale = (yarn.gain / ((nope + rope) as f64).sqrt()) as f32;
        let turns = self.turns(cx, &x, &caches[0])?;
        for (layer, cache) in self.layers.iter().zip(caches) {
            let u = layer.attention_norm.forward(cx, &x)?;
            self.remember(cx, layer, &u, &turns, cache)?;
            let q = layer.q_norm.forward(cx, &cx.linear(&u, layer.q_down)?)?;
            let q = cx.ops.rotate_pairs(&cx.linear(&q, layer.q_up)?, &turns, nope + rope)?;
            let kv_up = cx.matrix(layer.kv_up)?;
            let q = cx.ops.head_absorb(&q, kv_up, heads, nope)?;
            let latents = cx.ops.unmasked_attention(&q, cache, scale)?;
            let o = cx.ops.head_linear(&latents, kv_up, heads, nope..nope + value)?;
            x = cx.ops.add(&x, &cx.linear(&o, layer.out)?)?;
            x = cx.ops.add(&x, &layer.mlp.forward(cx, &layer.mlp_norm.forward(cx, &x)?)?)?;
        }
        self.norm.forward(cx, &x)
    }

    /// One row's logits, given the head's `base` and the token before, and the chance that their
    /// best is right.
    pub(crate) fn heads(
        &self,
        cx: &Context<'_>,
        hidden: &[f32],
        base: &Tensor,
        previous: u32,
    ) -> Result<(Vec<f32>, f32)> {
        let mut e = Vec::new();
        self.markov_in.read_rows(&[previous], &mut e)?;
        let terms = hidden.iter().chain(&e).zip(&self.confidence);
        let logit = terms.fold(self.confidence_bias, |sum, (x, weight)| x.mul_add(*weight, sum));
        let width = e.len();
        let e = cx.ops.upload(e, width)?;
        let logits = cx.ops.download(&cx.ops.add(base, &cx.linear(&e, self.markov_out)?)?)?;
        Ok((logits, 1.0 / (1.0 + libm::expf(-logit))))
    }

    /// The rotations of the rows of `x`, which follow those in `cache`.
    fn turns(&self, cx: &Context<'_>, x: &Tensor, cache: &KvCache) -> Result<Tensor> {
        let positions: Vec<_> = (cache.positions()..).take(x.dim(0)?).collect();
        Ok(cx.ops.rotations_by(&positions, &self.config.yarn.speeds)?)
    }

    /// Caches `[norm(a); rotate(b)]`, where `[a; b] = kv_down · u`.
    fn remember(
        &self,
        cx: &Context<'_>,
        layer: &Layer,
        u: &Tensor,
        turns: &Tensor,
        cache: &mut KvCache,
    ) -> Result<()> {
        let Config { kv_rank, rope, .. } = self.config;
        let kv = cx.linear(u, layer.kv_down)?;
        let latent = layer.kv_norm.forward(cx, &cx.ops.columns(&kv, 0, kv_rank)?)?;
        let key = cx.ops.columns(&kv, kv_rank, rope)?;
        Ok(cache.append(cx.ops, &latent, &cx.ops.rotate_pairs(&key, turns, rope)?)?)
    }
}
