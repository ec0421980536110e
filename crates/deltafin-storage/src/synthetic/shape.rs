//! K3's dimensions, and the tensors and configuration that follow from them.

use serde_json::{Value, json};

use crate::ExpertSpec;

const CONV_SIZE: usize = 4;
const SHARED_EXPERTS: usize = 2;

/// A tensor's name, its type as safetensors spells it, and its shape.
pub type Declared = (String, &'static str, Vec<usize>);

/// The dimensions of a K3.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// Layers; all but the first have routed experts.
    pub layers: usize,
    /// Routed experts in a layer.
    pub experts: usize,
    /// Those that a token uses.
    pub top_k: usize,
    /// Width of the residual stream.
    pub hidden: usize,
    /// Width of an expert's input and output.
    pub latent: usize,
    /// Width inside an expert.
    pub inner: usize,
    /// Token ids.
    pub vocab: usize,
    /// Width inside the first layer's MLP.
    dense: usize,
    /// KDA and MLA have the same heads.
    heads: usize,
    head_dim: usize,
    rope: usize,
    q_rank: usize,
    kv_rank: usize,
    /// K3.1's: its heads, their width, and the positions that it chooses.
    indexer: Option<[usize; 3]>,
}

impl Shape {
    /// Kimi K3 as released.
    pub const K3: Self = Self {
        layers: 93,
        experts: 896,
        top_k: 16,
        hidden: 7168,
        latent: 3584,
        inner: 3072,
        vocab: 163_840,
        dense: 33_792,
        heads: 96,
        head_dim: 128,
        rope: 64,
        q_rank: 1536,
        kv_rank: 512,
        indexer: None,
    };

    /// Kimi K3.1 Pro as released.
    pub const K31: Self = Self { indexer: Some([32, 128, 2048]), ..Self::K3 };

    /// For tests.
    pub const SMALL: Self = Self {
        layers: 6,
        experts: 96,
        top_k: 16,
        hidden: 128,
        latent: 96,
        inner: 32,
        vocab: 1024,
        dense: 160,
        heads: 2,
        head_dim: 16,
        rope: 8,
        q_rank: 48,
        kv_rank: 32,
        indexer: None,
    };

    /// Its routed experts.
    pub fn expert_spec(&self) -> ExpertSpec {
        ExpertSpec::k3(1..self.layers, self.experts, self.latent, self.inner)
    }

    /// The settings of its `config.json` that Deltafin reads. No token ends an answer.
    pub fn config(&self) -> Value {
        let (mla, kda): (Vec<usize>, Vec<usize>) =
            (1..=self.layers).partition(|number| self.is_mla(number - 1));
        let mut text = json!({
            "vocab_size": self.vocab,
            "hidden_size": self.hidden,
            "num_hidden_layers": self.layers,
            "max_position_embeddings": 1 << 20,
            "rms_norm_eps": 1e-5,
            "attn_res_block_size": 12,
            "hidden_act": "situ",
            "activation_situ_beta": 4.0,
            "activation_situ_linear_beta": 25.0,
            "first_k_dense_replace": 1,
            "intermediate_size": self.dense,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.heads,
            "q_lora_rank": self.q_rank,
            "kv_lora_rank": self.kv_rank,
            "qk_nope_head_dim": self.head_dim,
            "qk_rope_head_dim": self.rope,
            "v_head_dim": self.head_dim,
            "mla_use_nope": true,
            "mla_use_output_gate": true,
            "num_experts": self.experts,
            "num_experts_per_token": self.top_k,
            "num_shared_experts": SHARED_EXPERTS,
            "routed_expert_hidden_size": self.latent,
            "moe_intermediate_size": self.inner,
            "routed_scaling_factor": 1.0,
            "moe_router_activation_func": "sigmoid",
            "moe_renormalize": true,
            "latent_moe_use_norm": true,
            "linear_attn_config": {
                "full_attn_layers": mla,
                "kda_layers": kda,
                "num_heads": self.heads,
                "head_dim": self.head_dim,
                "short_conv_kernel_size": CONV_SIZE,
                "gate_lower_bound": -5.0,
                "use_full_rank_gate": true,
            },
            "quantization_config": {
                "format": "mxfp4-pack-quantized",
                "config_groups": { "group_0": { "weights": { "group_size": 32 } } },
            },
        });
        let Some([heads, dim, top_k]) = self.indexer else {
            return json!({ "model_type": "kimi_k3", "text_config": text });
        };
        text["dsa_config"] = json!({
            "dsa_layers": mla,
            "index_num_heads": heads,
            "index_head_dim": dim,
            "index_topk": top_k,
            "index_rope_dim": 0,
            "index_k_norm_type": "layernorm",
            "index_topk_freq": 1,
            "index_skip_topk_offset": 1,
        });
        json!({ "model_type": "kimi_k31", "text_config": text })
    }

