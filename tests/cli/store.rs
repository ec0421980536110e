//! `pack`, `drives` and `verify`.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Stdio,
    thread,
    time::Duration,
};

use deltafin_tests::{Outcome, Sandbox, assert_contains, fixture, upstream};

use crate::sandbox;

pub(crate) const SAME_DISK: &str = "--allow-same-disk";

/// The file of weights on the drive `dir`.
pub(crate) fn weights(dir: &Path) -> PathBuf {
    upstream::files(dir).into_iter().find(|file| file.ends_with("weights.bin")).unwrap()
}

pub(crate) fn assert_sound(sandbox: &Sandbox, store: &str) {
    assert_contains(&sandbox.run(&["verify", "--model", store]).success().stdout, "is sound");
}

/// Kills a command each time that it has run a little longer, until it ends by itself.
pub(crate) fn kill_until_done(sandbox: &Sandbox, args: &[&str], after_kill: impl Fn()) {
    for round in 0.. {
        let mut command = sandbox.command(args);
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        thread::sleep(Duration::from_secs_f64(0.004 * 1.4f64.powi(round)));
        child.kill().unwrap();
        let output = child.wait_with_output().unwrap();
        match output.status.code() {
            None => after_kill(),
            Some(code) => {
                return assert_eq!(code, 0, "{}", String::from_utf8_lossy(&output.stderr));
            }
        }
    }
}

#[test]
fn a_dry_run_shows_each_drive_and_writes_nothing() {
    let sandbox = sandbox();
    let args = ["pack", &fixture("tiny-k3"), "--out", "a", "--drive", "b=2MB", "--dry-run"];
    let plan = sandbox.run(&args).success().stdout;
    assert_eq!(plan.lines().count(), 3, "{plan}");
    assert_contains(&plan, "2.0 MB");
    assert!(!sandbox.path("a").exists() && !sandbox.path("b").exists());
}

#[test]
fn a_bad_request_is_one_line_with_the_remedy() {
    let (sandbox, k3) = (sandbox(), fixture("tiny-k3"));
    let pack = |more: &[&str]| sandbox.run(&[&["pack", &k3, "--out", "a"], more].concat()).error();
    assert_contains(&pack(&["--copies", "2"]), "add a drive");
    assert_contains(&pack(&["--copies", "2", "--drive", "unmounted"]), SAME_DISK);
    assert_contains(&pack(&["--drive", "a=1M"]), "not enough space");
    assert_contains(&pack(&["--drive", "b=lots"]), "write a size");
    assert_contains(&pack(&["--usage", "absent"]), "does not exist");
    assert_contains(&sandbox.run(&["pack", "absent", "--out", "a"]).error(), "no such folder");
    assert_contains(&sandbox.run(&["drives", "--model", &k3]).error(), "not a store");
}

#[test]
fn a_pack_that_is_killed_again_and_again_ends_as_the_same_store() {
    let (sandbox, k3) = (sandbox(), fixture("tiny-k3"));
    sandbox.run(&["pack", &k3, "--out", "calm"]).success();
    kill_until_done(&sandbox, &["pack", &k3, "--out", "killed"], || ());
    let contents = |dir| {
        let mut files = upstream::files(&sandbox.path(dir));
        files.sort();
        files.iter().map(|file| fs::read(file).unwrap()).collect::<Vec<_>>()
    };
    assert!(contents("killed") == contents("calm"));
    assert_sound(&sandbox, "killed");
}

#[test]
fn a_rebalance_that_is_killed_again_and_again_loses_nothing() {
    let sandbox = sandbox();
    for store in ["calm", "killed"] {
        sandbox.run(&["pack", &fixture("tiny-k3"), "--out", store]).success();
    }
    sandbox.run(&["drives", "--model", "calm", "add", "b"]).success();
    kill_until_done(&sandbox, &["drives", "add", "c", "--model", "killed"], || {
        let report = sandbox.run(&["verify", "--model", "killed"]).stdout;
        assert_contains(&report, "the store is sound");
    });
    let bytes = |dir| fs::read(weights(&sandbox.path(dir))).unwrap();
    assert!(bytes("killed") == bytes("calm") && bytes("c") == bytes("b"));
    assert_sound(&sandbox, "killed");
}

#[test]
fn drives_are_listed_pointed_to_and_removed() {
    let sandbox = sandbox();
    sandbox.run(&["pack", &fixture("tiny-granite-moe"), "--out", "a", "--drive", "b"]).success();
    let drives = |more: &[&str]| sandbox.run(&[&["drives", "--model", "a"], more].concat());
    assert_eq!(drives(&[]).success().stdout.matches(" 50% ").count(), 2);
    fs::rename(sandbox.path("b"), sandbox.path("remounted")).unwrap();
    assert_contains(&drives(&["list"]).success().stdout, "b (missing)");
    assert_contains(&drives(&["remove", "b"]).error(), "only copy");
    drives(&["relocate", "remounted"]).success();
    assert_contains(&drives(&["rebalance", "--copies=2", SAME_DISK]).success().stdout, "2 copies");
    assert_contains(&drives(&["remove", "remounted"]).error(), "--copies");
    drives(&["remove", "remounted", "--copies", "1"]).success();
    assert_sound(&sandbox, "a");
}

