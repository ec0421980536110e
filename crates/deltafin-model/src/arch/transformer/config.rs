//! The dimensions of GraniteMoe, Qwen3 and Llama models.

use crate::arch::config::ConfigFile;
use crate::arch::graph::Common;
use crate::{Family, Result};

#[derive(Clone, Copy)]
pub(super) struct Config {
    pub(super) common: Common,
    pub(super) heads: usize,
    pub(super) kv_heads: usize,
    pub(super) head_dim: usize,
    pub(super) inner: usize,
    pub(super) theta: f32,
    pub(super) norms_heads: bool,
    pub(super) tied_head: bool,
    /// Zero in a dense model.
    pub(super) experts: usize,
    pub(super) top_k: usize,
    pub(super) embedding_scale: f32,
    pub(super) attention_scale: f32,
    pub(super) residual_scale: f32,
    pub(super) logit_divisor: f32,
}

impl Config {
    pub(super) fn read(file: &ConfigFile, family: Family) -> Result<Self> {
        file.require("hidden_act", "silu")?;
        for key in ["attention_bias", "mlp_bias", "use_sliding_window", "rope_interleaved"] {
            file.allow(key, false)?;
        }
        for key in ["rope_scaling", "quantization_config"] {
            file.allow(key, ())?;
        }
        refuse_variants(file, family)?;
        file.allow("rope_parameters.rope_type", "default")?;
        let (common, heads) = (Common::read(file)?, file.size("num_attention_heads")?);
        let size_or = |key, default| file.get(key).map_or(Ok(default), |_| file.size(key));
        let (kv_heads, head_dim) =
            (size_or("num_key_value_heads", heads)?, size_or("head_dim", common.hidden / heads)?);
        if !heads.is_multiple_of(kv_heads) || head_dim == 0 || !head_dim.is_multiple_of(2) {
            return Err(file.refuse("heads must have an even width and share key heads equally"));
        }
        let dense = Self {
            common,
            heads,
            kv_heads,
            head_dim,
            inner: file.size("intermediate_size")?,
            theta: file
                .positive("rope_parameters.rope_theta")
                .or_else(|_| file.positive("rope_theta"))?,
            norms_heads: family == Family::Qwen3,
            tied_head: file.get("tie_word_embeddings").is_some_and(|tied| tied == true),
            experts: 0,
            top_k: 0,
            embedding_scale: 1.0,
            attention_scale: 1.0 / (head_dim as f32).sqrt(),
            residual_scale: 1.0,
            logit_divisor: 1.0,
        };
        if family != Family::GraniteMoe {
            return Ok(dense);
        }
        let experts = file.within("num_local_experts", 1, 1 << 16)?;
        Ok(Self {
            experts,
            top_k: file.within("num_experts_per_tok", 1, experts)?,
            embedding_scale: file.positive("embedding_multiplier")?,
            attention_scale: file.positive("attention_multiplier")?,
            residual_scale: file.positive("residual_multiplier")?,
            logit_divisor: file.positive("logits_scaling")?,
            ..dense
        })
    }
}

/// Relatives of these models have the same tensors and other maths, and may be relabelled.
fn refuse_variants(file: &ConfigFile, family: Family) -> Result<()> {
    file.refuse_parts(|key| {
        key.ends_with("_softcapping")
            || ["dsa_config", "no_rope_layers", "swiglu_limit"].contains(&key)
            // Qwen3 names a window, and switches it off.
            || key == "sliding_window" && file.get("use_sliding_window").is_none()
            || family != Family::GraniteMoe && (key.ends_with("_multiplier") || key == "logits_scaling")
    })?;
    file.allow("position_embedding_type", "rope")?;
    for key in ["partial_rotary_factor", "rope_parameters.partial_rotary_factor"] {
        if file.get(key).is_some() {
            file.typed(key, "1", |factor| (factor.as_f64()? == 1.0).then_some(()))?;
        }
    }
    if file.get("layer_types").is_some() {
        file.typed("layer_types", "full_attention", |kinds| {
            kinds.as_array()?.iter().all(|kind| kind == "full_attention").then_some(())
        })?;
    }
    Ok(())
}
