//! What is particular to Anthropic's Messages.

use deltafin_model::Model;
use deltafin_model::text::ReasoningEffort;
use deltafin_server::Options;
use deltafin_tests::assert_contains;
use deltafin_tests::client::{CHAT, MESSAGES};
use serde_json::{Value, json};

use crate::scripted::{Scripted, turn};
use crate::{Local, message, occupy, plus, sandbox, user};

const COUNT: &str = "/v1/messages/count_tokens?beta=true";

fn hello() -> Value {
    json!({ "messages": [user("Hi")], "max_tokens": 400 })
}

fn text(text: &str) -> Value {
    json!({ "type": "text", "text": text, "cache_control": { "type": "ephemeral" } })
}

#[test]
fn the_billing_line_and_the_spelling_of_a_content_leave_the_ids_alone() {
    let server = Scripted::new();
    let system = json!({ "role": "system", "content": "Be brief." });
    let chat = json!({ "messages": [system, user("Hi")], "reasoning_effort": "none" });
    let (ids, billing) = (server.ids_of(CHAT, &chat), "x-anthropic-billing-header: version=1.a2f;");
    for more in [
        json!({ "system": "Be brief.", "metadata": { "user_id": "u" }, "context_management": {} }),
        json!({ "system": format!("{billing}\nBe brief.") }),
        json!({
            "system": [text(billing), text("Be brief.")],
            "messages": [{ "role": "user", "content": [text("Hi")] }],
        }),
        json!({ "system": [text(billing)], "messages": chat["messages"] }),
    ] {
        assert_eq!(server.ids_of(MESSAGES, &plus(&hello(), more)), ids);
    }
}

#[test]
fn thinking_is_off_unless_asked_for_and_then_has_its_effort() {
    let server = Scripted::with(Options::default().reasoning_effort(ReasoningEffort::High));
    let (low, adaptive) = (json!({ "effort": "low" }), json!({ "type": "adaptive" }));
    for (fields, effort) in [
        (json!({}), "none"),
        (json!({ "output_config": low }), "none"),
        (json!({ "thinking": { "type": "disabled" }, "model": "k3:low" }), "none"),
        (json!({ "thinking": { "type": "enabled", "budget_tokens": 31999 } }), "high"),
        (json!({ "thinking": adaptive, "output_config": low }), "low"),
        (json!({ "thinking": adaptive, "output_config": low, "model": "k3:max" }), "max"),
        (json!({ "model": "k3:low" }), "none"),
        (json!({ "model": "k3:low", "output_config": low }), "none"),
        (json!({ "model": "k3:low", "thinking": adaptive }), "low"),
    ] {
        let expected = server.ids_of(CHAT, &plus(&hello(), json!({ "reasoning_effort": effort })));
        assert_eq!(server.ids_of(MESSAGES, &plus(&hello(), fields.clone())), expected, "{fields}");
    }
}

