//! A session: one sequence that is kept from prompt to prompt, and the passes for one request at a time.

use std::time::{Duration, Instant};

use deltafin_text::Event;

use super::request::RequestState;
use super::speculator::{DrafterStats, NoDrafts, Round, Speculator};
use crate::{
    Error, Input, LayerRoutes, Model, Pass, Result, Sequence, Settings, Stats, StopReason,
};

/// One sequence and its tokens. A prompt that starts as the last one and its answer did computes
/// only what is new, and gives the bits of a fresh run.
pub struct Session {
    pub(super) model: Model,
    speculator: Box<dyn Speculator>,
    /// Absent while a generation has it.
    sequence: Option<Sequence>,
    /// The sequence's positions, then those that it has yet to take in.
    input: Input,
    /// The latest prompt's length and the logits after it, for answering it again.
    prompt_end: Option<(usize, Vec<f32>)>,
}

/// What one [`Generation::step`] did.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Step {
    /// Ran a layer.
    Working {
        /// How much of the prompt, or of the next token, is computed: from 0 to 1.
        done: f64,
    },
    /// Chose a token. A stop id is reported like any other, and ends the generation.
    Token(u32),
    /// Nothing is left to do.
    Done(StopReason),
}

/// An answer in progress: an iterator over its tokens. Dropping it interrupts it, and leaves the
/// session with exactly the tokens that it has given.
pub struct Generation<'a> {
    session: &'a mut Session,
    pub(super) request: RequestState,
    pass: Option<Pass>,
    /// The rows of the latest decoding pass, and the time that it has taken so far.
    timed: Option<(usize, Duration)>,
    /// The text that came with the latest token.
    pub(super) text: Vec<Event>,
    failed: bool,
}

impl Model {
    /// Starts a conversation, or any series of prompts that build on each other.
    pub fn session(&self) -> Session {
        self.session_with(Box::new(NoDrafts))
    }

    /// The same with speculative decoding, for `deltafin-spec`.
    #[doc(hidden)]
    pub fn session_with(&self, speculator: Box<dyn Speculator>) -> Session {
        Session {
            model: self.clone(),
            speculator,
            sequence: None,
            input: Input::default(),
            prompt_end: None,
        }
    }
}

impl Session {
    /// Starts continuing `prompt`. The work is done as the result is stepped or iterated.
    pub fn generate(&mut self, prompt: &[u32], settings: &Settings) -> Result<Generation<'_>> {
        self.generate_like(prompt, settings, &[])
    }

    /// The same, for an answer that is expected to resemble `prediction`. Only the speed depends on
    /// it, and only in a session that has drafters.
    pub fn generate_like(
        &mut self,
        prompt: &[u32],
        settings: &Settings,
        prediction: &[u32],
    ) -> Result<Generation<'_>> {
        let request = RequestState::new(&self.model, prompt.to_vec().into(), None, settings)?;
        Ok(self.start(request, prediction))
    }

    /// The same for a prompt that may have images, or spans of embeddings.
    pub fn generate_from(&mut self, input: Input, settings: &Settings) -> Result<Generation<'_>> {
        let request = RequestState::new(&self.model, input, None, settings)?;
        Ok(self.start(request, &[]))
    }

    pub(super) fn start(
        &mut self,
        mut request: RequestState,
        prediction: &[u32],
    ) -> Generation<'_> {
        let (len, shared) = (request.tokens().len(), self.input.shared_len(request.input()));
        let known = self.prompt_end.take().filter(|(end, _)| *end == shared && shared == len);
        if let Some(mut sequence) = self.sequence.take() {
            sequence.rewind(shared.min(len - usize::from(known.is_none())));
            request.resume(sequence, known.map(|(_, logits)| logits));
        }
        self.model.recover_lost_memory();
        self.speculator.begin(request.tokens(), prediction);
        request.capture_for(&*self.speculator);
        Generation {
            session: self,
            request,
            pass: None,
            timed: None,
            text: Vec::new(),
            failed: false,
        }
    }
}

