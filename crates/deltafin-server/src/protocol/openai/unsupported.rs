//! Fields that would change the answer in ways that are not implemented.

use deltafin_model::text::json::Json;
use serde_json::{Value, json};

use super::{Fields, Route};
use crate::core::error::ApiError;

const USE_TOOLS: &str = "use tools and tool_choice";
const USE_FORMAT: &str = "use response_format";
const USE_PENALTIES: &str = "use presence_penalty or frequency_penalty";
const LEAVE_OUT: &str = "leave it out";

/// A field, a value that asks for nothing, and the remedy.
type Rule = (&'static str, Value, &'static str);

pub(super) fn check(route: Route, fields: &Fields) -> Result<(), ApiError> {
    let mut rules: Vec<Rule> = vec![
        ("audio", Value::Null, LEAVE_OUT),
        ("modalities", json!(["text"]), "ask for text only"),
        ("moderation", Value::Null, LEAVE_OUT),
        ("web_search_options", Value::Null, "offer a search tool in tools"),
        ("functions", json!([]), USE_TOOLS),
        ("function_call", json!("none"), USE_TOOLS),
        ("echo", json!(false), LEAVE_OUT),
        ("suffix", json!(""), LEAVE_OUT),
        ("best_of", json!(1), "use n"),
        // Other servers' extensions.
        ("min_p", json!(0), "use top_p or top_k"),
        ("repetition_penalty", json!(1), USE_PENALTIES),
        ("repeat_penalty", json!(1), USE_PENALTIES),
        ("min_tokens", json!(0), LEAVE_OUT),
        ("ignore_eos", json!(false), LEAVE_OUT),
        ("continue_final_message", json!(false), "use /v1/completions"),
        ("grammar", json!(""), USE_FORMAT),
        ("guided_choice", Value::Null, USE_FORMAT),
        ("guided_grammar", Value::Null, USE_FORMAT),
        ("guided_json", Value::Null, USE_FORMAT),
        ("guided_regex", Value::Null, USE_FORMAT),
        ("structured_outputs", Value::Null, USE_FORMAT),
    ];
    if route == Route::Text {
        let remedy = "use /v1/chat/completions";
        rules.extend([
            ("tools", json!([]), remedy),
            ("response_format", json!({ "type": "text" }), remedy),
        ]);
    }
    for (name, neutral, remedy) in rules {
        if fields.source(name).is_some_and(|source| !is_same(source, &neutral)) {
            return Err(fields.refuse(name, &format!("is not supported here; {remedy}")));
        }
    }
    check_tools(fields)
}

/// A malformed list is left to the chat format, which says more exactly what is wrong with it.
fn check_tools(fields: &Fields) -> Result<(), ApiError> {
    let mut tools = fields.json("tools").into_iter().flat_map(Json::items);
    match tools.position(|tool| {
        tool.get("type").and_then(Json::text).is_some_and(|kind| kind != "function")
    }) {
        Some(index) => Err(ApiError::field(
            &format!("tools[{index}].type"),
            "is not supported here; use \"function\"",
        )),
        None => Ok(()),
    }
}

fn is_same(source: &str, neutral: &Value) -> bool {
    let is_equal = |value: Value| {
        value == *neutral || (value.is_number() && value.as_f64() == neutral.as_f64())
    };
    source.len() < 256 && serde_json::from_str(source).is_ok_and(is_equal)
}
