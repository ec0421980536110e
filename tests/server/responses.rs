//! What is particular to OpenAI's Responses.

use std::time::Duration;

use deltafin_server::Options;
use deltafin_tests::assert_contains;
use deltafin_tests::client::{MESSAGES, RESPONSES, eventually};
use serde_json::{Value, json};

use crate::scripted::{Scripted, turn};
use crate::{Local, message, plus, user};

fn request() -> Value {
    let format = json!({ "type": "grammar", "syntax": "lark", "definition": "start: PATCH" });
    let inner =
        json!([{ "type": "function", "name": "spawn", "parameters": { "type": "object" } }]);
    json!({
        "input": "Hi",
        "tools": [
            { "type": "custom", "name": "patch", "format": format },
            { "type": "namespace", "name": "agents", "description": "Helpers.", "tools": inner },
            { "type": "web_search" },
        ],
    })
}

const PATCH: &str = "*** \"One\" \\ 🦀\n\tand two\n";

fn calling_server(options: Options) -> Scripted {
    let server = Scripted::with(options);
    server.say(turn(
        "Yes.",
        &[("agents__spawn", json!({ "n": 2 })), ("patch", json!({ "input": PATCH }))],
    ));
    server
}

/// The results of the two calls in `response`.
fn results(response: &Value) -> Vec<Value> {
    let result = |kind, at: usize| {
        let id = &response["output"][at]["call_id"];
        json!({ "type": kind, "call_id": id, "output": "ok" })
    };
    vec![result("function_call_output", 2), result("custom_tool_call_output", 3)]
}

#[test]
fn namespaces_and_custom_tools_are_functions_to_the_model_and_not_to_the_client() {
    let server = calling_server(Options::default());
    let body = format!("{:#}", plus(&request(), json!({ "stream": true })));
    let events = server.send("POST", RESPONSES, body.as_bytes()).events();
    for part in
        [r#""description":"Helpers.","name":"agents__spawn""#, "lark grammar:\\nstart: PATCH"]
    {
        assert_contains(&server.prompt(), part);
    }
    assert!(!server.prompt().contains("web_search"));

    let response = &events.last().unwrap()["response"];
    let [_, _, function, custom] = &response["output"].as_array().unwrap()[..] else {
        panic!("{response}")
    };
    assert!(function["name"] == "spawn" && function["namespace"] == "agents", "{function}");
    assert!(custom["type"] == "custom_tool_call" && custom["input"] == PATCH, "{custom}");
    assert!(response["status"] == "completed" && response["tools"] == request()["tools"]);

    let of = |kind: &'static str| {
        events.iter().filter(move |event| event["type"] == format!("response.{kind}"))
    };
    let pieces: Vec<_> =
        of("custom_tool_call_input.delta").map(|event| event["delta"].as_str().unwrap()).collect();
    assert!(pieces.concat() == PATCH && pieces.iter().all(|piece| piece.len() < 8), "{pieces:?}");
    assert_eq!(
        Value::from_iter(of("output_item.done").map(|event| event["item"].clone())),
        response["output"]
    );
    assert!(events.iter().enumerate().all(|(at, event)| event["sequence_number"] == at));
}

#[test]
fn half_of_a_custom_tools_input_is_never_given_as_its_input() {
    let server = Scripted::new();
    server.say(turn("", &[("patch", json!({ "input": "rm -r build/cache ".repeat(40) }))]));
    let response =
        server.post(RESPONSES, &plus(&request(), json!({ "max_output_tokens": 150 }))).json();
    assert!(
        response["output"][1]["input"] == "" && response["output"][1]["status"] == "incomplete"
    );
    assert_eq!(response["incomplete_details"]["reason"], "max_output_tokens");
}

