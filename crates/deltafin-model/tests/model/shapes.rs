//! K3 at other shapes than the fixture's: seeded random checkpoints against the plain reference.

use std::io::Write;

use deltafin_model::Model;
use deltafin_tests::full_size::{self, Declared, Shard};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::reference::Reference;
use crate::{all_logits, assert_close, fixture};

fn random_config(rng: &mut StdRng, layers: usize) -> Value {
    let mut config = crate::json(&fixture("tiny-k3/config.json"));
    let text = &mut config["text_config"];
    for (key, range) in [
        ("vocab_size", 40..90),
        ("hidden_size", 8..100),
        ("intermediate_size", 1..70),
        ("attn_res_block_size", 1..5),
        ("first_k_dense_replace", 0..layers.min(3) + 1),
        ("num_attention_heads", 1..6),
        ("q_lora_rank", 2..40),
        ("kv_lora_rank", 2..70),
        ("qk_nope_head_dim", 1..40),
        ("qk_rope_head_dim", 1..20),
        ("v_head_dim", 1..40),
        ("num_experts", 5..20),
        ("num_experts_per_token", 1..6),
        ("num_shared_experts", 1..4),
    ] {
        text[key] = json!(rng.random_range(range));
    }
    text["num_hidden_layers"] = json!(layers);
    text["num_key_value_heads"] = text["num_attention_heads"].clone();
    text["routed_expert_hidden_size"] = json!(32 * rng.random_range(1..4));
    text["moe_intermediate_size"] = json!(32 * rng.random_range(1..3));
    // The norm after the experts' sum hides its scale, unless the sum is as small as its epsilon.
    text["routed_scaling_factor"] = json!(rng.random_range(0.001..0.02));
    text["activation_situ_beta"] = json!(rng.random_range(0.5..4.0));
    let (kda, mla): (Vec<_>, Vec<_>) = (1..=layers).partition(|_| rng.random_bool(0.5));
    text["linear_attn_config"] = json!({
        "kda_layers": kda, "full_attn_layers": mla, "use_full_rank_gate": true,
        "num_heads": rng.random_range(1..6), "head_dim": rng.random_range(2..40),
        "short_conv_kernel_size": rng.random_range(1..6), "gate_lower_bound": rng.random_range(-6.0..-1.0),
    });
    config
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

fn checkpoint(seed: u64, layers: usize) -> TempDir {
    let (dir, mut rng) = (tempfile::tempdir().unwrap(), StdRng::seed_from_u64(seed));
    let config = random_config(&mut rng, layers);
    std::fs::write(dir.path().join("config.json"), config.to_string()).unwrap();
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
    shard.write(dir.path()).unwrap().write_all(&bytes).unwrap();
    dir
}

/// Deep enough that streaming the spine saves memory.
pub(crate) fn deep_checkpoint() -> TempDir {
    checkpoint(0, 40)
}

#[test]
fn k3_of_any_shape_gives_the_logits_of_the_plain_reference() {
    for seed in 0..24 {
        println!("seed {seed}");
        let (dir, ids) = (checkpoint(seed, 1 + seed as usize % 6), [3, 39, 0, 3, 17, 8]);
        let found = all_logits(&Model::open(&dir).unwrap(), &ids).concat();
        assert_close(&found, &Reference::open(dir.path()).logits(&ids), 1e-3);
    }
}
