//! What is computed once, as `cached_tokens` reports it. Every answer must be that of a cold run.

use deltafin_tests::client::{Client, essence};
use serde_json::{Value, json};

use crate::{chat, plus, prompt_and_cached, sandbox, serve, tools::forced_call, user};

const NO_MEMO: &str = "--response-memo-entries=0";
const COLD: [&str; 3] = [NO_MEMO, "--prefix-cache=0", "--prefix-cache-disk=0"];

/// A conversation whose log-probabilities show every bit.
fn talk(messages: &[&Value]) -> Value {
    plus(&chat(""), json!({ "messages": messages, "logprobs": true }))
}

fn system(topic: &str) -> Value {
    json!({ "role": "system", "content": format!("Speak of the {topic} and its mill. ").repeat(8) })
}

/// The reply's message, its prompt's length, and how much of that was cached.
#[track_caller]
fn ask(warm: &Client, cold: &Client, body: &Value) -> (Value, u64, u64) {
    let (reply, expected) = (warm.complete(body), cold.complete(body));
    assert_eq!((essence(&reply), prompt_and_cached(&expected).1), (essence(&expected), 0));
    let (prompt, cached) = prompt_and_cached(&reply);
    (reply["choices"][0]["message"].clone(), prompt, cached)
}

#[test]
fn turns_regenerations_edits_and_shared_system_prompts_compute_only_what_is_new() {
    let sandbox = sandbox();
    let (warm, cold) = (serve(&sandbox, &[NO_MEMO]), serve(&sandbox, &COLD));
    let ask = |messages: &[&Value]| ask(&warm.client, &cold.client, &talk(messages));
    let (river, lake, hello) = (system("river"), system("lake"), user("Hello"));

    let (answer, first, cached) = ask(&[&river, &hello]);
    assert_eq!(cached, 0);
    assert!(ask(&[&river, &hello]).2 >= first - 1, "a regeneration");
    let (other_answer, other_first, _) = ask(&[&lake, &hello]);

    let (_, second, cached) = ask(&[&river, &hello, &answer, &user("And then?")]);
    assert!(cached >= first - 1, "the next turn: {cached} of {second}");
    let (_, _, cached) = ask(&[&lake, &hello, &other_answer, &user("And then?")]);
    assert!(cached >= other_first - 1, "the other conversation: {cached}");

    let (_, edited, cached) = ask(&[&river, &hello, &answer, &user("Why?")]);
    assert!(cached > first && edited - cached < 50, "an edit: {cached} of {edited}");
    let (_, fresh, cached) = ask(&[&river, &user("Who?")]);
    assert!(fresh - cached < 50, "a shared system prompt: {cached} of {fresh}");
}

#[test]
fn a_replayed_tool_call_is_not_computed_again() {
    let sandbox = sandbox();
    let (warm, cold) = (serve(&sandbox, &[NO_MEMO]), serve(&sandbox, &COLD));
    let (call, ..) = ask(&warm.client, &cold.client, &forced_call());
    let after = |result: &str| {
        let id = &call["tool_calls"][0]["id"];
        let result = json!({ "role": "tool", "tool_call_id": id, "content": result });
        let messages = json!([forced_call()["messages"][0], call, result]);
        let more = json!({ "messages": messages, "tool_choice": "auto", "max_tokens": 8 });
        ask(&warm.client, &cold.client, &plus(&forced_call(), more))
    };
    // The note that forced the call is not part of the history, so the call itself is new once.
    let (_, prompt, cached) = after("Calm");
    assert!(cached > prompt / 2, "{cached} of {prompt}");
    let (_, prompt, cached) = after("Stormy");
    assert!(prompt - cached < 70, "{cached} of {prompt}");
}

#[test]
fn a_conversation_goes_on_after_a_restart_unless_snapshots_are_off() {
    let (river, hello) = (system("river"), user("Hello"));
    for (disk, survives) in [("--prefix-cache-disk=100M", true), ("--prefix-cache-disk=0", false)] {
        let sandbox = sandbox();
        let (before, cold) = (serve(&sandbox, &[disk]), serve(&sandbox, &COLD));
        let (answer, first, _) = ask(&before.client, &cold.client, &talk(&[&river, &hello]));
        before.terminate();
        let next = talk(&[&river, &hello, &answer, &user("And then?")]);
        let (_, _, cached) = ask(&serve(&sandbox, &[disk]).client, &cold.client, &next);
        assert!(if survives { cached >= first - 1 } else { cached == 0 }, "{disk}: {cached}");
    }
}
