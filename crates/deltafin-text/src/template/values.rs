//! A request as the values that a chat template sees.

use minijinja::Value;

use super::{calls, escape};
use crate::{
    Error, Message, Result,
    json::{Json, Kind},
    request::{Arguments, PastCall},
    vocabulary::Vocabulary,
};

/// A template needs a tree, of a few hundred bytes a value. This many would fill 128,000 tokens.
const MAX_JSON_VALUES: usize = 65_536;

/// Converts the parts of one request. No text that it has passed can spell a control token.
pub(super) struct Values<'a> {
    vocabulary: &'a Vocabulary,
    json_values: usize,
    /// Roughly the size of all that it has converted.
    pub(super) bytes: usize,
}

impl<'a> Values<'a> {
    pub(super) fn new(vocabulary: &'a Vocabulary) -> Self {
        Self { vocabulary, json_values: 0, bytes: 0 }
    }

    /// With `writes_calls`, past calls are part of the text, in the format that we read.
    pub(super) fn message(&mut self, message: &Message, writes_calls: bool) -> Result<Value> {
        let mut content = message.text();
        if writes_calls && !message.calls.is_empty() {
            content += &calls::write(&message.calls);
        }
        let mut members =
            vec![("role", self.text(message.role.name())), ("content", self.text(&content))];
        if let Some(name) = &message.name {
            members.push(("name", self.text(name)));
        }
        if !message.reasoning.is_empty() {
            members.push(("reasoning_content", self.text(&message.reasoning)));
        }
        if !writes_calls && !message.calls.is_empty() {
            let calls = message.calls.iter().map(|call| self.call(call));
            members.push(("tool_calls", calls.collect::<Result<_>>()?));
        }
        if let Some(id) = &message.call_id {
            members.push(("tool_call_id", self.text(id)));
        }
        Ok(Value::from_pairs(members))
    }

    fn call(&mut self, call: &PastCall) -> Result<Value> {
        self.count(1)?;
        // Templates expect an object, where OpenAI's clients send its text.
        let arguments = match &call.arguments {
            Arguments::Object(object) => self.json(object.json())?,
            Arguments::Text(source) => match Json::parse(source) {
                Ok(json) => self.json(json)?,
                Err(_) => self.text(source),
            },
        };
        let function =
            Value::from_pairs([("name", self.text(&call.name)), ("arguments", arguments)]);
        let id = call.id.as_ref().map(|id| ("id", self.text(id)));
        Ok(Value::from_pairs(
            id.into_iter().chain([("type", "function".into()), ("function", function)]),
        ))
    }

    pub(super) fn json(&mut self, json: Json) -> Result<Value> {
        self.count(json.count_values())?;
        Ok(self.tree(json))
    }

    fn count(&mut self, values: usize) -> Result<()> {
        self.json_values += values;
        self.bytes += 2 * values;
        if self.json_values <= MAX_JSON_VALUES {
            return Ok(());
        }
        Err(Error::request(format!(
            "the tools and past calls have more than {MAX_JSON_VALUES} JSON values, which is the \
             limit of this model's chat template; send fewer"
        )))
    }

    fn tree(&mut self, json: Json) -> Value {
        match json.kind() {
            Kind::Null => Value::from(()),
            Kind::Boolean => Value::from(json.source() == "true"),
            Kind::String => self.text(&json.text().unwrap_or_default()),
            Kind::Number => match json.source().parse::<i128>() {
                Ok(integer) => Value::from(integer),
                Err(_) => Value::from(json.source().parse().unwrap_or(f64::NAN)),
            },
            Kind::Array => json.items().map(|item| self.tree(item)).collect(),
            Kind::Object => {
                let members = json.members_in_order();
                Value::from_pairs(
                    members.iter().map(|(key, value)| (self.text(key), self.tree(value))),
                )
            }
        }
    }

    fn text(&mut self, text: &str) -> Value {
        self.bytes += text.len() + 16;
        Value::from(escape::escape(self.vocabulary, text))
    }
}