#[test]
fn a_deferred_tool_is_declared_after_the_result_that_names_it() {
    let server = Scripted::new();
    let tool = |name, is_deferred| json!({ "name": name, "input_schema": {}, "defer_loading": is_deferred });
    let before = server.ids_of(
        MESSAGES,
        &plus(&hello(), json!({ "tools": [tool("search", false), tool("unused", true)] })),
    );

    let reference = json!({ "type": "tool_reference", "tool_name": "draw" });
    let pdf = json!({ "type": "document", "source": { "type": "base64", "data": "AAAA" } });
    let after = json!({
        "tools": [tool("draw", true), tool("search", false), tool("unused", true)],
        "messages": [
            user("Hi"),
            { "role": "assistant", "content": [{ "type": "tool_use", "id": "a", "name": "search", "input": {} }] },
            { "role": "user", "content": [
                text("Go on."),
                { "type": "tool_result", "tool_use_id": "a", "content": [reference, reference, pdf] },
            ]},
        ],
        "tool_choice": { "type": "tool", "name": "draw" },
    });
    assert!(server.ids_of(MESSAGES, &after).starts_with(&before));
    let prompt = server.prompt();
    let places = ["cannot read such a file", r#"{"name":"draw","parameters":{}}"#, "Go on."]
        .map(|part| prompt.find(part).unwrap());
    assert!(
        places.is_sorted()
            && prompt.matches("New Tools").count() == 1
            && !prompt.contains("unused")
    );
}

#[test]
fn a_stream_has_its_events_in_order_and_its_usage_leaves_out_what_was_cached() {
    let server = Scripted::new();
    server.say(turn("Yes.", &[("f", json!({ "n": 1 }))]));
    let body = plus(&hello(), json!({ "thinking": { "type": "adaptive" } }));
    let whole = server.post(MESSAGES, &body).json();
    let events = server.post(MESSAGES, &plus(&body, json!({ "stream": true }))).events();
    let kind = |event: &Value| {
        event["delta"].get("type").unwrap_or(&event["type"]).as_str().unwrap().to_owned()
    };
    let mut kinds: Vec<_> = events.iter().map(kind).collect();
    kinds.dedup();
    assert_eq!(
        kinds.join(" ").replace("content_block_", ""),
        "message_start start thinking_delta signature_delta stop start text_delta stop \
         start input_json_delta stop message_delta message_stop"
    );
    let (last, prompt) = (&events[events.len() - 2], &whole["usage"]["input_tokens"]);
    assert!(last["delta"]["stop_reason"] == "tool_use" && whole["stop_reason"] == "tool_use");
    assert_eq!(
        (&last["usage"]["input_tokens"], &last["usage"]["cache_read_input_tokens"]),
        (&json!(0), prompt)
    );
    assert_eq!(&server.post(COUNT, &body).json()["input_tokens"], prompt);
}

#[test]
fn a_whole_call_keeps_its_digits_and_a_stop_sequence_is_named() {
    let server = Scripted::new();
    let huge = "123456789012345678901234567890";
    server.say(turn("One. Two.", &[("f", json!({ "n": 77 }))]).replace("77", huge));
    assert_contains(&server.post(MESSAGES, &hello()).text(), &format!(r#""input":{{"n":{huge}}}"#));
    let reply =
        server.post(MESSAGES, &plus(&hello(), json!({ "stop_sequences": ["x", " Tw"] }))).json();
    assert_eq!(reply["content"], json!([{ "type": "text", "text": "One." }]));
    assert!(reply["stop_reason"] == "stop_sequence" && reply["stop_sequence"] == " Tw");
}

#[test]
fn a_malformed_call_fails_a_stream_and_is_left_out_of_a_whole_reply() {
    let server = Scripted::new();
    let (bad, good) = (("f", json!({ "a": "one" })), ("g", json!({})));
    let argument = "<|open|>argument key=\"a\" type=\"string\"<|sep|>one<|close|>argument<|sep|>";
    let block = |text| format!("<|open|>json type=\"object\"<|sep|>{text}<|close|>json<|sep|>");
    let (alone, first) = (turn("", std::slice::from_ref(&bad)), turn("", &[bad, good]));
    for (answer, inputs, reason) in [
        (alone.replace("<|close|>argument<|sep|>", ""), json!([]), "end_turn"),
        (first.replace("<|close|>argument<|sep|>", ""), json!([{}]), "tool_use"),
        (alone.replace(argument, &block("[1]")), json!([]), "end_turn"),
        (first.replace(argument, &block("{\"a\":")), json!([{}]), "tool_use"),
        (
            alone.replace(argument, &format!("{argument}{}", block("{\"b\":2}"))),
            json!([{ "b": 2 }]),
            "tool_use",
        ),
    ] {
        server.say(&answer);
        let whole = server.post(MESSAGES, &hello()).json();
        let found = whole["content"].as_array().unwrap().iter().map(|call| call["input"].clone());
        assert!(Value::from_iter(found) == inputs && whole["stop_reason"] == reason, "{whole}");
        let events = server.post(MESSAGES, &plus(&hello(), json!({ "stream": true }))).events();
        assert!(events.iter().all(|event| event["type"] != "message_delta"), "{answer}");
        assert_contains(message(&events.last().unwrap()["error"]), "malformed tool call");
    }

    server.say(turn("", &[("g", json!({})), ("f", json!({ "a": "one ".repeat(400) }))]));
    let events = server.post(MESSAGES, &plus(&hello(), json!({ "stream": true }))).events();
    assert_eq!(events[events.len() - 2]["delta"]["stop_reason"], "max_tokens");
}

#[test]
fn tokens_are_counted_while_the_queue_is_full_and_beyond_the_context() {
    let sandbox = sandbox();
    let served = crate::serve(&sandbox, &["--queue=0"]);
    let _busy = occupy(&served.client);
    assert!(served.client.post(COUNT, &hello()).json()["input_tokens"].as_u64() > Some(10));

    let dir = sandbox.copy_fixture("tiny-k3", "short");
    let config = std::fs::read_to_string(dir.join("config.json")).unwrap();
    std::fs::write(dir.join("config.json"), config.replace("1048576", "100")).unwrap();
    let server = Local::on(&Model::builder(dir).threads(1).open().unwrap(), Options::default());
    let long = json!({ "messages": [user(&"mill ".repeat(200))] });
    let tokens = &server.post(COUNT, &long).json()["input_tokens"];
    let error = server.post(MESSAGES, &long).error(400);
    assert!(
        message(&error).starts_with(&format!("prompt is too long: {tokens} tokens > 100 maximum"))
    );

    let endless = plus(&hello(), json!({ "logit_bias": { "0": 100 } }));
    assert_eq!(
        server.post(MESSAGES, &endless).json()["stop_reason"],
        "model_context_window_exceeded"
    );
    let limited = plus(&endless, json!({ "max_tokens": 3 }));
    assert_eq!(server.post(MESSAGES, &limited).json()["stop_reason"], "max_tokens");
}

#[test]
fn a_field_that_is_wrong_or_cannot_be_honoured_is_named() {
    let server = Local::plain();
    let says =
        |role: &str, block: Value| json!({ "messages": [{ "role": role, "content": [block] }] });
    for (path, fields) in [
        ("messages", json!({ "messages": [] })),
        ("messages[0].role", says("tool", text("x"))),
        ("messages[0].content[0].type", says("user", json!({ "type": "audio" }))),
        ("messages[0].content[0]", says("user", json!({ "type": "tool_result" }))),
        ("messages[0].content[0]", says("assistant", json!({ "type": "tool_use" }))),
        ("messages[0].tools", json!({ "messages": [{ "role": "user", "tools": [{}] }] })),
        ("messages[0].partial", json!({ "messages": [{ "role": "user", "partial": true }] })),
        ("system", json!({ "system": 7 })),
        ("tools[0].type", json!({ "tools": [{ "type": "web_search_20250305", "name": "s" }] })),
        ("tools[1]", json!({ "tools": [{ "name": "f" }, { "name": "f" }] })),
        ("tools[0].input_schema", json!({ "tools": [{ "name": "f", "input_schema": "x" }] })),
        (
            "tools[0]",
            json!({ "tools": [{ "name": "f", "input_schema": {}, "parameters": { "a": 1 } }] }),
        ),
        ("tool_choice", json!({ "tool_choice": { "type": "any" } })),
        ("thinking.type", json!({ "thinking": { "type": "deep" } })),
        (
            "output_config.format",
            json!({ "output_config": { "format": { "type": "json_schema" } } }),
        ),
        ("response_format", json!({ "response_format": { "type": "json_object" } })),
        ("stop_sequences", json!({ "stop_sequences": [1] })),
        ("mcp_servers", json!({ "mcp_servers": [{}] })),
    ] {
        let error = server.post(MESSAGES, &plus(&hello(), fields)).error(400);
        assert!(message(&error).starts_with(&format!("{path} ")), "{path}: {error}");
        assert_eq!(error["type"], "invalid_request_error");
    }
    assert_eq!(server.metric("requests_total"), 0.0);
}
