use std::path::PathBuf;

use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

use super::*;
use crate::Feed;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

fn bytes(file: &str, name: &str) -> (Dtype, Vec<u8>) {
    let file = std::fs::read(fixture(file)).unwrap();
    let tensor = SafeTensors::deserialize(&file).unwrap().tensor(name).unwrap();
    (tensor.dtype(), tensor.data().to_vec())
}

fn floats(file: &str, name: &str) -> Vec<f32> {
    match bytes(file, name) {
        (Dtype::F32, data) => data.as_chunks().0.iter().map(|&x| f32::from_le_bytes(x)).collect(),
        (_, data) => data.chunks(2).map(|x| f32::from_le_bytes([0, 0, x[0], x[1]])).collect(),
    }
}

fn json(file: &str) -> Value {
    serde_json::from_slice(&std::fs::read(fixture(file)).unwrap()).unwrap()
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(found.len(), expected.len());
    for (found, expected) in found.iter().zip(expected) {
        assert!((found - expected).abs() <= tolerance, "{found} is not {expected}");
    }
}

/// Tiny K3 with the embedding and head that the goldens were computed with.
fn k3_of_the_goldens(dir: &Path) -> Model {
    for file in std::fs::read_dir(fixture("tiny-k3")).unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), dir.join(file.file_name())).unwrap();
    }
    let shard = dir.join("model-00011-of-000013.safetensors");
    let mut content = std::fs::read(&shard).unwrap();
    let (header, metadata) = SafeTensors::read_metadata(&content).unwrap();
    for (name, file, source) in [
        ("model.embed_tokens", "tiny-dspark/model.safetensors", "embed_tokens.weight"),
        ("lm_head", "tiny-dspark/inputs.safetensors", "lm_head.weight"),
    ] {
        let (start, end) =
            metadata.info(&format!("language_model.{name}.weight")).unwrap().data_offsets;
        content[8 + header..][start..end].copy_from_slice(&bytes(file, source).1);
    }
    std::fs::write(shard, content).unwrap();
    Model::open(dir).unwrap()
}

#[test]
fn tiny_dspark_gives_the_golden_drafts_logits_and_confidences() {
    let dir = tempfile::tempdir().unwrap();
    let k3 = k3_of_the_goldens(dir.path());
    let mut cache = DSpark::open(&k3, &fixture("tiny-dspark"), Spine::Bf16).unwrap().cache();
    let rounds = json("tiny-dspark/golden.json")["rounds"].take();
    for (index, round) in rounds.as_array().unwrap().iter().enumerate() {
        let values =
            floats("tiny-dspark/inputs.safetensors", &format!("round{index}.target_hidden"));
        let joined = k3.0.ops.upload(values, 5 * 128).unwrap();
        let mut taps = HiddenStates::new(&k3, cache.positions(), 5, false);
        taps.reserve(joined.dim(0).unwrap()).unwrap();
        taps.sums =
            (0..5).map(|n| vec![k3.0.ops.columns(&joined, n * 128, 128).unwrap()]).collect();
        cache.append(&taps).unwrap();
        assert_eq!(cache.positions(), round["anchor_position"]);

        let anchor = round["anchor_id"].as_u64().unwrap() as u32;
        let (mut hidden, mut logits) = (Vec::new(), Vec::new());
        let keep = |_, _, h: &[f32], row: &[f32]| {
            hidden.extend(h);
            logits.extend(row);
        };
        cache.run(anchor, 7, keep).unwrap();
        let golden =
            |name| floats("tiny-dspark/golden.safetensors", &format!("round{index}.{name}"));
        assert_close(&hidden, &golden("hidden"), 1e-3);
        assert_close(&logits, &golden("logits"), 1e-3);

        let draft = cache.propose(anchor, 64).unwrap();
        let (ids, confidences): (Vec<_>, Vec<_>) = draft.iter().copied().unzip();
        assert_eq!(Value::from(ids), round["proposed_ids"]);
        let expected: Vec<f32> = serde_json::from_value(round["confidences"].clone()).unwrap();
        assert_close(&confidences, &expected, 1e-3);
        let pages = 0..cache.positions().div_ceil(KvCache::PAGE);
        let pages: Vec<_> = pages.map(|page| cache.save_page(page).unwrap()).collect();
        let pages: Vec<_> = pages.iter().map(Vec::as_slice).collect();
        let mut restored = cache.dspark.restore(cache.positions(), &pages).unwrap();
        assert_eq!(restored.propose(anchor, 3).unwrap(), draft[..3]);
    }
}

