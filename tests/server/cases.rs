//! Requests that other servers' users have met, from `request-cases.jsonl`, on every route.

use deltafin_tests::client::{CHAT, MESSAGES};
use deltafin_tests::{assert_contains, fixture};
use serde_json::{Value, json};

use crate::routes::{Answer, ROUTES, translate};
use crate::scripted::{Scripted, turn};
use crate::{message, plus};

/// Settings under which a random model soon ends its JSON.
fn hurried(server: &Scripted) -> Value {
    let tokenizer = server.engine.model().tokenizer().unwrap();
    let bias = |id: u32| match tokenizer.token_bytes(id)? {
        b"<|close|>" => Some((id.to_string(), 100)),
        b"\"" | b"}" | b"]" => Some((id.to_string(), 50)),
        bytes => bytes.trim_ascii().is_empty().then(|| (id.to_string(), -100)),
    };
    let biases = Value::from_iter((0..1024).filter_map(bias));
    json!({ "logit_bias": biases, "reasoning_effort": "none", "temperature": 0, "max_tokens": 900 })
}

#[track_caller]
fn assert_includes(json: &str, members: &Value) {
    let found: Value = serde_json::from_str(json).expect(json);
    members.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(&found[key], value));
}

fn check(server: &Scripted, route: &str, request: &Value, expect: &Value) {
    let body = translate(route, request);
    if let Some(other) = expect.get("same_prompt_as") {
        assert_eq!(server.ids_of(route, &body), server.ids_of(CHAT, other));
    } else if let Some(parts) = expect["prompt_contains"].as_array() {
        server.ids_of(route, &body);
        let prompt = server.prompt().replace(|c: char| c.is_ascii_digit(), "?");
        parts.iter().for_each(|part| assert_contains(&prompt, part.as_str().unwrap()));
    } else if let Some(end) = expect["prompt_ends_with"].as_str() {
        server.ids_of(route, &body);
        assert!(server.prompt().ends_with(end), "{}", server.prompt());
    } else if let Some(word) = expect["refusal_naming"].as_str() {
        // In Messages, only `tools` can declare one.
        let tools = json!({ "tools": request["messages"][0]["tools"], "messages": [request["messages"][1]] });
        let body = if route == MESSAGES { translate(route, &tools) } else { body };
        assert_contains(message(&server.post(route, &body).error(400)), word);
    } else if expect.get("reply_possible_with_keys_in_prompt_order").is_some() {
        // The constraint fails a scripted answer that it does not allow.
        let (scripted, sorted) = (Scripted::new(), r#"{"end":2,"start":1}"#);
        scripted.say(turn(sorted, &[]));
        assert_eq!(Answer::of(route, &scripted.post(route, &body).json()).content, sorted);
        assert_contains(&scripted.prompt(), r#"{"end":{"const":2},"start":{"const":1}}"#);
    } else {
        let body = translate(route, &plus(request, hurried(server)));
        let (answer, pieces) = Answer::streamed(server, route, &body);
        match expect["calls"].as_str() {
            None => assert_includes(&answer.content, &expect["json_includes"]),
            Some(name) => {
                assert_eq!(answer.calls[0].0, name);
                assert_includes(
                    &answer.calls[0].1,
                    expect.get("arguments_include").unwrap_or(&json!({})),
                );
                assert!(pieces as u64 >= expect["argument_deltas_at_least"].as_u64().unwrap_or(1));
            }
        }
    }
}

#[test]
fn every_case_gets_its_right_result_on_every_route() {
    let (server, cases) =
        (Scripted::new(), std::fs::read_to_string(fixture("request-cases.jsonl")));
    let cases = cases.unwrap();
    assert_eq!(cases.lines().count(), 16);
    for (line, route) in cases.lines().flat_map(|line| ROUTES.map(|route| (line, route))) {
        let case: Value = serde_json::from_str(line).unwrap();
        println!("{} on {route}", case["name"]);
        let Some(text) = case["request_text"].as_str() else {
            check(&server, route, &case["request"], &case["expect"]);
            continue;
        };
        // No `Value` can hold half a character, so its escape is hidden while the body is translated.
        let request = serde_json::from_str(&text.replace(r"\ud", "HALF")).unwrap();
        let body = plus(&translate(route, &request), json!({ "max_tokens": 1 })).to_string();
        server.send("POST", route, body.replace("HALF", r"\ud").as_bytes()).json();
        assert_eq!(server.ids(), server.ids_of(CHAT, &case["expect"]["same_prompt_as"]));
    }
}
