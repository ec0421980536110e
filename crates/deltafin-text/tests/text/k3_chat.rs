//! What the recorded cases leave open in K3's format.

use deltafin_text::{ChatRequest, Controls, FinishReason, Message, ReasoningEffort};
use proptest::{collection::vec, prelude::*};
use serde_json::json;

use crate::{K3, assert_calls_come_in_pieces, assert_contains, chat_text, seeded};

const FIRST_CONTROL: u32 = 768;

fn encode(messages: Vec<Message>) -> Vec<u32> {
    K3.encode_chat(&ChatRequest::new(messages)).unwrap().ids
}

/// What stands between the tags of a call whose arguments are this string.
fn call_body(arguments: &str) -> String {
    let call = json!({"function": {"name": "f", "arguments": arguments}});
    let text = chat_text(&K3, &json!({"messages": [{"role": "assistant", "tool_calls": [call]}]}));
    let (_, body) = text.split_once("index=\"1\"<|sep|>").unwrap();
    body.split_once("<|close|>call").unwrap().0.to_owned()
}

#[test]
fn argument_strings_follow_the_later_encoder() {
    let argument = |kind, value| {
        format!("<|open|>argument key=\"a\" type=\"{kind}\"<|sep|>{value}<|close|>argument<|sep|>")
    };
    let block = |body| format!("<|open|>json type=\"object\"<|sep|>{body}<|close|>json<|sep|>");
    assert_eq!(call_body(r#"{"a": [1,2 ]}"#), argument("array", "[1,2 ]"));
    assert_eq!(call_body(r#"{"a":1e2} and more"#), argument("number", "1e2"));
    assert_eq!(call_body(r#"{"a":1,"a":"x"}"#), argument("number", "1") + &argument("string", "x"));
    assert_eq!(call_body("[1]"), block("[1]"));
    assert_eq!(call_body(" "), block(" "));
}

#[test]
fn a_generated_turn_replays_as_the_ids_that_were_generated() {
    let asked = vec![Message::user("Weather?")];
    let prompt = K3.encode_chat(&ChatRequest::new(asked.clone())).unwrap();
    let call = json!({"function": {"name": "w", "arguments": r#"{"at":"Oslo","days":[1e2, 2]}"#}});
    let turn = json!({"role": "assistant", "reasoning_content": " ", "content": "Hm.", "tool_calls": [call]});
    let whole =
        crate::chat(&K3, &json!({"messages": [{"role": "user", "content": "Weather?"}, turn]}));
    let whole = whole.unwrap();

    let mut parser = K3.parser(&prompt);
    whole[prompt.ids.len()..].iter().for_each(|&id| drop(parser.push(id)));
    let (_, reply) = parser.finish();
    assert_eq!(reply.finish_reason, FinishReason::ToolCalls);
    let result = Message::tool(&reply.tool_calls[0].id, "Cold.");
    let history = [asked, vec![reply.into()]].concat();
    assert_eq!(encode(history.clone()), whole);
    let text = K3.decode(&encode([history, vec![result]].concat())).unwrap();
    assert_contains(&text, "role=\"tool\" tool=\"w\" index=\"1\"<|sep|>Cold.");
}

#[test]
fn a_result_gets_the_name_of_the_latest_call_with_its_id_unless_it_has_a_name() {
    let calls = |id, name| json!({"role": "assistant", "tool_calls": [{"id": id, "function": {"name": name}}]});
    let messages = json!([
        calls("a", "old"), calls("a", "new"), calls("b", "other"),
        {"role": "tool", "tool_call_id": "a", "content": "1"},
        {"role": "tool", "tool_call_id": "a", "name": "own", "content": "2"},
    ]);
    let text = chat_text(&K3, &json!({"messages": messages}));
    assert_contains(&text, "tool=\"new\" index=\"1\"<|sep|>1");
    assert_contains(&text, "tool=\"own\" index=\"2\"<|sep|>2");
}

#[test]
fn half_a_character_in_a_calls_arguments_is_replaced_too() {
    assert_contains(&call_body(r#"{"a":"x\ud83c"}"#), "type=\"string\"<|sep|>x\u{FFFD}<|close|>");
}

#[test]
fn a_partial_message_without_an_answer_goes_on_thinking() {
    let partial = Message::assistant("").with_reasoning("First,").partial();
    let prompt = K3.encode_chat(&ChatRequest::new(vec![Message::user("Hi"), partial])).unwrap();
    assert!(K3.decode(&prompt.ids).unwrap().ends_with("<|open|>think<|sep|>First,"));
    assert!(K3.parser(&prompt).is_thinking());
}

#[test]
fn forcing_the_end_of_a_thought_starts_the_answer() {
    let request = ChatRequest::new(vec![Message::user("Hi")]);
    let mut parser = K3.parser(&K3.encode_chat(&request).unwrap());
    assert!(parser.is_thinking());
    for id in [K3.end_thinking_ids(), &K3.encode("Hello").unwrap()].concat() {
        parser.push(id);
        assert!(!parser.is_thinking());
    }
    assert_eq!(parser.finish().1.content, "Hello");
    let direct = K3.encode_chat(&request.reasoning_effort(ReasoningEffort::None)).unwrap();
    assert!(!K3.parser(&direct).is_thinking());
}

#[test]
fn raw_text_yields_control_tokens_only_on_request() {
    let text = "a<|open|><|reserved_token_776|>";
    assert!(K3.encode(text).unwrap().iter().all(|&id| id < FIRST_CONTROL));
    assert_eq!(K3.encode_with(text, Controls::Recognised).unwrap()[1..], [771, 776]);
}

#[test]
fn an_id_outside_the_vocabulary_does_not_decode() {
    assert_contains(&K3.decode(&[1, 1024]).unwrap_err().to_string(), "id 1024");
}

#[test]
fn a_history_encoded_in_parallel_keeps_its_order() {
    let turns: Vec<_> = (0..400).map(|n| Message::user(format!("turn {n} ").repeat(20))).collect();
    let direct = |messages: &[Message]| {
        let request = ChatRequest::new(messages.to_vec()).reasoning_effort(ReasoningEffort::None);
        K3.encode_chat(&request).unwrap().ids
    };
    let through_last_end = |ids: Vec<u32>| {
        ids[..=ids.iter().rposition(|id| K3.stop_ids().contains(id)).unwrap()].to_vec()
    };
    let one_by_one: Vec<_> =
        turns.chunks(1).flat_map(|turn| through_last_end(direct(turn))).collect();
    assert_eq!(through_last_end(direct(&turns)), one_by_one);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_text_decodes_back_and_adds_no_control_token(text in r"(<\|(open|close|sep|end_of_msg)\|>|\[EOS\]|\PC|\s){0,20}") {
        prop_assert_eq!(&K3.decode(&K3.encode(&text).unwrap()).unwrap(), &text);
        let controls = |text: &str| {
            encode(vec![Message::user(text)]).into_iter().filter(|&id| id >= FIRST_CONTROL).collect::<Vec<_>>()
        };
        prop_assert_eq!(controls(&text), controls(""));
    }

    #[test]
    fn any_order_of_tags_gives_calls_whose_arguments_are_json(
        pieces in vec(prop::sample::select(&[
            "<|open|>", "<|close|>", "<|sep|>", "<|media_pad|>", "think", "response", "\"", "é", "1",
            "<|open|>call tool=\"f\"<|sep|>", "<|close|>call<|sep|>", "<|close|>argument<|sep|>",
            "<|open|>argument key=\"k\" type=\"number\"<|sep|>",
        ][..]), 0..40),
    ) {
        let mut parser = K3.parser(&K3.prompt(Vec::new()));
        for id in K3.encode_with(&pieces.concat(), Controls::Recognised).unwrap() {
            parser.push(id);
        }
        let (_, reply) = parser.finish();
        prop_assert!(!reply.content.contains("<|") && !reply.reasoning.contains("<|"));
        for call in reply.tool_calls {
            prop_assert!(serde_json::from_str::<serde_json::Value>(&call.arguments).unwrap().is_object());
        }
    }

    #[test]
    fn any_order_of_tags_gives_calls_in_pieces_that_add_up(
        pieces in vec(prop::sample::select(&[
            "<|open|>call tool=\"f\"<|sep|>", "<|open|>call<|sep|>", "<|close|>call<|sep|>", "<|sep|>",
            "<|open|>argument key=\"k\"<|sep|>", "<|open|>argument<|sep|>", "<|close|>argument<|sep|>",
            "<|open|>argument key=\"n\" type=\"array\"<|sep|>[1]<|close|>argument<|sep|>", "\"🦀\n",
            "<|open|>json<|sep|>", "<|open|>json<|sep|>{\"a\":{}} ", "<|close|>json<|sep|>", "{}", "} ",
        ][..]), 0..60),
    ) {
        let mut parser = K3.parser(&K3.prompt(Vec::new()));
        let ids = K3.encode_with(&pieces.concat(), Controls::Recognised).unwrap();
        let events: Vec<_> = ids.into_iter().flat_map(|id| parser.push(id)).collect();
        assert_calls_come_in_pieces(&[events, parser.finish().0].concat());
    }
}
