//! What `run` prints and writes, which scripts rely on.

use std::{
    fs,
    io::{self, Read},
    os::unix::fs::{PermissionsExt, symlink},
};

use deltafin_tests::{Outcome, assert_contains, commas, fixture, fixture_json};
use serde_json::{Value, json};

use crate::{edit_json, json_lines, let_a_signal_arrive, on, sandbox};

fn keys(object: &Value) -> Vec<&str> {
    object.as_object().unwrap().keys().map(String::as_str).collect()
}

/// `text` with every digit written as 0, and each run of them before a point as one.
fn shape(text: &str) -> String {
    let (mut shape, mut in_fraction) = (String::new(), false);
    for c in text.chars() {
        in_fraction = c == '.' || (in_fraction && c.is_ascii_digit());
        match c {
            '0'..='9' if !in_fraction && shape.ends_with('0') => {}
            '0'..='9' => shape.push('0'),
            _ => shape.push(c),
        }
    }
    shape
}

#[test]
fn json_is_one_object_with_the_promised_fields() {
    let result =
        sandbox().run(&on("tiny-k3", "run", &["--max-new", "3", "--json", "--stats"])).json();
    assert_eq!(keys(&result), ["prompt_ids", "output_ids", "text", "stop_reason", "stats"]);
    assert_eq!(result["stop_reason"], "max_new");
    let stats = &result["stats"];
    for name in ["first_token_s", "decode_tok_s", "prefill_expert_bytes", "cache_misses"] {
        assert!(stats[name].as_f64().unwrap() > 0.0, "{name}");
    }
    for name in ["decode_expert_bytes", "cache_hits", "drafts_proposed", "drafts_accepted"] {
        assert!(stats[name].is_u64(), "{name}");
    }
}

#[test]
fn a_stop_id_is_among_the_ids_but_not_in_the_text() {
    let (sandbox, case) = (sandbox(), &fixture_json("tiny-granite-moe/golden.json")["cases"][2]);
    let model = sandbox.copy_fixture("tiny-granite-moe", "m");
    let ids = case["greedy_ids"].as_array().unwrap();
    edit_json(model.join("generation_config.json"), |config| {
        config["eos_token_id"] = ids[2].clone()
    });
    let prompt = commas(&case["prompt_ids"]);
    let result = sandbox
        .run(&["run", "--model", "m", "--prompt-ids", &prompt, "--json", "--events-jsonl", "e"])
        .json();
    assert_eq!((&result["output_ids"], &result["text"]), (&json!(ids[..3]), &json!("\"In")));
    assert_eq!(result["stop_reason"], "eos");
    assert_eq!(
        json_lines(sandbox.path("e")).last().unwrap()["completion_token_ids"],
        json!(ids[..2])
    );
}

#[test]
fn ids_run_on_a_model_without_a_tokenizer() {
    let (sandbox, case) = (sandbox(), &fixture_json("tiny-k3/golden.json")["cases"][0]);
    let model = sandbox.copy_fixture("tiny-k3", "m");
    fs::remove_file(model.join("tiktoken.model")).unwrap();
    let args =
        ["run", "--model", "m", "--max-new", "32", "--prompt-ids", &commas(&case["prompt_ids"])];
    assert_eq!(sandbox.run(&args).success().stdout, commas(&case["greedy_ids"]) + "\n");
    assert_eq!(sandbox.run(&[&args[..], &["--json"]].concat()).json()["text"], Value::Null);
    assert_contains(&sandbox.run(&["run", "--model", "m"]).error(), "--prompt-ids");
    assert_contains(&sandbox.run(&["chat", "--model", "m"]).error(), "no tokenizer");
}

#[test]
fn stats_has_upstreams_line_for_each_token_and_then_the_summary() {
    let flags = ["--prompt-ids", "1,2,3", "--max-new", "2", "--stats", "--layer-profile"];
    let stderr = sandbox().run(&on("tiny-k3", "run", &flags)).success().stderr;
    let lines: Vec<_> = stderr.lines().filter(|line| line.starts_with("[stats]")).collect();
    assert_eq!(lines.len(), 2);
    assert_eq!(
        shape(lines[1]),
        "[stats] generated=0 elapsed=0.000s speed=0.0000 token/s (0.000 s/token) chunks=0 \
         committed_rows=0 verify_tx=0 drafts=0/0 layer_passes=0 expert_rows=0 expert_tiles=0"
    );
    let layers =
        fixture_json("tiny-k3/config.json")["text_config"]["num_hidden_layers"].as_u64().unwrap();
    assert_contains(lines[1], "generated=2 ");
    assert_contains(lines[1], "chunks=2 committed_rows=4 ");
    assert_contains(
        lines[1],
        &format!("layer_passes={} expert_rows={} ", 2 * layers, 4 * (layers - 1)),
    );
    for label in ["spine:", "\n\n[stats]", "[phases]", "[cache]", "[drive] busy="] {
        assert_contains(&stderr, label);
    }
    assert_eq!(stderr.matches("[phase layer ").count() as u64, layers);
}

