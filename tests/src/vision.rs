//! Tiny K3 with the vision tower that has goldens.

use std::fs;

use serde_json::Value;
use tempfile::TempDir;

use crate::fixture;
use crate::program::over_tiny_k3;

/// A new checkpoint: the files of `tiny-k3-vision` over those of `tiny-k3`.
pub fn checkpoint() -> TempDir {
    over_tiny_k3("tiny-k3-vision")
}

/// The path of one of its images, such as `rgb.png`.
pub fn image_path(name: &str) -> String {
    fixture(&format!("tiny-k3-vision/images/{name}"))
}

/// The bytes of one.
pub fn image_bytes(name: &str) -> Vec<u8> {
    fs::read(image_path(name)).unwrap()
}

/// Its chat requests, each with the ids of its prompt and of its answer.
pub fn cases() -> Vec<Value> {
    let lines = fs::read_to_string(fixture("tiny-k3-vision/cases.jsonl")).unwrap();
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The one of this name.
pub fn case(name: &str) -> Value {
    cases().into_iter().find(|case| case["name"] == name).unwrap()
}
