//! Bad models, prompts and flags each get one message, with the cause and the remedy.

use std::{fs, path::Path};

use deltafin_tests::{assert_contains, fixture_json};
use serde_json::json;

use crate::{edit_json, on, sandbox};

const SHARD: &str = "model-00003-of-000013.safetensors";

fn refusal_after(damage: impl FnOnce(&Path)) -> String {
    let sandbox = sandbox();
    damage(&sandbox.copy_fixture("tiny-k3", "m"));
    let outcome = sandbox.run(&["run", "--model", "m", "--max-new", "2"]);
    assert_eq!(outcome.stdout, "");
    outcome.error()
}

fn refusal_of(flags: &[&str]) -> String {
    sandbox().run(&on("tiny-k3", "run", &[&["--max-new", "2"], flags].concat())).error()
}

#[test]
fn a_missing_cut_or_swapped_shard_is_named() {
    let cut = |model: &Path| {
        let bytes = fs::read(model.join(SHARD)).unwrap();
        fs::write(model.join(SHARD), &bytes[..bytes.len() - 1]).unwrap();
    };
    let swap = |model: &Path| {
        fs::copy(model.join("model-00004-of-000013.safetensors"), model.join(SHARD)).unwrap();
    };
    assert_contains(&refusal_after(|model| fs::remove_file(model.join(SHARD)).unwrap()), SHARD);
    assert_contains(&refusal_after(cut), SHARD);
    assert_contains(&refusal_after(swap), SHARD);
}

#[test]
fn a_config_that_is_unsupported_or_not_the_weights_own_is_named() {
    for (pointer, value, cause) in [
        ("/model_type", json!("mamba"), "model_type"),
        ("/text_config/hidden_act", json!("relu"), "hidden_act"),
        ("/text_config/hidden_size", json!(256), "config.json"),
        ("/text_config/num_hidden_layers", json!(u64::MAX), "num_hidden_layers"),
    ] {
        let edit = |model: &Path| {
            edit_json(model.join("config.json"), |c| *c.pointer_mut(pointer).unwrap() = value)
        };
        assert_contains(&refusal_after(edit), cause);
    }
    assert_contains(
        &refusal_after(|model| fs::write(model.join("config.json"), "{").unwrap()),
        "config.json",
    );
    assert_contains(&refusal_after(|model| fs::remove_dir_all(model).unwrap()), "no such folder");
}

#[test]
fn a_scale_byte_of_255_is_never_computed_on() {
    let poison = |model: &Path| {
        let mut bytes = fs::read(model.join(SHARD)).unwrap();
        let (length, header) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
        let scales =
            header.tensors().into_iter().filter(|(name, _)| name.ends_with("w2.weight_scale"));
        scales.for_each(|(_, tensor)| bytes[8 + length + tensor.data_offsets.0] = 255);
        fs::write(model.join(SHARD), bytes).unwrap();
    };
    assert_contains(&refusal_after(poison), "scale byte 255");
}

#[test]
fn a_bad_or_empty_prompt_is_refused() {
    for (flags, cause) in [
        (&["--prompt-ids", "1,1024"][..], "1024 is outside"),
        (&["--prompt-ids", "-1"], "not a token id"),
        (&["--prompt-ids", "4294967296"], "not a token id"),
        (&["--prompt-ids", ""], "empty"),
        (&["--prompt", ""], "empty"),
        (&["--chat", "--prompt-file", "-"], "empty"),
        (&["--prompt-file", "absent.txt"], "cannot read absent.txt"),
        (&["--prompt-file", "/dev/zero"], "NUL bytes"),
        (&["--prompt", "a", "--prompt-ids", "1"], "cannot be used with"),
    ] {
        assert_contains(&refusal_of(flags), cause);
    }
}

#[test]
fn an_over_long_prompt_is_refused_and_a_long_one_before_loading() {
    let sandbox = sandbox();
    let config = sandbox.copy_fixture("tiny-k3", "m").join("config.json");
    edit_json(config, |config| config["text_config"]["max_position_embeddings"] = json!(16));
    let run = |tokens| {
        sandbox.run(&[
            "run",
            "--model",
            "m",
            "--json",
            "--prompt-ids",
            &vec!["7"; tokens].join(","),
        ])
    };
    assert_contains(&run(17).error(), "it has 17 tokens, and 16 fit");
    let long = run(3000);
    assert_eq!(long.stderr.lines().count(), 1);
    assert_contains(&long.error(), "it has 3000 tokens, and 16 fit");
    assert_eq!(run(15).json()["stop_reason"], "context_full");
}

#[test]
fn a_setting_that_cannot_work_is_refused() {
    for (flags, cause) in [
        (["--ram", "1M"], "needs at least"),
        (["--ram", "lots"], "a size such as"),
        (["--threads", "0"], "--threads"),
        (["--device", "cuda:99"], "CUDA"),
        (["--device", "tpu"], "use auto, cpu"),
        (["--spine", "int4"], "use auto, int8 or bf16"),
        (["--draft", "eagle"], "--draft"),
        (["--temperature", "-1"], "0 or more"),
        (["--temperature", "nan"], "0 or more"),
        (["--top-p", "1.5"], "from 0 to 1"),
        (["--reasoning-effort", "lots"], "none, low, high or max"),
        (["--logits-out", "absent/f"], "cannot write absent/f"),
    ] {
        assert_contains(&refusal_of(&flags), cause);
    }
}

#[test]
fn a_prompt_file_reads_as_its_text_or_its_encoding_is_named() {
    let sandbox = sandbox();
    let run = |bytes: &[u8]| {
        fs::write(sandbox.path("p"), bytes).unwrap();
        sandbox.run(&on(
            "tiny-granite-moe",
            "run",
            &["--prompt-file", "p", "--max-new", "0", "--json"],
        ))
    };
    let case = &fixture_json("tiny-granite-moe/golden.json")["tokenizer_cases"][4];
    let saved = format!("\u{FEFF}{}", case["text"].as_str().unwrap().replace('\n', "\r\n"));
    let wide = |bytes: fn(u16) -> [u8; 2]| saved.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
    for bytes in [saved.clone().into(), wide(u16::to_le_bytes), wide(u16::to_be_bytes)] {
        assert_eq!(run(&bytes).json()["prompt_ids"], case["ids"]);
    }
    assert_contains(&run(b"caf\xe9").error(), "not valid UTF-8");
}
