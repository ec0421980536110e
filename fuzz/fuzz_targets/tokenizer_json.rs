//! A `tokenizer.json`, which also serves as its own `tokenizer_config.json` and so has a template.
#![no_main]

use deltafin_fuzz::folder;
use deltafin_model::text::{ChatRequest, Message, Tokenizer};

deltafin_fuzz::json_inputs!();

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let dir = folder(&[("tokenizer.json", file), ("tokenizer_config.json", file)]);
    let Ok(tokenizer) = Tokenizer::open(dir.path()) else { return };
    let request = ChatRequest::new(vec![Message::user("The 12 mills <|end_of_text|> é <|e")]);
    if let Ok(prompt) = tokenizer.encode_chat(&request) {
        _ = tokenizer.decode(&prompt.ids);
    }
});