#[test]
fn items_that_are_sent_again_named_or_implied_give_the_same_ids() {
    let server = calling_server(Options::default());
    let first =
        server.post(RESPONSES, &plus(&request(), json!({ "instructions": "Be brief." }))).json();
    let (asked, output) = (server.ids(), first["output"].as_array().unwrap());
    let next = |items: &[Value], more| {
        let body =
            json!({ "input": ([items, &results(&first)].concat()), "instructions": "Be brief." });
        server.ids_of(RESPONSES, &plus(&plus(&request(), body), more))
    };
    let ids = next(&[&[user("Hi")], &output[..]].concat(), json!({ "store": false }));
    assert!(ids.starts_with(&asked));
    for part in ["Let me see.<|close|>think", "tool=\"agents__spawn\" index=\"1\"<|sep|>ok", PATCH]
    {
        assert_contains(&server.prompt(), part);
    }
    let references =
        output.iter().map(|item| json!({ "type": "item_reference", "id": item["id"] }));
    assert_eq!(next(&Vec::from_iter([user("Hi")].into_iter().chain(references)), json!({})), ids);
    assert_eq!(next(&[], json!({ "previous_response_id": first["id"] })), ids);

    let second = json!({ "input": results(&first), "previous_response_id": first["id"] });
    let second = server.post(RESPONSES, &second).json();
    server.ids_of(RESPONSES, &json!({ "input": "Thanks.", "previous_response_id": second["id"] }));
    let prompt = server.prompt();
    assert!(prompt.matches("Yes.").count() == 2 && !prompt.contains("Be brief."), "{prompt}");
}

#[test]
fn a_partial_message_and_its_stored_continuation_are_one_turn() {
    let server = Scripted::new();
    server.say(turn(" rain.", &[]));
    for mark in ["partial", "prefix"] {
        let partial = json!({ "role": "assistant", "content": "Monday:", mark: true });
        let first = server.post(RESPONSES, &json!({ "input": [user("Hi"), partial] })).json();
        server
            .ids_of(RESPONSES, &json!({ "input": "Thanks.", "previous_response_id": first["id"] }));
        assert_contains(&server.prompt(), "<|sep|>Monday: rain.<|close|>response");
    }
}

#[test]
fn the_store_is_bounded_keeps_what_is_in_use_and_explains_an_unknown_id() {
    let server = Scripted::with(Options::default().stored_responses(4000));
    server.say(turn("Yes.", &[]));
    let ask = |more| {
        server.post(
            RESPONSES,
            &plus(&json!({ "input": "Hi", "reasoning": { "effort": "none" } }), more),
        )
    };
    let (first, unstored) = (ask(json!({})).json(), ask(json!({ "store": false })).json());
    let error = ask(json!({ "previous_response_id": unstored["id"] })).error(400);
    assert!(
        error["code"] == "previous_response_not_found" && error["param"] == "previous_response_id"
    );

    let reference = json!({ "id": first["output"][0]["id"] });
    for _ in 0..6 {
        ask(json!({ "input": [user("Hi"), reference, user("More.")] })).json();
    }
    ask(json!({ "previous_response_id": first["id"] })).error(400);
    let error = ask(json!({ "input": [{ "type": "item_reference", "id": "msg_0" }] })).error(400);
    assert_contains(message(&error), "\"msg_0\" is not stored");
    assert_contains(
        message(&ask(json!({ "input": vec![reference; 100] })).error(400)),
        "4000 bytes",
    );
}

fn with_file(bytes: usize) -> Value {
    let file = json!({ "type": "input_file", "file_data": "A".repeat(bytes) });
    json!({ "input": [{ "role": "user", "content": [file] }] })
}

