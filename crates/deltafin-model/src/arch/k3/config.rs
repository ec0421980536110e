//! K3's dimensions, all taken from `text_config`.

use deltafin_kernels::Activation;

use crate::Result;
use crate::arch::config::ConfigFile;
use crate::arch::graph::Common;

pub(super) struct Config {
    pub(super) common: Common,
    /// Layers in an AttnRes block.
    pub(super) block_size: usize,
    /// For each layer.
    pub(super) attention: Vec<AttentionKind>,
    pub(super) activation: Activation,
    pub(super) dense_layers: usize,
    pub(super) dense_width: usize,
    pub(super) kda: KdaConfig,
    pub(super) mla: MlaConfig,
    /// K3.1 has one in each MLA layer.
    pub(super) indexer: Option<IndexerConfig>,
    pub(super) moe: MoeConfig,
}

#[derive(Clone, Copy)]
pub(super) enum AttentionKind {
    Kda,
    Mla,
}

#[derive(Clone, Copy)]
pub(super) struct KdaConfig {
    pub(super) heads: usize,
    pub(super) dim: usize,
    pub(super) conv_size: usize,
    pub(super) lower_bound: f32,
}

#[derive(Clone, Copy)]
pub(super) struct MlaConfig {
    pub(super) heads: usize,
    pub(super) q_rank: usize,
    pub(super) kv_rank: usize,
    /// Key dimensions that each head derives from the latent.
    pub(super) nope: usize,
    /// Key dimensions that all heads share. The config calls them "rope", but they never turn.
    pub(super) rope: usize,
    pub(super) value: usize,
}

#[derive(Clone, Copy)]
pub(super) struct IndexerConfig {
    pub(super) heads: usize,
    pub(super) dim: usize,
    /// The most positions that a row attends to.
    pub(super) top_k: usize,
}

#[derive(Clone, Copy)]
pub(super) struct MoeConfig {
    pub(super) experts: usize,
    pub(super) top_k: usize,
    pub(super) latent: usize,
    pub(super) inner: usize,
    pub(super) shared_experts: usize,
    pub(super) total_weight: f32,
}

impl Config {
    pub(super) fn read(file: &ConfigFile) -> Result<Self> {
        file.refuse_parts(|key| is_part(key) && !["text_config", "vision_config"].contains(&key))?;
        let needs_indexer = file.get("model_type").is_some_and(|name| name == "kimi_k31");
        let file = file.section("text_config")?;
        let has_indexer = needs_indexer || file.get("dsa_config").is_some();
        refuse_variants(&file)?;
        let common = Common::read(&file)?;
        let experts = file.within("num_experts", 1, 1 << 16)?;
        Ok(Self {
            block_size: file.size("attn_res_block_size")?,
            attention: layer_kinds(&file, common.layers)?,
            activation: Activation::Situ {
                gate_cap: file.positive("activation_situ_beta")?,
                up_cap: file.positive("activation_situ_linear_beta")?,
            },
            dense_layers: file.within("first_k_dense_replace", 0, common.layers)?,
            dense_width: file.size("intermediate_size")?,
            kda: KdaConfig {
                heads: file.size("linear_attn_config.num_heads")?,
                dim: file.size("linear_attn_config.head_dim")?,
                conv_size: file.within("linear_attn_config.short_conv_kernel_size", 1, 64)?,
                lower_bound: file.number("linear_attn_config.gate_lower_bound")?,
            },
            mla: MlaConfig {
                heads: file.size("num_attention_heads")?,
                q_rank: file.size("q_lora_rank")?,
                kv_rank: file.size("kv_lora_rank")?,
                nope: file.size("qk_nope_head_dim")?,
                rope: file.size("qk_rope_head_dim")?,
                value: file.size("v_head_dim")?,
            },
            indexer: if has_indexer { Some(IndexerConfig::read(&file)?) } else { None },
            moe: MoeConfig {
                experts,
                top_k: file.within("num_experts_per_token", 1, experts)?,
                latent: file.size("routed_expert_hidden_size")?,
                inner: file.size("moe_intermediate_size")?,
                shared_experts: file.size("num_shared_experts")?,
                total_weight: file.positive("routed_scaling_factor")?,
            },
            common,
        })
    }
}

