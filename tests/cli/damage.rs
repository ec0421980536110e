//! Damage in files that have no checksums, and `verify` on models that are read in place.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, symlink};
use std::path::{Path, PathBuf};

use deltafin_hub::KIMI_K3;
use deltafin_tests::{
    Outcome, Sandbox, assert_contains, fixture,
    hub::{COMMIT, sha256},
    upstream,
};

use crate::sandbox;
use crate::setup::{checkpoint_logits, finish, logits, mock, online};

const SHARD: &str = "model-00003-of-000013.safetensors";
const EXPERT: &str = "old/k3-experts/L2-E5.bin";

fn run(sandbox: &Sandbox, model: &str) -> Outcome {
    let prompt = (1..200).map(|id| id.to_string()).collect::<Vec<_>>().join(",");
    sandbox.run(&["run", "--model", model, "--prompt-ids", &prompt, "--max-new", "1"])
}

/// Replaces the second half of a file with a hole, or with zeros that are written out.
fn blank_half(path: &Path, is_hole: bool) {
    let file = File::options().write(true).open(path).unwrap();
    let len = file.metadata().unwrap().len();
    file.set_len(len / 2).unwrap();
    match is_hole {
        true => file.set_len(len).unwrap(),
        false => file.write_all_at(&vec![0; (len - len / 2) as usize], len / 2).unwrap(),
    }
}

fn flip(path: &Path, from_end: usize) {
    let mut bytes = fs::read(path).unwrap();
    let at = bytes.len() - from_end;
    bytes[at] ^= 1;
    fs::write(path, bytes).unwrap();
}

fn install(sandbox: &Sandbox) {
    upstream::install(fixture("tiny-k3").as_ref(), &sandbox.path("old"));
}

/// Lays tiny K3 out as Hugging Face's tools cache Kimi K3, and returns the repository's folder.
fn cache(sandbox: &Sandbox) -> PathBuf {
    let repo = sandbox.path(".cache/huggingface/hub/models--moonshotai--Kimi-K3");
    let snapshot = repo.join("snapshots").join(COMMIT);
    for dir in [&snapshot, &repo.join("blobs"), &repo.join("refs")] {
        fs::create_dir_all(dir).unwrap();
    }
    fs::write(repo.join("refs/main"), COMMIT).unwrap();
    for file in upstream::files(fixture("tiny-k3").as_ref()) {
        let bytes = fs::read(&file).unwrap();
        let blob = format!("blobs/{}", sha256(&bytes));
        fs::write(repo.join(&blob), bytes).unwrap();
        symlink(format!("../../{blob}"), snapshot.join(file.file_name().unwrap())).unwrap();
    }
    repo
}

#[test]
fn a_shard_that_is_half_zeros_is_neither_run_nor_packed_nor_passed() {
    for (model, shard) in [("tiny-k3", SHARD), ("tiny-granite-moe", "model.safetensors")] {
        for (is_hole, cause) in [(true, "has a hole"), (false, "run of zeros")] {
            let sandbox = sandbox();
            blank_half(&sandbox.copy_fixture(model, "m").join(shard), is_hole);
            for error in
                [run(&sandbox, "m").error(), sandbox.run(&["pack", "m", "--out", "a"]).error()]
            {
                assert!(error.contains(shard) && error.contains(cause), "{error}");
            }
            let verified = sandbox.run(&["verify", "--model", "m"]);
            assert_contains(&verified.stderr, cause);
            assert_contains(&verified.stdout, "not checked against the hub's hashes");
            verified.error();
            if is_hole {
                assert_contains(&sandbox.run(&["doctor", "--model", "m"]).error(), cause);
            }
        }
    }
}

#[test]
fn a_zeroed_file_of_an_upstream_install_is_named() {
    let embedding = "old/k3-resident/tensors/language_model.model.embed_tokens.weight";
    let norm = "old/k3-resident/tensors/language_model.model.norm.weight";
    for name in [EXPERT, embedding, norm] {
        let sandbox = sandbox();
        install(&sandbox);
        let len = sandbox.path(name).metadata().unwrap().len();
        fs::write(sandbox.path(name), vec![0; len as usize]).unwrap();
        assert_contains(&run(&sandbox, "old").error(), name);
        assert_contains(&sandbox.run(&["pack", "old", "--out", "a"]).error(), name);
        assert_contains(&sandbox.run(&["verify", "--model", "old"]).stderr, name);
    }
}

