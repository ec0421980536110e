//! Drafters, predictions and stop strings change the speed or the end, and nothing else.

use std::fs;

use deltafin_tests::{Outcome, Sandbox, assert_contains, commas, fixture};
use serde_json::Value;

use crate::{json_lines, on, sandbox};

const REQUEST: [&str; 6] =
    ["--prompt", "The river", "--max-new", "24", "--json", "--prefix-cache-disk=0"];

fn run(sandbox: &Sandbox, flags: &[&str]) -> Outcome {
    sandbox.run(&on("tiny-k3", "run", &[&REQUEST, flags].concat()))
}

fn count(result: &Value, name: &str) -> u64 {
    result["stats"][name].as_u64().unwrap()
}

#[test]
fn every_drafter_gives_the_plain_ids_and_logits_greedy_or_sampled() {
    let (sandbox, dspark, qwen) = (sandbox(), fixture("tiny-dspark"), fixture("tiny-qwen3"));
    for temperature in ["0", "0.9"] {
        let with = |flags: &[&str]| {
            let common = ["--temperature", temperature, "--seed", "7", "--logits-out", "f"];
            (run(&sandbox, &[&common, flags].concat()).json(), fs::read(sandbox.path("f")).unwrap())
        };
        let (plain, logits) = with(&["--draft", "off"]);
        assert_eq!(count(&plain, "drafts_proposed"), 0);
        let answer = commas(&plain["output_ids"]);
        for flags in [
            &["--prediction-ids", &answer][..],
            &["--draft", "context", "--prediction-ids", &answer],
            &["--draft", "dspark", "--draft-model", &dspark],
            &["--draft", "text", "--draft-model", &qwen],
        ] {
            let (drafted, drafted_logits) = with(flags);
            assert_eq!(drafted["output_ids"], plain["output_ids"], "{flags:?}");
            assert!(
                drafted_logits == logits && count(&drafted, "drafts_proposed") > 0,
                "{flags:?}"
            );
        }
    }
}

#[test]
fn a_pass_has_one_event_and_one_stats_line_with_what_it_checked_and_kept() {
    let sandbox = sandbox();
    let mut prediction = run(&sandbox, &["--draft", "off"]).json()["output_ids"].take();
    let answer = prediction.clone();
    prediction[9] = 1.into();
    let prediction = commas(&prediction);
    let flags = ["--draft=context", "--draft-max=4", "--stats", "--events-jsonl=e"];
    let outcome = run(&sandbox, &[&flags[..], &["--prediction-ids", &prediction]].concat());
    let (stderr, result) = (outcome.stderr.clone(), outcome.json());
    let (accepted, proposed) =
        (count(&result, "drafts_accepted"), count(&result, "drafts_proposed"));
    assert!(accepted >= 12 && proposed > accepted, "the prediction is picked up again: {stderr}");
    assert_eq!(stderr.matches("[stats]").count() as u64, count(&result, "passes"));
    let verified = count(&result, "verify_passes");
    assert_contains(&stderr, &format!("=28 verify_tx={verified} drafts={accepted}/{proposed} "));
    assert_contains(&stderr, &format!("[drafter] name=context accepted={accepted}/{proposed} "));

    let events = json_lines(sandbox.path("e"));
    let passes = &events[1..events.len() - 1];
    let ids = passes.iter().flat_map(|event| event["emitted_token_ids"].as_array().unwrap());
    assert_eq!(ids.cloned().collect::<Value>(), answer);
    let counts = |name: &'static str| passes[1..].iter().map(move |e| e[name].as_u64().unwrap());
    assert_eq!(counts("accepted_token_count").sum::<u64>(), accepted);
    assert_eq!(counts("proposed_token_count").sum::<u64>(), proposed);
    assert_eq!(counts("proposed_token_count").max(), Some(4));
}

#[test]
fn a_stop_string_cuts_the_text_inside_an_accepted_block() {
    let sandbox = sandbox();
    let whole = run(&sandbox, &["--draft", "off"]).json();
    let (text, answer) = (whole["text"].as_str().unwrap(), commas(&whole["output_ids"]));
    let mut stops = text.char_indices().skip(6).filter_map(|(at, _)| text.get(at..at + 4));
    let stop = stops.find(|stop| stop.bytes().all(|byte| byte.is_ascii_graphic())).unwrap();
    let flags = ["--stop", "never there", "--stop", stop];
    let plain = run(&sandbox, &[&flags[..], &["--draft", "off"]].concat()).json();
    assert_eq!(plain["text"], text[..text.find(stop).unwrap()]);
    let drafting = ["--draft", "context", "--prediction-ids", &answer];
    let drafted = run(&sandbox, &[flags, drafting].concat()).json();
    for field in ["text", "output_ids"] {
        assert_eq!(drafted[field], plain[field]);
    }
    assert_eq!(drafted["stop_reason"], "stop");
    assert!(count(&drafted, "drafts_accepted") > 0 && plain["output_ids"] != whole["output_ids"]);
    assert_contains(&run(&sandbox, &["--stop", ""]).error(), "stop string is empty");
}

