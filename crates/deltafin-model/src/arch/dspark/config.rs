//! DSpark's `config.json`.

use std::f64::consts::TAU;

use crate::Result;
use crate::arch::config::ConfigFile;
use crate::arch::graph::Common;

pub(crate) struct Config {
    pub(crate) common: Common,
    pub(crate) inner: usize,
    pub(crate) heads: usize,
    pub(crate) q_rank: usize,
    pub(crate) kv_rank: usize,
    /// The part of a head's key that is not rotated.
    pub(crate) nope: usize,
    pub(crate) rope: usize,
    pub(crate) value: usize,
    pub(crate) markov_rank: usize,
    pub(crate) mask_id: u32,
    /// The target's layers after which its running sum is read, ascending.
    pub(crate) target_layer_ids: Vec<usize>,
    pub(crate) target_layers: usize,
    pub(crate) yarn: Yarn,
}

/// Rotary positions, with the slow pairs slowed further to stretch the context.
pub(crate) struct Yarn {
    /// Each pair's angle for one position.
    pub(crate) speeds: Vec<f32>,
    /// What attention's scores are multiplied by, besides `1/√width`.
    pub(crate) gain: f64,
}

impl Config {
    pub(crate) fn read(file: &ConfigFile) -> Result<Self> {
        file.require("model_type", "k3_dspark")?;
        file.require("markov_head_type", "vanilla")?;
        for key in ["enable_confidence_head", "confidence_head_with_markov"] {
            file.require(key, true)?;
        }
        for key in ["mla_use_nope", "mla_use_output_gate", "fc_norm"] {
            file.allow(key, false)?;
        }
        let common = Common::read(file)?;
        file.require("target_hidden_size", common.hidden)?;
        file.allow("draft_vocab_size", common.vocab)?;

        let target_layers = file.within("target_num_hidden_layers", 1, 1024)?;
        let target_layer_ids: Vec<_> =
            file.list("target_layer_ids")?.iter().map(|&id| id as usize).collect();
        if !target_layer_ids.is_sorted_by(|a, b| a < b)
            || target_layer_ids.last().is_none_or(|&id| id >= target_layers)
        {
            return Err(file.refuse("`target_layer_ids` must name the target's layers in order"));
        }
        let rope = file.within("qk_rope_head_dim", 2, 4096)?;
        if !rope.is_multiple_of(2) {
            return Err(file.refuse("`qk_rope_head_dim` is odd"));
        }
        Ok(Self {
            inner: file.size("intermediate_size")?,
            heads: file.size("num_attention_heads")?,
            q_rank: file.size("q_lora_rank")?,
            kv_rank: file.size("kv_lora_rank")?,
            nope: file.size("qk_nope_head_dim")?,
            value: file.size("v_head_dim")?,
            markov_rank: file.size("markov_rank")?,
            mask_id: file.within("mask_token_id", 0, common.vocab - 1)? as u32,
            yarn: Yarn::read(&file.section("rope_parameters")?, rope)?,
            common,
            rope,
            target_layer_ids,
            target_layers,
        })
    }
}

impl Yarn {
    fn read(file: &ConfigFile, width: usize) -> Result<Self> {
        file.require("rope_type", "yarn")?;
        let positive = |key| file.positive(key).map(f64::from);
        let (theta, factor, mscale) =
            (positive("rope_theta")?, positive("factor")?, positive("mscale_all_dim")?);
        if positive("mscale")? != mscale {
            return Err(file.refuse("`mscale` and `mscale_all_dim` differ"));
        }
        let (length, d) = (file.size("original_max_position_embeddings")? as f64, width as f64);
        // The pair that turns this many times within the original length.
        let pair = |turns: f64| d * libm::log(length / (TAU * turns)) / (2.0 * libm::log(theta));
        let low = pair(positive("beta_fast")?).floor().max(0.0);
        let high = pair(positive("beta_slow")?).ceil().min(d - 1.0);
        let speed = |i: f64| {
            let slowed = ((i - low) / (high - low).max(1e-3)).clamp(0.0, 1.0);
            libm::pow(theta, -2.0 * i / d) * (1.0 - slowed + slowed / factor)
        };
        let gain = 1.0 + 0.1 * mscale * libm::log(factor);
        Ok(Self {
            speeds: (0..width / 2).map(|i| speed(i as f64) as f32).collect(),
            gain: gain * gain,
        })
    }
}
