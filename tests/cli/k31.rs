//! Kimi K3.1 is installed, found and kept apart from Kimi K3.

use std::fs;
use std::path::{Path, PathBuf};

use deltafin_hub::{KIMI_K3, KIMI_K31};
use deltafin_tests::hub::MockHub;
use deltafin_tests::upstream::files;
use deltafin_tests::{Sandbox, assert_contains, commas, fixture, fixture_json, tiny_k31};
use serde_json::{Map, Value};
use tempfile::TempDir;

use crate::sandbox;
use crate::setup::{finish, online};

const BY_NAME: [&str; 2] = ["--model", "kimi-k3.1"];

fn text(dir: &TempDir) -> &str {
    dir.path().to_str().unwrap()
}

fn data_dir(sandbox: &Sandbox) -> PathBuf {
    let data =
        if cfg!(target_os = "macos") { "Library/Application Support" } else { ".local/share" };
    sandbox.path(data).join("deltafin")
}

fn assert_golden(sandbox: &Sandbox, model: &str) {
    let case = &fixture_json("tiny-k3.1/golden.json")["int8_case"];
    let prompt = commas(&case["prompt_ids"]);
    let flags = ["--spine", "int8", "--prompt-ids", &prompt, "--max-new", "16", "--json"];
    let answer = sandbox.run(&[&["run", "--model", model][..], &flags].concat()).json();
    assert_eq!(answer["output_ids"], case["greedy_ids"]);
}

#[test]
fn setup_installs_it_in_its_own_folder_with_its_licence_and_without_dspark() {
    let (sandbox, source) = (sandbox(), tiny_k31());
    fs::write(source.path().join("LICENSE"), "terms").unwrap();
    let mock = MockHub::serving(KIMI_K31.id, source.path());
    let setup = |flags: &[&str]| {
        finish(online(&sandbox, &mock, &[&["setup"], &BY_NAME, flags]).env("DELTAFIN_ROOT", "k3"))
    };
    let absent = sandbox.run(&["run", "--model", "kimi-k3.1"]).error();
    assert_contains(&absent, "`deltafin setup --model kimi-k3.1`");
    assert_contains(&setup(&["--repo", KIMI_K3.id]).error(), "leave --repo out");

    // The pinned commit has a pinned config.json, which the tiny one is not.
    let pinned = setup(&[]);
    assert_contains(&pinned.stderr, KIMI_K31.commit);
    assert_contains(&pinned.stderr, "config.json");
    assert!(!data_dir(&sandbox).exists());

    let done = setup(&["--revision", "main"]).success();
    assert_contains(&done.stderr, "Kimi K3.1 Pro License");
    let store = data_dir(&sandbox).join("kimi-k3.1");
    assert_eq!(fs::read_to_string(store.join("LICENSE")).unwrap(), "terms");
    assert!(!store.join("k3-draft-dspark").exists() && !sandbox.path("k3").exists());
    setup(&[]).success();
    assert_golden(&sandbox, "kimi-k3.1");

    assert_contains(
        &sandbox.run(&["run", "--model", "kimi-k3"]).error(),
        "Kimi K3 is not installed",
    );
    assert_contains(&sandbox.run(&["setup-dspark", "--model", "kimi-k3.1"]).error(), "K3 alone");
    mock.add(KIMI_K3.id, fixture("tiny-k3").as_ref());
    let k3 = ["setup", "--repo", KIMI_K3.id, "--model", store.to_str().unwrap()];
    assert_contains(&finish(&mut online(&sandbox, &mock, &[&k3])).error(), "another model");
}

#[test]
fn its_name_never_means_another_model() {
    let sandbox = sandbox();
    assert_contains(
        &sandbox.run(&["fetch-weights", "--model", "kimi-k3.1"]).error(),
        "not installed",
    );
    sandbox.copy_fixture("tiny-k3", data_dir(&sandbox).join("kimi-k3.1"));
    for command in ["run", "setup"] {
        assert_contains(&sandbox.run(&[command, "--model", "kimi-k3.1"]).error(), "another model");
    }
}

