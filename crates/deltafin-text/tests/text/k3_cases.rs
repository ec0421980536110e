//! Ids from Moonshot's own encoder, and the expected readings of generated turns.

use std::{
    collections::HashMap,
    env, fs,
    path::{Path, PathBuf},
};

use deltafin_text::{ChatRequest, Event, Tokenizer};
use serde_json::{Value, json, value::RawValue};
use sha2::{Digest, Sha256};

use crate::{K3, assert_calls_come_in_pieces, assert_contains, fixture, ids};

fn lines(dir: &Path, name: &str, count: usize) -> Vec<String> {
    let text = fs::read_to_string(dir.join(name)).unwrap();
    assert_eq!(text.lines().count(), count);
    text.lines().map(str::to_owned).collect()
}

fn check_encoding(tokenizer: &Tokenizer, dir: &Path) {
    for line in lines(dir, "encode-cases.jsonl", 152) {
        let case: Value = serde_json::from_str(&line).unwrap();
        let text = case["text"].as_str().unwrap();
        assert_eq!(tokenizer.encode(text).unwrap(), ids(&case["ids"]), "{text:?}");
        assert_eq!(tokenizer.decode(&ids(&case["ids"])).unwrap(), text);
        let mut decoder = tokenizer.decoder();
        let streamed: String = ids(&case["ids"]).into_iter().map(|id| decoder.push(id)).collect();
        assert_eq!(streamed + &decoder.finish(), text);
    }
}

fn check_chats(tokenizer: &Tokenizer, dir: &Path) {
    for line in lines(dir, "chat-cases.jsonl", 46) {
        let case: Value = serde_json::from_str(&line).unwrap();
        let source: HashMap<&str, &RawValue> = serde_json::from_str(&line).unwrap();
        let request = ChatRequest::from_json(source["request"].get());
        if case["name"] == "image_placeholder" {
            // Its three bytes are no image.
            let error = tokenizer.encode_chat(&request.unwrap()).unwrap_err();
            assert_contains(&error.to_string(), "messages[0].content[1] is not a PNG");
            continue;
        }
        let prompt = tokenizer.encode_chat(&request.unwrap()).unwrap();
        assert_eq!(tokenizer.decode(&prompt.ids).unwrap(), case["text"], "{}", case["name"]);
        assert_eq!(prompt.ids, ids(&case["ids"]), "{}", case["name"]);
        assert_eq!(prompt.thinking, case["request"]["reasoning_effort"] != "none");
    }
}

fn check_parsing(tokenizer: &Tokenizer, dir: &Path) {
    for line in lines(dir, "parse-cases.jsonl", 29) {
        let case: Value = serde_json::from_str(&line).unwrap();
        let mut prompt = tokenizer.prompt(Vec::new());
        prompt.thinking = case["thinking"] == true;
        let mut parser = tokenizer.parser(&prompt);
        let streamed: Vec<_> =
            ids(&case["ids"]).into_iter().flat_map(|id| parser.push(id)).collect();
        let (last, reply) = parser.finish();

        let (mut reasoning, mut content, mut calls) = (String::new(), String::new(), Vec::new());
        let events = [streamed, last].concat();
        assert_calls_come_in_pieces(&events);
        for event in events {
            match event {
                Event::Reasoning(text) => reasoning += &text,
                Event::Content(text) => content += &text,
                Event::ToolCall(call) => calls.push(call),
                _ => {}
            }
        }
        assert_eq!(
            (&reasoning, &content, &calls),
            (&reply.reasoning, &reply.content, &reply.tool_calls)
        );
        let calls =
            calls.iter().map(|call| json!({"name": call.name, "arguments": call.arguments}));
        let found = json!({
            "reasoning_content": reasoning,
            "content": content,
            "tool_calls": calls.collect::<Vec<_>>(),
            "finish_reason": reply.finish_reason.as_str(),
        });
        assert_eq!(found, case["expect"], "{}", case["name"]);
    }
}

/// Each expectation is the number of ids, and the start of the SHA-256 of the ids joined by commas.
fn check_long_inputs(tokenizer: &Tokenizer, expected: [(usize, &str); 5]) {
    let texts = [
        "7".repeat(50_002),
        " ".repeat(25_001),
        "é".repeat(11) + &"7".repeat(25_000),
        format!("{0}\u{1C}{0}", "7".repeat(13_000)),
        "hello ".repeat(66_668),
    ];
    for (text, expected) in texts.iter().zip(expected) {
        let ids: Vec<_> = tokenizer.encode(text).unwrap().iter().map(u32::to_string).collect();
        let digest: String =
            Sha256::digest(ids.join(","))[..8].iter().map(|byte| format!("{byte:02x}")).collect();
        assert_eq!((ids.len(), digest.as_str()), expected);
    }
}

#[test]
fn plain_text_encodes_as_tiktoken_does_and_decodes_back() {
    check_encoding(&K3, &fixture("tiny-k3-tokenizer"));
}

#[test]
fn chats_encode_as_moonshots_encoder_does() {
    check_chats(&K3, &fixture("tiny-k3-tokenizer"));
}

#[test]
fn regular_cut_and_malformed_turns_are_parsed() {
    check_parsing(&K3, &fixture("tiny-k3-tokenizer"));
}

#[test]
fn long_inputs_are_cut_where_moonshot_cuts_them() {
    check_long_inputs(
        &K3,
        [
            (16_669, "4708b0910b1fdc7a"),
            (1_564, "7f0e37941a10547e"),
            (8_345, "f1b17e18ffe3a4ae"),
            (8_669, "0f0ce997450247ad"),
            (266_672, "f26a689da2db08cc"),
        ],
    );
}

#[test]
#[ignore = "needs Kimi K3's tokenizer in $DELTAFIN_TEST_DATA/k3-tokenizer"]
fn reference_the_real_vocabulary_passes_every_case() {
    let data = env::var_os("DELTAFIN_TEST_DATA").expect("DELTAFIN_TEST_DATA is not set");
    let dir = PathBuf::from(data).join("k3-tokenizer");
    let tokenizer = Tokenizer::open(&dir).unwrap();
    assert_eq!((tokenizer.vocab_size(), tokenizer.stop_ids()), (163_840, &[163_586, 163_585][..]));
    assert_eq!(
        tokenizer.encode("The capital of France is").unwrap(),
        [1008, 10484, 318, 15383, 387]
    );
    check_encoding(&tokenizer, &dir);
    check_chats(&tokenizer, &dir);
    check_parsing(&tokenizer, &dir);
    check_long_inputs(
        &tokenizer,
        [
            (16_669, "dcdaecc908777342"),
            (100, "ee5ee377d21d9b88"),
            (8_345, "22e07e53234287e2"),
            (8_669, "0001cb82ddd483c4"),
            (66_670, "e865c037ef4cabac"),
        ],
    );
}
