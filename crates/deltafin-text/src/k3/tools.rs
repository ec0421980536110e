//! Writes earlier tool calls and their results.

use std::borrow::Cow;
use std::collections::HashMap;

use super::render::Writer;
use crate::{
    Error, Message, Result,
    json::{Json, Kind, Style},
    request::{Arguments, PastCall},
};

pub(super) fn write_calls<'a>(out: &mut Writer<'a>, calls: &'a [PastCall]) {
    if calls.is_empty() {
        return;
    }
    out.open("tools", &[]);
    for (index, call) in (1usize..).zip(calls) {
        out.open("call", &[("tool", &call.name), ("index", &index.to_string())]);
        match &call.arguments {
            Arguments::Object(object) => {
                for (key, value) in object.json().members_in_order().iter() {
                    let text = value.text().unwrap_or_else(|| value.dump(Style::SPACED).into());
                    write_argument(out, key, value.kind(), text);
                }
            }
            Arguments::Text(text) if text.is_empty() => {}
            // Each value keeps its source text, so that a generated call replays as the same ids
            // and the state computed for it can be reused.
            Arguments::Text(text) => match leading_object(text) {
                Some(object) => {
                    for (key, value) in object.pairs() {
                        let text = value.text().unwrap_or(value.source().into());
                        write_argument(out, &key.text().unwrap_or_default(), value.kind(), text);
                    }
                }
                None => _ = out.open("json", &[("type", "object")]).text(text).close("json"),
            },
        }
        out.close("call");
    }
    out.close("tools");
}

fn write_argument<'a>(out: &mut Writer<'a>, key: &str, kind: Kind, value: Cow<'a, str>) {
    out.open("argument", &[("key", key), ("type", kind.name())]).text(value).close("argument");
}

/// The object with which `text` begins, if its keys and strings can be read. The rest is ignored.
fn leading_object(text: &str) -> Option<Json<'_>> {
    let object = Json::first_of(text).filter(|json| json.kind() == Kind::Object)?;
    let is_readable = |json: Json| json.kind() != Kind::String || json.text().is_some();
    object.pairs().all(|(key, value)| is_readable(key) && is_readable(value)).then_some(object)
}

/// Pairs results with the calls of the latest assistant message, or else with earlier ones.
#[derive(Default)]
pub(super) struct Results<'a> {
    calls: &'a [PastCall],
    place_of_id: HashMap<&'a str, usize>,
    /// Of all calls so far. Gateways write an assistant message for each of several parallel calls.
    name_of_id: HashMap<&'a str, &'a String>,
    written: usize,
}

impl<'a> Results<'a> {
    /// Takes in the calls of the next assistant message.
    pub(super) fn follow(&mut self, calls: &'a [PastCall]) {
        (self.calls, self.place_of_id, self.written) = (calls, HashMap::new(), 0);
        // In reverse, so that of two calls with one id the first counts.
        for (place, call) in calls.iter().enumerate().rev() {
            if let Some(id) = &call.id {
                self.place_of_id.insert(id, place);
                self.name_of_id.insert(id, &call.name);
            }
        }
    }

    /// Writes a run of results: in call order if every id is known, and otherwise as they came.
    pub(super) fn write(&mut self, out: &mut Writer<'a>, run: &'a [Message]) -> Result<()> {
        let place = |result: &Message| self.place_of_id.get(result.call_id.as_deref()?).copied();
        let all_known = run.iter().all(|result| place(result).is_some());
        let name_by_id =
            |result: &Message| self.name_of_id.get(result.call_id.as_deref()?).copied();
        // Beside an id that no call has, Moonshot's encoder distrusts those of the latest calls.
        let is_trusted = run.iter().all(|result| name_by_id(result).is_some());
        let mut results: Vec<_> =
            run.iter().map(|result| (place(result).filter(|_| all_known), result)).collect();
        results.sort_by_key(|(place, _)| *place);

        for (known_place, result) in results {
            let name_of = |place: usize| self.calls.get(place).map(|call| &call.name);
            let by_id = name_by_id(result).filter(|_| is_trusted || place(result).is_none());
            let name = known_place.and_then(name_of).or(result.name.as_ref()).or(by_id);
            let name = name.or(name_of(self.written)).or(name_by_id(result)).ok_or_else(|| {
                Error::request(
                    "a tool's result answers no call; give it the id of a call that comes before it",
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
