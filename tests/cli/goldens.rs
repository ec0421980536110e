//! The whole program against independent implementations.

use std::fs;

use deltafin_tests::{assert_contains, commas, fixture, fixture_json};
use safetensors::SafeTensors;
use serde_json::Value;

use crate::{json_lines, on, sandbox};

fn words<T>(bytes: &[u8], read: fn([u8; 4]) -> T) -> Vec<T> {
    bytes.as_chunks().0.iter().copied().map(read).collect()
}

fn golden<T>(name: &str, read: fn([u8; 4]) -> T) -> Vec<T> {
    let file = fs::read(fixture("tiny-k3/golden.safetensors")).unwrap();
    words(SafeTensors::deserialize(&file).unwrap().tensor(name).unwrap().data(), read)
}

fn check_k3(case: &Value, spine: &str) {
    let (sandbox, prompt) = (sandbox(), commas(&case["prompt_ids"]));
    let flags = [
        "--prompt-ids",
        &prompt,
        "--spine",
        spine,
        "--max-new",
        "32",
        "--json",
        "--logits-out",
        "f",
    ];
    let result = sandbox.run(&on("tiny-k3", "run", &flags)).json();
    assert_eq!(
        (&result["prompt_ids"], &result["output_ids"]),
        (&case["prompt_ids"], &case["greedy_ids"])
    );

    let logits = words(&fs::read(sandbox.path("f")).unwrap(), f32::from_le_bytes);
    assert_eq!(logits.len(), 32 * 1024);
    for (row, tensor) in [(0, "last_logits"), (31, "final_step_logits")] {
        let expected =
            golden(&format!("{}.{tensor}", case["name"].as_str().unwrap()), f32::from_le_bytes);
        assert!(
            logits[row * 1024..].iter().zip(expected).all(|(a, b)| (a - b).abs() <= 1e-3),
            "{tensor}"
        );
    }
}

#[test]
fn k3_gives_the_golden_ids_and_logits_with_both_spines() {
    let golden = fixture_json("tiny-k3/golden.json");
    golden["cases"].as_array().unwrap().iter().for_each(|case| check_k3(case, "bf16"));
    check_k3(&golden["int8_case"], "int8");
}

#[test]
fn the_router_trace_holds_the_golden_routes() {
    let sandbox = sandbox();
    let prompt = commas(&fixture_json("tiny-k3/golden.json")["cases"][1]["prompt_ids"]);
    let flags = ["--prompt-ids", &prompt, "--max-new", "1", "--router-trace", "t"];
    sandbox.run(&on("tiny-k3", "run", &flags)).success();
    let records = json_lines(sandbox.path("t"));
    assert!(!records.is_empty());
    for record in records {
        let mut ids: Vec<i32> = serde_json::from_value(record["ids"].clone()).unwrap();
        ids.chunks_mut(16).for_each(<[i32]>::sort_unstable);
        assert_eq!(
            ids,
            golden(&format!("p7.layers.{}.route_ids", record["layer"]), i32::from_le_bytes)
        );
    }
}

#[test]
fn granite_gives_the_golden_ids_and_text() {
    for case in fixture_json("tiny-granite-moe/golden.json")["cases"].as_array().unwrap() {
        let flags = ["--prompt", case["prompt_text"].as_str().unwrap(), "--max-new", "24"];
        let streamed = sandbox().run(&on("tiny-granite-moe", "run", &flags)).success().stdout;
        assert_eq!(streamed.strip_suffix('\n'), case["greedy_text"].as_str());
        let result = sandbox()
            .run(&on("tiny-granite-moe", "run", &[&flags[..], &["--json"]].concat()))
            .json();
        assert_eq!(
            (&result["output_ids"], &result["text"]),
            (&case["greedy_ids"], &case["greedy_text"])
        );
    }
}

#[test]
fn a_chat_prompt_goes_through_the_template() {
    let case = &fixture_json("tiny-granite-moe/golden.json")["cases"][2];
    let flags =
        ["--chat", "--system", "You help.", "--prompt", "Hello", "--max-new", "24", "--json"];
    let result = sandbox().run(&on("tiny-granite-moe", "run", &flags)).json();
    assert_eq!(
        (&result["prompt_ids"], &result["output_ids"]),
        (&case["prompt_ids"], &case["greedy_ids"])
    );
}

#[test]
fn threads_memory_and_drafting_change_no_bit() {
    let logits = |extra: &[&str]| {
        let sandbox = sandbox();
        let flags =
            [&["--prompt", "The river", "--max-new", "6", "--logits-out", "f"], extra].concat();
        sandbox.run(&on("tiny-k3", "run", &flags)).success();
        fs::read(sandbox.path("f")).unwrap()
    };
    let plain = logits(&["--threads", "1", "--draft", "off"]);
    assert!(plain == logits(&["--threads", "3", "--expert-cache", "0", "--device", "cpu"]));
    assert!(plain == logits(&["--expert-cache", "300K", "--ram", "512M", "--draft", "auto"]));
}

#[test]
fn a_seed_repeats_a_sampled_text_and_a_random_one_is_shown() {
    let run = |extra: &[&str]| {
        let flags = [&["--max-new", "12", "--temperature", "2"], extra].concat();
        sandbox().run(&on("tiny-k3", "run", &flags)).success()
    };
    let first = run(&[]);
    assert_contains(&first.stderr, "--seed ");
    let seed = first.stderr.split("--seed ").nth(1).unwrap().split('.').next().unwrap();
    assert_eq!(run(&["--seed", seed]).stdout, first.stdout);
    assert_ne!(run(&["--seed", "1"]).stdout, run(&["--seed", "2"]).stdout);
    let greedy = run(&["--temperature", "0"]).stdout;
    assert_eq!(run(&["--top-k", "1"]).stdout, greedy);
    assert_eq!(run(&["--top-p", "0"]).stdout, greedy);
}
