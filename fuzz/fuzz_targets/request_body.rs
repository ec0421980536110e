//! The body of a request to the server, on every route, and the prompts that it gives.
#![no_main]

use deltafin_fuzz::TOKENIZERS;

deltafin_fuzz::json_inputs!();

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    for chat in deltafin_server::fuzz_request(body) {
        for tokenizer in &*TOKENIZERS {
            _ = tokenizer.encode_chat(&chat);
        }
    }
});
