//! Whatever a caller or a file supplies, the result is an error that names the cause.

use deltafin_model::{Device, Feed, Model, Settings};
use serde_json::{Value, json};

use crate::{all_logits, assert_same_bits, edited_k3, fixture, run};

#[track_caller]
pub(crate) fn assert_refused<T>(result: deltafin_model::Result<T>, naming: &str) {
    let message = result.err().expect("an error").to_string();
    assert!(message.contains(naming) && message.contains("; "), "{message}");
}

#[test]
fn a_config_with_other_maths_or_other_dimensions_is_refused() {
    for (key, value, naming) in [
        ("/hidden_act", json!("silu"), "`hidden_act` is \"silu\""),
        ("/moe_router_activation_func", json!("softmax"), "moe_router_activation_func"),
        ("/mla_use_nope", json!(false), "mla_use_nope"),
        ("/num_expert_group", json!(8), "num_expert_group"),
        ("/tie_word_embeddings", json!(true), "tie_word_embeddings"),
        ("/quantization_config/format", json!("nvfp4"), "nvfp4"),
        ("/linear_attn_config/kda_layers", json!([0, 1, 2, 4, 5, 6, 8]), "each layer from 1 to 10"),
        ("/num_experts_per_token", json!(49), "from 1 to 48"),
        ("/hidden_size", json!(null), "`hidden_size` is missing"),
        ("/hidden_size", json!(256), "layers.0"),
        ("/num_experts", json!(47), "gate.weight"),
    ] {
        let dir = edited_k3(|config| *config["text_config"].pointer_mut(key).unwrap() = value);
        assert_refused(Model::open(&dir), naming);
    }
    let dir = edited_k3(|config| config["model_type"] = json!("gpt2"));
    assert_refused(Model::open(&dir), "gpt2");
}

#[test]
fn no_dimension_in_the_config_causes_a_panic() {
    let dir = edited_k3(|_| ());
    let (path, original) =
        (dir.path().join("config.json"), crate::json(&fixture("tiny-k3/config.json")));
    let mut refused = 0;
    for section in ["/text_config", "/text_config/linear_attn_config"] {
        let fields = original.pointer(section).and_then(Value::as_object).unwrap();
        for (key, _) in fields.iter().filter(|(_, value)| value.is_u64()) {
            for value in [json!(0), json!(1), json!(1 << 24), json!(u64::MAX), json!(-1)] {
                let mut config = original.clone();
                config.pointer_mut(section).unwrap()[key] = value;
                std::fs::write(&path, config.to_string()).unwrap();
                refused += usize::from(Model::builder(&dir).plan_for(1 << 30).is_err());
            }
        }
    }
    assert!(refused > 100, "{refused}");
}

#[test]
fn a_config_with_fewer_layers_than_the_weights_is_refused() {
    let dir = edited_k3(|config| {
        config["text_config"]["num_hidden_layers"] = json!(9);
        config["text_config"]["linear_attn_config"]["full_attn_layers"] = json!([4, 8]);
    });
    assert_refused(Model::open(&dir), "more layers");
}

#[test]
fn a_part_that_we_lack_is_refused_whether_the_config_or_the_weights_show_it() {
    for (key, naming) in [("mtp_config", "mtp_config"), ("index_topk", "index_topk")] {
        let dir = edited_k3(|config| config["text_config"][key] = json!({ "index_topk": 19 }));
        assert_refused(Model::open(&dir), naming);
    }
    for name in ["self_attn.indexer.wk.weight", "self_attn.o_proj.bias"] {
        let (dir, name) = (edited_k3(|_| ()), format!("language_model.model.layers.3.{name}"));
        let shard = dir.path().join("model-00004-of-000013.safetensors");
        let bytes = std::fs::read(&shard).unwrap();
        let mut tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors();
        tensors.push((name.clone(), tensors[0].1.clone()));
        std::fs::remove_file(&shard).unwrap();
        safetensors::serialize_to_file(tensors, None, &shard).unwrap();
        assert_refused(Model::open(&dir), &name);
    }
}

#[test]
fn bad_prompts_and_settings_are_refused_before_any_work() {
    let dir = edited_k3(|config| config["text_config"]["max_position_embeddings"] = json!(8));
    let (mut session, plain) = (Model::open(&dir).unwrap().session(), Settings::default());
    assert_refused(session.generate(&[], &plain), "empty");
    assert_refused(session.generate(&[1, 1024], &plain), "id 1024");
    assert_refused(session.generate(&[1; 9], &plain), "9 tokens, and 8 fit");
    assert_refused(session.generate(&[1], &plain.clone().temperature(f32::NAN)), "temperature");
    assert_refused(session.generate(&[1], &plain.clone().top_p(1.5)), "top-p");
    assert_refused(Model::builder(&dir).threads(0).open(), "0 threads");
    assert_refused(Model::builder(&dir).device(Device::Cuda(99)).open(), "CUDA");

    let small = Model::builder(fixture("tiny-k3")).threads(1).ram(64 << 20).open().unwrap();
    assert_refused(
        small.session().generate(&vec![1; small.max_context() + 1], &plain),
        "more memory",
    );
}

#[test]
fn a_pass_that_is_refused_gives_its_sequence_back_unharmed() {
    let model = Model::open(fixture("tiny-k3")).unwrap();
    let mut sequence = run(&model, Feed::ids(model.sequence(), &[1, 2])).0;
    type Bad = fn(deltafin_model::Sequence) -> Feed;
    let bad: [(Bad, &str); 4] = [
        (|sequence| Feed::ids(sequence, &[5000]), "id 5000"),
        (|sequence| Feed::ids(sequence, &[1]).logits(2), "2 rows of logits"),
        (|sequence| Feed::ids(sequence, &[1; 300]).stage(300), "at most 192"),
        (|sequence| Feed::embeddings(sequence, vec![0.0; 130]), "128 values"),
    ];
    for (feed, naming) in bad {
        let mut pass = model.pass([feed(sequence)]);
        assert_refused(pass.advance(), naming);
        sequence = pass.abandon().remove(0);
    }
    let (mut sequence, logits) = run(&model, Feed::ids(sequence, &[3]).stage(1));
    assert_same_bits(&logits, &all_logits(&model, &[1, 2, 3])[2..]);
    assert_refused(sequence.commit(2), "1 are staged");
    assert_refused(model.pass([Feed::ids(sequence, &[4])]).finish(), "commit");
}
