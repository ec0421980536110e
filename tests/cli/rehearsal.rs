//! `doctor --rehearse`, on a small model.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command};

use deltafin_tests::{Outcome, Sandbox, assert_contains};

use crate::sandbox;

fn rehearsal(sandbox: &Sandbox, flags: &[&str]) -> Command {
    fs::create_dir_all(sandbox.path("temp")).unwrap();
    let mut command = sandbox.command(&[&["doctor", "--rehearse", "--small"], flags].concat());
    command.env("TMPDIR", sandbox.path("temp"));
    command
}

/// One that has created its files, and has most of its work before it.
fn under_way(sandbox: &Sandbox) -> Child {
    let mut child = rehearsal(sandbox, &[]).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.as_mut().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().starts_with("Drive 1")));
    child
}

fn signal(child: &Child, signal: i32) {
    // SAFETY: this takes no pointer, and the child has not been waited for.
    assert_eq!(unsafe { libc::kill(child.id() as i32, signal) }, 0);
}

fn listing(dir: PathBuf) -> Vec<String> {
    let names = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> = names.map(|name| name.into_string().unwrap()).collect();
    names.sort();
    names
}

#[track_caller]
fn assert_nothing_is_left(sandbox: &Sandbox) {
    assert_eq!(listing(sandbox.path("")), ["temp"]);
    assert_eq!(listing(sandbox.path("temp")), [""; 0]);
}

#[test]
fn a_rehearsal_reports_speed_and_checks_without_a_path_and_leaves_nothing() {
    let sandbox = sandbox();
    let flags = ["--model", "private/k3", "--drive", "secret", "--spine", "int8", "--threads", "3"];
    let mut command = rehearsal(&sandbox, &[&flags[..], &["--ram", "1G"]].concat());
    let report = Outcome::of(&mut command, "").success().stdout;
    assert!(report.starts_with("Deltafin rehearsal report, format 1\n"), "{report}");
    for part in [
        "drive 1: ",
        "at most 1.00 GiB",
        "row-int8",
        "measured on 23 tokens",
        "waiting_for_experts=",
        "projected with that hit rate",
        "prompt:  64 tokens in",
        "prompt:  300 tokens in",
        "token by token: passed, 24 positions up to layer 5",
        "longer prompt: passed, 64 positions",
        "known answer: passed",
        "result:  passed",
    ] {
        assert_contains(&report, part);
    }
    assert!(!report.replace("B/s", "").contains('/'), "{report}");
    assert!(!report.contains("private") && !report.contains("secret"), "{report}");
    assert_nothing_is_left(&sandbox);
}

#[test]
fn what_cannot_be_rehearsed_is_refused_at_once() {
    let sandbox = sandbox();
    for (flags, cause) in [
        (&["--ram", "1M"][..], "needs at least"),
        (&["--model", "starter"], "is of Kimi K3"),
        (&["--model", concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml")], "cannot write in"),
        (&["--known-answer"], "cannot be used with"),
    ] {
        let outcome = Outcome::of(&mut rehearsal(&sandbox, flags), "");
        assert!(outcome.stdout.is_empty() && !outcome.stderr.contains("Rehearsing"));
        assert_contains(&outcome.error(), cause);
        assert_nothing_is_left(&sandbox);
    }
    assert_contains(&sandbox.run(&["doctor", "--drive", "b"]).error(), "--rehearse");
}

#[test]
fn ctrl_c_leaves_nothing() {
    let sandbox = sandbox();
    let mut child = under_way(&sandbox);
    signal(&child, libc::SIGINT);
    assert_eq!(child.wait().unwrap().code(), Some(130));
    assert_nothing_is_left(&sandbox);
}

#[test]
fn what_a_killed_rehearsal_left_is_cleared_and_nothing_else() {
    let (sandbox, temp) = (sandbox(), |sandbox: &Sandbox| listing(sandbox.path("temp")));
    let mut first = under_way(&sandbox);
    signal(&first, libc::SIGSTOP);
    let theirs = sandbox.path("temp/deltafin-rehearsal-notes");
    fs::create_dir(&theirs).unwrap();
    fs::write(theirs.join("config.json"), "{}").unwrap();
    let (before, refused) = (temp(&sandbox), ["--ram", "1M"]);
    Outcome::of(&mut rehearsal(&sandbox, &refused), "").error();
    let while_alive = temp(&sandbox);
    first.kill().unwrap();
    first.wait().unwrap();
    assert_eq!((before.len(), while_alive), (2, before));

    Outcome::of(&mut rehearsal(&sandbox, &refused), "").error();
    assert_eq!(temp(&sandbox), ["deltafin-rehearsal-notes"]);
    assert_eq!(listing(theirs), ["config.json"]);
}

#[test]
fn setup_and_the_doctor_suggest_it_before_kimi_k3_is_downloaded() {
    let (sandbox, command) = (sandbox(), "`deltafin doctor --rehearse`");
    assert_contains(&sandbox.run(&["doctor"]).stdout, command);
    assert_contains(&sandbox.run(&["setup", "--dry-run"]).stdout, command);
    assert_contains(&sandbox.run(&["setup"]).stderr, command);
    assert!(!sandbox.run(&["setup", "--repo", "test/tiny"]).stderr.contains(command));
}
