//! K3.1, whose MLA layers attend to the positions that an indexer chooses.

use std::path::Path;

use deltafin_model::{DSpark, Device, Error, Family, Feed, Model, Settings, Spine};
use deltafin_storage::OpenOptions;
use deltafin_tests::tiny_k31;
use proptest::collection::vec;
use proptest::prelude::*;
use safetensors::SafeTensors;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::bad_input::assert_refused;
use crate::goldens::{Golden, LOGIT_TOLERANCE, check_k3_case, ids};
use crate::long_passes::prompt;
use crate::reference::Reference;
use crate::{all_logits, assert_close, assert_same_bits, cases, fixture, generate, run};

/// Tiny K3.1's.
const TOP_K: usize = 19;
pub(crate) const MLA_SHARDS: [&str; 3] = ["00004", "00008", "00010"];

fn edited(edit: impl FnOnce(&mut Value)) -> TempDir {
    let dir = tiny_k31();
    let mut config = crate::json(&dir.path().join("config.json"));
    edit(&mut config);
    std::fs::write(dir.path().join("config.json"), config.to_string()).unwrap();
    dir
}

fn with_top_k(top_k: usize) -> TempDir {
    edited(|config| config["text_config"]["dsa_config"]["index_topk"] = json!(top_k))
}

/// Sets every BF16 value of this tensor of each indexer.
fn fill(dir: &Path, tensor: &str, value: f32) {
    for shard in MLA_SHARDS {
        let path = dir.join(format!("model-{shard}-of-000013.safetensors"));
        let mut bytes = std::fs::read(&path).unwrap();
        let (header, all) = SafeTensors::read_metadata(&bytes).unwrap();
        let (_, info) = all.tensors().into_iter().find(|(name, _)| name.ends_with(tensor)).unwrap();
        let data = &mut bytes[8 + header..][info.data_offsets.0..info.data_offsets.1];
        data.as_chunks_mut().0.fill(((value.to_bits() >> 16) as u16).to_le_bytes());
        std::fs::write(path, bytes).unwrap();
    }
}

/// The first `cases` with the released spine, and the one with the int8 spine.
pub(crate) fn check_goldens(device: Device, cases: usize) {
    let (dir, golden) = (tiny_k31(), Golden::of("tiny-k3.1"));
    let open = |spine| Model::builder(&dir).device(device).spine(spine).open().unwrap();
    let model = open(Spine::Bf16);
    (0..cases).for_each(|case| check_k3_case(&model, &golden, &golden.json["cases"][case]));
    check_k3_case(&open(Spine::Int8), &golden, &golden.json["int8_case"]);
}

/// A sequence that has `before` positions takes a draft beside another sequence, keeps `kept` of its
/// rows, is saved and restored, and goes on one token at a time.
pub(crate) fn check_same_bits(model: &Model, before: usize, (kept, rejected): (usize, usize)) {
    let (len, ids) = (before + kept, prompt((before + kept + 3) as u32));
    let expected = all_logits(model, &ids);
    let draft = [&ids[..len], &vec![7; rejected]].concat();
    let feeds = [
        Feed::ids(model.sequence(), &[9; TOP_K + 2]),
        Feed::ids(model.sequence(), &draft).logits(draft.len()).stage(kept + rejected),
    ];
    let output = model.pass(feeds).finish().unwrap().remove(1);
    assert_same_bits(&output.logits[..len], &expected[..len]);
    let mut sequence = output.sequence;
    sequence.commit(kept).unwrap();

    let pages: Vec<_> = (0..len.div_ceil(64)).map(|at| sequence.save_page(at).unwrap()).collect();
    let pages: Vec<_> = pages.iter().map(Vec::as_slice).collect();
    let restored = model.restore(len, &pages, &sequence.save_recurrence().unwrap()).unwrap();
    for mut sequence in [sequence, restored] {
        for at in len..ids.len() {
            let logits;
            (sequence, logits) = run(model, Feed::ids(sequence, &ids[at..=at]));
            assert_same_bits(&logits, &expected[at..=at]);
        }
    }
}