#[test]
fn it_is_found_in_the_hugging_face_cache() {
    let sandbox = sandbox();
    let repo = ".cache/huggingface/hub/models--moonshotai--Kimi-K3.1-Pro";
    for fixture in ["tiny-k3", "tiny-k3.1"] {
        sandbox.copy_fixture(fixture, format!("{repo}/snapshots/{}", KIMI_K31.commit));
    }
    assert_golden(&sandbox, "kimi-k3.1");
    let news = sandbox.run(&["setup", "--model", "kimi-k3.1"]).success().stdout;
    assert!(news.starts_with("Kimi K3.1 is in the") && !news.contains("dspark"), "{news}");
}

#[test]
fn a_store_of_either_is_neither_packed_nor_repaired_from_the_other() {
    let (sandbox, k31, k3) = (sandbox(), tiny_k31(), fixture("tiny-k3"));
    for (own, other, store) in [(text(&k31), &*k3, "a"), (&*k3, text(&k31), "b")] {
        sandbox.run(&["pack", own, "--out", store]).success();
        assert_contains(&sandbox.run(&["pack", other, "--out", store]).error(), "another model");
        let repair = |from| sandbox.run(&["verify", "--repair", "--from", from, "--model", store]);
        assert_contains(&repair(other).error(), "holds Kimi K3.1");
        repair(own).success();
    }
    assert_golden(&sandbox, "a");
}

#[test]
fn in_k3s_old_folder_it_has_its_own_usage_counts_and_an_int8_spine_without_the_indexer() {
    let sandbox = sandbox();
    let count = |dir: &Path| fs::read_dir(dir).unwrap().count();
    sandbox.copy_fixture("tiny-k3", "model");
    sandbox.run(&["run", "--model", "model", "--prompt-ids", "5", "--max-new", "2"]).success();
    assert_eq!(count(&data_dir(&sandbox).join("usage")), 1);

    let model = sandbox.copy_fixture("tiny-k3.1", "model");
    sandbox.run(&["convert-spine-int8", "--model", "model"]).success();
    assert!(!format!("{:?}", files(&model.join("k3-resident-int8"))).contains("indexer"));
    assert_golden(&sandbox, "model");
    assert_eq!(count(&data_dir(&sandbox).join("usage")), 2);

    for file in fs::read_dir(data_dir(&sandbox).join("usage")).unwrap() {
        let file = file.unwrap().path().to_str().unwrap().to_owned();
        let plan = sandbox.run(&["pack", "model", "--out", "store", "--dry-run", "--usage", &file]);
        match file.ends_with("-k3.1.bin") {
            true => drop(plan.success()),
            false => assert_contains(&plan.error(), "another model"),
        }
    }
}

#[test]
fn whatever_its_folder_holds_no_command_fetches_k3_into_it() {
    let (sandbox, source) = (sandbox(), tiny_k31());
    let mock = MockHub::serving(KIMI_K31.id, source.path());
    let root = data_dir(&sandbox).join("kimi-k3.1");
    fs::create_dir_all(&root).unwrap();
    let aim = |command: &[&str]| finish(&mut online(&sandbox, &mock, &[command, &BY_NAME])).stderr;
    for command in [&["fetch-weights", "--dry-run"], &["setup-k3", "--check"]] {
        assert_contains(&aim(command), &format!("Looking at {}", KIMI_K31.id));
    }
    // As a setup leaves it that is stopped at its very start.
    fs::write(root.join("deltafin.lock"), "").unwrap();
    assert_contains(&aim(&["setup"]), &format!("Looking at {}", KIMI_K31.id));
}

