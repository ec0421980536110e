//! The model that runs when no other is installed.

use std::env;

use deltafin_tests::{Outcome, assert_contains, fixture_json};

use crate::sandbox;

#[test]
fn without_a_model_the_starter_is_named_as_such() {
    let outcome = sandbox().pipe(&[""; 0], "Hi\n");
    assert_contains(&outcome.stderr, "Kimi K3 is not installed");
    assert_contains(&outcome.stderr, "a small model, not Kimi K3");
    assert_contains(&outcome.error(), "HF_HUB_OFFLINE");
}

#[test]
#[ignore = "needs the internet, and puts 2.7 GB in the Hugging Face cache"]
fn online_the_starter_gives_the_ids_of_transformers() {
    let sandbox = sandbox();
    for case in fixture_json("granite-golden.json")["cases"].as_array().unwrap() {
        let text = |index: usize| case["messages"][index]["content"].as_str().unwrap();
        let mut command =
            sandbox.command(&["run", "--model", "starter", "--max-new", "32", "--json"]);
        match case["messages"].is_array() {
            true => command.args(["--chat", "--system", text(0), "--prompt", text(1)]),
            false => command.args(["--prompt", case["prompt_text"].as_str().unwrap()]),
        };
        // The real environment, for its cache, its proxy and its certificates.
        let result = Outcome::of(command.env_clear().envs(env::vars_os()), "").json();
        assert_eq!(result["prompt_ids"], case["prompt_ids"], "{}", case["name"]);
        assert_eq!(result["output_ids"], case["greedy_ids"], "{}", case["name"]);
        assert_eq!(result["text"], case["greedy_text"]);
    }
}

#[test]
#[ignore = "needs the internet, and puts 2.7 GB in the Hugging Face cache"]
fn online_the_starter_is_verified_against_its_hashes() {
    let sandbox = sandbox();
    let mut verify = sandbox.command(&["verify", "--model", "starter"]);
    let outcome = Outcome::of(verify.env_clear().envs(env::vars_os()), "");
    assert_contains(&outcome.success().stdout, "is sound");
}
