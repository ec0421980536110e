//! Verifying draft tokens.
//!
//! A draft token is an extra row of the pass. Tokens are still chosen one at a time, each from the
//! logits after the one before, so an accepted draft token only means that those logits are there already.

use std::collections::VecDeque;

/// The draft of one pass, from its proposal to its last token.
#[derive(Default)]
pub(super) struct Verification {
    /// For the coming pass, or in the one under way.
    pub(super) draft: Vec<u32>,
    /// The draft tokens that have yet to meet the chosen ones, each with the logits after it.
    waiting: VecDeque<(u32, Vec<f32>)>,
    /// The logits after the latest token, if it was drafted.
    accepted: Option<Vec<f32>>,
    /// The staged rows from whose logits a token has been chosen.
    used: usize,
}

impl Verification {
    /// Takes a pass's logits, and returns those after the last token that is not a draft.
    pub(super) fn take_in(&mut self, logits: Vec<Vec<f32>>) -> Vec<f32> {
        let mut rows = logits.into_iter();
        let first = rows.next().unwrap_or_default();
        self.waiting = self.draft.drain(..).zip(rows).collect();
        first
    }

    pub(super) fn has_logits(&self) -> bool {
        self.accepted.is_some()
    }

    /// The logits for the next token, if the latest was drafted.
    pub(super) fn next_logits(&mut self) -> Option<Vec<f32>> {
        let logits = self.accepted.take()?;
        self.used += 1;
        Some(logits)
    }

    /// Whether the next draft token is `chosen`.
    pub(super) fn accept(&mut self, chosen: u32) -> bool {
        let next = self.waiting.pop_front();
        self.accepted = next.filter(|(drafted, _)| *drafted == chosen).map(|(_, logits)| logits);
        self.accepted.is_some()
    }

    /// Forgets the rest of the draft, and returns how many staged rows are to be kept.
    pub(super) fn end(&mut self) -> usize {
        self.waiting.clear();
        self.accepted = None;
        std::mem::take(&mut self.used)
    }
}
