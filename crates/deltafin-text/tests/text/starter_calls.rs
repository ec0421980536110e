//! Tool calls in the starter's format.

use deltafin_text::{ChatRequest, Controls, Event, FinishReason, Prompt, Reply};
use serde_json::{Value, json};

use crate::{GRANITE, assert_calls_come_in_pieces, assert_contains, chat, chat_text};

/// As the real model wrote it.
const TWO_CALLS: &str = r#"<tool_call>[{"arguments": {"city": "Paris"}, "name": "get_weather"}, {"arguments": {"city": "Rome"}, "name": "get_weather"}]"#;

fn request(choice: &str) -> Value {
    let tools = json!([{"type": "function", "function": {"name": "get_weather"}}]);
    json!({"messages": [{"role": "user", "content": "Hi"}], "tools": tools, "tool_choice": choice})
}

fn prompt(choice: &str) -> Prompt {
    GRANITE.encode_chat(&ChatRequest::from_json(&request(choice).to_string()).unwrap()).unwrap()
}

fn parse(choice: &str, output: &str) -> Reply {
    let mut parser = GRANITE.parser(&prompt(choice));
    let ids = GRANITE.encode_with(output, Controls::Recognised).unwrap();
    let events: Vec<_> = ids.into_iter().flat_map(|id| parser.push(id)).collect();
    let (last, reply) = parser.finish();
    assert_calls_come_in_pieces(&[events, last].concat());
    reply
}

fn calls(reply: &Reply) -> Vec<String> {
    reply.tool_calls.iter().map(|call| format!("{}{}", call.name, call.arguments)).collect()
}

#[test]
fn generated_calls_are_parsed_and_replay_as_the_ids_that_were_generated() {
    let output = format!("{TWO_CALLS}<|end_of_text|>");
    let reply = parse("auto", &output);
    assert_eq!(
        calls(&reply),
        [r#"get_weather{"city": "Paris"}"#, r#"get_weather{"city": "Rome"}"#]
    );
    assert_eq!((&*reply.content, reply.finish_reason), ("", FinishReason::ToolCalls));

    let mut next = request("auto");
    let sent_back = reply.tool_calls.iter().map(
        |call| json!({"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}),
    );
    next["messages"].as_array_mut().unwrap().extend([
        json!({"role": "assistant", "content": null, "tool_calls": Vec::from_iter(sent_back)}),
        json!({"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "rain"}),
    ]);
    let generated = [prompt("auto").ids, GRANITE.encode(&output).unwrap()].concat();
    assert!(chat(&GRANITE, &next).unwrap().starts_with(&generated));
    assert_contains(&chat_text(&GRANITE, &next), "<|end_of_role|>rain<|end_of_text|>");
}

#[test]
fn irregular_calls_are_read_and_what_is_no_call_is_kept_as_text() {
    for (output, expected, content) in [
        (r#"One moment.<|tool_call|> [ {"name": "f"} ] "#, &["f{}"][..], "One moment."),
        (r#" <tool_call>{"name":"f","parameters":{"a":1e2}}"#, &[r#"f{"a":1e2}"#], ""),
        (r#"<tool_call>[{"name": "f"}] Done."#, &["f{}"], " Done."),
        (r#"<tool_call>[{"name": "f"}, {"name": 7}]"#, &["f{}"], r#", {"name": 7}]"#),
        (
            r#"<tool_call>[{"name": "f", "arguments": 1}]"#,
            &[],
            r#"[{"name": "f", "arguments": 1}]"#,
        ),
        (r#"Write <tool_call>[{"name": "f"}]"#, &[], r#"Write <tool_call>[{"name": "f"}]"#),
        (" <tool", &[], " <tool"),
    ] {
        let reply = parse("auto", &format!("{output}<|end_of_text|>"));
        assert_eq!(calls(&reply), expected, "{output}");
        assert_eq!(reply.content, content);
    }
}

#[test]
fn at_the_token_limit_finished_calls_stand() {
    let reply = parse("auto", &TWO_CALLS[..TWO_CALLS.len() - 9]);
    assert_eq!((reply.tool_calls.len(), &*reply.content), (1, ""));
    assert_eq!(reply.finish_reason, FinishReason::Length);
}

#[test]
fn without_tools_on_offer_a_call_is_text_and_with_them_an_answer_still_streams() {
    assert_eq!(parse("none", TWO_CALLS).content, TWO_CALLS);
    let mut parser = GRANITE.parser(&prompt("auto"));
    assert_eq!(parser.push(GRANITE.encode("A").unwrap()[0]), [Event::Content("A".into())]);
    assert!(parser.is_answering());
}
