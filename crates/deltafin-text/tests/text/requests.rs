//! Reading requests from JSON.

use deltafin_text::{ChatRequest, Message, ReasoningEffort};
use serde_json::{Value, json};

use crate::{K3, assert_contains, chat, chat_text};

fn with(fields: Value) -> Value {
    let mut request = json!({"messages": [{"role": "user", "content": "Hi"}]});
    request.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    request
}

#[test]
fn every_way_of_asking_for_an_effort_is_understood() {
    use ReasoningEffort::{High, Low, Max, None};
    for (fields, effort) in [
        (json!({"reasoning_effort": "minimal"}), Low),
        (json!({"reasoning_effort": "medium"}), High),
        (json!({"reasoning_effort": "xhigh"}), Max),
        (json!({"reasoning_effort": "max", "thinking": {"type": "enabled", "effort": "low"}}), Low),
        (json!({"reasoning_effort": "low", "thinking": {"type": "disabled"}}), None),
        (json!({"thinking": {"type": "enabled"}}), High),
        (json!({"think": false}), None),
        (json!({"think": true}), High),
        (json!({"think": "low"}), Low),
        (json!({"chat_template_kwargs": {"thinking": false}}), None),
        (json!({"chat_template_kwargs": {"enable_thinking": false}}), None),
        (json!({"chat_template_kwargs": {"thinking": true, "thinking_effort": "low"}}), Low),
        (json!({"reasoning": {"effort": "low", "summary": "auto"}}), Low),
        (json!({"reasoning": {"enabled": false}}), None),
        (json!({"enable_thinking": false}), None),
        (json!({"reasoning_effort": null}), High),
    ] {
        let read = ChatRequest::from_json(&with(fields.clone()).to_string()).unwrap();
        let expected = ChatRequest::new(vec![Message::user("Hi")]).reasoning_effort(effort);
        assert_eq!(read.default_reasoning_effort(High), expected, "{fields}");
    }
}

#[test]
fn a_faulty_request_is_refused_by_the_name_of_its_field() {
    let tools = json!([{"type": "function", "function": {"name": "f"}}]);
    let call = json!({"function": {"name": "f", "arguments": 7}});
    for (fields, complaint) in [
        (json!({"messages": null}), "the request has no `messages`"),
        (json!({"messages": []}), "the conversation is empty"),
        (json!({"messages": ["Hi"]}), "messages[0] is \"Hi\"; it must be an object"),
        (json!({"messages": [{"role": "robot"}]}), "messages[0].role is \"robot\""),
        (
            json!({"messages": [{"role": "user", "content": 1}]}),
            "messages[0].content is a JSON number",
        ),
        (
            json!({"messages": [{"role": "user", "content": [{"type": "audio"}]}]}),
            "content[0].type",
        ),
        (json!({"messages": [{"role": "system", "content": "x", "tools": tools}]}), "two messages"),
        (json!({"messages": [{"role": "tool", "content": "x"}]}), "answers no call"),
        (json!({"messages": [{"role": "assistant", "tool_calls": [call]}]}), "function.arguments"),
        (json!({"tools": [1]}), "tools[0]"),
        (json!({"tools": [{}]}), "tools[0] has no `function`"),
        (json!({"tools": [{"type": "function"}]}), "tools[0] has no `function`"),
        (json!({"tools": [{"name": ""}]}), "tools[0].name is empty"),
        (json!({"tools": [{"function": {"name": ""}}]}), "tools[0].function.name is empty"),
        (
            json!({"messages": [{"role": "system", "tools": tools}], "tools": tools}),
            "repeats the name",
        ),
        (json!({"messages": [{"role": "system", "tools": [{"type": "x"}]}]}), "tools[0].type is"),
        (json!({"messages": [{"role": "user", "tools": tools}]}), "messages[0].tools can only"),
        (json!({"messages": [{"role": "user", "partial": true}]}), "partial message"),
        (
            json!({"messages": [{"role": "assistant", "partial": true}, {"role": "user"}]}),
            "partial",
        ),
        (json!({"response_format": {"type": "text", "schema": {}}}), "there is a schema"),
        (json!({"tool_choice": "required"}), "there are no tools"),
        (json!({"tool_choice": "any"}), "tool_choice is \"any\""),
        (json!({"tool_choice": tools[0]}), "names the function \"f\", which is not in tools"),
        (json!({"parallel_tool_calls": "no"}), "parallel_tool_calls is \"no\""),
        (json!({"response_format": {"type": "json_schema", "json_schema": {}}}), "has no `schema`"),
        (json!({"reasoning_effort": "lots"}), "reasoning_effort is \"lots\""),
    ] {
        assert_contains(&chat(&K3, &with(fields)).unwrap_err().to_string(), complaint);
    }
}

#[test]
fn deep_nesting_is_an_error_and_not_a_stack_overflow() {
    let body = format!(r#"{{"tools":{}{}}}"#, "[".repeat(50_000), "]".repeat(50_000));
    assert_contains(&ChatRequest::from_json(&body).unwrap_err().to_string(), "64 levels");
}

#[test]
fn a_byte_order_mark_and_crlf_read_the_same() {
    let request = with(json!({}));
    let saved = format!("\u{FEFF}{request:#}\n").replace('\n', "\r\n");
    let prompt = K3.encode_chat(&ChatRequest::from_json(&saved).unwrap()).unwrap();
    assert_eq!(K3.decode(&prompt.ids).unwrap(), chat_text(&K3, &request));
}
