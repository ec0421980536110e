//! The header of a safetensors file, before as many zeros as it claims.
#![no_main]

use std::fs::File;

use deltafin_fuzz::{folder, link};
use deltafin_model::{Device, Model};
use serde_json::Value;

/// The zeros are a hole, and take no room.
const MAX_DATA_BYTES: u64 = 1 << 40;

deltafin_fuzz::json_inputs!();

libfuzzer_sys::fuzz_target!(|header: &[u8]| {
    let start = [&(header.len() as u64).to_le_bytes(), header].concat();
    let dir = folder(&[("model.safetensors", &start)]);
    link(&dir, "tiny-granite-moe", |name| name == "config.json");
    if let Ok(Value::Object(tensors)) = serde_json::from_slice(header) {
        let end = tensors.values().filter_map(|tensor| tensor["data_offsets"][1].as_u64()).max();
        let file = File::options().write(true).open(dir.path().join("model.safetensors")).unwrap();
        file.set_len(start.len() as u64 + end.unwrap_or(0).min(MAX_DATA_BYTES)).unwrap();
    }
    _ = Model::builder(dir.path()).device(Device::Cpu).threads(1).plan_for(1 << 30);
});
