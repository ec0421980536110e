//! K3 checkpoints of any shape, with random weights.

use std::io::{self, Write};
use std::path::Path;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use crate::full_size::{self, Declared, Shard};
use crate::{fixture, fixture_json};

/// Writes the checkpoint that `config` describes into `dir`.
pub fn write(dir: &Path, config: &Value, rng: &mut StdRng) -> io::Result<()> {
    std::fs::write(dir.join("config.json"), config.to_string())?;
    let shard =
        Shard::new("model-00001-of-000001.safetensors".into(), declare(&config["text_config"]));
    let mut bytes = Vec::new();
    for tensor in &shard.tensors {
        let spread = 2.0 / (tensor.shape[tensor.shape.len() - 1] as f32).sqrt();
        let centre = f32::from(tensor.name.contains("norm"));
        for _ in 0..tensor.shape.iter().product() {
            let value = (centre + rng.random_range(-spread..spread)).to_le_bytes();
            match tensor.dtype {
                "F32" => bytes.extend(value),
                "BF16" => bytes.extend(&value[2..]),
                _ if tensor.name.ends_with("scale") => bytes.push(rng.random_range(121..125)),
                _ => bytes.push(rng.random()),
            }
        }
    }
    shard.write(dir)?.write_all(&bytes)
}

/// Writes a K3 with tiny K3's tokenizer and settings, except those in `changes`. It has `layers`, of
/// which every fourth is MLA, and KDA has `heads` of `head_dim` values.
/// A change to a setting of the indexer makes it a K3.1.
pub fn write_like_tiny(
    dir: &Path,
    layers: usize,
    (heads, head_dim): (usize, usize),
    changes: &[(&str, usize)],
) -> io::Result<()> {
    let is_indexers = |key: &str| key.starts_with("index_");
    let is_k31 = changes.iter().any(|(key, _)| is_indexers(key));
    let mut config =
        fixture_json(if is_k31 { "tiny-k3.1/config.json" } else { "tiny-k3/config.json" });
    let text = &mut config["text_config"];
    for &(key, value) in changes {
        let section = if is_indexers(key) { &mut text["dsa_config"] } else { &mut *text };
        section[key] = json!(value);
    }
    text["num_hidden_layers"] = json!(layers);
    text["num_key_value_heads"] = text["num_attention_heads"].clone();
    let (mla, kda): (Vec<_>, Vec<_>) = (1..=layers).partition(|number| number % 4 == 0);
    if is_k31 {
        text["dsa_config"]["dsa_layers"] = json!(mla);
    }
    let linear = &mut text["linear_attn_config"];
    (linear["kda_layers"], linear["full_attn_layers"]) = (json!(kda), json!(mla));
    (linear["num_heads"], linear["head_dim"]) = (json!(heads), json!(head_dim));
    for name in ["tiktoken.model", "tokenizer_config.json"] {
        std::fs::copy(Path::new(&fixture("tiny-k3")).join(name), dir.join(name))?;
    }
    write(dir, &config, &mut StdRng::seed_from_u64(1))
}

