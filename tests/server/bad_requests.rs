//! Bodies that are refused, each with the cause and before any pass.

use deltafin_model::Model;
use deltafin_server::Options;
use deltafin_tests::{
    assert_contains,
    client::{CHAT, TEXT, route},
};
use serde_json::{Value, json};

use crate::{Local, chat, endless, message, plus, sandbox, streamed};

#[test]
fn a_field_that_is_wrong_or_cannot_be_honoured_is_named() {
    let server = Local::plain();
    let image = json!([{ "type": "image_url", "image_url": { "url": "data:," } }]);
    let calls = json!([{ "id": "a", "function": { "name": "f".repeat(257) } }]);
    for (param, fields) in [
        ("messages", json!({ "messages": [] })),
        ("messages", json!({ "messages": null })),
        ("messages", json!({ "messages": vec![0; 70_000] })),
        ("messages[0].role", json!({ "messages": [{ "role": "king" }] })),
        ("messages[0].content[0]", json!({ "messages": [{ "role": "user", "content": image }] })),
        (
            "messages[0].tool_calls[0].function.name",
            json!({ "messages": [{ "role": "assistant", "tool_calls": calls }] }),
        ),
        ("tools[0].type", json!({ "tools": [{ "type": "custom" }] })),
        ("tools[0]", json!({ "tools": [{ "type": "function" }] })),
        ("think", json!({ "think": 1 })),
        ("tool_choice", json!({ "tool_choice": "required" })),
        ("reasoning_effort", json!({ "reasoning_effort": "some" })),
        ("thinking.budget_tokens", json!({ "thinking": { "budget_tokens": -1 } })),
        ("temperature", json!({ "temperature": "hot".repeat(1000) })),
        ("temperature", json!({ "temperature": -0.1 })),
        ("top_p", json!({ "top_p": 1e300 })),
        ("seed", json!({ "seed": 0.5 })),
        ("n", json!({ "n": 17 })),
        ("max_tokens", json!({ "max_tokens": 0 })),
        ("max_completion_tokens", json!({ "max_completion_tokens": 1.5 })),
        ("stop", json!({ "stop": vec!["a"; 65] })),
        ("stream", json!({ "stream": "yes" })),
        ("stream_options.include_usage", json!({ "stream_options": { "include_usage": 1 } })),
        ("top_logprobs", json!({ "top_logprobs": 2 })),
        ("logit_bias", json!({ "logit_bias": { "1024": 1 } })),
        ("logit_bias.the", json!({ "logit_bias": { "the": 1 } })),
        ("logit_bias.5", json!({ "logit_bias": { "5": 101 } })),
        ("prediction.content", json!({ "prediction": { "type": "content" } })),
        ("modalities", json!({ "modalities": ["text", "audio"] })),
        ("functions", json!({ "functions": [{ "name": "f" }] })),
        ("min_p", json!({ "min_p": 1.1 })),
        ("repetition_penalty", json!({ "repetition_penalty": 0 })),
        ("typical_p", json!({ "typical_p": 0.5 })),
        ("json_schema", json!({ "json_schema": {} })),
        ("messages[0].tools", json!({ "messages": [{ "role": "user", "tools": [{}] }] })),
        ("prompt", json!({ "prompt": "" })),
        ("prompt", json!({ "prompt": ["a", "b"] })),
        ("prompt", json!({ "prompt": [1, 1024] })),
        ("echo", json!({ "prompt": "a", "echo": true })),
    ] {
        let body = plus(&streamed(&chat("Hi")), fields);
        let error = server.post(route(&body), &body).error(400);
        assert_eq!(
            (&error["param"], &error["type"]),
            (&json!(param), &json!("invalid_request_error")),
            "{error}"
        );
        assert!(message(&error).starts_with(param) && message(&error).len() < 200, "{error}");
    }
    let schema = json!({ "name": "s", "schema": { "type": "colour" } });
    let format = json!({ "response_format": { "type": "json_schema", "json_schema": schema } });
    let error = server.post(CHAT, &plus(&chat("Hi"), format)).error(400);
    assert_contains(message(&error), "response_format");
    assert_eq!(server.metric("requests_total"), 0.0);
}

#[test]
fn a_body_that_is_no_bounded_json_object_is_refused() {
    let server = Local::plain();
    let nested = |depth| {
        format!(
            r#"{{"prompt":"[[","max_tokens":1,"x":{}{}}}"#,
            "[".repeat(depth),
            "]".repeat(depth)
        )
    };
    server.send("POST", TEXT, nested(63).as_bytes()).json();
    for (body, cause) in [
        (Vec::new(), "not a JSON object"),
        (b"[]".to_vec(), "not a JSON object"),
        (br#"{"prompt":"a\"#.to_vec(), "not valid JSON"),
        (br#"{"prompt":"a"} {}"#.to_vec(), "not valid JSON"),
        (b"{\"prompt\":\"\xe9\"}".to_vec(), "not valid UTF-8"),
        (nested(64).into_bytes(), "64 levels"),
        (nested(1_000_000).into_bytes(), "64 levels"),
        (format!(r#"{{"x":[{}0]}}"#, "0,".repeat(1 << 21)).into_bytes(), "2097152 values"),
    ] {
        assert_contains(message(&server.send("POST", TEXT, &body).error(400)), cause);
    }
}

#[test]
fn a_prompt_beyond_the_context_gets_both_counts_and_a_huge_limit_is_clamped() {
    let sandbox = sandbox();
    let dir = sandbox.copy_fixture("tiny-k3", "short");
    let config = std::fs::read_to_string(dir.join("config.json")).unwrap();
    std::fs::write(dir.join("config.json"), config.replace("1048576", "100")).unwrap();
    let server = Local::on(&Model::builder(dir).threads(1).open().unwrap(), Options::default());

    let too_long = |body: Value, counts: [&str; 2]| {
        let error = server.post(route(&body), &streamed(&body)).error(400);
        assert_eq!(error["code"], "context_length_exceeded");
        counts.iter().for_each(|count| assert_contains(message(&error), count));
    };
    too_long(json!({ "prompt": vec![5; 333] }), ["333", "100"]);
    too_long(chat(&"mill ".repeat(4_000_000)), ["more than", "100"]);
    let digits = format!(
        r#"{{"messages": [{{"role": "user"}}], "tools": [{{"name": "f", "x": {}}}]}}"#,
        "1".repeat(20 << 20)
    );
    assert_contains(
        message(&server.send("POST", CHAT, digits.as_bytes()).error(400)),
        "more than the 100",
    );
    assert_eq!(server.metric("passes_total"), 0.0);

    let reply = server.complete(&plus(&endless(), json!({ "max_tokens": 1e30 })));
    assert_eq!(reply["choices"][0]["finish_reason"], "length");
    assert!((100..=101).contains(&reply["usage"]["total_tokens"].as_u64().unwrap()), "{reply}");
}
