//! The hook through which speculative decoding takes part in a request.

use std::time::Duration;

use crate::HiddenStates;

/// Proposes draft tokens for one request, and hears how they fared. Nothing that it does can change
/// a token or a logit. Every method does nothing by default, which is plain decoding.
pub trait Speculator: Send {
    /// A request starts, whose answer may resemble `prediction`.
    fn begin(&mut self, _prompt: &[u32], _prediction: &[u32]) {}

    /// Whether it has any drafter.
    fn can_draft(&self) -> bool {
        false
    }

    /// The draft to follow `tokens`, and how many candidates it was cut from. It has at most `limit`
    /// tokens, each of which `is_usable`, for a pass that has `rows` without it.
    fn draft(
        &mut self,
        _tokens: &[u32],
        _limit: usize,
        _is_usable: &dyn Fn(u32) -> bool,
        _rows: usize,
    ) -> (Vec<u32>, usize) {
        (Vec::new(), 0)
    }

    /// The layers whose hidden states it needs from every pass.
    fn hidden_layers(&self) -> &[usize] {
        &[]
    }

    /// Takes in those hidden states.
    fn follow(&mut self, _hidden: &HiddenStates) {}

    /// The model has spent this long on the request.
    fn target_worked(&mut self, _time: Duration) {}

    /// A decoding pass of `rows` has taken this long.
    fn pass_timed(&mut self, _rows: usize, _time: Duration) {}

    /// So many more tokens of the latest draft were verified, and so many more accepted.
    fn verified(&mut self, _proposed: usize, _accepted: usize) {}

    /// Gives up a drafter that holds some of the model's memory. Returns whether there was one.
    fn release_memory(&mut self) -> bool {
        false
    }

    /// What each drafter has done for this request.
    fn stats(&self) -> &[DrafterStats] {
        &[]
    }
}

/// Plain decoding.
pub(super) struct NoDrafts;

impl Speculator for NoDrafts {}

/// What one drafter has done for the present answer.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DrafterStats {
    /// Its name.
    pub name: String,
    /// Its draft tokens that a pass verified.
    pub proposed: u64,
    /// Those among them that were accepted.
    pub accepted: u64,
    /// The time that it took.
    pub seconds: f64,
}

/// One pass of decoding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Round {
    /// The draft tokens that the chosen drafter had.
    pub candidates: usize,
    /// Those among them that the pass verified.
    pub proposed: usize,
    /// Those among them that were accepted.
    pub accepted: usize,
    /// Whether there was no memory for any draft.
    pub short_of_memory: bool,
}
