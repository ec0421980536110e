//! K3 at other shapes than the fixture's: seeded random checkpoints against the plain reference.

use deltafin_model::{Device, Model};
use deltafin_tests::random_k3;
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

fn checkpoint(seed: u64, layers: usize) -> TempDir {
    let (dir, mut rng) = (tempfile::tempdir().unwrap(), StdRng::seed_from_u64(seed));
    let config = random_config(&mut rng, layers);
    random_k3::write(dir.path(), &config, &mut rng).unwrap();
    dir
}

/// The same for a K3.1 that attends to at most seven positions.
pub(crate) fn indexed_checkpoint(seed: u64, layers: usize) -> TempDir {
    let (dir, mut rng) = (tempfile::tempdir().unwrap(), StdRng::seed_from_u64(seed));
    let mut config = random_config(&mut rng, layers);
    let mut indexer =
        crate::json(&fixture("tiny-k3.1/config.json"))["text_config"]["dsa_config"].take();
    for (key, range) in
        [("index_num_heads", 1..40), ("index_head_dim", 3..70), ("index_topk", 1..8)]
    {
        indexer[key] = json!(rng.random_range(range));
    }
    indexer["dsa_layers"] = config["text_config"]["linear_attn_config"]["full_attn_layers"].clone();
    config["text_config"]["dsa_config"] = indexer;
    random_k3::write(dir.path(), &config, &mut rng).unwrap();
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

pub(crate) fn check_k31_shapes(device: Device, seeds: u64) {
    for seed in 0..seeds {
        println!("seed {seed}");
        let dir = indexed_checkpoint(seed, 2 + seed as usize % 4);
        let ids = [3, 39, 0, 4, 17, 8, 21, 5, 30, 11];
        let found = all_logits(&Model::builder(&dir).device(device).open().unwrap(), &ids).concat();
        assert_close(&found, &Reference::open(dir.path()).logits(&ids), 1e-3);
    }
}

#[test]
fn k31_of_any_shape_gives_the_logits_of_the_plain_reference() {
    check_k31_shapes(Device::Cpu, 24);
}