#[test]
fn tiny_k31_gives_the_golden_ids_and_logits_with_either_spine() {
    check_goldens(Device::Cpu, 3);
}

#[test]
fn the_released_top_k_gives_the_golden_ids_and_logits() {
    let (dir, golden) = (with_top_k(2048), Golden::of("tiny-k3.1"));
    check_k3_case(&Model::open(&dir).unwrap(), &golden, &golden.json["wide_case"]);
}

#[test]
fn every_position_has_the_golden_logits_here_and_in_the_plain_reference() {
    let (dir, golden) = (tiny_k31(), Golden::of("tiny-k3.1"));
    let (prompt, expected) =
        (ids(&golden.json["cases"][1]["prompt_ids"]), golden.floats("traced.logits"));
    let found = all_logits(&Model::open(&dir).unwrap(), &prompt).concat();
    assert_close(&found, &expected, LOGIT_TOLERANCE);
    let plain = Reference::open(dir.path()).logits(&prompt[..TOP_K + 3]);
    assert_close(&plain, &expected[..plain.len()], 1e-4);
}

#[test]
fn up_to_the_top_k_it_has_the_bits_of_k3_and_no_further() {
    let (dir, ids) = (tiny_k31(), prompt(TOP_K as u32 + 1));
    let [k31, k3] =
        [dir.path(), &fixture("tiny-k3")].map(|dir| all_logits(&Model::open(dir).unwrap(), &ids));
    assert_same_bits(&k31[..TOP_K], &k3[..TOP_K]);
    assert_ne!(k31[TOP_K], k3[TOP_K]);
}

#[test]
fn ties_go_to_the_lower_position() {
    let (dir, ids) = (with_top_k(4), prompt(9));
    fill(dir.path(), "indexer.weights_proj.weight", 0.0);
    let model = Model::builder(&dir).storage(OpenOptions::default().allow_zeros()).open().unwrap();
    let expected = Reference::open(dir.path()).logits(&ids);
    assert_close(&all_logits(&model, &ids).concat(), &expected, LOGIT_TOLERANCE);
}

#[test]
fn a_score_that_is_nan_is_an_error() {
    let dir = tiny_k31();
    fill(dir.path(), "indexer.wq_b.weight", f32::NAN);
    let model = Model::open(&dir).unwrap();
    let sequence = run(&model, Feed::ids(model.sequence(), &prompt(TOP_K as u32))).0;
    assert!(matches!(model.pass([Feed::ids(sequence, &[5])]).finish(), Err(Error::NotFinite)));
}

proptest! {
    #![proptest_config(cases(10))]

    #[test]
    fn neighbours_rejected_drafts_and_snapshots_never_change_a_bit(
        int8: bool, before in prop_oneof![3 => TOP_K - 8..TOP_K + 2, 1 => 55..70usize, 1 => 160..195usize],
        kept in 0..8usize, rejected in 1..8usize,
    ) {
        let (dir, spine) = (tiny_k31(), if int8 { Spine::Int8 } else { Spine::Bf16 });
        check_same_bits(&Model::builder(&dir).spine(spine).open().unwrap(), before, (kept, rejected));
    }

    #[test]
    fn threads_cuts_and_chunks_never_change_a_bit(
        threads in 1..6usize, ids in vec(0..500u32, 15..220), step in 1..70usize, chunks in 1..4usize,
    ) {
        let dir = tiny_k31();
        let [plain, model] = [1, threads].map(|threads| Model::builder(&dir).threads(threads).open().unwrap());
        let (mut sequence, mut found) = (model.sequence(), Vec::new());
        for ids in ids.chunks(step) {
            let logits;
            (sequence, logits) = run(&model, Feed::ids(sequence, ids).logits(ids.len()).in_chunks(chunks.min(ids.len())));
            found.extend(logits);
        }
        assert_same_bits(&found, &all_logits(&plain, &ids));
    }
}