#[test]
fn what_an_open_reply_keeps_of_its_request_takes_the_room_for_bodies() {
    const LARGE: usize = 1_000_000;
    let endless = json!({ "logit_bias": { "0": 100 }, "stream": true });
    let echoed = json!({ "input": "Hi", "metadata": { "a": "A".repeat(LARGE) }, "store": false });
    for (body, stored_bytes, third) in
        [(with_file(LARGE), 2 * LARGE, 429), (echoed, 0, 429), (with_file(LARGE), LARGE / 2, 200)]
    {
        let server = Local::with(
            Options::default().max_request_bytes(1 << 20).stored_responses(stored_bytes),
        );
        let open = [(); 2].map(|()| server.post(RESPONSES, &plus(&body, endless.clone())));
        assert!(open.iter().all(|reply| reply.status() == 200));
        let short = plus(&body, json!({ "max_output_tokens": 1 }));
        assert_eq!(server.post(RESPONSES, &short).status(), third);
        server.post(RESPONSES, &json!({ "input": "Hi", "max_output_tokens": 1 })).json();
        drop(open);
        eventually(|| server.post(RESPONSES, &short).status() == 200);
    }
}

#[test]
fn a_response_that_is_too_large_for_the_store_leaves_only_its_output_there() {
    let server = Scripted::with(Options::default().stored_responses(4000));
    server.say(turn("Yes.", &[]));
    let first = server.post(RESPONSES, &with_file(5000)).json();
    server.post(RESPONSES, &json!({ "previous_response_id": first["id"] })).error(400);
    let reference = json!({ "id": first["output"][1]["id"] });
    server.ids_of(RESPONSES, &json!({ "input": [user("Hi"), reference, user("More.")] }));
    assert_contains(&server.prompt(), "Yes.");
}

#[test]
fn a_failure_ends_a_stream_in_the_routes_own_way() {
    for (route, last) in [(RESPONSES, "response.failed"), (MESSAGES, "error")] {
        let server = Local::with(Options::default().shutdown_grace(Duration::ZERO));
        let prompt = if route == RESPONSES { "input" } else { "messages" };
        let body = json!({ prompt: [user("Hi")], "logit_bias": { "0": 100 }, "stream": true });
        let reply = server.post(route, &body);
        server.engine.shutdown();
        let event = reply.events().pop().unwrap();
        assert_eq!(event["type"], last);
        assert_contains(message(&event.get("response").unwrap_or(&event)["error"]), "shut down");
    }
}

#[test]
fn a_field_that_is_wrong_or_cannot_be_honoured_is_named() {
    let server = Local::plain();
    let function = json!({ "type": "function", "name": "a__b" });
    let namespace =
        json!({ "type": "namespace", "name": "a", "tools": [{ "type": "function", "name": "b" }] });
    for (param, fields) in [
        ("input", json!({ "input": null })),
        ("input[0].type", json!({ "input": [{ "type": "computer_call" }] })),
        ("input[0].role", json!({ "input": [{ "role": "tool" }] })),
        (
            "input[0].content[0].type",
            json!({ "input": [{ "role": "user", "content": [{ "type": "x" }] }] }),
        ),
        ("input[0]", json!({ "input": [{ "type": "function_call", "name": "f" }] })),
        ("instructions", json!({ "instructions": 1 })),
        ("tools[0].type", json!({ "tools": [{ "type": "file_search" }] })),
        ("tools[1].tools[0]", json!({ "tools": [function, namespace] })),
        ("tool_choice", json!({ "tool_choice": { "type": "allowed_tools" } })),
        ("text.format.type", json!({ "text": { "format": { "type": "grammar" } } })),
        ("reasoning.effort", json!({ "reasoning": { "effort": "some" } })),
        ("max_output_tokens", json!({ "max_output_tokens": 0 })),
        ("include", json!({ "include": ["message.output_text.logprobs"] })),
        ("background", json!({ "background": true })),
        ("conversation", json!({ "conversation": "c" })),
    ] {
        let error = server.post(RESPONSES, &plus(&request(), fields)).error(400);
        assert!(error["param"] == param && message(&error).starts_with(param), "{param}: {error}");
    }
    assert_eq!(server.metric("requests_total"), 0.0);
}