#[test]
fn the_taps_are_the_golden_running_sums_of_each_feed_in_a_batch() {
    let k3 = Model::open(fixture("tiny-k3")).unwrap();
    let dspark = DSpark::open(&k3, &fixture("tiny-dspark"), Spine::Auto).unwrap();
    let prompt: Vec<u32> =
        serde_json::from_value(json("tiny-k3/golden.json")["cases"][1]["prompt_ids"].take())
            .unwrap();
    let feeds = [
        Feed::ids(k3.sequence(), &[3, 4]),
        Feed::ids(k3.sequence(), &prompt).capture_hidden(dspark.hidden_layers()),
    ];
    let outputs = k3.pass(feeds).finish().unwrap();
    assert!(outputs[0].hidden.is_none());
    let sums = &outputs[1].hidden.as_ref().unwrap().sums;
    assert_eq!(sums.len(), 5);
    for (sum, layer) in sums.iter().zip([1, 2, 5, 7, 8]) {
        let expected = floats("tiny-k3/golden.safetensors", &format!("p7.layers.{layer}.hidden"));
        let tolerance = 1e-4 * expected.iter().fold(0.0, |most, x| x.abs().max(most));
        assert_close(&k3.0.ops.download(&sum[0]).unwrap(), &expected, tolerance);
    }
}

#[test]
fn the_released_settings_give_the_published_rotation() {
    let (dir, mut config) = (tempfile::tempdir().unwrap(), json("tiny-dspark/config.json"));
    config["qk_rope_head_dim"] = 64.into();
    let path = dir.path().join("config.json");
    std::fs::write(&path, config.to_string()).unwrap();
    let yarn = Config::read(&ConfigFile::read(&path).unwrap()).unwrap().yarn;
    for (pair, speed) in
        [(1, 0.713_111_1), (15, 6.271_303e-3), (20, 6.472_429e-4), (31, 8.764_413e-7)]
    {
        assert_close(&[yarn.speeds[pair]], &[speed], speed * 1e-6);
    }
    assert_close(&[(yarn.gain / 192f64.sqrt()) as f32], &[0.130_860_8], 1e-7);
}

#[test]
fn a_dspark_for_another_model_or_with_other_tensors_is_refused() {
    let granite = Model::open(fixture("tiny-granite-moe")).unwrap();
    let error = DSpark::open(&granite, &fixture("tiny-dspark"), Spine::Auto).err().unwrap();
    assert!(error.to_string().contains("made for another model"), "{error}");

    let dir = tempfile::tempdir().unwrap();
    std::fs::copy(fixture("tiny-dspark/config.json"), dir.path().join("config.json")).unwrap();
    let file = std::fs::read(fixture("tiny-dspark/model.safetensors")).unwrap();
    let mut tensors = SafeTensors::deserialize(&file).unwrap().tensors();
    let norm = tensors.iter().find(|(name, _)| name == "final_norm.weight").unwrap().1.clone();
    tensors.push(("fc_norm.0.weight".into(), norm));
    safetensors::serialize_to_file(tensors, None, &dir.path().join("model.safetensors")).unwrap();
    let error = DSpark::memory(dir.path(), Spine::Auto).unwrap_err();
    assert!(error.to_string().contains("fc_norm.0.weight"), "{error}");
}
