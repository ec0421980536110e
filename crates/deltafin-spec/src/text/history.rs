//! The target's tokens, as a drafter with another tokenizer reads them.
//!
//! The target's ids are never encoded again, only their bytes. Most of the history is settled in
//! chunks, so that a round encodes a few words and not the whole window.

use std::collections::VecDeque;

use deltafin_model::Result;
use deltafin_model::text::{Controls, Tokenizer};

/// A chunk ends before the first word that starts after this many of the target's tokens.
const CHUNK_TOKENS: usize = 16;
/// Text without spaces is cut between any two characters after this many.
const LONGEST_CHUNK: usize = 96;

pub(super) struct History {
    target: Tokenizer,
    own: Tokenizer,
    /// The most ids that the drafter is given.
    window: usize,
    chunks: VecDeque<Vec<u32>>,
    /// How many of the target's tokens lie before the end of the last chunk.
    settled: usize,
}

/// What the drafter is to continue.
pub(super) struct Reading {
    pub(super) ids: Vec<u32>,
    /// Whether the last id's bytes are really the last of the text, which a tokenizer may alter.
    pub(super) ends_true: bool,
}

impl History {
    pub(super) fn new(target: Tokenizer, own: Tokenizer, window: usize) -> Self {
        Self { target, own, window, chunks: VecDeque::new(), settled: 0 }
    }

    pub(super) fn window(&self) -> usize {
        self.window
    }

    /// The tokens that come next need not start as the earlier ones did.
    pub(super) fn restart(&mut self) {
        (self.chunks, self.settled) = Default::default();
    }

    /// `None` where the text is empty or ends inside a character.
    pub(super) fn read(&mut self, tokens: &[u32]) -> Result<Option<Reading>> {
        // Steps of half a window, so that the next turn of a chat starts at the same token.
        let skipped = tokens.len().saturating_sub(self.window).next_multiple_of(self.window / 2);
        if skipped > self.settled + self.window / 2 || self.settled == 0 {
            (self.chunks, self.settled) = (VecDeque::new(), skipped);
        }
        let mut tail = Vec::new();
        for (index, &id) in tokens.iter().enumerate().skip(self.settled) {
            // The drafter does not know the target's chat markers, so it sees lines of plain text.
            let bytes = self.target.text_bytes(id).unwrap_or(b"\n");
            let starts_word = matches!(bytes, [b' ', next, ..] if next.is_ascii_alphabetic());
            let least = if starts_word { CHUNK_TOKENS } else { LONGEST_CHUNK };
            if index - self.settled >= least && !ends_inside_character(&tail) {
                self.chunks.push_back(self.encode(&std::mem::take(&mut tail))?);
                self.settled = index;
            }
            tail.extend(bytes);
        }
        if ends_inside_character(&tail) {
            return Ok(None);
        }
        let last = self.encode(&tail)?;
        // Moving the window costs the whole cache, so it moves seldom and far.
        let length = |chunks: &VecDeque<Vec<u32>>| chunks.iter().map(Vec::len).sum::<usize>();
        if length(&self.chunks) + last.len() > self.window {
            while length(&self.chunks) + last.len() > self.window / 2
                && self.chunks.pop_front().is_some()
            {}
        }
        let end = last.last().and_then(|&id| self.own.text_bytes(id));
        let mut ids: Vec<_> = self.chunks.iter().flatten().chain(&last).copied().collect();
        ids.drain(..ids.len().saturating_sub(self.window));
        let ends_true = end.is_some_and(|bytes| tail.ends_with(bytes));
        Ok((!ids.is_empty()).then_some(Reading { ids, ends_true }))
    }

    /// Bytes that are not UTF-8 are left out, since U+FFFD would invite more of the same.
    fn encode(&self, bytes: &[u8]) -> Result<Vec<u32>> {
        let text: String = bytes.utf8_chunks().map(|chunk| chunk.valid()).collect();
        Ok(self.own.encode_with(&text, Controls::AsText)?)
    }
}

fn ends_inside_character(bytes: &[u8]) -> bool {
    let rest = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    str::from_utf8(rest).is_err_and(|error| error.error_len().is_none())
}