    /// The tensors of one layer, without its routed experts.
    pub fn layer(&self, layer: usize) -> Vec<Declared> {
        let Self { experts, hidden, latent, heads, head_dim, rope, q_rank, kv_rank, .. } = *self;
        let width = heads * head_dim;
        let f32 = |name: &str, shape: &[usize]| (name.to_owned(), "F32", shape.to_vec());
        let mut tensors = Self::weights(
            "",
            &[
                ("input_layernorm", &[hidden]),
                ("post_attention_layernorm", &[hidden]),
                ("self_attention_res_norm", &[hidden]),
                ("mlp_res_norm", &[hidden]),
                ("self_attention_res_proj", &[1, hidden]),
                ("mlp_res_proj", &[1, hidden]),
                ("self_attn.g_proj", &[width, hidden]),
                ("self_attn.o_proj", &[hidden, width]),
            ],
        );
        if self.is_mla(layer) {
            tensors.extend(Self::weights(
                "self_attn.",
                &[
                    ("q_a_proj", &[q_rank, hidden]),
                    ("q_a_layernorm", &[q_rank]),
                    ("q_b_proj", &[heads * (head_dim + rope), q_rank]),
                    ("kv_a_proj_with_mqa", &[kv_rank + rope, hidden]),
                    ("kv_a_layernorm", &[kv_rank]),
                    ("kv_b_proj", &[2 * width, kv_rank]),
                ],
            ));
            if let Some([heads, dim, _]) = self.indexer {
                tensors.extend(Self::weights(
                    "self_attn.indexer.",
                    &[
                        ("wq_b", &[heads * dim, q_rank]),
                        ("wk", &[dim, hidden]),
                        ("k_norm", &[dim]),
                        ("weights_proj", &[heads, hidden]),
                    ],
                ));
                tensors.push(("self_attn.indexer.k_norm.bias".into(), "BF16", vec![dim]));
            }
        } else {
            for which in ["q", "k", "v"] {
                let name = format!("self_attn.{which}");
                tensors.extend(Self::weights(&name, &[("_proj", &[width, hidden])]));
                tensors.push(f32(&format!("{name}_conv1d.weight"), &[width, 1, CONV_SIZE]));
            }
            tensors.extend(Self::weights(
                "self_attn.",
                &[
                    ("f_a_proj", &[head_dim, hidden]),
                    ("f_b_proj", &[width, head_dim]),
                    ("b_proj", &[heads, hidden]),
                ],
            ));
            tensors.push(f32("self_attn.dt_bias", &[width]));
            tensors.push(f32("self_attn.A_log", &[head_dim]));
            tensors.push(f32("self_attn.o_norm.weight", &[head_dim]));
        }
        if layer == 0 {
            tensors.extend(self.mlp("mlp.", self.dense));
        } else {
            tensors.extend(Self::weights(
                "block_sparse_moe.",
                &[
                    ("gate", &[experts, hidden]),
                    ("routed_expert_down_proj", &[latent, hidden]),
                    ("routed_expert_norm", &[latent]),
                    ("routed_expert_up_proj", &[hidden, latent]),
                ],
            ));
            tensors.push(f32("block_sparse_moe.gate.e_score_correction_bias", &[experts]));
            let shared = SHARED_EXPERTS * self.inner;
            tensors.extend(self.mlp("block_sparse_moe.shared_experts.", shared));
        }
        for (name, ..) in &mut tensors {
            *name = format!("language_model.model.layers.{layer}.{name}");
        }
        tensors
    }

    /// The embedding, and what follows the last layer.
    pub fn head(&self) -> Vec<Declared> {
        let Self { vocab, hidden, .. } = *self;
        Self::weights(
            "language_model.",
            &[
                ("lm_head", &[vocab, hidden]),
                ("model.embed_tokens", &[vocab, hidden]),
                ("model.norm", &[hidden]),
                ("model.output_attn_res_norm", &[hidden]),
                ("model.output_attn_res_proj", &[1, hidden]),
            ],
        )
    }

    /// BF16 tensors named `{prefix}{name}.weight`.
    pub fn weights(prefix: &str, list: &[(&str, &[usize])]) -> Vec<Declared> {
        let declare = |&(name, shape): &(&str, &[usize])| {
            (format!("{prefix}{name}.weight"), "BF16", shape.to_vec())
        };
        list.iter().map(declare).collect()
    }

    fn mlp(&self, prefix: &str, width: usize) -> Vec<Declared> {
        let (into, out) = ([width, self.hidden], [self.hidden, width]);
        Self::weights(prefix, &[("gate_proj", &into), ("up_proj", &into), ("down_proj", &out)])
    }

    fn is_mla(&self, layer: usize) -> bool {
        layer % 4 == 3 || layer == self.layers - 1
    }
}
