//! What a drafter needs of an answer: checking guesses in the coming pass, and taps.
//!
//! A guess is an extra row of the pass. Tokens are still chosen one at a time, each from the logits
//! after the one before, so a right guess only means that those logits are already there.

use std::collections::VecDeque;

use super::Answer;
use crate::costs::most;
use crate::{Feed, Result, Taps};

/// A prompt is slow in passes of fewer rows, since each pass reads the experts again.
const LEAST_PROMPT_ROWS: usize = 64;

#[derive(Default)]
pub(super) struct Checking {
    /// The guesses for the coming pass, or in the one under way.
    pub(super) drafts: Vec<u32>,
    pub(super) tapped: Vec<usize>,
    taps: Option<Taps>,
    /// The guesses that have yet to meet their tokens, each with the logits after it.
    waiting: VecDeque<(u32, Vec<f32>)>,
    /// The logits after the latest token, if it was guessed.
    accepted: Option<Vec<f32>>,
    /// The staged rows from whose logits a token has been chosen.
    used: usize,
}

impl Checking {
    /// Takes a pass's output, and returns the logits after the last real token.
    pub(super) fn take_in(&mut self, logits: Vec<Vec<f32>>, taps: Option<Taps>) -> Vec<f32> {
        let mut rows = logits.into_iter();
        let first = rows.next().unwrap_or_default();
        (self.waiting, self.taps) = (self.drafts.drain(..).zip(rows).collect(), taps);
        first
    }
}

/// For drafting. None of these changes the tokens or the logits.
impl Answer {
    /// Whether a token can be chosen without computing anything.
    pub fn has_token_ready(&self) -> bool {
        self.is_idle() && (self.checking.accepted.is_some() || self.waiting() == 0)
    }

    /// Whether it needs a pass, and is in none.
    pub fn is_between_passes(&self) -> bool {
        self.is_idle() && !self.has_token_ready()
    }

    /// The most guesses that the coming pass could use before a limit ends the answer, or `None`
    /// unless that pass is over one token of the answer.
    pub fn draft_limit(&self) -> Option<usize> {
        (self.generated() > 0 && self.is_between_passes() && self.waiting() == 1).then(|| {
            let tokens_left = self.settings.max_new - self.generated();
            (tokens_left - 1).min(self.model.max_context() - self.ids.len()).min(Feed::MAX_STAGED)
        })
    }

    /// How many of `wanted` guesses the coming pass can take in `room` bytes.
    pub fn drafts_that_fit(&self, wanted: usize, room: u64) -> usize {
        most(wanted.min(Feed::MAX_STAGED), |drafts| self.needs(1, drafts) <= room)
    }

    /// Has the coming pass check these guesses at the next tokens: as many of them as are in the
    /// vocabulary, within the [limit](Self::draft_limit) and [fit](Self::drafts_that_fit).
    pub fn check(&mut self, guesses: &[u32], room: u64) {
        if let Some(limit) = self.draft_limit() {
            let vocab = self.model.vocab_size();
            let known = guesses.iter().take(limit).take_while(|&&id| (id as usize) < vocab).count();
            self.checking.drafts = guesses[..self.drafts_that_fit(known, room)].to_vec();
        }
    }

    /// How many guesses the coming pass checks, or the one under way.
    pub fn drafts(&self) -> usize {
        self.checking.drafts.len()
    }

    /// How many guesses have been checked so far, and how many were right.
    pub fn drafts_checked(&self) -> [u64; 2] {
        self.recorder.drafts_checked()
    }

    /// [Taps](Feed::tap) these layers in the passes that start from now on.
    pub fn tap(&mut self, layers: &[usize]) {
        layers.clone_into(&mut self.checking.tapped);
    }

    /// The taps of the pass that has just ended. They hold memory until they are dropped.
    pub fn take_taps(&mut self) -> Option<Taps> {
        self.checking.taps.take()
    }

    /// The bytes that the smallest pass worth running needs.
    pub fn least_need(&self) -> u64 {
        self.needs(self.waiting().min(LEAST_PROMPT_ROWS), 0)
    }

    /// Leaves the sequence as plain decoding would have it after the latest token. One that cannot
    /// be brought there is dropped, to be computed again.
    pub fn settle(&mut self) {
        _ = self.commit();
    }

    fn is_idle(&self) -> bool {
        self.stop.is_none() && self.lent.is_none()
    }

    pub(super) fn enter_accepted_row(&mut self) {
        if let Some(logits) = self.checking.accepted.take() {
            self.logits = logits;
            self.checking.used += 1;
        }
    }

    pub(super) fn compare_with_draft(&mut self, token: u32) -> Result<()> {
        match self.checking.waiting.pop_front() {
            Some((guess, logits)) if guess == token && self.stop.is_none() => {
                self.checking.accepted = Some(logits);
                self.recorder.draft_accepted();
                Ok(())
            }
            _ => self.commit(),
        }
    }

    fn commit(&mut self) -> Result<()> {
        let used = std::mem::take(&mut self.checking.used);
        self.checking.waiting.clear();
        self.checking.accepted = None;
        match self.sequence.as_mut().filter(|sequence| sequence.staged > 0) {
            Some(sequence) => sequence.commit(used).inspect_err(|_| self.sequence = None),
            None => Ok(()),
        }
    }
}