fn declare(text: &Value) -> Vec<Declared> {
    let size = |key: &str| {
        text[key].as_u64().or(text["linear_attn_config"][key].as_u64()).unwrap() as usize
    };
    let [d, vocab, heads, dim, mla_heads] =
        ["hidden_size", "vocab_size", "num_heads", "head_dim", "num_attention_heads"].map(size);
    let [rq, rkv, n, r, dv] =
        ["q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"]
            .map(size);
    let [experts, latent, inner] =
        ["num_experts", "routed_expert_hidden_size", "moe_intermediate_size"].map(size);
    let mut all = vec![("language_model.lm_head.weight".to_owned(), "BF16", vec![vocab, d])];
    let mut add = |at: &str, list: &[(&str, &[usize])]| {
        for (name, shape) in list {
            let bare = name.ends_with("bias") || *name == "A_log";
            let dtype =
                if bare || name.ends_with("conv1d") || *name == "o_norm" { "F32" } else { "BF16" };
            all.push((
                format!("language_model.model.{at}{name}{}", if bare { "" } else { ".weight" }),
                dtype,
                shape.to_vec(),
            ));
        }
    };
    add(
        "",
        &[
            ("embed_tokens", &[vocab, d]),
            ("norm", &[d]),
            ("output_attn_res_norm", &[d]),
            ("output_attn_res_proj", &[1, d]),
        ],
    );
    let mut routed = Vec::new();
    for layer in 0..size("num_hidden_layers") {
        let at = |part: &str| format!("layers.{layer}.{part}");
        add(&at(""), &[("input_layernorm", &[d]), ("post_attention_layernorm", &[d])]);
        for mix in ["self_attention_res_", "mlp_res_"] {
            add(&at(mix), &[("norm", &[d]), ("proj", &[1, d])]);
        }
        let is_kda = text["linear_attn_config"]["kda_layers"]
            .as_array()
            .unwrap()
            .contains(&json!(layer + 1));
        let (attn, width) = (at("self_attn."), if is_kda { heads * dim } else { mla_heads * dv });
        add(&attn, &[("g_proj", &[width, d]), ("o_proj", &[d, width])]);
        if is_kda {
            for part in ["q", "k", "v"] {
                add(
                    &attn,
                    &[
                        (&format!("{part}_proj"), &[width, d]),
                        (&format!("{part}_conv1d"), &[width, 1, size("short_conv_kernel_size")]),
                    ],
                );
            }
            add(
                &attn,
                &[("f_a_proj", &[dim, d]), ("f_b_proj", &[width, dim]), ("b_proj", &[heads, d])],
            );
            add(&attn, &[("dt_bias", &[width]), ("A_log", &[heads.max(dim)]), ("o_norm", &[dim])]);
        } else {
            add(
                &attn,
                &[
                    ("q_a_proj", &[rq, d]),
                    ("q_a_layernorm", &[rq]),
                    ("q_b_proj", &[mla_heads * (n + r), rq]),
                ],
            );
            add(
                &attn,
                &[
                    ("kv_a_proj_with_mqa", &[rkv + r, d]),
                    ("kv_a_layernorm", &[rkv]),
                    ("kv_b_proj", &[mla_heads * (n + dv), rkv]),
                ],
            );
            let index =
                ["index_num_heads", "index_head_dim"].map(|key| text["dsa_config"][key].as_u64());
            if let [Some(heads), Some(dim)] = index.map(|size| size.map(|size| size as usize)) {
                add(
                    &at("self_attn.indexer."),
                    &[
                        ("wq_b", &[heads * dim, rq]),
                        ("wk", &[dim, d]),
                        ("k_norm", &[dim]),
                        ("k_norm.bias", &[dim]),
                        ("weights_proj", &[heads, d]),
                    ],
                );
            }
        }
        let (mut mlp, mut width) = (at("mlp."), size("intermediate_size"));
        if layer >= size("first_k_dense_replace") {
            add(
                &at("block_sparse_moe."),
                &[("gate", &[experts, d]), ("gate.e_score_correction_bias", &[experts])],
            );
            add(
                &at("block_sparse_moe.routed_expert_"),
                &[("down_proj", &[latent, d]), ("norm", &[latent]), ("up_proj", &[d, latent])],
            );
            let named = |(name, dtype, shape): Declared| {
                (format!("language_model.model.{}", at(&name)), dtype, shape)
            };
            routed.extend(full_size::experts(experts, latent, inner).into_iter().map(named));
            (mlp, width) =
                (at("block_sparse_moe.shared_experts."), inner * size("num_shared_experts"));
        }
        add(
            &mlp,
            &[("gate_proj", &[width, d]), ("up_proj", &[width, d]), ("down_proj", &[d, width])],
        );
    }
    [all, routed].concat()
}
