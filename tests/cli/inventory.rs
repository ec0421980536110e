//! `list` and `rm`.

use std::fs;
use std::io::{BufRead, BufReader, Write};

use deltafin_hub::{QWEN3_SMALL, STARTER};
use deltafin_tests::upstream::{self, files, fingerprint};
use deltafin_tests::{Sandbox, assert_contains, fixture};

use crate::store::{assert_sound, weights};
use crate::{on, sandbox};

fn pack(sandbox: &Sandbox) {
    sandbox
        .run(&["pack", &fixture("tiny-k3"), "--out=store", "--drive=one", "--drive=two"])
        .success();
}

/// A file over 16 MiB is known by its length.
fn weights_of(model: &deltafin_hub::Pinned, path: &std::path::Path) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    let largest = model.files().into_iter().map(|file| file.size).max().unwrap();
    fs::File::create(path).unwrap().set_len(largest).unwrap();
}

#[test]
fn a_store_is_listed_and_deleted_on_all_its_drives_after_a_yes_and_other_files_stay() {
    let sandbox = sandbox();
    pack(&sandbox);
    weights_of(&QWEN3_SMALL, &sandbox.path("store/k3-draft-qwen3-0.6b-base/model.safetensors"));
    let listed = sandbox.run(&["list"]).success().stdout;
    for part in ["/store\n", "/one/deltafin-", "/two/deltafin-", "qwen3-0.6b-base "] {
        assert_contains(&listed, part);
    }
    let on_one = weights(&sandbox.path("one")).with_file_name("backup/mine");
    let mine = [on_one, sandbox.path("store/notes.txt"), sandbox.path("two/weights.bin")];
    mine.iter().for_each(|path| fs::write(path, "mine").unwrap());

    assert_contains(&sandbox.run(&["rm", "store"]).error(), "--yes");
    assert_eq!(sandbox.pipe(&["rm", "store"], "n\n").code, Some(1));
    assert_contains(
        &sandbox.run(&["rm", "-y", "store", "absent"]).error(),
        "nothing is called absent",
    );
    let mut chat =
        sandbox.command(&["chat", "--model=store", "--max-new=1", "--no-save"]).spawn().unwrap();
    writeln!(chat.stdin.as_ref().unwrap(), "Hi").unwrap();
    BufReader::new(chat.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    assert_contains(&sandbox.run(&["rm", "-y", "store"]).error(), "has the model open");
    assert!(chat.wait().unwrap().success());
    fs::rename(sandbox.path("two"), sandbox.path("away")).unwrap();
    assert_contains(&sandbox.run(&["rm", "-y", "store"]).error(), "connect its drive");
    fs::rename(sandbox.path("away"), sandbox.path("two")).unwrap();
    assert_sound(&sandbox, "store");

    assert_contains(&sandbox.pipe(&["rm", "store"], "y\n").success().stderr, "store stays");
    assert_eq!(files(&sandbox.path("")), mine);
    assert_eq!(sandbox.run(&["list"]).success().stdout, "");
}

#[test]
fn a_store_that_is_reached_through_a_link_goes_with_its_drafters() {
    let sandbox = sandbox();
    pack(&sandbox);
    weights_of(&QWEN3_SMALL, &sandbox.path("store/k3-draft-qwen3-0.6b-base/model.safetensors"));
    std::os::unix::fs::symlink(sandbox.path("store"), sandbox.data("kimi-k3")).unwrap();
    sandbox.run(&["rm", "-y", "kimi-k3"]).success();
    assert!(!sandbox.path("store").exists() && !sandbox.data("kimi-k3").is_symlink());
}

#[test]
fn deleting_a_copy_of_a_store_s_folder_leaves_the_drives_to_the_original() {
    let sandbox = sandbox();
    pack(&sandbox);
    let mut copy = std::process::Command::new("cp");
    assert!(
        copy.arg("-R")
            .args([sandbox.path("store"), sandbox.path("copy")])
            .status()
            .unwrap()
            .success()
    );
    assert_contains(&sandbox.run(&["rm", "-y", "copy"]).success().stderr, "may still need it");
    assert!(!sandbox.path("copy").exists());
    assert_sound(&sandbox, "store");

    fs::rename(sandbox.path("store"), sandbox.path("moved")).unwrap();
    assert_contains(&sandbox.run(&["list"]).success().stdout, "missing");
    sandbox
        .run(&[
            "rm",
            "-y",
            sandbox.path("").canonicalize().unwrap().join("store").to_str().unwrap(),
        ])
        .success();
    assert_sound(&sandbox, "moved");
    sandbox.run(&["rm", "-y", "moved"]).success();
    assert!(files(&sandbox.path("")).is_empty());
}

#[test]
fn checkpoints_upstream_installs_and_other_revisions_are_never_deleted() {
    let sandbox = sandbox();
    upstream::install(&sandbox.copy_fixture("tiny-k3", "checkpoint"), &sandbox.path("root"));
    weights_of(&QWEN3_SMALL, &sandbox.path("root/k3-draft-qwen3-0.6b-base/model.safetensors"));
    let repo =
        sandbox.path(".cache/huggingface/hub/models--ibm-granite--granite-3.1-1b-a400m-instruct");
    let file = STARTER.files().into_iter().max_by_key(|file| file.size).unwrap();
    let blob = repo.join(format!("blobs/{}", file.digest));
    weights_of(&STARTER, &blob);
    let link = |revision: &str| {
        let path = repo.join(format!("snapshots/{revision}/{}", file.name));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(&blob, &path).unwrap();
        path
    };
    let other = link("other");
    let experts = sandbox.path("root/deltafin-downloads/experts");
    fs::create_dir_all(&experts).unwrap();
    fs::write(experts.join("thesis.bin"), "mine").unwrap();
    let before = fingerprint(&sandbox.path(""));
    link(STARTER.commit);
    sandbox.run(&["convert-experts-scale4", "--model-root=root"]).success();
    fs::write(experts.join("L1-E7.bin"), "").unwrap();

    for name in ["checkpoint", "root", "kimi-k3", "qwen3-0.6b-base", "."] {
        assert_contains(
            &sandbox.run(&["rm", "-y", name, "--model-root=root"]).error(),
            "only read",
        );
    }
    sandbox
        .run(&["rm", "-y", "starter", "deltafin-scale4", "deltafin-downloads", "--model-root=root"])
        .success();
    assert_eq!(fingerprint(&sandbox.path("")), before);
    fs::remove_file(other).unwrap();
    sandbox.run(&["rm", "-y", "starter"]).success();
    assert!(!blob.exists());
}

#[test]
fn caches_and_conversations_go_by_name_and_leave_strangers_in_their_folders() {
    let sandbox = sandbox();
    sandbox.pipe(&on("tiny-k3", "chat", &["--max-new=2"]), "Hi\n").success();
    let names = ["conversations", "snapshots", "usage"];
    let mine = names.map(|name| sandbox.data(name).join("1.txt"));
    mine.iter().for_each(|path| fs::write(path, "mine").unwrap());
    let listed = sandbox.run(&["list"]).success().stdout;
    names.iter().for_each(|name| assert_contains(&listed, &format!("\n{name} ")));
    sandbox.run(&[&["rm", "--yes"][..], &names].concat()).success();
    let mut left = files(&sandbox.path(""));
    left.retain(|file| !file.ends_with("written.json") && !file.ends_with("1.lock"));
    assert_eq!(left, mine);
}
