//! The loop for one sequence: draft, check, keep what is right.

use std::time::{Duration, Instant};

use deltafin_model::internal::Answer;
use deltafin_model::{LayerRoutes, Model, Result, Settings, Stats, Step};

use crate::{Draft, DrafterStats, Drafters, MAX_DRAFT, PassCosts};

/// A [`deltafin_model::Session`] with drafters. What it learns about them lasts from one answer to
/// the next.
pub struct Session {
    model: Model,
    plain: deltafin_model::Session,
    drafters: Drafters,
    costs: PassCosts,
}

/// An answer in progress, which is stepped or iterated like a [`deltafin_model::Generation`] and
/// gives the same tokens and logits. Dropping it keeps exactly the tokens that it has given.
pub struct Generation<'a> {
    plain: deltafin_model::Generation<'a>,
    model: &'a Model,
    drafters: &'a mut Drafters,
    costs: &'a mut PassCosts,
    /// The latest round's.
    draft: Draft,
    round: Round,
    /// The time that the round under way has taken. There is none during the prompt.
    took: Option<Duration>,
    failed: bool,
}

/// One pass of decoding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Round {
    /// The guesses that the chosen drafter had.
    pub candidates: usize,
    /// Those among them that the pass checked.
    pub proposed: usize,
    /// Those among them that were kept.
    pub accepted: usize,
    /// Whether there was no memory for any draft.
    pub short_of_memory: bool,
}

impl Session {
    /// Starts a conversation. With no drafters it decodes plainly.
    pub fn new(model: &Model, drafters: Drafters) -> Self {
        Self { model: model.clone(), plain: model.session(), drafters, costs: PassCosts::default() }
    }

    /// Starts continuing `prompt`.
    pub fn generate(&mut self, prompt: &[u32], settings: &Settings) -> Result<Generation<'_>> {
        self.generate_like(prompt, settings, &[])
    }

    /// The same, for an answer that is expected to resemble `prediction`. Only the speed depends on it.
    pub fn generate_like(
        &mut self,
        prompt: &[u32],
        settings: &Settings,
        prediction: &[u32],
    ) -> Result<Generation<'_>> {
        let Self { model, plain, drafters, costs } = self;
        let plain = plain.generate(prompt, settings)?;
        drafters.begin(prompt, prediction);
        let (draft, round) = Default::default();
        Ok(Generation { plain, model, drafters, costs, draft, round, took: None, failed: false })
    }
}

impl Generation<'_> {
    /// Runs one layer or chooses one token. The step that starts a pass also drafts for it.
    pub fn step(&mut self) -> Result<Step> {
        if !self.failed && self.plain.answer().is_between_passes() {
            self.prepare_pass();
        }
        let (began, before) = (Instant::now(), self.plain.answer().drafts_checked());
        let step = self.plain.step().inspect_err(|_| self.failed = true)?;
        let (took, after) = (began.elapsed(), self.plain.answer().drafts_checked());
        self.drafters.target_worked(took);
        self.took.iter_mut().for_each(|total| *total += took);
        if let Some(taps) = self.plain.answer_mut().take_taps() {
            self.drafters.follow(&taps);
        }
        let [proposed, accepted] = [0, 1].map(|index| (after[index] - before[index]) as usize);
        self.drafters.record(&self.draft, proposed, accepted);
        self.round.proposed += proposed;
        self.round.accepted += accepted;
        let is_last = matches!(step, Step::Token(_)) && !self.has_token_ready();
        if let Some(took) = self.took.take_if(|_| is_last) {
            self.costs.record(1 + self.draft.ids.len(), took);
        }
        Ok(step)
    }

    /// Whether the next step gives another token of the same pass.
    pub fn has_token_ready(&self) -> bool {
        !self.failed && self.plain.answer().has_token_ready()
    }

    /// What the latest pass has checked and kept so far.
    pub fn round(&self) -> Round {
        self.round
    }

    /// The logits that the latest token was chosen from.
    pub fn logits(&self) -> &[f32] {
        self.plain.logits()
    }

    /// The routes since the last call, rejected rows' included, if [`Settings::trace_routes`] is on.
    pub fn take_routes(&mut self) -> Vec<LayerRoutes> {
        self.plain.take_routes()
    }

    /// Counts and times so far.
    pub fn stats(&self) -> Stats {
        let mut stats = self.plain.stats();
        stats.time.drafting_s = self.drafters().iter().fold(0.0, |sum, one| sum + one.seconds);
        stats
    }

    /// What each drafter has done so far.
    pub fn drafters(&self) -> &[DrafterStats] {
        self.drafters.stats()
    }

    fn prepare_pass(&mut self) {
        let (model, answer) = (self.model, self.plain.answer_mut());
        answer.tap(self.drafters.taps());
        while answer.least_need() > model.free_memory() && self.drafters.release_memory() {
            answer.tap(self.drafters.taps());
        }
        if self.took.is_none() && answer.draft_limit().is_some() {
            let room = model.free_memory();
            (self.draft, self.round) =
                self.drafters.draft_for(model, answer, room, (self.costs, 1));
            self.took = Some(Duration::ZERO);
        }
    }
}

impl Drafters {
    /// [Drafts](Self::draft) for the coming pass of `answer`, which may take `room` bytes.
    #[doc(hidden)]
    pub fn draft_for(
        &mut self,
        model: &Model,
        answer: &mut Answer,
        room: u64,
        pass: (&PassCosts, usize),
    ) -> (Draft, Round) {
        let wanted = answer.draft_limit().unwrap_or(0);
        let fit = answer.drafts_that_fit(wanted, room);
        let limit = if fit < MAX_DRAFT { fit } else { wanted };
        // Nothing follows a stop id, and the pass finds the stop id itself without a row for it.
        let is_usable = |id| (id as usize) < model.vocab_size() && !model.stop_ids().contains(&id);
        let draft = self.draft(answer.tokens(), limit, is_usable, pass);
        answer.check(&draft.ids, room);
        let round = Round {
            candidates: draft.candidates,
            short_of_memory: fit == 0 && wanted > 0 && !self.is_empty(),
            ..Round::default()
        };
        (draft, round)
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<u32>;

    fn next(&mut self) -> Option<Result<u32>> {
        while !self.failed {
            match self.step() {
                Ok(Step::Token(token)) => return Some(Ok(token)),
                Ok(Step::Done(_)) => break,
                Ok(_) => {}
                Err(error) => return Some(Err(error)),
            }
        }
        None
    }
}
