//! Tokenizer files that are damaged, or merely saved another way.

use deltafin_text::Tokenizer;
use serde_json::{Value, json};

use crate::{GRANITE, K3, assert_contains, chat, edited};

fn refusal(name: &str, file: &str, edit: impl Fn(String) -> Vec<u8>) -> String {
    Tokenizer::open(edited(name, file, edit)).unwrap_err().to_string()
}

#[test]
fn a_byte_order_mark_and_other_line_ends_read_the_same() {
    let request = json!({"messages": [{"role": "user", "content": "Why is the sky blue?"}]});
    for (name, file, original) in [
        ("tiny-k3-tokenizer", "tiktoken.model", &K3),
        ("tiny-k3-tokenizer", "tokenizer_config.json", &K3),
        ("tiny-granite-moe", "tokenizer.json", &GRANITE),
        ("tiny-granite-moe", "tokenizer_config.json", &GRANITE),
    ] {
        for end in ["\r\n", "\r"] {
            let dir =
                edited(name, file, |text| format!("\u{FEFF}{text}\n").replace('\n', end).into());
            let tokenizer = Tokenizer::open(dir).unwrap();
            assert_eq!(chat(&tokenizer, &request).unwrap(), chat(original, &request).unwrap());
        }
    }
}

#[test]
fn a_folder_without_a_tokenizer_says_what_to_copy() {
    let dir = tempfile::tempdir().unwrap();
    assert!(!Tokenizer::exists(&dir));
    assert_contains(
        &Tokenizer::open(&dir).unwrap_err().to_string(),
        "tiktoken.model or tokenizer.json",
    );
}

#[test]
fn a_damaged_rank_file_is_refused_with_the_reason() {
    type Edit = fn(String) -> Vec<u8>;
    let cases: [(Edit, &str); 10] = [
        (|_| Vec::new(), "it is empty"),
        (|_| b"YQ== 0".to_vec(), "no token for the byte"),
        (|text| text.split_inclusive('\n').take(700).collect::<String>().into(), "cut short"),
        (|text| (text + "YQ==").into(), "line 769 is not a token and a rank"),
        (|text| (text + "YQ== 768").into(), "are the same token"),
        (|text| (text + "YWFh 4294967296").into(), "should have rank 768"),
        (|text| (text + "?? 768").into(), "base64"),
        (|text| (text + &"YWFh".repeat(200) + " 768").into(), "limit of 512 bytes"),
        (|text| text.encode_utf16().flat_map(u16::to_le_bytes).collect(), "UTF-16"),
        (|_| b"version https://git-lfs.github.com/spec/v1\n".to_vec(), "Git LFS"),
    ];
    for (edit, reason) in cases {
        let message = refusal("tiny-k3-tokenizer", "tiktoken.model", edit);
        assert_contains(&message, "tiktoken.model");
        assert_contains(&message, reason);
    }
}

#[test]
fn a_configuration_with_a_comment_is_said_not_to_be_json() {
    let edit = |text: String| format!("// Mine.\n{text}").into();
    assert_contains(&refusal("tiny-granite-moe", "tokenizer_config.json", edit), "it is not JSON");
}

#[test]
fn another_kimis_configuration_is_refused() {
    let edit = |text: String| text.replace("<|open|>", "<|im_user|>").into();
    assert_contains(&refusal("tiny-k3-tokenizer", "tokenizer_config.json", edit), "<|open|>");
}

#[test]
fn a_damaged_or_foreign_tokenizer_json_is_refused_with_the_reason() {
    for (pointer, value, reason) in [
        ("/model/type", json!("Unigram"), "a \"Unigram\" model"),
        ("/model/continuing_subword_prefix", json!("##"), "subword prefixes"),
        ("/model/merges/0", json!(["<|end_of_text|>", "<|end_of_text|>"]), "merge 0"),
        ("/model/vocab/a", json!(4_000_000_000u32), "above the limit"),
        ("/normalizer", json!({"type": "Precompiled"}), "Precompiled"),
        ("/pre_tokenizer", json!({"type": "Metaspace"}), "Metaspace"),
        ("/added_tokens/0/content", json!(""), "added token 0"),
    ] {
        let message = refusal("tiny-granite-moe", "tokenizer.json", |text| {
            let mut file: Value = serde_json::from_str(&text).unwrap();
            *file.pointer_mut(pointer).unwrap() = value.clone();
            file.to_string().into()
        });
        assert_contains(&message, reason);
    }
}
