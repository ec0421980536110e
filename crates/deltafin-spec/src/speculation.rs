//! Drafters at work for one request.

use std::sync::Arc;
use std::time::Duration;

use deltafin_model::internal::Speculator;
use deltafin_model::{DrafterStats, HiddenStates};
use parking_lot::Mutex;

use crate::{Draft, DrafterState, Drafters, PassCosts};

/// One request's drafters, and the pass costs that all requests of a model learn together.
#[derive(Default)]
pub struct Speculation {
    drafters: Drafters,
    costs: Arc<Mutex<PassCosts>>,
    latest: Draft,
}

impl Speculation {
    /// For a model of which no pass has been timed yet.
    pub fn new(drafters: Drafters) -> Self {
        Self { drafters, ..Self::default() }
    }

    /// The drafters for one more request, until they are [taken back](Self::take_back).
    pub fn lend(&mut self) -> Self {
        Self { drafters: self.drafters.lend(), costs: self.costs.clone(), latest: Draft::default() }
    }

    /// Keeps what `lent` has learned. Its [state](Self::state) stays with it.
    pub fn take_back(&mut self, lent: &mut Self) {
        self.drafters.take_back(&mut lent.drafters);
    }

    /// Goes on with the sequence that `earlier` has followed so far.
    pub fn take_over(&mut self, earlier: Self) {
        self.drafters.take_over(earlier.drafters);
    }

    /// What the prefix cache saves and restores of the drafters.
    pub fn state(&mut self) -> Option<&mut dyn DrafterState> {
        self.drafters.state()
    }
}

impl Speculator for Speculation {
    fn begin(&mut self, prompt: &[u32], prediction: &[u32]) {
        self.drafters.begin(prompt, prediction);
    }

    fn can_draft(&self) -> bool {
        !self.drafters.is_empty()
    }

    fn draft(
        &mut self,
        tokens: &[u32],
        limit: usize,
        is_usable: &dyn Fn(u32) -> bool,
        rows: usize,
    ) -> (Vec<u32>, usize) {
        self.latest = self.drafters.draft(tokens, limit, is_usable, (&self.costs.lock(), rows));
        (self.latest.ids.clone(), self.latest.candidates)
    }

    fn hidden_layers(&self) -> &[usize] {
        self.drafters.hidden_layers()
    }

    fn follow(&mut self, hidden: &HiddenStates) {
        self.drafters.follow(hidden);
    }

    fn target_worked(&mut self, time: Duration) {
        self.drafters.target_worked(time);
    }

    fn pass_timed(&mut self, rows: usize, time: Duration) {
        self.costs.lock().record(rows, time);
    }

    fn verified(&mut self, proposed: usize, accepted: usize) {
        self.drafters.record(&self.latest, proposed, accepted);
    }

    fn release_memory(&mut self) -> bool {
        self.drafters.release_memory()
    }

    fn stats(&self) -> &[DrafterStats] {
        self.drafters.stats()
    }
}
