//! A snapshot of the prefix cache.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| deltafin_engine::fuzz_snapshot(bytes));
