//! A chat turn as text.

use std::collections::VecDeque;

use deltafin_text::{ChatRequest, Event, Reply};

use super::constraint;
use super::request::RequestState;
use crate::{Error, Generation, Result, Session, Settings, Stats, Step, StopReason};

/// An answer in progress: an iterator over the pieces of its text. Dropping it interrupts it, and
/// leaves the session usable.
///
/// The iterator leaves out the model's thinking and its tool calls. [`next_event`](Self::next_event)
/// gives those too, and [`finish`](Self::finish) gives the whole turn.
pub struct Chat<'a> {
    generation: Generation<'a>,
    events: VecDeque<Event>,
    /// Present once the turn has ended.
    reply: Option<Reply>,
    failed: bool,
}

impl Session {
    /// Starts answering a conversation. The work is done as the result is iterated.
    ///
    /// The request's format and its choice of tool are guaranteed. For the next turn, pass the whole
    /// conversation again: only what is new is computed.
    pub fn chat(&mut self, request: &ChatRequest, settings: &Settings) -> Result<Chat<'_>> {
        let tokenizer = self.model.tokenizer()?;
        let prompt = tokenizer.encode_chat(request)?;
        let state = RequestState::new(&self.model, (&prompt).into(), Some(&prompt), settings)?;
        let state = state.constrained(constraint::of(tokenizer, request, &prompt)?);
        Ok(Chat {
            generation: self.start(state, &[]),
            events: VecDeque::new(),
            reply: None,
            failed: false,
        })
    }
}

impl Chat<'_> {
    /// The next piece of thinking, of the answer or of a tool call. `None` at the end.
    pub fn next_event(&mut self) -> Result<Option<Event>> {
        while self.events.is_empty() && self.reply.is_none() {
            match self.generation.step().inspect_err(|_| self.failed = true)? {
                Step::Working { .. } => {}
                Step::Token(_) => self.events.extend(self.generation.text.drain(..)),
                Step::Done(_) => {
                    let ending = self.generation.request.finish();
                    self.events.extend(ending.text);
                    let unparsed = || Error::Internal("a chat turn was not parsed".into());
                    self.reply = Some(ending.reply.ok_or_else(unparsed)?);
                }
            }
        }
        Ok(self.events.pop_front())
    }

    /// Why the turn has ended, once it has.
    pub fn stop_reason(&self) -> Option<StopReason> {
        self.generation.request.stop()
    }

    /// Counts and times so far.
    pub fn stats(&self) -> Stats {
        self.generation.stats()
    }

    /// Runs what is left, and returns the whole turn: its thinking, its text and its tool calls.
    pub fn finish(mut self) -> Result<Reply> {
        loop {
            if let Some(reply) = self.reply.take() {
                return Ok(reply);
            }
            self.next_event()?;
        }
    }
}

impl Iterator for Chat<'_> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Result<String>> {
        while !self.failed {
            match self.next_event().transpose()? {
                Ok(Event::Content(text)) => return Some(Ok(text)),
                Ok(_) => {}
                Err(error) => return Some(Err(error)),
            }
        }
        None
    }
}
