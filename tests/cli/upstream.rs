//! An upstream install, and upstream's commands and variables.

use std::{fs, process::Command};

use deltafin_tests::{
    Sandbox, assert_contains, fixture, limit_descriptors,
    upstream::{add_int8, files, fingerprint, install},
};

use crate::{
    sandbox,
    setup::{checkpoint_logits, finish, logits, mock, online},
};

const K3: &str = "moonshotai/Kimi-K3";

fn installed() -> Sandbox {
    let sandbox = sandbox();
    install(fixture("tiny-k3").as_ref(), &sandbox.path("root"));
    sandbox
}

fn in_root(sandbox: &Sandbox, args: &[&str]) -> Command {
    let mut command = sandbox.command(args);
    command.env("DELTAFIN_ROOT", "root");
    command
}

#[test]
fn the_forks_install_runs_and_packs_with_fewer_descriptors_than_files_and_is_not_touched() {
    let sandbox = installed();
    add_int8(&sandbox.path("root"));
    let [second, hot] = ["root/b", "root/hot"].map(|dir| sandbox.path(dir));
    [&second, &hot].iter().for_each(|dir| fs::create_dir(dir).unwrap());
    for (index, path) in files(&sandbox.path("root/k3-experts")).iter().enumerate() {
        fs::copy(path, hot.join(path.file_name().unwrap())).unwrap();
        if index % 2 == 0 {
            fs::rename(path, second.join(path.file_name().unwrap())).unwrap();
        }
    }
    let before = fingerprint(&sandbox.path("root"));
    let forked = |args: &[&str]| {
        let mut command = in_root(&sandbox, args);
        command.env("K3_EXPERT_DIR_B", &second).env("K3_EXPERT_HOT_DIR", &hot);
        command.envs([("K3_EXPERT_READ_THREADS", "64"), ("K3_SPLIT_READ", "1"), ("K3_DEV", "cpu")]);
        limit_descriptors(&mut command, 256, 256);
        command
    };
    finish(&mut forked(&["pack", "root", "--out", "store"])).success();
    for spine in ["int8", "bf16"] {
        let expected = checkpoint_logits(&sandbox, spine);
        let mut run = forked(&["--expert-cache", "0", "--spine-read-threads", "4"]);
        assert!(logits(&sandbox, run.env("K3_SPINE", spine)) == expected, "{spine}");
        assert!(
            logits(&sandbox, &mut forked(&["run", "--model", "store", "--spine", spine]))
                == expected
        );
    }
    assert_contains(&finish(&mut forked(&["doctor"])).success().stdout, "432 experts in");
    assert_contains(&finish(&mut forked(&["verify"])).success().stdout, "Found no damage");
    assert_contains(&finish(&mut forked(&["setup", "--full"])).success().stderr, "lacks 0 experts");
    assert_eq!(fingerprint(&sandbox.path("root")), before);
}

#[test]
fn a_streamed_upstream_install_downloads_only_what_it_lacks() {
    let (sandbox, mock) = (installed(), mock(K3));
    for layer in 1..=3 {
        (0..48).for_each(|e| {
            fs::remove_file(sandbox.path(format!("root/k3-experts/L{layer}-E{e}.bin"))).unwrap()
        });
    }
    let command = |args: &[&str]| online(&sandbox, &mock, &[args, &["--model-root", "root"]]);
    finish(&mut command(&["setup"])).success();
    finish(&mut command(&["fetch-weights", "--layers", "1,5-6", "--dry-run"])).success();
    assert_contains(
        &finish(&mut command(&["fetch-weights", "--layers", "5-99"])).error(),
        "1 to 9",
    );
    assert_eq!(mock.bytes_served(), 0);
    finish(&mut command(&["fetch-weights", "--layers", "1,5-6"])).success();
    assert_eq!(mock.bytes_served(), 48 * 4896);
    let expected = checkpoint_logits(&sandbox, "bf16");
    assert!(logits(&sandbox, &mut command(&["run"])) == expected);
    finish(&mut command(&["fetch-weights"])).success();
    assert_eq!(mock.bytes_served(), 3 * 48 * 4896);
    assert!(logits(&sandbox, &mut in_root(&sandbox, &["run"])) == expected);
}

