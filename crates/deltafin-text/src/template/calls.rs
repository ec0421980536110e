//! The starter's tool calls: an opener, then `[{"arguments": {...}, "name": ...}, ...]`.
//!
//! Its template declares the tools, but has no place for earlier calls, so they are written here.

use std::mem;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::{
    Event, ToolCall,
    decoder::Utf8Stream,
    json::{self, Style},
    request::{Arguments, PastCall},
    vocabulary::Vocabulary,
};

/// The model opens its calls with this text, although its template asks for a control token.
pub(crate) const OPENER: &str = "<tool_call>";

/// The control token that opens calls, if the model writes them in this format.
pub(super) fn call_id(vocabulary: &Vocabulary) -> Option<u32> {
    vocabulary.control_id("<|start_of_role|>").and(vocabulary.control_id("<|tool_call|>"))
}

/// What stands before a call's arguments, in the model's own order and spacing.
pub(crate) const CALL_START: &str = "{\"arguments\": ";

/// What stands after them.
pub(crate) fn call_end(name: &str) -> String {
    format!(", \"name\": {}}}", json::quote(name))
}

/// Keeps the arguments' source text, so that a generated call replays as the same ids.
pub(super) fn write(calls: &[PastCall]) -> String {
    let call = |call: &PastCall| {
        let arguments = match &call.arguments {
            Arguments::Object(object) => object.json().dump(Style::SPACED),
            Arguments::Text(text) if text.trim().is_empty() => "{}".to_owned(),
            Arguments::Text(text) => match serde_json::from_str::<&RawValue>(text) {
                Ok(raw) => raw.get().to_owned(),
                Err(_) => json::quote(text),
            },
        };
        format!("{CALL_START}{arguments}{}", call_end(&call.name))
    };
    format!("{OPENER}[{}]", calls.iter().map(call).collect::<Vec<_>>().join(", "))
}

#[derive(Debug)]
enum State {
    /// What has come so far may yet be the opener.
    Start(String),
    Answer,
    /// The text after the opener.
    Calls(String),
}

/// Follows a turn of a model with a chat template.
#[derive(Debug)]
pub(crate) struct Turn {
    /// Absent if the turn can hold no calls.
    call_id: Option<u32>,
    state: State,
    stream: Utf8Stream,
}

impl Turn {
    pub(crate) fn new(call_id: Option<u32>) -> Self {
        let state = if call_id.is_some() { State::Start(String::new()) } else { State::Answer };
        Self { call_id, state, stream: Utf8Stream::default() }
    }

    pub(crate) fn is_answering(&self) -> bool {
        matches!(self.state, State::Answer)
    }

    pub(crate) fn ordinary(&mut self, bytes: &[u8], events: &mut Vec<Event>) {
        let text = self.stream.push(bytes);
        self.text(&text, events);
    }

    pub(crate) fn control(&mut self, id: u32, events: &mut Vec<Event>) {
        if self.call_id == Some(id) {
            self.end(true, events);
            self.state = State::Calls(String::new());
        }
    }

    /// Ends the output, by the model's choice if `stopped` and otherwise at the token limit.
    pub(crate) fn end(&mut self, stopped: bool, events: &mut Vec<Event>) {
        let rest = self.stream.flush();
        self.text(&rest, events);
        match mem::replace(&mut self.state, State::Answer) {
            State::Answer => {}
            State::Start(held) => self.text(&held, events),
            State::Calls(text) => {
                // What is no call is shown as it is, so that nothing the model finished is lost.
                let rest = read(&text, events);
                if stopped && !rest.trim().is_empty() {
                    self.text(rest, events);
                }
            }
        }
    }

    fn text(&mut self, text: &str, events: &mut Vec<Event>) {
        match &mut self.state {
            _ if text.is_empty() => {}
            State::Answer => events.push(Event::Content(text.to_owned())),
            State::Calls(held) => held.push_str(text),
            State::Start(held) => {
                held.push_str(text);
                if let Some(rest) = held.trim_start().strip_prefix(OPENER) {
                    self.state = State::Calls(rest.to_owned());
                } else if !OPENER.starts_with(held.trim_start()) {
                    events.push(Event::Content(mem::take(held)));
                    self.state = State::Answer;
                }
            }
        }
    }
}

/// Takes the calls at the start of `text`, with or without their brackets, and returns the rest.
fn read<'a>(text: &'a str, events: &mut Vec<Event>) -> &'a str {
    #[derive(Deserialize)]
    struct Call<'a> {
        name: String,
        #[serde(borrow, alias = "parameters")]
        arguments: Option<&'a RawValue>,
    }

    let after = |text: &'a str, mark: char| text.trim_start().strip_prefix(mark).unwrap_or(text);
    let (mut rest, mut next) = (text, after(text, '['));
    while next.trim_start().starts_with('{') {
        let mut stream = serde_json::Deserializer::from_str(next).into_iter::<Call>();
        let Some(Ok(Call { name, arguments })) = stream.next() else { break };
        let arguments = arguments.map_or("{}", RawValue::get);
        if name.is_empty() || !arguments.starts_with('{') {
            break;
        }
        // The name comes last in this format, so nothing can be sent sooner.
        events.extend([
            Event::CallStart(name.clone()),
            Event::CallArguments(arguments.to_owned()),
            Event::ToolCall(ToolCall::new(name, arguments.to_owned())),
        ]);
        rest = after(&next[stream.byte_offset()..], ']');
        next = after(rest, ',');
    }
    rest
}