#[test]
fn verify_fails_on_damage_until_it_is_repaired() {
    let (sandbox, k3) = (sandbox(), fixture("tiny-k3"));
    sandbox.run(&["pack", &k3, "--out", "a", "--drive", "b", "--copies=2", SAME_DISK]).success();
    let verify = |more: &[&str]| sandbox.run(&[&["verify", "--model", "a"], more].concat());
    fs::write(weights(&sandbox.path("b")), "").unwrap();
    assert_contains(&verify(&[]).error(), "deltafin verify --repair");
    assert_contains(&verify(&["--repair"]).success().stdout, "is repaired");
    assert_sound(&sandbox, "a");

    ["a", "b"].iter().for_each(|drive| fs::write(weights(&sandbox.path(drive)), "").unwrap());
    assert_contains(&verify(&["--repair"]).error(), "--from");
    verify(&["--repair", "--from", &k3]).success();
    assert_sound(&sandbox, "a");
}

#[test]
fn the_commands_that_a_repair_names_replace_a_dead_drive() {
    let (sandbox, k3) = (sandbox(), fixture("tiny-k3"));
    sandbox.run(&["pack", &k3, "--out", "a", "--drive", "b", "--copies=2", SAME_DISK]).success();
    fs::remove_dir_all(sandbox.path("b")).unwrap();
    let advice = sandbox.run(&["verify", "--repair", "--model", "a"]).error();
    let (if_failed, _) = advice.split_once("otherwise").unwrap();
    for command in if_failed.split('`').skip(1).step_by(2) {
        let command = command.replace("FOLDER", "c");
        sandbox.run(&command.split(' ').skip(1).collect::<Vec<_>>()).success();
    }
    assert_sound(&sandbox, "a");
    assert_contains(&sandbox.run(&["drives", "--model", "a"]).success().stdout, "2 copies");
}

#[test]
fn an_upstream_install_packs_and_is_left_as_it_was() {
    let (sandbox, k3) = (sandbox(), fixture("tiny-k3"));
    upstream::install(Path::new(&k3), &sandbox.path("old"));
    let before = upstream::fingerprint(&sandbox.path("old"));
    sandbox.run(&["pack", "old", "--out", "a"]).success();
    sandbox.run(&["pack", &k3, "--out", "b"]).success();
    assert!(
        fs::read(weights(&sandbox.path("a"))).unwrap()
            == fs::read(weights(&sandbox.path("b"))).unwrap()
    );
    assert_eq!(upstream::fingerprint(&sandbox.path("old")), before);
}

/// Runs a few tokens with no expert cache. Also gives the logits, if the run succeeds.
fn generate(sandbox: &Sandbox, model: &str, spine: &str) -> (Outcome, Vec<u8>) {
    let _ = fs::remove_file(sandbox.path("logits"));
    let flags =
        "--prompt-ids 5,90,300,7,411 --max-new 6 --json --logits-out logits --expert-cache 0";
    let mut args = vec!["run", "--model", model, "--spine", spine];
    args.extend(flags.split(' '));
    (sandbox.run(&args), fs::read(sandbox.path("logits")).unwrap_or_default())
}

#[test]
fn logits_from_a_store_equal_those_from_its_checkpoint_bit_for_bit() {
    for model in [fixture("tiny-k3"), fixture("tiny-granite-moe")] {
        let sandbox = sandbox();
        sandbox.run(&["pack", &model, "--out", "a", "--drive", "b", "--spare", "300K"]).success();
        for spine in ["bf16", "int8"] {
            let [expected, found] = [&model, "a"].map(|model| {
                let (outcome, logits) = generate(&sandbox, model, spine);
                outcome.success();
                logits
            });
            assert!(!found.is_empty() && found == expected, "{model} {spine}");
        }
    }
}

#[test]
fn a_bad_copy_gives_one_warning_and_the_same_bits_and_no_copy_gives_the_repair() {
    let (sandbox, k3) = (sandbox(), fixture("tiny-k3"));
    sandbox.run(&["pack", &k3, "--out", "a", "--drive", "b", "--copies=2", SAME_DISK]).success();
    let (_, expected) = generate(&sandbox, &k3, "int8");
    let file = weights(&sandbox.path("a"));
    let sound = fs::read(&file).unwrap();
    for damaged in [Some(vec![0; sound.len()]), Some(sound[..sound.len() / 100].to_vec()), None] {
        damaged.map_or_else(|| fs::remove_file(&file), |bytes| fs::write(&file, bytes)).unwrap();
        let (outcome, logits) = generate(&sandbox, "a", "int8");
        let stderr = outcome.success().stderr;
        let warnings = stderr.lines().filter(|line| line.contains("verify"));
        assert_eq!(warnings.count(), 1, "{stderr}");
        assert!(logits == expected);
    }
    fs::remove_dir_all(sandbox.path("b")).unwrap();
    let error = generate(&sandbox, "a", "int8").0.error();
    assert_contains(&error, "a/weights.bin");
    assert_contains(&error, "deltafin verify --repair");
}

#[test]
fn a_drive_whose_writes_fail_does_not_stop_the_repair_of_the_others() {
    let (sandbox, k3) = (sandbox(), fixture("tiny-k3"));
    sandbox.run(&["pack", &k3, "--out", "a", "--drive", "b", "--copies=2", SAME_DISK]).success();
    let (weights, folder) =
        (sandbox.path("a/weights.bin"), fs::read_dir(sandbox.path("b")).unwrap().next());
    let sound = fs::read(&weights).unwrap();
    fs::write(&weights, vec![0; sound.len()]).unwrap();
    // Every small file is written under this name first.
    fs::create_dir_all(folder.unwrap().unwrap().path().join("backup/deltafin.draft/x")).unwrap();
    assert_contains(
        &sandbox.run(&["verify", "--repair", "--model", "a"]).stderr,
        "cannot be written",
    );
    assert!(fs::read(&weights).unwrap() == sound);
}