#[test]
fn the_converters_sidecars_are_read_and_change_no_bit() {
    let sandbox = installed();
    sandbox.copy_fixture("tiny-k3", "checkpoint");
    let expected = checkpoint_logits(&sandbox, "int8");
    for (root, more) in [("root", &["--output-root", "elsewhere"][..]), ("checkpoint", &[])] {
        let command = |args: &[&str]| sandbox.command(&[args, &["--model-root", root]].concat());
        let read = || {
            // It uses nearly every expert, so that no prefetch is wasted.
            let prompt = (1..400).map(|id| id.to_string()).collect::<Vec<_>>().join(",");
            let args = ["run", "--prompt-ids", &prompt, "--max-new", "1", "--json"];
            finish(&mut command(&args)).json()["stats"]["prefill_expert_bytes"].as_u64().unwrap()
        };
        let before = read();
        finish(&mut command(&["convert-spine-int8", "--checkpoint-rows", "64"])).success();
        assert_contains(&finish(&mut command(&["pack-spine"])).success().stdout, "Converted 0");
        finish(&mut command(&["pack-spine", "--verify-only"])).success();
        finish(command(&["convert-experts-scale4"]).args(more)).success();
        assert!(read() < before, "{root}");
        assert!(logits(&sandbox, &mut command(&["run", "--spine", "int8"])) == expected, "{root}");
    }
}

#[test]
fn variables_stand_for_flags_and_a_flag_wins() {
    let sandbox = installed();
    let run = |variables: &[(&str, &str)], flags: &[&str]| {
        let mut command = in_root(&sandbox, &["run", "--prompt-ids", "5", "--max-new", "1"]);
        finish(command.args(flags).envs(variables.iter().copied()))
    };
    let set = [("K3_SPINE", "int8"), ("K3_GEMV_THREADS", "3"), ("K3_REASONING_EFFORT", "low")];
    let plan = run(&set, &[]).success().stderr;
    ["row-int8", "3 threads"].iter().for_each(|part| assert_contains(&plan, part));
    assert_contains(&run(&set, &["--spine=bf16"]).success().stderr, "BF16");
    run(&[("K3_DEV", "mps"), ("K3_MOE", "metal"), ("K3_DTYPE", "fp32")], &["--device", "cpu"])
        .success();

    run(&[("K3_TRACE", "on")], &[]).success();
    run(&[("K3_TRACE", "off")], &["--router-trace", "own.jsonl"]).success();
    run(&[("K3_TRACE_PATH", "named.jsonl")], &[]).success();
    for trace in ["root/k3-meta/router_trace.jsonl", "root/own.jsonl", "root/named.jsonl"] {
        assert_eq!(fs::read_to_string(sandbox.path(trace)).unwrap().lines().count(), 9, "{trace}");
    }
    for (name, value) in [
        ("K3_DEV", "tpu"),
        ("K3_GEMV_THREADS", "0"),
        ("K3_EXPERT_PIN_GB", "lots"),
        ("K3_HOST_RESERVE_GB", "-1"),
        ("K3_MOE_TOP_K", "8"),
        ("K3_APPROX", "1"),
        ("K3_DTYPE", "fp16"),
    ] {
        assert_contains(&run(&[(name, value)], &[]).error(), name);
    }
}

#[test]
fn the_drafters_commands_check_what_is_there_and_refuse_other_bytes() {
    let (sandbox, mock) = (installed(), mock("Inferact/Kimi-K3-DSpark"));
    assert_contains(
        &finish(&mut in_root(&sandbox, &["setup-qwen", "--check"])).error(),
        "qwen3-0.6b",
    );
    let audit = ["setup-dspark", "--audit-only", "--destination", "draft"];
    assert_contains(&sandbox.run(&audit).error(), "draft/config.json");
    finish(&mut online(&sandbox, &mock, &[&["setup-dspark", "--destination", "draft"]])).error();
    assert!(!sandbox.path("draft/config.json").exists());
}

#[test]
fn setup_k3_can_stop_after_the_tokenizer() {
    let (sandbox, mock) = (sandbox(), mock("test/tiny"));
    let begin = ["setup", "--repo", "test/tiny", "--model", "store", "--stream"];
    finish(&mut online(&sandbox, &mock, &[&begin])).success();
    let served = mock.bytes_served();
    for flag in ["--meta-only", "--check"] {
        finish(&mut online(&sandbox, &mock, &[&["setup-k3", flag, "--model-root", "store"]]))
            .success();
    }
    assert_eq!(mock.bytes_served(), served);
    finish(&mut online(&sandbox, &mock, &[&["setup-k3", "--model-root", "store"]])).success();
    assert_eq!(mock.bytes_served(), served + 9 * 48 * 4896);
}
