//! A chat request, from its text to its prompt and the first steps under its constraint.
#![no_main]

use deltafin_fuzz::TOKENIZERS;
use deltafin_model::text::ChatRequest;

deltafin_fuzz::json_inputs!();

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    let Ok(request) = ChatRequest::from_json(&String::from_utf8_lossy(body)) else { return };
    for tokenizer in &*TOKENIZERS {
        let Ok(prompt) = tokenizer.encode_chat(&request) else { continue };
        assert!(prompt.boundaries().last().is_some_and(|&end| end < prompt.ids.len()));
        let Ok(Some(mut constraint)) = tokenizer.constraint(&request, &prompt) else { continue };
        if prompt.thinking {
            tokenizer.end_thinking_ids().iter().for_each(|&id| constraint.push(id).unwrap());
        }
        for step in 0..40 {
            let mut logits = vec![0.0; tokenizer.vocab_size()];
            if constraint.mask(&mut logits).is_err() {
                break;
            }
            let allowed: Vec<u32> = (0..).zip(logits).filter(|l| l.1 == 0.0).map(|l| l.0).collect();
            constraint.push(allowed[(body.len() * 31 + step * 7919) % allowed.len()]).unwrap();
        }
    }
});
