//! Writes earlier tool calls and their results.

use std::collections::HashMap;

use serde::Deserialize;

use super::render::Writer;
use crate::{
    Error, Message, Result,
    json::{self, Json, Members, Style},
    request::{Arguments, PastCall},
};

struct Argument {
    key: String,
    kind: &'static str,
    value: String,
}

pub(super) fn write_calls<'a>(out: &mut Writer<'a>, calls: &'a [PastCall]) {
    if calls.is_empty() {
        return;
    }
    out.open("tools", &[]);
    for (index, call) in (1usize..).zip(calls) {
        out.open("call", &[("tool", &call.name), ("index", &index.to_string())]);
        match &call.arguments {
            Arguments::Object(members) => write_arguments(out, members.iter().map(from_member)),
            Arguments::Text(text) if text.is_empty() => {}
            Arguments::Text(text) => match from_source(text) {
                Ok(arguments) => write_arguments(out, arguments),
                Err(_) => _ = out.open("json", &[("type", "object")]).text(text).close("json"),
            },
        }
        out.close("call");
    }
    out.close("tools");
}

fn write_arguments(out: &mut Writer, arguments: impl IntoIterator<Item = Argument>) {
    for Argument { key, kind, value } in arguments {
        out.open("argument", &[("key", &key), ("type", kind)]).text(value).close("argument");
    }
}

fn from_member((key, value): &(String, Json)) -> Argument {
    let text = match value {
        Json::String(text) => text.clone(),
        other => other.dump(Style::SPACED),
    };
    Argument { key: key.clone(), kind: value.type_name(), value: text }
}

/// Keeps each value's source text, so that a generated call replays as the same ids and the state
/// computed for it can be reused. Anything after the object is ignored.
fn from_source(text: &str) -> serde_json::Result<Vec<Argument>> {
    let Members(members) = Members::deserialize(&mut serde_json::Deserializer::from_str(text))?;
    let argument = |(key, raw)| {
        let kind = json::type_name(raw);
        let value =
            if kind == "string" { serde_json::from_str(raw.get())? } else { raw.get().to_owned() };
        Ok(Argument { key, kind, value })
    };
    members.into_iter().map(argument).collect()
}

/// Pairs results with the calls of the latest assistant message.
#[derive(Default)]
pub(super) struct Results<'a> {
    calls: &'a [PastCall],
    place_of_id: HashMap<&'a str, usize>,
    written: usize,
}

impl<'a> Results<'a> {
    pub(super) fn of(calls: &'a [PastCall]) -> Self {
        // In reverse, so that of two calls with one id the first counts.
        let places = calls.iter().enumerate().rev();
        let places = places.filter_map(|(place, call)| Some((call.id.as_deref()?, place)));
        Self { calls, place_of_id: places.collect(), written: 0 }
    }

    /// Writes a run of results: in call order if every id is known, and otherwise as they came.
    pub(super) fn write(&mut self, out: &mut Writer<'a>, run: &'a [Message]) -> Result<()> {
        let place = |result: &Message| self.place_of_id.get(result.call_id.as_deref()?).copied();
        let all_known = run.iter().all(|result| place(result).is_some());
        let mut results: Vec<_> =
            run.iter().map(|result| (place(result).filter(|_| all_known), result)).collect();
        results.sort_by_key(|(place, _)| *place);

        for (place, result) in results {
            let name_of = |place: usize| self.calls.get(place).map(|call| &call.name);
            let name = place.and_then(name_of).or(result.name.as_ref()).or(name_of(self.written));
            let name = name.ok_or_else(|| {
                Error::request(
                    "a tool message answers no call; give it the tool_call_id of a call in the \
                     assistant message before it, or a name",
                )
            })?;
            self.written += 1;
            let index = self.written.to_string();
            out.open("message", &[("role", "tool"), ("tool", name), ("index", &index)]);
            out.content(result).end();
        }
        Ok(())
    }
}
