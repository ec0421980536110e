//! Streams tokens as text. A token may end inside a character.

use std::mem;

use crate::Tokenizer;

const REPLACEMENT: char = char::REPLACEMENT_CHARACTER;

/// [`String::from_utf8_lossy`] for bytes that arrive in pieces.
#[derive(Debug, Default)]
pub(crate) struct Utf8Stream {
    /// The start of a character: at most three bytes.
    tail: Vec<u8>,
}

impl Utf8Stream {
    pub(crate) fn push(&mut self, bytes: &[u8]) -> String {
        let mut pending = mem::take(&mut self.tail);
        pending.extend_from_slice(bytes);
        let mut text = String::with_capacity(pending.len());
        let mut chunks = pending.utf8_chunks().peekable();
        while let Some(chunk) = chunks.next() {
            text.push_str(chunk.valid());
            match str::from_utf8(chunk.invalid()) {
                Ok(_) => {}
                Err(error) if error.error_len().is_none() && chunks.peek().is_none() => {
                    self.tail = chunk.invalid().to_vec();
                }
                Err(_) => text.push(REPLACEMENT),
            }
        }
        text
    }

    /// Gives up on an unfinished character.
    pub(crate) fn flush(&mut self) -> String {
        if mem::take(&mut self.tail).is_empty() { String::new() } else { REPLACEMENT.into() }
    }
}

/// Decodes ids one at a time, control tokens as their spelling. Made by [`Tokenizer::decoder`].
///
/// The pieces add up to what [`Tokenizer::decode`] gives for the same ids.
#[derive(Debug)]
pub struct Decoder {
    tokenizer: Tokenizer,
    stream: Utf8Stream,
}

impl Decoder {
    pub(crate) fn new(tokenizer: Tokenizer) -> Self {
        Self { tokenizer, stream: Utf8Stream::default() }
    }

    /// The characters that `id` completes. An id with no token, which a model whose embedding is
    /// padded can produce, reads as U+FFFD.
    pub fn push(&mut self, id: u32) -> String {
        self.stream.push(self.tokenizer.token_bytes(id).unwrap_or("\u{FFFD}".as_bytes()))
    }

    /// U+FFFD if the last token ended inside a character, and otherwise nothing.
    pub fn finish(mut self) -> String {
        self.stream.flush()
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn pieces_add_up_to_the_lossy_whole(
            pieces in vec(vec(prop::sample::select(&b"a\x80\x9f\xa6\xc3\xe0\xe4\xed\xf0\xff"[..]), 0..4), 0..12),
        ) {
            let mut stream = Utf8Stream::default();
            let mut text: String = pieces.iter().map(|piece| stream.push(piece)).collect();
            text += &stream.flush();
            let whole = pieces.concat();
            prop_assert_eq!(text, String::from_utf8_lossy(&whole));
        }
    }
}