#[test]
fn k3s_root_and_name_never_mean_it() {
    let (sandbox, source) = (sandbox(), tiny_k31());
    let mock = MockHub::serving(KIMI_K31.id, source.path());
    let setup = ["setup", "--repo", KIMI_K31.id, "--revision", "main"];
    finish(online(&sandbox, &mock, &[&setup]).env("DELTAFIN_ROOT", "k3")).success();
    assert!(!sandbox.path("k3").exists());
    assert_contains(&sandbox.run(&["doctor"]).stderr, "`--model kimi-k3.1` chooses it");

    let misnamed = sandbox.run(&["run", "--model", "kimi-k3", "--model-root", text(&source)]);
    assert_contains(&misnamed.error(), "holds Kimi K3.1");
    let flags = ["run", "--model", "kimi-k3.1", "--prompt-ids=5", "--max-new=1", "--draft=dspark"];
    assert_contains(&sandbox.run(&flags).success().stderr, "K3 alone");
}

#[test]
fn a_download_of_one_over_the_other_is_refused_until_it_has_finished() {
    let (sandbox, k31) = (sandbox(), tiny_k31());
    let k3 = sandbox.copy_fixture("tiny-k3", "k3");
    let note = |dir: &Path, shard: usize, commit: &str| {
        let notes = dir.join(".cache/huggingface/download");
        let name = format!("model-{shard:05}-of-000013.safetensors.metadata");
        fs::create_dir_all(&notes).unwrap();
        fs::write(notes.join(name), format!("{commit}\n{}\n1.5\n", "0".repeat(64))).unwrap();
    };
    let later = "1".repeat(40);
    for (dir, own, other) in
        [(k31.path(), &*later, KIMI_K3.commit), (&k3, KIMI_K3.commit, KIMI_K31.commit)]
    {
        let model = dir.to_str().unwrap();
        let run = ["run", "--model", model, "--prompt-ids=5", "--max-new=1"];
        note(dir, 1, own);
        note(dir, 11, other);
        for command in [&run[..], &["verify", "--model", model], &["pack", model, "--out", "store"]]
        {
            assert_contains(&sandbox.run(command).error(), "may mix Kimi K3 and K3.1");
        }
        note(dir, 11, own);
        sandbox.run(&run).success();
    }
    // K3 alone may come from several commits.
    note(&k3, 11, &later);
    sandbox.run(&["run", "--model", "k3", "--prompt-ids=5", "--max-new=1"]).success();
}

#[test]
fn sidecars_of_the_model_that_was_there_before_are_named_and_never_used() {
    let sandbox = sandbox();
    let model = sandbox.copy_fixture("tiny-k3", "model");
    let path = model.join("model-00002-of-000013.safetensors");
    let mut shard = fs::read(&path).unwrap();
    let start = 8 + u64::from_le_bytes(*shard.first_chunk().unwrap()) as usize;
    let header: Map<String, Value> = serde_json::from_slice(&shard[8..start]).unwrap();
    for (name, tensor) in header {
        if name.ends_with("weight_packed") || name.ends_with("q_proj.weight") {
            let [from, to]: [usize; 2] =
                serde_json::from_value(tensor["data_offsets"].clone()).unwrap();
            shard[start + from..start + to].iter_mut().step_by(2).for_each(|byte| *byte ^= 0x44);
        }
    }
    fs::write(path, shard).unwrap();
    let convert = |command: &[&str]| sandbox.run(&[command, &["--model", "model"]].concat());
    convert(&["convert-spine-int8"]).success();
    convert(&["convert-experts-scale4"]).success();

    for fixture in ["tiny-k3", "tiny-k3.1"] {
        sandbox.copy_fixture(fixture, "model");
    }
    for command in ["convert-spine-int8", "convert-experts-scale4"] {
        assert_contains(&convert(&[command]).error(), "made from other weights");
    }
    assert_contains(&convert(&["run", "--prompt-ids=5", "--max-new=1"]).error(), "--no-resume");
    convert(&["convert-experts-scale4", "--no-resume"]).success();
    assert_golden(&sandbox, "model");
}