#[test]
fn events_have_the_fields_of_the_first_version() {
    let sandbox = sandbox();
    let result = sandbox
        .run(&on("tiny-k3", "run", &["--max-new", "4", "--json", "--events-jsonl", "e"]))
        .json();
    let (events, sample) =
        (json_lines(sandbox.path("e")), json_lines(fixture("run-events-v1.jsonl")));
    assert_eq!(events.len(), sample.len());
    for (event, sample) in events.iter().zip(&sample) {
        assert_eq!(keys(event), keys(sample));
        assert_eq!((&event["schema"], &event["event"]), (&sample["schema"], &sample["event"]));
    }
    assert!(events.iter().map(|event| event["monotonic_ns"].as_u64()).is_sorted());
    let emitted: Value =
        events[1..5].iter().map(|event| event["emitted_token_ids"][0].clone()).collect();
    assert_eq!((&emitted, &events[5]["completion_text"]), (&result["output_ids"], &result["text"]));

    sandbox.run(&on("tiny-k3", "run", &["--prompt-ids", "5000", "--events-jsonl", "e"])).error();
    let failure = json_lines(sandbox.path("e")).pop().unwrap();
    assert_eq!(keys(&failure)[4..], ["phase", "error_type", "message", "duration_ns"]);
}

#[test]
fn the_router_trace_is_private_appended_and_cut_at_56_positions() {
    let (sandbox, prompt) = (sandbox(), vec!["7"; 60].join(","));
    let run = |extra: &[&str]| {
        sandbox.run(&on(
            "tiny-k3",
            "run",
            &[&["--prompt-ids", &prompt, "--max-new", "2"], extra].concat(),
        ))
    };
    run(&["--router-trace", "router_trace.jsonl"]).success();
    run(&["--router-trace-mode", "sync"]).success();
    let path = sandbox.path("router_trace.jsonl");
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);

    let records = json_lines(&path);
    let (first, second) = records.split_at(records.len() / 2);
    assert_eq!(first, second);
    assert_eq!(keys(&first[0]), ["step", "layer", "ids", "w"]);
    let outline = |record: &Value| json!([record["step"], record["w"].as_array().unwrap().len()]);
    let layer_one: Value =
        first.iter().filter(|record| record["layer"] == 1).map(outline).collect();
    assert_eq!(layer_one, json!([[0, 56 * 16], [0, 4 * 16], [1, 16]]));
    assert!(
        first[0]["w"].as_array().unwrap().iter().all(|w| w.to_string().len() <= "0.12345".len())
    );

    symlink(&path, sandbox.path("link")).unwrap();
    assert_contains(&run(&["--router-trace", "link"]).error(), "symbolic link");
    assert_contains(&run(&["--router-trace", "t", "--router-trace-mode", "off"]).error(), "is off");
}

#[test]
fn a_prompt_without_a_command_means_run() {
    let args = on("tiny-k3", "run", &["--max-new", "4", "--prompt", "- a list"]);
    assert_eq!(sandbox().run(&args[1..]).success().stdout, sandbox().run(&args).success().stdout);
}

#[test]
fn a_closed_stdout_stops_the_run_and_a_closed_stderr_does_not() {
    let (sandbox, closed) = (sandbox(), || io::pipe().unwrap().1);
    for command in ["run", "chat"] {
        let mut endless = sandbox.command(&on("tiny-granite-moe", command, &[]));
        let stderr = Outcome::of(endless.stdout(closed()), "Hello\n").success().stderr;
        assert!(!stderr.contains("deltafin:") && !stderr.contains("panicked"), "{stderr}");
    }
    let args = on("tiny-k3", "run", &["--max-new", "4", "--stats"]);
    let unheard = Outcome::of(sandbox.command(&args).stderr(closed()), "");
    assert_eq!(unheard.success().stdout, sandbox.run(&args).success().stdout);
}

#[test]
fn ctrl_c_ends_a_run_with_its_last_event() {
    let sandbox = sandbox();
    // The logits overfill the pipe, so the run cannot end before they are read.
    let flags =
        ["--prompt-ids", "375", "--json", "--logits-out", "/dev/stdout", "--events-jsonl", "e"];
    let mut child = sandbox.command(&on("tiny-k3", "run", &flags)).spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    // SAFETY: `kill` takes no pointer, and the id is that of our own child, which is not yet reaped.
    assert_eq!(unsafe { libc::kill(child.id() as i32, libc::SIGINT) }, 0);
    let_a_signal_arrive();
    assert_eq!(child.wait_with_output().unwrap().status.code(), Some(130));
    assert_eq!(json_lines(sandbox.path("e")).last().unwrap()["stop_reason"], "interrupted");
}