impl Generation<'_> {
    /// Runs one layer or chooses one token, so that the caller can show progress and stop early.
    pub fn step(&mut self) -> Result<Step> {
        if self.failed {
            return Err(Error::Invalid("this generation has failed; start another".into()));
        }
        if let Some(reason) = self.request.stop() {
            return Ok(Step::Done(reason));
        }
        let step = if self.request.has_token_ready() { self.choose() } else { self.compute() };
        self.failed = step.is_err();
        step
    }

    /// Whether the next step gives another token of the same pass.
    pub fn has_token_ready(&self) -> bool {
        !self.failed && self.request.has_token_ready()
    }

    /// The logits that the latest token was chosen from.
    pub fn logits(&self) -> &[f32] {
        self.request.logits()
    }

    /// The routes since the last call, rejected rows' included, if [`Settings::trace_routes`] is on.
    pub fn take_routes(&mut self) -> Vec<LayerRoutes> {
        self.request.take_routes()
    }

    /// Counts and times so far.
    pub fn stats(&self) -> Stats {
        self.request.stats(&*self.session.speculator)
    }

    /// What the latest pass has verified and accepted so far.
    pub fn round(&self) -> Round {
        self.request.round()
    }

    /// What each drafter has done so far.
    pub fn drafters(&self) -> &[DrafterStats] {
        self.session.speculator.stats()
    }

    fn begin_pass(&mut self) -> Pass {
        let (Session { model, speculator, .. }, request) = (&mut *self.session, &mut self.request);
        while request.least_need() > model.free_memory() && model.forget_an_image() {}
        while request.least_need() > model.free_memory() && speculator.release_memory() {
            request.capture_for(&**speculator);
        }
        let drafts = request.draft(&mut **speculator, model.free_memory(), 1);
        self.timed = request.is_decoding().then_some((1 + drafts, Duration::ZERO));
        model.pass([request.feed(request.next_pass(model.room()))])
    }

    fn compute(&mut self) -> Result<Step> {
        let mut pass = match self.pass.take() {
            Some(pass) => pass,
            None => self.begin_pass(),
        };
        let began = Instant::now();
        if let Err(error) = pass.advance() {
            // A GPU that was full has less memory in the plan now, and one that lost work a new queue.
            let may_help = matches!(error, Error::GpuFull | Error::GpuLost(_));
            let goes_on = self.request.retry(pass.abandon().pop(), may_help);
            return if goes_on { Ok(Step::Working { done: 0.0 }) } else { Err(error) };
        }
        let speculator = &mut *self.session.speculator;
        let done = self.request.note_layer(&pass, 0, began.elapsed(), speculator);
        if let Some((_, took)) = &mut self.timed {
            *took += began.elapsed();
        }
        if pass.is_done() {
            for output in pass.finish()? {
                self.request.end_pass(output, speculator);
            }
        } else {
            self.pass = Some(pass);
        }
        Ok(Step::Working { done })
    }

    fn choose(&mut self) -> Result<Step> {
        let (began, request) = (Instant::now(), &mut self.request);
        if request.generated() == 0 {
            self.session.prompt_end = Some((request.tokens().len(), request.logits().to_vec()));
        }
        let chosen = request.next_token(&mut *self.session.speculator)?;
        if let Some((rows, took)) = &mut self.timed {
            *took += began.elapsed();
            if !chosen.is_accepted {
                self.session.speculator.pass_timed(*rows, *took);
            }
        }
        self.text = chosen.text;
        Ok(Step::Token(chosen.id))
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<u32>;

    fn next(&mut self) -> Option<Result<u32>> {
        while !self.failed {
            match self.step() {
                Ok(Step::Working { .. }) => {}
                Ok(Step::Token(token)) => return Some(Ok(token)),
                Ok(Step::Done(_)) => break,
                Err(error) => return Some(Err(error)),
            }
        }
        None
    }
}

impl Drop for Generation<'_> {
    fn drop(&mut self) {
        if let Some(pass) = self.pass.take() {
            self.request.take_back(pass.abandon().pop());
        }
        self.session.sequence = self.request.take_sequence();
        self.session.input = self.request.input().clone();
    }
}
