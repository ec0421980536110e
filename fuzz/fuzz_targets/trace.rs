//! A router trace, as `warm` counts it and as a projection replays it.
#![no_main]

use deltafin_cache::Usage;
use deltafin_fuzz::folder;
use deltafin_install::read_trace;
use deltafin_storage::ExpertSpec;
use deltafin_storage::projection::{Rig, Routes, project};

libfuzzer_sys::fuzz_target!(|trace: &[u8]| {
    let dir = folder(&[("trace.jsonl", trace)]);
    let path = dir.path().join("trace.jsonl");
    _ = read_trace(&path, &mut Usage::new(1..3, 8));
    if let Ok(routes) = Routes::from_trace(&path, &ExpertSpec::k3(1..3, 8, 32, 32), 2) {
        _ = project(&routes, &Rig::new(&[1e9, 2e9]).cache_bytes(20_000));
    }
});
