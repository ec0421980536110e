//! An answer as a series of steps, which come from the engine or from the response cache.

use std::sync::Arc;
use std::time::Instant;

use deltafin_engine::{Error, Event, Ticket, Token};
use deltafin_model::text::{self, FinishReason};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::Core;
use super::error::ApiError;
use super::prepare::Prepared;
use super::response_cache::{Key, Transcript};

/// More of one choice.
#[derive(Clone)]
pub(crate) struct Delta {
    pub(crate) choice: usize,
    pub(crate) text: Vec<text::Event>,
    /// A token of the content, if log-probabilities are wanted.
    pub(crate) scored: Option<Token>,
    pub(crate) finish: Option<FinishReason>,
}

impl Delta {
    /// About how much memory it takes.
    fn bytes(&self) -> usize {
        let text = self.text.iter().map(|event| match event {
            text::Event::Reasoning(text) | text::Event::Content(text) => text.len(),
            text::Event::ToolCall(call) => call.id.len() + call.name.len() + call.arguments.len(),
            _ => 0,
        });
        let top = self.scored.as_ref().map_or(0, |token| size_of_val(&token.top[..]));
        size_of::<Self>() + size_of_val(&self.text[..]) + text.sum::<usize>() + top
    }
}

/// Counts of tokens, over all choices.
#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    pub(crate) prompt: usize,
    pub(crate) cached: usize,
    pub(crate) completion: usize,
    pub(crate) reasoning: usize,
    /// Drafts that were accepted and rejected, if the request had a prediction.
    pub(crate) predicted: Option<[u64; 2]>,
}

pub(crate) enum Step {
    /// How much of the prompt is computed, from 0 to 1.
    Prefill(f32),
    Delta(Delta),
    /// The last step.
    End(Result<Usage, ApiError>),
}

/// Dropping it cancels the request.
pub(crate) enum Completion {
    Live(Box<Live>),
    Replay(Arc<Transcript>, usize),
}

pub(crate) struct Live {
    server: Arc<Core>,
    /// The engine must not wait for a client. What piles up here is bounded by the answer's length,
    /// and a client that stops reading is dropped.
    events: UnboundedReceiver<Event>,
    _ticket: Ticket,
    unfinished: usize,
    usage: Usage,
    /// Present while the answer is fit for the response cache.
    record: Option<(Key, Transcript)>,
    began: Instant,
    has_token: bool,
}

impl Completion {
    pub(crate) fn start(server: Arc<Core>, prepared: Prepared) -> Result<Self, ApiError> {
        let Prepared { request, choices, prompt_field, prompt_tokens, has_prediction, key } =
            prepared;
        if let Some(transcript) = key.and_then(|key| server.responses.get(key)) {
            server.counters.cached_response();
            return Ok(Self::Replay(transcript, 0));
        }
        let (sender, events) = unbounded_channel();
        let layers = server.engine.model().layers();
        let mut trace = server.options.watcher.clone().map(|watcher| watcher.follow(layers));
        let ticket = server.engine.submit(request, move |event| match (event, &mut trace) {
            (Event::Layer { routes, .. }, Some(trace)) => trace(routes),
            (event, _) => drop(sender.send(event)),
        });
        let ticket = ticket.map_err(|error| match error {
            Error::ContextExceeded { by_memory: true, .. } => {
                ApiError::from(error).about(prompt_field).advised(&server.options)
            }
            Error::ContextExceeded { .. } => ApiError::from(error).about(prompt_field),
            Error::QueueFull { .. } => ApiError::from(error).advised(&server.options),
            _ => error.into(),
        })?;
        let predicted = has_prediction.then_some([0, 0]);
        Ok(Self::Live(Box::new(Live {
            server,
            events,
            _ticket: ticket,
            unfinished: choices,
            usage: Usage { prompt: prompt_tokens, predicted, ..Usage::default() },
            record: key.map(|key| (key, Transcript::default())),
            began: Instant::now(),
            has_token: false,
        })))
    }

    /// No step is lost if the future is dropped.
    pub(crate) async fn next(&mut self) -> Step {
        match self {
            Self::Live(live) => live.next().await,
            Self::Replay(transcript, sent) => match transcript.deltas.get(*sent) {
                Some(delta) => {
                    *sent += 1;
                    Step::Delta(delta.clone())
                }
                None => {
                    Step::End(Ok(Usage { cached: transcript.usage.prompt, ..transcript.usage }))
                }
            },
        }
    }
}

impl Live {
    async fn next(&mut self) -> Step {
        while self.unfinished > 0 {
            let delta = match self.events.recv().await.unwrap_or(Event::Failed(Error::Stopped)) {
                Event::Started { cached_tokens } => {
                    self.usage.cached = cached_tokens;
                    return Step::Prefill(0.0);
                }
                Event::Prefill { done } => return Step::Prefill(done),
                Event::Failed(error) => return Step::End(Err(error.into())),
                Event::Token { choice, token, text } => {
                    if !std::mem::replace(&mut self.has_token, true) {
                        self.server.counters.first_token(self.began.elapsed());
                    }
                    let scored = (token.is_content && token.logprob.is_some()).then_some(token);
                    if text.is_empty() && scored.is_none() {
                        continue;
                    }
                    Delta { choice, text, scored, finish: None }
                }
                Event::Finished { choice, text, outcome } => {
                    let stats = &outcome.stats;
                    self.unfinished -= 1;
                    self.usage.completion += stats.generated;
                    self.usage.reasoning += outcome.reasoning_tokens;
                    if let Some([accepted, rejected]) = &mut self.usage.predicted {
                        *accepted += stats.drafts_accepted;
                        *rejected += stats.drafts_proposed.saturating_sub(stats.drafts_accepted);
                    }
                    Delta { choice, text, scored: None, finish: Some(outcome.reason) }
                }
                _ => continue,
            };
            self.remember(&delta);
            return Step::Delta(delta);
        }
        let Usage { prompt, cached, completion, .. } = self.usage;
        let seconds = self.began.elapsed().as_secs_f64();
        tracing::debug!(prompt, cached, completion, "answered a request in {seconds:.1} s:");
        Step::End(Ok(self.usage))
    }

    fn remember(&mut self, delta: &Delta) {
        let Some((key, mut transcript)) = self.record.take() else { return };
        transcript.bytes += delta.bytes();
        if !self.server.responses.admits(transcript.bytes) {
            return;
        }
        transcript.deltas.push(delta.clone());
        match self.unfinished {
            0 => self.server.responses.insert(key, Transcript { usage: self.usage, ..transcript }),
            _ => self.record = Some((key, transcript)),
        }
    }
}
