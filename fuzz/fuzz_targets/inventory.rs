//! The list of tensors of an upstream install.
#![no_main]

use deltafin_fuzz::folder;
use deltafin_storage::{ExpertSpec, OpenOptions, Weights};

const CONFIG: &[u8] = include_bytes!("../../tests/fixtures/store-v1/config.json");
const NORM: &str = "language_model.model.norm.weight";

deltafin_fuzz::json_inputs!();

libfuzzer_sys::fuzz_target!(|inventory: &[u8]| {
    let dir = folder(&[
        ("k3-meta/config.json", CONFIG),
        ("k3-meta/tensor_inventory_offsets.json", inventory),
        (&format!("k3-resident/tensors/{NORM}"), &[0; 520]),
    ]);
    let Ok(weights) = Weights::open(dir.path(), &OpenOptions::default()) else { return };
    _ = weights.experts(&ExpertSpec::k3(1..3, 1, 32, 32));
    _ = weights.shape(NORM).map(|shape| weights.vector(NORM, shape));
});