#[test]
fn a_stop_string_ends_a_chat_answer() {
    let sandbox = sandbox();
    let chat = |flags: &[&str]| {
        let flags = [&["--max-new", "24", "--reasoning-effort", "none"], flags].concat();
        sandbox.pipe(&on("tiny-k3", "chat", &flags), "Hi\n").success().stdout
    };
    let whole = chat(&["--draft", "off"]);
    let stop = whole.chars().skip(3).find(char::is_ascii_alphabetic).unwrap().to_string();
    assert_eq!(chat(&["--stop", &stop]), format!("{}\n", &whole[..whole.find(&stop).unwrap()]));
}

#[test]
fn a_drafter_that_is_missing_damaged_or_too_large_gives_one_warning_and_the_plain_text() {
    let (sandbox, qwen) = (sandbox(), fixture("tiny-qwen3"));
    let weights = sandbox.copy_fixture("tiny-dspark", "cut").join("model.safetensors");
    fs::write(&weights, &fs::read(&weights).unwrap()[..100_000]).unwrap();
    let plain = run(&sandbox, &["--draft", "off"]).json();
    for (flags, cause) in [
        (&["--draft", "dspark"][..], "setup-dspark"),
        (&["--draft", "text"], "setup-qwen"),
        (&["--draft", "text", "--draft-model", "absent"], "absent"),
        (&["--draft", "dspark", "--draft-model", "cut"], "model.safetensors"),
        (&["--draft", "dspark", "--draft-model", &qwen], "model_type"),
        (&["--draft", "text", "--draft-model", &qwen, "--ram", "64M", "--threads", "2"], "--ram"),
        (&["--draft-model", &qwen, "--ram", "128M", "--threads", "2"], "--ram"),
    ] {
        let outcome = run(&sandbox, flags);
        assert_eq!(outcome.stderr.matches("going on without").count(), 1, "{}", outcome.stderr);
        assert_contains(&outcome.stderr, cause);
        assert_eq!(outcome.json()["output_ids"], plain["output_ids"]);
    }
}

#[test]
fn installed_drafters_are_found_and_upstreams_variables_choose_among_them() {
    let sandbox = sandbox();
    sandbox.copy_fixture("tiny-k3", "m");
    sandbox.copy_fixture("tiny-dspark", "m/k3-draft-dspark");
    sandbox.copy_fixture("tiny-qwen3", "m/k3-draft-qwen3-0.6b-base");
    let with = |variables: &[(&str, &str)], flags: &[&str]| {
        let args = [&["run", "--model=m", "--expert-cache=0", "--stats"], &REQUEST[..], flags];
        Outcome::of(sandbox.command(&args.concat()).envs(variables.iter().copied()), "")
    };
    let names = |variables: &[(&str, &str)], flags: &[&str]| {
        let stderr = with(variables, flags).success().stderr;
        let lines = stderr.lines().filter_map(|line| line.strip_prefix("[drafter] name="));
        lines.map(|line| line.split(' ').next().unwrap()).collect::<Vec<_>>().join(" ")
    };
    let (off, on) = (("K3_DSPARK", "off"), ("K3_DSPARK", "on"));
    assert_eq!(names(&[], &[]), "context dspark text");
    assert_eq!(names(&[off], &[]), "context text");
    assert_eq!(names(&[off], &["--draft=auto"]), "context dspark text");
    assert_eq!(names(&[off, ("K3_UAG_DRAFT", "0")], &[]), "");
    assert_eq!(names(&[("K3_UAG_DRAFT", "on")], &[]), "text");

    let result = with(&[on, ("K3_SPEC_DEPTH", "1"), ("K3_DSPARK_MAX_CONTEXT", "8")], &[]).json();
    assert!((1..8).contains(&count(&result, "drafts_proposed")));
    assert_eq!(count(&result, "drafts_proposed"), count(&result, "verify_passes"));
    for name in ["K3_DSPARK", "K3_SPEC_DEPTH", "K3_DSPARK_MAX_CONTEXT"] {
        assert_contains(&with(&[(name, "lots")], &[]).error(), name);
    }
}

#[test]
fn a_prediction_file_is_text_and_a_bad_prediction_is_refused() {
    let sandbox = sandbox();
    let plain = run(&sandbox, &["--draft", "off"]).json();
    fs::write(sandbox.path("p"), plain["text"].as_str().unwrap()).unwrap();
    let drafted = run(&sandbox, &["--draft", "context", "--prediction-file", "p"]).json();
    assert!(drafted["output_ids"] == plain["output_ids"] && count(&drafted, "drafts_accepted") > 0);
    assert_contains(&run(&sandbox, &["--prediction-file", "absent"]).error(), "absent");
    assert_contains(&run(&sandbox, &["--prediction-ids", "1,x"]).error(), "--prediction-ids");
    assert_contains(&run(&sandbox, &["--prediction-ids", "1024"]).error(), "below 1024");
}
