//! What is asked of the engine.

use deltafin_model::text::{Constraint, Prompt};
use deltafin_model::{Input, Settings};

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
    /// Present if the input opens a chat turn.
    pub(crate) chat: Option<Prompt>,
    pub(crate) settings: Settings,
    pub(crate) constraint: Option<Constraint>,
    pub(crate) prediction: Vec<u32>,
    pub(crate) logprobs: Option<usize>,
    pub(crate) choices: usize,
    pub(crate) watches_layers: bool,
    /// Present if tokens are watched, and true if their logits are too.
    pub(crate) watches_logits: Option<bool>,
}

impl Request {
    /// A chat turn with any images, whose answer is parsed into thinking, content and tool calls.
    pub fn chat(prompt: Prompt) -> Self {
        let request = Self::from_input((&prompt).into());
        Self { chat: Some(prompt), ..request }
    }

    /// A text to continue. All of the continuation is content.
    pub fn raw(ids: Vec<u32>) -> Self {
        Self::from_input(ids.into())
    }

    /// The same for a prompt that may have spans of embeddings.
    pub fn from_input(input: Input) -> Self {
        Self {
            input,
            chat: None,
            settings: Settings::default(),
            constraint: None,
            prediction: Vec::new(),
            logprobs: None,
            choices: 1,
            watches_layers: false,
            watches_logits: None,
        }
    }

    /// How tokens are chosen, and how many at most. A full context ends the answer in any case.
    pub fn settings(self, settings: Settings) -> Self {
        Self { settings, ..self }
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

    /// Reports how every token came about, with its logits or without.
    #[doc(hidden)]
    pub fn watch_tokens(self, with_logits: bool) -> Self {
        Self { watches_logits: Some(with_logits), ..self }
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
