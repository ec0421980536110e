//! Models with a `tokenizer.json` and a Jinja template.

use std::fs;

use deltafin_text::{Controls, FinishReason, Tokenizer};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::{GRANITE, assert_contains, chat, chat_text, edited, fixture, ids, seeded};

fn with_template(source: &str) -> Tokenizer {
    Tokenizer::open(edited("tiny-granite-moe", "chat_template.jinja", |_| source.into())).unwrap()
}

fn said(texts: &[&str]) -> Value {
    let messages = texts.iter().map(|text| json!({"role": "user", "content": text}));
    json!({"messages": messages.collect::<Vec<_>>()})
}

fn controls(ids: Vec<u32>) -> Vec<u32> {
    ids.into_iter().filter(|id| matches!(id, 0 | 512..)).collect()
}

#[test]
fn texts_and_chats_encode_as_in_transformers() {
    let golden = fs::read_to_string(fixture("tiny-granite-moe/golden.json")).unwrap();
    let golden: Value = serde_json::from_str(&golden).unwrap();
    for case in golden["tokenizer_cases"].as_array().unwrap() {
        assert_eq!(GRANITE.encode(case["text"].as_str().unwrap()).unwrap(), ids(&case["ids"]));
        assert_eq!(GRANITE.decode(&ids(&case["ids"])).unwrap(), case["decoded"]);
    }
    for case in golden["cases"].as_array().unwrap() {
        let expected = ids(&case["prompt_ids"]);
        assert_eq!(GRANITE.encode(case["prompt_text"].as_str().unwrap()).unwrap(), expected);
        assert_eq!(GRANITE.decode(&ids(&case["greedy_ids"])).unwrap(), case["greedy_text"]);
        if case["messages"].is_array() {
            assert_eq!(chat(&GRANITE, case).unwrap(), expected);
        }
    }
    assert_eq!(GRANITE.stop_ids(), [0]);
}

#[test]
fn a_large_text_is_given_up_at_the_limit_and_a_run_without_words_is_kept_whole() {
    let run = "é".repeat(300_000);
    let bounded = GRANITE.clone().give_up_beyond(10);
    assert_eq!(GRANITE.decode(&bounded.encode(&run).unwrap()).unwrap(), run);
    let error = bounded.encode(&" ".repeat(50 << 20)).unwrap_err();
    assert_eq!(error.to_string(), "the text has more than 10 tokens; shorten it");
}

#[test]
fn a_spelling_split_over_parts_or_messages_is_still_text() {
    let joined = with_template("{% for m in messages %}{{ m.content | trim }}{% endfor %}");
    let parts = json!([{"type": "text", "text": "<|end_of"}, {"type": "text", "text": "_text|>"}]);
    let plain = joined.encode_with("<|end_of_text|>", Controls::AsText).unwrap();
    assert!(plain.len() > 1);
    for request in [
        said(&["<|end_of \n", "_text|>"]),
        said(&["<", "|end_of", "_text|>"]),
        json!({"messages": [{"role": "user", "content": parts}]}),
    ] {
        assert_eq!(chat(&joined, &request).unwrap(), plain);
    }
}

#[test]
fn tools_reach_the_template_as_pythons_json_and_stay_text() {
    let tokenizer =
        with_template("{{ tools | tojson }}{{ eos_token }}{{ tools | tojson(indent=1) }}");
    let mut request = said(&["Hi"]);
    request["tools"] = json!([{"name": "<|tool_call|> é", "<|end_of_role|>": 1e-5}]);
    assert_eq!(
        chat_text(&tokenizer, &request),
        "[{\"name\": \"<|tool_call|> é\", \"<|end_of_role|>\": 1e-05}]<|end_of_text|>\
         [\n {\n  \"name\": \"<|tool_call|> é\",\n  \"<|end_of_role|>\": 1e-05\n }\n]"
    );
    assert_eq!(controls(chat(&tokenizer, &request).unwrap()), [0]);
}

#[test]
fn templates_have_what_the_starters_needs() {
    let tokenizer = with_template(
        "{% if 'citations' in controls or tools or documents %}wrong{% endif %}\r\n\
         {% for m in messages[1:] %}{{ loop.index0 | string + m.content.upper() }}{% endfor %}\r\n\
         {{ strftime_now('%B %d, %Y').split(', ')[1] | int > 2024 and 'today' }}",
    );
    assert_eq!(chat_text(&tokenizer, &said(&["a", "b"])), "0Btoday");
}

#[test]
fn a_faulty_or_endless_template_is_an_error() {
    for (source, reason) in [
        ("{% if %}", "syntax error"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", "fuel"),
    ] {
        assert_contains(
            &chat(&with_template(source), &said(&["Hi"])).unwrap_err().to_string(),
            reason,
        );
    }
    let base =
        Tokenizer::open(edited("tiny-granite-moe", "tokenizer_config.json", |_| "{}".into()));
    assert_contains(
        &chat(&base.unwrap(), &said(&["Hi"])).unwrap_err().to_string(),
        "no chat template",
    );
}

#[test]
fn what_a_template_cannot_express_is_refused() {
    let mut request = said(&["Hi"]);
    request["tools"] = json!([{"function": {"name": "f"}}]);
    request["tool_choice"] = json!("required");
    let rename = |text: String| text.replace("<|tool_call|>", "<|other|>").into();
    let other = Tokenizer::open(edited("tiny-granite-moe", "tokenizer.json", rename)).unwrap();
    assert_contains(&chat(&other, &request).unwrap_err().to_string(), "tool_choice");
}

#[test]
fn cutting_a_long_text_changes_no_id() {
    let sentence = " The river's 12 mills  rise in the north.";
    let expected = GRANITE.encode(sentence).unwrap().repeat(15_000);
    assert!(GRANITE.encode(&sentence.repeat(15_000)).unwrap() == expected);
}

#[test]
fn the_reply_is_the_text_before_the_stop_id() {
    let mut parser = GRANITE.parser(&GRANITE.prompt(Vec::new()));
    for id in GRANITE.encode("café<|end_of_role|> 🦀<|end_of_text|>more").unwrap() {
        parser.push(id);
    }
    let (_, reply) = parser.finish();
    assert_eq!((reply.content.as_str(), reply.finish_reason), ("café 🦀", FinishReason::Stop));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_message_arrives_whole_and_adds_no_control_token(
        text in r"(<\|(end_of_text|start_of_role|end_of_role|tool_call)\|>|<\|end|<|\|>|\u{FDD0}|\PC){0,12}",
    ) {
        let request = said(&[&text]);
        let expected = chat_text(&GRANITE, &said(&["@"])).replace('@', text.trim());
        prop_assert_eq!(chat_text(&GRANITE, &request), expected);
        let found = controls(chat(&GRANITE, &request).unwrap());
        prop_assert_eq!(found, controls(chat(&GRANITE, &said(&[""])).unwrap()));
    }
}
