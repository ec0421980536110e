//! The tokenizers through their public interface.

mod bad_files;
#[cfg(feature = "constraints")]
mod constraints;
mod images;
mod k3_cases;
mod k3_chat;
mod requests;
mod starter_calls;
mod templates;
mod turns;

use std::{
    fs,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use deltafin_text::{ChatRequest, Event, Result, Tokenizer};
use proptest::test_runner::{Config, RngSeed};
use serde_json::Value;
use tempfile::TempDir;

static K3: LazyLock<Tokenizer> =
    LazyLock::new(|| Tokenizer::open(fixture("tiny-k3-tokenizer")).unwrap());
static GRANITE: LazyLock<Tokenizer> =
    LazyLock::new(|| Tokenizer::open(fixture("tiny-granite-moe")).unwrap());

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

/// A copy of a fixture's tokenizer files in which `edit` has rewritten `file`.
fn edited(name: &str, file: &str, edit: impl Fn(String) -> Vec<u8>) -> TempDir {
    let dir = TempDir::new().unwrap();
    for known in ["tiktoken.model", "tokenizer.json", "tokenizer_config.json"] {
        if let Ok(bytes) = fs::read(fixture(name).join(known)) {
            fs::write(dir.path().join(known), bytes).unwrap();
        }
    }
    let path = dir.path().join(file);
    fs::write(&path, edit(fs::read_to_string(&path).unwrap_or_default())).unwrap();
    dir
}

fn ids(list: &Value) -> Vec<u32> {
    serde_json::from_value(list.clone()).unwrap()
}

fn chat(tokenizer: &Tokenizer, request: &Value) -> Result<Vec<u32>> {
    Ok(tokenizer.encode_chat(&ChatRequest::from_json(&request.to_string())?)?.ids)
}

fn chat_text(tokenizer: &Tokenizer, request: &Value) -> String {
    tokenizer.decode(&chat(tokenizer, request).unwrap()).unwrap()
}

/// Each call's pieces add up to it, and those of one that is dropped are no JSON object.
#[track_caller]
fn assert_calls_come_in_pieces(events: &[Event]) {
    let is_object =
        |text: &str| serde_json::from_str::<Value>(text).is_ok_and(|json| json.is_object());
    let mut open: Option<(&str, String)> = None;
    for event in events {
        match (event, open.take()) {
            (Event::CallStart(name), None) => open = Some((name, String::new())),
            (Event::CallArguments(more), Some((name, text))) if !more.is_empty() => {
                open = Some((name, text + more));
            }
            (Event::ToolCall(call), Some((name, text))) => {
                assert_eq!((&*call.name, &call.arguments), (name, &text));
            }
            (Event::CallDropped, Some((_, text))) => assert!(!text.is_empty() && !is_object(&text)),
            (Event::Reasoning(_) | Event::Content(_), None) => {}
            _ => panic!("{event:?} is out of place in {events:?}"),
        }
    }
    assert_eq!(open, None);
}

fn seeded() -> Config {
    Config {
        cases: 128,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}

#[track_caller]
fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}