#[test]
fn a_checkpoint_is_verified_against_the_repository_that_is_named() {
    let (sandbox, mock) = (sandbox(), mock("test/tiny"));
    let dir = sandbox.copy_fixture("tiny-k3", "m");
    let verify =
        |more: &[&str]| finish(&mut online(&sandbox, &mock, &[&["verify", "--model", "m"], more]));
    assert_contains(&verify(&["--repo", "test/tiny"]).success().stdout, "Checked 13 of 13 shards");
    flip(&dir.join(SHARD), 500);
    assert_contains(&verify(&[]).success().stdout, "--repo OWNER/NAME` names it");
    assert_contains(&verify(&["--repo", "test/tiny"]).stderr, &format!("{SHARD} does not match"));
    assert_contains(&verify(&["--repair"]).error(), "never modifies");
}

#[test]
fn an_upstream_install_is_verified_against_the_hubs_hashes() {
    let (sandbox, mock) = (sandbox(), mock(KIMI_K3.id));
    install(&sandbox);
    let verify = || finish(&mut online(&sandbox, &mock, &[&["verify", "--model", "old"]]));
    assert_contains(&verify().success().stdout, "Checked 13 of 13 shards");
    assert!(mock.bytes_served() < 500_000, "only headers are downloaded");
    flip(&sandbox.path(EXPERT), 500);
    let damaged = verify();
    assert_contains(&damaged.stderr, "L2-E5.bin differs");
    assert_contains(&damaged.error(), "setup --full");
    assert_contains(&sandbox.run(&["verify", "--model", "old"]).stdout, "downloads are off");
}

#[test]
fn kimi_k3_in_the_hugging_face_cache_is_found_run_and_verified_offline() {
    let sandbox = sandbox();
    let repo = cache(&sandbox);
    let expected = checkpoint_logits(&sandbox, "auto");
    for model in [&[][..], &["--model", "kimi-k3"], &["--model", repo.to_str().unwrap()]] {
        assert!(logits(&sandbox, sandbox.command(&["run"]).args(model)) == expected);
    }
    assert_contains(&sandbox.run(&["doctor"]).success().stdout, "a checkpoint in");
    assert_contains(&sandbox.run(&["setup"]).success().stdout, "deltafin pack");
    sandbox.run(&["pack", repo.to_str().unwrap(), "--out", "a"]).success();
    sandbox.run(&["setup", "--model", "b", "--drive", "c", "--no-dspark"]).success();
    assert!(logits(&sandbox, &mut sandbox.command(&["run", "--model", "b"])) == expected);
    assert_contains(&sandbox.run(&["verify"]).success().stdout, "Checked 13 of 13 shards");

    let shard = repo.join("snapshots").join(COMMIT).join(SHARD);
    flip(&shard, 500);
    assert_contains(&sandbox.run(&["verify"]).stderr, "does not match the hub's hash");
    fs::remove_file(shard).unwrap();
    assert_contains(&sandbox.run(&["doctor"]).error(), "no model is installed");
    assert_contains(&run(&sandbox, repo.to_str().unwrap()).error(), SHARD);
}

#[test]
fn an_expired_saved_token_is_named_and_does_not_stop_a_public_download() {
    let (sandbox, mock) = (sandbox(), mock("test/tiny"));
    let token = sandbox.path(".cache/huggingface/token");
    fs::create_dir_all(token.parent().unwrap()).unwrap();
    fs::write(&token, "hf_expired\n").unwrap();
    let setup = |dir| {
        finish(&mut online(&sandbox, &mock, &[&["setup", "--repo", "test/tiny", "--model", dir]]))
    };
    mock.refuse_tokens();
    assert_contains(&setup("a").success().stderr, token.to_str().unwrap());
    mock.require_token("hf_other");
    assert_contains(&setup("b").error(), token.to_str().unwrap());
}

#[test]
fn verify_uses_a_checkpoint_s_sidecars_and_checks_them() {
    let sandbox = sandbox();
    let dir = sandbox.copy_fixture("tiny-k3", "m");
    let verify = || sandbox.run(&["verify", "--model", "m"]);
    for command in ["convert-experts-scale4", "convert-spine-int8"] {
        sandbox.run(&[command, "--model", "m"]).success();
    }
    verify().success();
    let int8 = "k3-resident-int8/tensors/language_model.lm_head.weight";
    fs::write(dir.join(format!("{int8}.row-i8.json")), "{}").unwrap();
    for (file, from_end) in
        [(SHARD, 500), ("deltafin-scale4/L2.ds4", 4090), (&format!("{int8}.i8"), 500)]
    {
        flip(&dir.join(file), from_end);
        assert_contains(&verify().stderr, file);
        flip(&dir.join(file), from_end);
    }
}
