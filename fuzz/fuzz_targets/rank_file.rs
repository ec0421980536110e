//! K3's `tiktoken.model`. A text must survive whatever tokenizer is accepted.
#![no_main]

use deltafin_fuzz::{folder, link};
use deltafin_model::text::Tokenizer;

const TEXT: &str = "The river's 12 mills, 今日 🦀\n";

libfuzzer_sys::fuzz_target!(|ranks: &[u8]| {
    let dir = folder(&[("tiktoken.model", ranks)]);
    link(&dir, "tiny-k3-tokenizer", |name| name == "tokenizer_config.json");
    if let Ok(tokenizer) = Tokenizer::open(dir.path()) {
        assert_eq!(tokenizer.decode(&tokenizer.encode(TEXT).unwrap()).unwrap(), TEXT);
    }
});
