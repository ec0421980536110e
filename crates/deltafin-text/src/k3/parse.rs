//! Follows the elements of a turn that K3 is generating.
//!
//! It reads ids rather than text, so a marker spelled with ordinary tokens is only text. It is
//! lenient, because the model sometimes omits a tag or a `<|sep|>` and no answer should be lost.

use std::mem;

use serde_json::value::RawValue;

use super::{
    Markers,
    tags::{Side, Tag},
};
use crate::{Event, ToolCall, decoder::Utf8Stream, json};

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
        } else if let State::Value(..) = self.state {
            tracing::warn!("dropped a tool call with a control token inside an argument");
            self.stream.flush();
            self.state = State::Skip;
        }
    }

    /// Ends the output, at a stop id if `stopped` and otherwise at the token limit.
    pub(crate) fn end(&mut self, stopped: bool, events: &mut Vec<Event>) {
        self.interrupt(stopped, events);
        if let State::Call(_) | State::Value(..) = self.state {
            tracing::warn!("dropped a tool call that the model did not finish");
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
            State::Value(_, value) => value.body.push_str(&text),
            State::Skip | State::Call(_) | State::Complete => {}
        }
    }

    fn act(&mut self, tag: &Tag, events: &mut Vec<Event>) {
        self.has_begun_calls |= matches!((tag.side, tag.name), (Side::Open, "tools" | "call"));
        self.state = match (mem::replace(&mut self.state, State::Skip), tag.side, tag.name) {
            (State::Complete, ..) => State::Complete,
            (State::Value(mut call, value), Side::Close, name) if name == value.tag_name() => {
                call.store(value);
                State::Call(call)
            }
            (State::Value(..), ..) => {
                tracing::warn!("dropped a tool call with an argument that was never closed");
                state_after(tag).unwrap_or(State::Skip)
            }
            (State::Call(call), Side::Open, "argument" | "json") => {
                State::Value(call, Value::new(tag))
            }
            (state, ..) => match (state, state_after(tag)) {
                (State::Call(call), Some(next)) => {
                    events.extend(call.finish().map(Event::ToolCall));
                    next
                }
                (State::Gap(_), None) => State::Gap(String::new()),
                (state, next) => next.unwrap_or(state),
            },
        };
    }
}

/// Where a tag leads, whether or not the element before it was closed.
fn state_after(tag: &Tag) -> Option<State> {
    Some(match (tag.side, tag.name) {
        (Side::Open, "think") => State::Think,
        (Side::Close, "think") => State::Gap(String::new()),
        (Side::Open, "response") => State::Response,
        (Side::Close, "response" | "call") | (_, "tools") => State::Skip,
        (Side::Open, "call") => {
            State::Call(Call { name: tag.attribute("tool"), ..Call::default() })
        }
        (Side::Close, "message") => State::Complete,
        _ => return None,
    })
}

/// An argument, or a `json` block that stands for all of them.
#[derive(Debug)]
struct Value {
    is_block: bool,
    key: Option<String>,
    is_string: bool,
    body: String,
}

impl Value {
    fn new(tag: &Tag) -> Self {
        Self {
            is_block: tag.name == "json",
            key: tag.attribute("key"),
            is_string: tag.attribute("type").is_none_or(|kind| kind == "string"),
            body: String::new(),
        }
    }

    fn tag_name(&self) -> &'static str {
        if self.is_block { "json" } else { "argument" }
    }

    /// Valid JSON keeps its spelling, so that `1e2` and very large integers survive.
    fn to_json(&self) -> String {
        match serde_json::from_str::<&RawValue>(self.body.trim()) {
            Ok(raw) if !self.is_string => raw.get().to_owned(),
            _ => json::quote(&self.body),
        }
    }
}

#[derive(Debug, Default)]
struct Call {
    name: Option<String>,
    /// Each is `"key":value`.
    members: Vec<String>,
    block: Option<String>,
    lacks_a_key: bool,
}

impl Call {
    fn store(&mut self, value: Value) {
        match &value.key {
            _ if value.is_block => self.block = Some(value.body),
            Some(key) => self.members.push(format!("{}:{}", json::quote(key), value.to_json())),
            None => self.lacks_a_key = true,
        }
    }

    fn finish(self) -> Option<ToolCall> {
        let Some(name) = self.name.filter(|name| !name.is_empty() && !self.lacks_a_key) else {
            tracing::warn!("dropped a tool call without a tool's name or an argument's key");
            return None;
        };
        let arguments = self.block.unwrap_or_else(|| format!("{{{}}}", self.members.join(",")));
        Some(ToolCall::new(name, arguments))
    }
}