impl IndexerConfig {
    fn read(file: &ConfigFile) -> Result<Self> {
        let own = file.section("dsa_config")?;
        own.refuse_parts(|key| !INDEXER_KEYS.contains(&key))?;
        own.require("index_rope_dim", 0)?;
        own.require("index_k_norm_type", "layernorm")?;
        own.require("index_topk_freq", 1)?;
        let mut layers =
            [own.list("dsa_layers")?, file.list("linear_attn_config.full_attn_layers")?];
        layers.iter_mut().for_each(|list| list.sort_unstable());
        if layers[0] != layers[1] {
            return Err(file.refuse("`dsa_layers` must name the same layers as `full_attn_layers`"));
        }
        Ok(Self {
            heads: own.size("index_num_heads")?,
            dim: own.size("index_head_dim")?,
            top_k: own.size("index_topk")?,
        })
    }
}

const INDEXER_KEYS: [&str; 8] = [
    "dsa_layers",
    "index_head_dim",
    "index_k_norm_type",
    "index_num_heads",
    "index_rope_dim",
    // It acts only with another `index_topk_freq` than 1.
    "index_skip_topk_offset",
    "index_topk",
    "index_topk_freq",
];

const KDA_KEYS: [&str; 7] = [
    "full_attn_layers",
    "gate_lower_bound",
    "head_dim",
    "kda_layers",
    "num_heads",
    "short_conv_kernel_size",
    "use_full_rank_gate",
];

/// Whether a key configures a part of a model, as K3.1's `dsa_config` does its indexer.
fn is_part(key: &str) -> bool {
    key.ends_with("_config") && !["quantization_config", "generation_config"].contains(&key)
        || key.starts_with("index_")
        || key.ends_with("_softcapping")
        || ["sliding_window", "swiglu_limit"].contains(&key)
}

/// The config can describe relatives of K3 whose maths differs. Running them as K3 would give
/// fluent but wrong text.
fn refuse_variants(file: &ConfigFile) -> Result<()> {
    file.refuse_parts(|key| is_part(key) && !["linear_attn_config", "dsa_config"].contains(&key))?;
    file.section("linear_attn_config")?.refuse_parts(|key| !KDA_KEYS.contains(&key))?;
    file.allow("topk_method", "noaux_tc")?;
    for key in ["attention_bias", "mlp_bias", "add_cross_attention"] {
        file.allow(key, false)?;
    }
    file.require("hidden_act", "situ")?;
    file.require("moe_router_activation_func", "sigmoid")?;
    for key in [
        "moe_renormalize",
        "latent_moe_use_norm",
        "mla_use_nope",
        "mla_use_output_gate",
        "linear_attn_config.use_full_rank_gate",
    ] {
        file.require(key, true)?;
    }
    for key in ["num_expert_group", "topk_group", "moe_layer_freq"] {
        file.allow(key, 1)?;
    }
    file.allow("tie_word_embeddings", false)?;
    file.allow("num_nextn_predict_layers", 0)?;
    file.allow("num_key_value_heads", file.size("num_attention_heads")?)?;
    file.require("quantization_config.format", "mxfp4-pack-quantized")?;
    file.require("quantization_config.config_groups.group_0.weights.group_size", 32)
}

/// The two lists count layers from 1.
fn layer_kinds(file: &ConfigFile, layers: usize) -> Result<Vec<AttentionKind>> {
    let kda = file.list("linear_attn_config.kda_layers")?;
    let mut all = [kda.clone(), file.list("linear_attn_config.full_attn_layers")?].concat();
    all.sort_unstable();
    if !all.into_iter().eq(1..=layers as u32) {
        return Err(file.refuse(format!(
            "`kda_layers` and `full_attn_layers` must name each layer from 1 to {layers} once"
        )));
    }
    let kind = |layer| if kda.contains(&layer) { AttentionKind::Kda } else { AttentionKind::Mla };
    Ok((1..=layers as u32).map(kind).collect())
}
