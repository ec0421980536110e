//! What is asked of the engine.

use deltafin_model::Settings;
use deltafin_model::text::{Constraint, Prompt};

use crate::{Error, Result};

/// The most answers to one request.
pub const MAX_CHOICES: usize = 16;
/// The most alternatives that are reported beside a token.
pub const MAX_TOP_LOGPROBS: usize = 20;

/// A prompt and how to answer it. By default that is once, greedily.
#[derive(Clone)]
#[must_use]
pub struct Request {
    pub(crate) input: Input,
    pub(crate) settings: Settings,
    pub(crate) stop: Vec<String>,
    pub(crate) constraint: Option<Constraint>,
    pub(crate) prediction: Vec<u32>,
    pub(crate) logprobs: Option<usize>,
    pub(crate) choices: usize,
    pub(crate) watches_layers: bool,
}

#[derive(Clone)]
pub(crate) enum Input {
    Chat(Prompt),
    Raw(Vec<u32>),
}

impl Input {
    pub(crate) fn ids(&self) -> &[u32] {
        match self {
            Self::Chat(prompt) => &prompt.ids,
            Self::Raw(ids) => ids,
        }
    }
}

impl Request {
    /// A chat turn, whose answer is parsed into thinking, content and tool calls.
    pub fn chat(prompt: Prompt) -> Self {
        Self::new(Input::Chat(prompt))
    }

    /// A text to continue. All of the continuation is content.
    pub fn raw(ids: Vec<u32>) -> Self {
        Self::new(Input::Raw(ids))
    }

    fn new(input: Input) -> Self {
        let (settings, stop, constraint, prediction, logprobs) = Default::default();
        let (choices, watches_layers) = (1, false);
        Self { input, settings, stop, constraint, prediction, logprobs, choices, watches_layers }
    }

    /// How tokens are chosen, and how many at most. A full context ends the answer in any case.
    pub fn settings(self, settings: Settings) -> Self {
        Self { settings, ..self }
    }

    /// Ends the answer just before the first of these in its content.
    pub fn stop(self, stop: Vec<String>) -> Self {
        Self { stop, ..self }
    }

    /// Allows only the tokens that `constraint` does.
    pub fn constraint(self, constraint: Constraint) -> Self {
        Self { constraint: Some(constraint), ..self }
    }

    /// Tokens that the answer is expected to resemble. Only the speed depends on them.
    pub fn prediction(self, prediction: Vec<u32>) -> Self {
        Self { prediction, ..self }
    }

    /// Reports each token's log probability, and those of the `top` likeliest.
    pub fn logprobs(self, top: usize) -> Self {
        Self { logprobs: Some(top), ..self }
    }

    /// Asks for this many answers. Each samples with the seed after that of the one before.
    pub fn choices(self, choices: usize) -> Self {
        Self { choices, ..self }
    }

    /// Reports every layer, for profiles and traces.
    #[doc(hidden)]
    pub fn watch_layers(self, watches_layers: bool) -> Self {
        Self { watches_layers, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        if !(1..=MAX_CHOICES).contains(&self.choices) {
            return Err(Error::Invalid(format!(
                "{} answers are asked for; ask for 1 to {MAX_CHOICES}",
                self.choices
            )));
        }
        match self.logprobs {
            Some(top) if top > MAX_TOP_LOGPROBS => Err(Error::Invalid(format!(
                "{top} top log probabilities are asked for; ask for at most {MAX_TOP_LOGPROBS}"
            ))),
            _ => Ok(()),
        }
    }
}
