//! Follows the elements of a turn that K3 is generating.
//!
//! It reads ids rather than text, so a marker spelled with ordinary tokens is only text. It is
//! lenient, because the model sometimes omits a tag or a `<|sep|>` and no answer should be lost.

use std::mem;

use super::{
    Markers,
    call::{Call, Value},
    tags::{Side, Tag},
};
use crate::{Event, decoder::Utf8Stream};

#[derive(Debug)]
enum State {
    Think,
    /// After the thinking, with whitespace that is an answer only if something else follows.
    Gap(String),
    Response,
    Skip,
    Call(Call),
    Value(Call, Value),
    Complete,
}

#[derive(Debug)]
pub(crate) struct Turn {
    markers: Markers,
    state: State,
    stream: Utf8Stream,
    /// A tag that has begun, and its bytes so far.
    tag: Option<(Side, Vec<u8>)>,
    pub(crate) has_begun_calls: bool,
}

impl Turn {
    pub(crate) fn new(markers: Markers, thinking: bool) -> Self {
        let state = if thinking { State::Think } else { State::Response };
        Self { markers, state, stream: Utf8Stream::default(), tag: None, has_begun_calls: false }
    }

    pub(crate) fn is_thinking(&self) -> bool {
        matches!(self.state, State::Think) && self.tag.is_none()
    }

    pub(crate) fn is_answering(&self) -> bool {
        matches!(self.state, State::Response) && self.tag.is_none()
    }

    pub(crate) fn is_complete(&self) -> bool {
        matches!(self.state, State::Complete)
    }

    pub(crate) fn ordinary(&mut self, bytes: &[u8], events: &mut Vec<Event>) {
        match &mut self.tag {
            Some((_, text)) => text.extend_from_slice(bytes),
            None => {
                let text = self.stream.push(bytes);
                self.text(text, events);
            }
        }
    }

    pub(crate) fn control(&mut self, id: u32, events: &mut Vec<Event>) {
        if id == self.markers.open || id == self.markers.close {
            self.interrupt(true, events);
            let side = if id == self.markers.open { Side::Open } else { Side::Close };
            self.tag = Some((side, Vec::new()));
        } else if id == self.markers.sep
            && let Some((side, bytes)) = self.tag.take()
        {
            self.act(&Tag::new(side, &String::from_utf8_lossy(&bytes)), events);
        } else if let State::Value(call, _) = &mut self.state {
            call.abandon("with a control token inside an argument", events);
            self.stream.flush();
            self.state = State::Skip;
        }
    }

    /// Ends the output, at a stop id if `stopped` and otherwise at the token limit.
    pub(crate) fn end(&mut self, stopped: bool, events: &mut Vec<Event>) {
        self.interrupt(stopped, events);
        if let State::Call(call) | State::Value(call, _) = &mut self.state {
            call.abandon("that the model did not finish", events);
            self.state = State::Skip;
        }
    }

    /// Ends an unfinished character, or a tag that has not had its `<|sep|>`.
    fn interrupt(&mut self, tag_counts: bool, events: &mut Vec<Event>) {
        let rest = self.stream.flush();
        self.text(rest, events);
        let Some((side, bytes)) = self.tag.take() else { return };
        let text = String::from_utf8_lossy(&bytes);
        let run_on = ["think", "response"].into_iter().find(|name| text.starts_with(name));
        match run_on {
            Some(name) if side == Side::Open => {
                self.act(&Tag::new(side, name), events);
                self.text(text[name.len()..].to_owned(), events);
            }
            _ if tag_counts => self.act(&Tag::new(side, &text), events),
            _ => {}
        }
    }

    fn text(&mut self, text: String, events: &mut Vec<Event>) {
        if text.is_empty() {
            return;
        }
        match &mut self.state {
            State::Think => events.push(Event::Reasoning(text)),
            State::Response => events.push(Event::Content(text)),
            State::Gap(held) if text.trim().is_empty() => held.push_str(&text),
            State::Gap(held) => {
                events.push(Event::Content(mem::take(held) + &text));
                self.state = State::Response;
            }
            State::Value(call, value) => call.text(value, &text, events),
            State::Skip | State::Call(_) | State::Complete => {}
        }
    }

    fn act(&mut self, tag: &Tag, events: &mut Vec<Event>) {
        self.has_begun_calls |= matches!((tag.side, tag.name), (Side::Open, "tools" | "call"));
        let next = state_after(tag);
        self.state = match (mem::replace(&mut self.state, State::Skip), tag.side, tag.name) {
            (State::Complete, ..) => State::Complete,
            (State::Value(mut call, value), Side::Close, name) if name == value.tag_name() => {
                call.close(value, events);
                State::Call(call)
            }
            (State::Value(mut call, _), ..) => {
                call.abandon("with an argument that was never closed", events);
                next.unwrap_or(State::Skip)
            }
            (State::Call(mut call), Side::Open, "argument" | "json") => {
                let value = call.open(tag, events);
                State::Value(call, value)
            }
            (state, ..) => match (state, next) {
                (State::Call(call), Some(next)) => {
                    call.finish(events);
                    next
                }
                (State::Gap(_), None) => State::Gap(String::new()),
                (state, next) => next.unwrap_or(state),
            },
        };
        // Only now, so that the call before it has ended.
        if (tag.side, tag.name) == (Side::Open, "call") && !self.is_complete() {
            self.state = State::Call(Call::start(tag, events));
        }
    }
}

/// Where a tag leads, whether or not the element before it was closed.
fn state_after(tag: &Tag) -> Option<State> {
    Some(match (tag.side, tag.name) {
        (Side::Open, "think") => State::Think,
        (Side::Close, "think") => State::Gap(String::new()),
        (Side::Open, "response") => State::Response,
        (Side::Close, "response") | (_, "call" | "tools") => State::Skip,
        (Side::Close, "message") => State::Complete,
        _ => return None,
    })
}
