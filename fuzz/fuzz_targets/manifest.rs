//! The `store` member of a store's manifest. Its checksum is made to fit, so that it is read.
#![no_main]

use std::fs;

use deltafin_fuzz::{fixture, folder};
use deltafin_storage::{ExpertSpec, OpenOptions, Weights, store};
use serde_json::Value;

deltafin_fuzz::json_inputs!();

/// A run must stay inside its scratch folder.
fn may_name_a_folder(store: &Value) -> bool {
    let drives = store["drives"].as_array().map_or(&[][..], Vec::as_slice);
    store.is_array() || drives.iter().any(|drive| drive.is_array() || !drive["site"].is_null())
}

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    if serde_json::from_slice(text).map_or(true, |store| may_name_a_folder(&store)) {
        return;
    }
    let checksum = deltafin_io::checksum(text.trim_ascii());
    let start =
        format!(r#"{{"format":"deltafin-store","version":1,"checksum":{checksum},"store":"#);
    let dir = folder(&[("store.json", &[start.as_bytes(), text, b"}"].concat())]);
    for name in ["config.json", "index.bin", "origin.bin", "placement-1.bin", "weights.bin"] {
        fs::copy(fixture("store-v1").join(name), dir.path().join(name)).unwrap();
    }

    _ = store::status(dir.path());
    if let Ok(weights) = Weights::open(dir.path(), &OpenOptions::default()) {
        _ = weights.experts(&ExpertSpec::k3(1..3, 1, 32, 32));
        for name in ["language_model.lm_head.weight", "language_model.model.norm.weight"] {
            _ = weights.shape(name).map(|shape| weights.vector(name, shape));
        }
    }
    _ = store::verify(dir.path(), None, &|_, _| ());
});