#[test]
fn a_streamed_int8_spine_never_changes_a_bit() {
    let dir = crate::shapes::indexed_checkpoint(0, 40);
    let open = |ram| Model::builder(&dir).device(Device::Cpu).spine(Spine::Int8).ram(ram).open();
    let Err(Error::Memory { needed, .. }) = open(1000) else { panic!("a kilobyte was enough") };
    let (tight, roomy) = (open(needed).unwrap(), open(u64::MAX).unwrap());
    assert!(tight.plan().spine_streamed > 0);
    let (ids, settings) = ((0..9).collect::<Vec<_>>(), Settings::default().max_new(2));
    let [found, expected] =
        [tight, roomy].map(|model| generate(&mut model.session(), &ids, &settings).1);
    assert_same_bits(&found, &expected);
}

#[test]
fn the_indexers_settings_decide_and_not_the_label() {
    let relabelled = edited(|config| config["model_type"] = json!("kimi_k3"));
    let (dir, ids) = (tiny_k31(), prompt(30));
    let [found, expected] = [&relabelled, &dir].map(|dir| Model::open(dir).unwrap());
    assert_eq!([found.family(), expected.family()], [Family::KimiK31; 2]);
    assert_same_bits(&all_logits(&found, &ids), &all_logits(&expected, &ids));

    for (label, naming) in [("kimi_k31", "`dsa_config` is missing"), ("kimi_k3", ".indexer.")] {
        let dir = edited(|config| {
            (config["model_type"], config["text_config"]["dsa_config"]) =
                (json!(label), json!(null));
        });
        assert_refused(Model::open(&dir), naming);
    }
    for shard in MLA_SHARDS {
        let (dir, name) = (tiny_k31(), format!("model-{shard}-of-000013.safetensors"));
        std::fs::copy(fixture("tiny-k3").join(&name), dir.path().join(&name)).unwrap();
        assert_refused(Model::open(&dir), "indexer.wq_b");
    }
}

#[test]
fn other_settings_of_the_indexer_are_refused_by_name() {
    let with = |key: &str, value| edited(|config| config["text_config"]["dsa_config"][key] = value);
    for (key, value) in [
        ("dsa_layers", json!([4, 8])),
        ("index_rope_dim", json!(64)),
        ("index_k_norm_type", json!("rmsnorm")),
        ("index_topk_freq", json!(4)),
        ("index_topk", json!(0)),
        ("index_num_heads", json!(-1)),
        ("index_head_dim", json!(null)),
        ("index_window", json!(128)),
    ] {
        let dir = with(key, value);
        assert_refused(Model::open(&dir), key);
    }
    for key in ["index_num_heads", "index_head_dim"] {
        let dir = with(key, json!(1 << 24));
        assert_refused(Model::open(&dir), "wq_b");
    }
    for key in ["index_skip_topk_offset", "index_topk"] {
        let dir = with(key, json!(1 << 24));
        assert_eq!(all_logits(&Model::open(&dir).unwrap(), &[5]).len(), 1);
    }
    let nvfp4 = edited(|config| {
        config["quantization_config"] = json!({ "quant_method": "modelopt_mixed" })
    });
    assert_refused(Model::open(&nvfp4), "NVFP4");
}

#[test]
fn it_takes_neither_k3s_snapshots_nor_its_dspark() {
    let dir = tiny_k31();
    let models = [dir.path(), &fixture("tiny-k3")].map(|dir| Model::open(dir).unwrap());
    assert_ne!(models[0].fingerprint(), models[1].fingerprint());
    for (from, to) in [(&models[0], &models[1]), (&models[1], &models[0])] {
        let sequence = run(from, Feed::ids(from.sequence(), &[5, 6])).0;
        let (page, state) = (sequence.save_page(0).unwrap(), sequence.save_recurrence().unwrap());
        assert!(to.restore(2, &[&page], &state).is_err());
    }
    assert_refused(DSpark::open(&models[0], &fixture("tiny-dspark"), Spine::Auto), "another model");
}
