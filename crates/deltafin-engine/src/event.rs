//! What a request's owner is told.

use std::time::Duration;

use deltafin_model::text::{self, FinishReason, Reply};
use deltafin_model::{DrafterStats, LayerRoutes, Round, Stats, StopReason};

use crate::Error;

/// A step in a request's life. The last is [`Failed`](Self::Failed), or else the last choice's
/// [`Finished`](Self::Finished).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// It has left the queue.
    Started {
        /// The tokens of the prompt that need not be computed.
        cached_tokens: usize,
    },
    /// A layer has run over the prompt, or one of the vision tower over an image in it.
    Prefill {
        /// From 0 to 1.
        done: f32,
    },
    /// The model has chosen a token. A stop id is reported like any other.
    Token {
        /// Which of the answers, from 0.
        choice: usize,
        /// The token.
        token: Token,
        /// The text that is now certain, which may lag behind the tokens.
        text: Vec<text::Event>,
    },
    /// One answer is whole.
    Finished {
        /// Which of the answers, from 0.
        choice: usize,
        /// The text that was still held back.
        text: Vec<text::Event>,
        /// How it ended.
        outcome: Box<Outcome>,
    },
    /// No answer that is unfinished will be finished.
    Failed(Error),
    /// A layer has run, for a request that [watches](crate::Request::watch_layers) them.
    #[doc(hidden)]
    Layer { took: Duration, routes: Vec<LayerRoutes>, stats: Box<Stats> },
    /// More about the token that comes next, for a request that [watches](crate::Request::watch_tokens) them.
    #[doc(hidden)]
    TokenDetail(Box<TokenDetail>),
}

/// How a token came about.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct TokenDetail {
    pub id: u32,
    /// Those that it was chosen from, if they were asked for.
    pub logits: Vec<f32>,
    pub round: Round,
    /// Whether it is the last token of its pass.
    pub ends_pass: bool,
    pub stats: Stats,
}

/// A chosen token.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// Its id.
    pub id: u32,
    /// Whether it is text of the answer, and not thinking, markup or a tool call.
    pub is_content: bool,
    /// The natural logarithm of the probability that the model gave it, before temperature,
    /// penalties, biases and constraints. Present if [asked for](crate::Request::logprobs).
    pub logprob: Option<f32>,
    /// The likeliest ids with the same figure, best first.
    pub top: Vec<(u32, f32)>,
}

/// How an answer ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// In OpenAI's terms.
    pub reason: FinishReason,
    /// In the model's. Absent after an [interruption](crate::Ticket::interrupt).
    pub stop: Option<StopReason>,
    /// The tokens that were thinking.
    pub reasoning_tokens: usize,
    /// The whole turn, if the request was a chat.
    pub reply: Option<Reply>,
    /// Counts and times, from the moment of the request.
    pub stats: Stats,
    /// What each drafter did.
    pub drafters: Vec<DrafterStats>,
}
