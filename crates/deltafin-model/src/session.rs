//! Generating tokens, and keeping the state for the next prompt.

use crate::answer::Answer;
use crate::{Error, LayerRoutes, Model, Pass, Result, Sequence, Settings, Stats, StopReason};

/// One sequence and its tokens. A prompt that starts as the last one and its answer did computes
/// only what is new, and gives the bits of a fresh run.
pub struct Session {
    model: Model,
    /// Absent while a generation has it.
    sequence: Option<Sequence>,
    /// The sequence's tokens, then those that it has yet to take in.
    ids: Vec<u32>,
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
/// session usable.
pub struct Generation<'a> {
    session: &'a mut Session,
    answer: Answer,
    pass: Option<Pass>,
    failed: bool,
}

impl Session {
    pub(crate) fn new(model: Model) -> Self {
        Self { model, sequence: None, ids: Vec::new(), prompt_end: None }
    }

    /// Starts continuing `prompt`. The work is done as the result is stepped or iterated.
    pub fn generate(&mut self, prompt: &[u32], settings: &Settings) -> Result<Generation<'_>> {
        let mut answer = Answer::new(&self.model, prompt, settings)?;
        let shared = self.ids.iter().zip(prompt).take_while(|(old, new)| old == new).count();
        let known =
            self.prompt_end.take().filter(|(len, _)| *len == shared && shared == prompt.len());
        if let Some(mut sequence) = self.sequence.take() {
            sequence.rewind(shared.min(prompt.len() - usize::from(known.is_none())));
            answer.resume(sequence, known.map(|(_, logits)| logits));
        }
        Ok(Generation { session: self, answer, pass: None, failed: false })
    }
}

impl Generation<'_> {
    /// Runs one layer or chooses one token, so that the caller can show progress and stop early.
    pub fn step(&mut self) -> Result<Step> {
        if self.failed {
            return Err(Error::Invalid("this generation has failed; start another".into()));
        }
        if let Some(reason) = self.answer.stop() {
            return Ok(Step::Done(reason));
        }
        let step = match self.answer.has_token_ready() {
            true => self.choose().map(Step::Token),
            false => self.compute().or_else(|error| self.retry_without_drafts(error)),
        };
        step.inspect_err(|_| self.failed = true)
    }

    /// The logits that the latest token was chosen from.
    pub fn logits(&self) -> &[f32] {
        self.answer.logits()
    }

    /// The routes since the last call, if [`Settings::trace_routes`] is on.
    pub fn take_routes(&mut self) -> Vec<LayerRoutes> {
        self.answer.take_routes()
    }

    /// Counts and times so far.
    pub fn stats(&self) -> Stats {
        self.answer.stats()
    }

    /// For drafting.
    #[doc(hidden)]
    pub fn answer(&self) -> &Answer {
        &self.answer
    }

    #[doc(hidden)]
    pub fn answer_mut(&mut self) -> &mut Answer {
        &mut self.answer
    }

    fn compute(&mut self) -> Result<Step> {
        let Self { session: Session { model, .. }, answer, pass, .. } = self;
        // As many tokens as memory allows, since each pass of a long prompt reads nearly every expert.
        let running = pass.get_or_insert_with(|| {
            model.pass([answer.feed(answer.tokens_that_fit(model.free_memory()).max(1))])
        });
        running.advance()?;
        let done = answer.note_layer(running, 0);
        if let Some(pass) = pass.take_if(|pass| pass.is_done()) {
            pass.finish()?.into_iter().for_each(|output| answer.take_in(output));
        }
        Ok(Step::Working { done })
    }

    /// A wrong guess may need an expert that cannot be read, and that must not end the answer.
    fn retry_without_drafts(&mut self, error: Error) -> Result<Step> {
        let Some(pass) = self.pass.take_if(|_| self.answer.drafts() > 0) else {
            return Err(error);
        };
        self.answer.take_back(pass.abandon().pop());
        Ok(Step::Working { done: 0.0 })
    }

    fn choose(&mut self) -> Result<u32> {
        if self.answer.generated() == 0 {
            let answer = &self.answer;
            self.session.prompt_end = Some((answer.tokens().len(), answer.logits().to_vec()));
        }
        self.answer.choose(|_| Ok(()))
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
            self.answer.take_back(pass.abandon().pop());
        }
        self.session.sequence = self.answer.take_sequence();
        self.answer.tokens().clone_into(&mut self.session.ids);
    }
}
