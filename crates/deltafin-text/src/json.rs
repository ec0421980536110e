//! JSON as Python reads and writes it, since that is what the models saw in training.
//!
//! `serde_json::Value` will not do: it rounds integers beyond 64 bits and prints floats otherwise.

use std::{collections::HashMap, fmt};

use serde::de::{Deserialize, Deserializer, Error as _, MapAccess, Visitor};
use serde_json::value::RawValue;

/// Each level of nesting is scanned once more, and takes a stack frame.
pub(crate) const MAX_DEPTH: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Json {
    Null,
    Bool(bool),
    /// Spelled as Python prints it.
    Number(String),
    String(String),
    Array(Vec<Json>),
    Object(Vec<(String, Json)>),
}

/// The arguments of Python's `json.dumps`, with `ensure_ascii` off.
#[derive(Clone, Copy)]
pub(crate) struct Style {
    pub(crate) sort_keys: bool,
    pub(crate) comma: &'static str,
    pub(crate) colon: &'static str,
    pub(crate) indent: Option<usize>,
}

impl Style {
    pub(crate) const SORTED_COMPACT: Self =
        Self { sort_keys: true, comma: ",", colon: ":", indent: None };
    #[cfg(feature = "constraints")]
    pub(crate) const COMPACT: Self = Self { sort_keys: false, ..Self::SORTED_COMPACT };
    pub(crate) const SPACED: Self =
        Self { sort_keys: false, comma: ", ", colon: ": ", indent: None };

    fn break_line(self, depth: usize, out: &mut String) {
        if let Some(indent) = self.indent {
            out.push('\n');
            out.extend(std::iter::repeat_n(' ', indent * depth));
        }
    }
}

impl Json {
    pub(crate) fn parse(text: &str) -> serde_json::Result<Self> {
        Self::from_raw(serde_json::from_str(text)?, 0)
    }

    fn from_raw(raw: &RawValue, depth: usize) -> serde_json::Result<Self> {
        if depth > MAX_DEPTH {
            return Err(serde_json::Error::custom(format!(
                "more than {MAX_DEPTH} levels of nesting"
            )));
        }
        let text = raw.get();
        Ok(match type_name(raw) {
            "null" => Self::Null,
            "boolean" => Self::Bool(text == "true"),
            "string" => Self::String(serde_json::from_str(text)?),
            "array" => {
                let items: Vec<&RawValue> = serde_json::from_str(text)?;
                let items = items.into_iter().map(|item| Self::from_raw(item, depth + 1));
                Self::Array(items.collect::<Result<_, _>>()?)
            }
            "object" => {
                // A repeated key keeps its first place and its last value.
                let (mut members, mut places) = (Vec::new(), HashMap::new());
                for (key, value) in serde_json::from_str::<Members>(text)?.0 {
                    let place = *places.entry(key.clone()).or_insert(members.len());
                    let member = (key, Self::from_raw(value, depth + 1)?);
                    match members.get_mut(place) {
                        Some(earlier) => *earlier = member,
                        None => members.push(member),
                    }
                }
                Self::Object(members)
            }
            _ if text.contains(['.', 'e', 'E']) => {
                Self::float(text.parse().map_err(serde_json::Error::custom)?)
            }
            _ => Self::Number(if text == "-0" { "0" } else { text }.to_owned()),
        })
    }

    pub(crate) fn float(value: f64) -> Self {
        // `Debug` has Python's digits and its thresholds for an exponent, but not its padding.
        let text = format!("{value:?}");
        Self::Number(match text.split_once('e') {
            Some((digits, exponent)) => match exponent.strip_prefix('-') {
                Some(magnitude) => format!("{digits}e-{magnitude:0>2}"),
                None => format!("{digits}e+{exponent:0>2}"),
            },
            None => text.replace("inf", "Infinity"),
        })
    }

    /// An object's member, unless it is absent or null.
    pub(crate) fn get(&self, key: &str) -> Option<&Self> {
        let Self::Object(members) = self else { return None };
        members.iter().find(|(name, value)| name == key && *value != Self::Null).map(|(_, v)| v)
    }

    pub(crate) fn type_name(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Bool(_) => "boolean",
            Self::Number(_) => "number",
            Self::String(_) => "string",
            Self::Array(_) => "array",
            Self::Object(_) => "object",
        }
    }

    pub(crate) fn dump(&self, style: Style) -> String {
        let mut out = String::new();
        self.write(style, 0, &mut out);
        out
    }

    fn write(&self, style: Style, depth: usize, out: &mut String) {
        let (brackets, mut entries): (_, Vec<(Option<&str>, &Self)>) = match self {
            Self::Null => return out.push_str("null"),
            Self::Bool(value) => return out.push_str(if *value { "true" } else { "false" }),
            Self::Number(text) => return out.push_str(text),
            Self::String(text) => return out.push_str(&quote(text)),
            Self::Array(items) => (['[', ']'], items.iter().map(|item| (None, item)).collect()),
            Self::Object(members) => {
                (['{', '}'], members.iter().map(|(key, value)| (Some(&**key), value)).collect())
            }
        };
        if style.sort_keys {
            entries.sort_by_key(|(key, _)| *key);
        }
        out.push(brackets[0]);
        for (index, (key, value)) in entries.iter().enumerate() {
            if index > 0 {
                out.push_str(style.comma);
            }
            style.break_line(depth + 1, out);
            if let Some(key) = key {
                out.push_str(&quote(key));
                out.push_str(style.colon);
            }
            value.write(style, depth + 1, out);
        }
        if !entries.is_empty() {
            style.break_line(depth, out);
        }
        out.push(brackets[1]);
    }
}

pub(crate) fn quote(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

pub(crate) fn type_name(raw: &RawValue) -> &'static str {
    match raw.get().as_bytes().first() {
        Some(b'"') => "string",
        Some(b'{') => "object",
        Some(b'[') => "array",
        Some(b't' | b'f') => "boolean",
        Some(b'n') => "null",
        _ => "number",
    }
}

/// An object's members as they were written: in order, repeats included, values as source text.
pub(crate) struct Members<'a>(pub(crate) Vec<(String, &'a RawValue)>);

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Members(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rewrite(text: &str, style: Style) -> String {
        Json::parse(text).unwrap().dump(style)
    }

    #[test]
    fn numbers_print_as_in_python() {
        assert_eq!(
            rewrite(
                "[2.50,1E3,0.0001,0.00001,1e-7,1e15,1e16,-1.5e300,-0,-0.0,1e999,123456789012345678901234567890]",
                Style::SORTED_COMPACT
            ),
            "[2.5,1000.0,0.0001,1e-05,1e-07,1000000000000000.0,1e+16,-1.5e+300,0,-0.0,Infinity,123456789012345678901234567890]"
        );
    }

    #[test]
    fn a_repeated_key_keeps_its_first_place_and_last_value() {
        assert_eq!(rewrite(r#"{"b":1,"a":2,"b":3}"#, Style::SPACED), r#"{"b": 3, "a": 2}"#);
    }

    #[test]
    fn indentation_leaves_empty_containers_on_one_line() {
        let style = Style { comma: ",", indent: Some(2), ..Style::SPACED };
        assert_eq!(
            rewrite(r#"{"a":[1,{}],"b":[]}"#, style),
            "{\n  \"a\": [\n    1,\n    {}\n  ],\n  \"b\": []\n}"
        );
    }
}
