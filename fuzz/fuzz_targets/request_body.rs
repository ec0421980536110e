//! The body of a request to the server.
#![no_main]

deltafin_fuzz::json_inputs!();

libfuzzer_sys::fuzz_target!(|body: &[u8]| deltafin_server::fuzz_request(body));
