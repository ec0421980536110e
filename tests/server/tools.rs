//! Tool calls and JSON answers. Tiny K3 speaks noise, so only the constraints can make them right.

use deltafin_server::Options;
use deltafin_tests::client::essence;
use serde_json::{Value, json};

use crate::{Local, chat, content, plus, streamed};

fn schema() -> Value {
    json!({
        "type": "object",
        "properties": { "city": { "enum": ["Oslo", "Lima"] }, "windy": { "type": "boolean" } },
        "required": ["city", "windy"],
        "additionalProperties": false,
    })
}

/// A request that must call `weather`, once.
pub(crate) fn forced_call() -> Value {
    let tool =
        |name| json!({ "type": "function", "function": { "name": name, "parameters": schema() } });
    let tools = json!({
        "tools": [tool("clock"), tool("weather")],
        "tool_choice": { "type": "function", "function": { "name": "weather" } },
        "parallel_tool_calls": false,
        "max_tokens": 400,
    });
    plus(&chat("Is it windy?"), tools)
}

#[track_caller]
fn assert_fits_the_schema(text: &str) {
    let value: Value = serde_json::from_str(text).unwrap();
    assert!(value["windy"].is_boolean() && ["Oslo", "Lima"].iter().any(|c| value["city"] == *c));
    assert_eq!(value.as_object().unwrap().len(), 2);
}

#[test]
fn a_named_tool_is_called_with_fitting_arguments() {
    let server = Local::plain();
    let reply = server.complete(&forced_call());
    let choice = &reply["choices"][0];
    assert_eq!(
        (&choice["finish_reason"], &choice["message"]["content"]),
        (&json!("tool_calls"), &Value::Null)
    );
    let [call] = &choice["message"]["tool_calls"].as_array().unwrap()[..] else {
        panic!("{reply}")
    };
    assert_eq!((&call["type"], &call["function"]["name"]), (&json!("function"), &json!("weather")));
    assert_fits_the_schema(call["function"]["arguments"].as_str().unwrap());
    assert_eq!(essence(&server.complete(&streamed(&forced_call()))), essence(&reply));
}

#[test]
fn parallel_calls_are_numbered_and_have_fresh_ids_even_from_the_memo() {
    let server = Local::with(Options::default());
    // Opening a tag is favoured over closing one, so calls follow each other up to the limit.
    let many = json!({ "tool_choice": "required", "parallel_tool_calls": true, "logit_bias": { "771": 50 } });
    let body = streamed(&plus(&forced_call(), many));
    let mut ids = Vec::new();
    for _ in 0..2 {
        let reply = server.complete(&body);
        let calls = reply["choices"][0]["message"]["tool_calls"].as_array().unwrap();
        assert!(calls.len() > 1, "{reply}");
        for (index, call) in calls.iter().enumerate() {
            assert!(call["index"] == index && !ids.contains(&call["id"]), "{call}");
            ids.push(call["id"].clone());
        }
    }
    assert_eq!(server.metric("response_memo_hits_total"), 1.0);
}

#[test]
fn a_response_format_holds_once_the_thinking_is_over() {
    let format =
        json!({ "type": "json_schema", "json_schema": { "name": "w", "schema": schema() } });
    let more = json!({
        "response_format": format, "max_tokens": 400, "temperature": 1, "seed": 1,
        "thinking": { "type": "enabled", "budget_tokens": 6 },
    });
    let reply = Local::plain().complete(&plus(&chat("Is it windy?"), more));
    assert_fits_the_schema(content(&reply));
    assert!(reply["choices"][0]["message"]["reasoning_content"].is_string(), "{reply}");
    assert!(reply["usage"]["completion_tokens_details"]["reasoning_tokens"].as_u64() >= Some(6));
    assert_eq!(reply["choices"][0]["finish_reason"], "stop");
}
