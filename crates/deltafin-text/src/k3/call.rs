//! One tool call that K3 is writing, turned into JSON as it goes.
//!
//! The brace that closes the arguments is sent only with the whole call. So the pieces of a call
//! that is dropped never add up to an object. A reader that completes partial JSON still makes one of
//! them, so whoever passes the pieces on must also pass on that the call was dropped.

use std::mem;

use serde_json::value::RawValue;

use super::tags::Tag;
use crate::{Event, ToolCall, json};

/// The element that is open inside a call.
#[derive(Debug)]
pub(super) enum Value {
    /// An argument that is a string.
    Text,
    /// An argument of another type. Its text is held, since it becomes a string if it is not JSON.
    Json(String),
    /// A `json` block, which stands for all arguments.
    Block,
    /// An argument that does not count.
    Unused,
}

impl Value {
    pub(super) fn tag_name(&self) -> &'static str {
        if matches!(self, Self::Block) { "json" } else { "argument" }
    }
}

#[derive(Debug, Default)]
pub(super) struct Call {
    /// Absent once the call has been dropped.
    name: Option<String>,
    arguments: String,
    /// How many bytes of the arguments have been sent.
    sent: usize,
    has_block: bool,
}

impl Call {
    pub(super) fn start(tag: &Tag, events: &mut Vec<Event>) -> Self {
        let name = tag.attribute("tool").filter(|name| !name.is_empty());
        match &name {
            Some(name) => events.push(Event::CallStart(name.clone())),
            None => tracing::warn!("dropped a tool call without a tool's name"),
        }
        Self { name, ..Self::default() }
    }

    /// Begins an `argument` or a `json` block.
    pub(super) fn open(&mut self, tag: &Tag, events: &mut Vec<Event>) -> Value {
        if tag.name == "json" {
            // What has been sent cannot be taken back, so the call starts anew.
            if let Some(name) = self.name.clone().filter(|_| self.sent > 0) {
                events.extend([Event::CallDropped, Event::CallStart(name)]);
            }
            *self = Self { name: self.name.take(), has_block: true, ..Self::default() };
            return Value::Block;
        }
        let Some(key) = tag.attribute("key") else {
            self.abandon("with an argument that has no key", events);
            return Value::Unused;
        };
        if self.has_block {
            return Value::Unused;
        }
        let is_string = tag.attribute("type").is_none_or(|kind| kind == "string");
        self.arguments.push(if self.arguments.is_empty() { '{' } else { ',' });
        self.arguments += &json::quote(&key);
        self.append(if is_string { ":\"" } else { ":" }, events);
        if is_string { Value::Text } else { Value::Json(String::new()) }
    }

    pub(super) fn text(&mut self, value: &mut Value, text: &str, events: &mut Vec<Event>) {
        match value {
            Value::Text => {
                let quoted = json::quote(text);
                self.append(&quoted[1..quoted.len() - 1], events);
            }
            Value::Json(held) => held.push_str(text),
            Value::Block => {
                self.arguments += text;
                // Any brace may be the last, until something follows it.
                if !text.trim().is_empty() {
                    let end = self.arguments.trim_end();
                    self.send(end.strip_suffix('}').unwrap_or(end).len(), events);
                }
            }
            Value::Unused => {}
        }
    }

    pub(super) fn close(&mut self, value: Value, events: &mut Vec<Event>) {
        match value {
            Value::Text => self.append("\"", events),
            // Valid JSON keeps its spelling, so that `1e2` and very large integers survive.
            Value::Json(held) => match serde_json::from_str::<&RawValue>(held.trim()) {
                Ok(raw) => self.append(raw.get(), events),
                Err(_) => self.append(&json::quote(&held), events),
            },
            Value::Block | Value::Unused => {}
        }
    }

    pub(super) fn finish(mut self, events: &mut Vec<Event>) {
        let end = match (self.has_block, self.arguments.is_empty()) {
            (true, _) => "",
            (false, true) => "{}",
            (false, false) => "}",
        };
        self.append(end, events);
        if let Some(name) = self.name {
            events.push(Event::ToolCall(ToolCall::new(name, self.arguments)));
        }
    }

    /// `why` continues "dropped a tool call".
    pub(super) fn abandon(&mut self, why: &str, events: &mut Vec<Event>) {
        if self.name.take().is_none() {
            return;
        }
        tracing::warn!("dropped a tool call {why}");
        if self.sent == 0 {
            // Clients take no text at all for a call without arguments.
            events.push(Event::CallArguments("{".into()));
        }
        events.push(Event::CallDropped);
    }

    fn append(&mut self, text: &str, events: &mut Vec<Event>) {
        self.arguments += text;
        self.send(self.arguments.len(), events);
    }

    fn send(&mut self, end: usize, events: &mut Vec<Event>) {
        if self.name.is_some() && end > self.sent {
            let start = mem::replace(&mut self.sent, end);
            events.push(Event::CallArguments(self.arguments[start..end].to_owned()));
        }
    }
}
