//! `deltafin tokenize`.

use std::fs;

use deltafin_tests::{Outcome, assert_contains, fixture};
use serde_json::Value;

use crate::sandbox;

fn tokenize_lines(input: impl AsRef<[u8]>) -> Outcome {
    sandbox().pipe(&["tokenize", "--model", &fixture("tiny-k3-tokenizer"), "--jsonl"], input)
}

#[test]
fn each_line_gives_its_ids_and_a_request_wins_over_text() {
    for name in ["encode-cases.jsonl", "chat-cases.jsonl"] {
        let file = fs::read_to_string(fixture(&format!("tiny-k3-tokenizer/{name}"))).unwrap();
        let cases: Vec<_> = file.lines().filter(|line| !line.contains("image_url")).collect();
        let ids = |line| format!("{}\n", serde_json::from_str::<Value>(line).unwrap()["ids"]);
        let expected: String = cases.iter().copied().map(ids).collect();
        assert_eq!(tokenize_lines(cases.join("\n")).success().stdout, expected);
    }
}

#[test]
fn a_bom_crlf_blank_lines_and_utf16_change_nothing() {
    let plain = tokenize_lines("{\"text\":\"é\"}\n{\"text\":\"b\"}\n").success().stdout;
    let saved = "\u{FEFF}{\"text\":\"é\"}\r\n\r\n{\"text\":\"b\"}";
    let wide: Vec<u8> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(tokenize_lines(saved).success().stdout, plain);
    assert_eq!(tokenize_lines(wide).success().stdout, plain);
}

#[test]
fn a_bad_line_is_named_by_its_number() {
    for (line, cause) in [
        ("text", "not a JSON object"),
        ("{}", "nothing to encode"),
        ("{\"text\":7}", "`text` is not usable"),
        ("{\"request\":{\"messages\":[{\"role\":\"robot\"}]}}", "messages[0].role"),
    ] {
        let message = tokenize_lines(format!("{{\"text\":\"a\"}}\n{line}\n")).error();
        assert_contains(&message, "line 2");
        assert_contains(&message, cause);
    }
}

#[test]
fn control_tokens_are_text_unless_asked_for() {
    let (sandbox, model) = (sandbox(), fixture("tiny-k3-tokenizer"));
    let asked = sandbox.run(&["tokenize", "--model", &model, "--control-tokens", "<|open|>"]);
    assert_eq!(asked.success().stdout, "[771]\n");
    let plain = sandbox.pipe(&["tokenize", "--model", &model], "<|open|>").json();
    assert!(plain.as_array().unwrap().len() > 1);
}
