//! JSON as Python reads and writes it, since that is what the models saw in training.
//!
//! A value is a view of its source text, and is read only as far as it is asked about. A tree such
//! as `serde_json::Value` would take forty times the size of dense text, round integers beyond 64
//! bits, and print floats otherwise.

use std::borrow::Cow;
use std::iter;
use std::ops::Range;

use serde::de::{Deserialize, Error as _};
use serde_json::value::RawValue;

/// Each level of nesting is scanned once more, and takes a stack frame.
pub(crate) const MAX_DEPTH: usize = 64;

/// The text of one well-formed JSON value.
#[derive(Clone, Copy, Debug)]
pub struct Json<'a>(&'a str);

/// A [`Json`] that owns its text.
#[derive(Clone, Debug)]
pub struct JsonBuf(Box<str>);

impl JsonBuf {
    pub(crate) fn json(&self) -> Json<'_> {
        Json(&self.0)
    }
}

impl PartialEq for JsonBuf {
    fn eq(&self, other: &Self) -> bool {
        self.json().dump(Style::SPACED) == other.json().dump(Style::SPACED)
    }
}

/// The six kinds of value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are JSON's")]
pub enum Kind {
    Null,
    Boolean,
    Number,
    String,
    Array,
    Object,
}

impl Kind {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Boolean => "boolean",
            Self::Number => "number",
            Self::String => "string",
            Self::Array => "array",
            Self::Object => "object",
        }
    }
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
    pub(crate) const COMPACT: Self = Self { sort_keys: false, ..Self::SORTED_COMPACT };
    pub(crate) const SPACED: Self =
        Self { sort_keys: false, comma: ", ", colon: ": ", indent: None };

    fn break_line(self, depth: usize, out: &mut String) {
        if let Some(indent) = self.indent {
            out.push('\n');
            out.extend(iter::repeat_n(' ', indent * depth));
        }
    }
}

impl<'a> Json<'a> {
    /// Checks `text`, which may be nested 64 levels deep and be up to 4 GiB long.
    pub fn parse(text: &'a str) -> serde_json::Result<Self> {
        if u32::try_from(text.len()).is_err() {
            return Err(serde_json::Error::custom("it is longer than 4 GiB"));
        }
        let json = Self(serde_json::from_str::<&RawValue>(text)?.get());
        json.check(0).map(|()| json)
    }

    /// The value with which `text` begins. Only its syntax is checked, so it may be deep, and its
    /// strings need not be Unicode.
    pub(crate) fn first_of(text: &'a str) -> Option<Self> {
        let raw = <&RawValue>::deserialize(&mut serde_json::Deserializer::from_str(text));
        Some(Self(raw.ok()?.get()))
    }

    fn check(self, depth: usize) -> serde_json::Result<()> {
        if depth > MAX_DEPTH {
            let problem = format!("more than {MAX_DEPTH} levels of nesting");
            return Err(serde_json::Error::custom(problem));
        }
        if self.kind() == Kind::String && self.0.contains("\\u") {
            serde_json::from_str::<String>(self.0)?;
        }
        self.children().try_for_each(|child| child.check(depth + 1))
    }

    /// Its text as it was written.
    pub fn source(self) -> &'a str {
        self.0
    }

    pub(crate) fn to_buf(self) -> JsonBuf {
        JsonBuf(self.0.into())
    }

    /// What kind of value it is.
    pub fn kind(self) -> Kind {
        match self.0.as_bytes().first() {
            Some(b'"') => Kind::String,
            Some(b'{') => Kind::Object,
            Some(b'[') => Kind::Array,
            Some(b't' | b'f') => Kind::Boolean,
            Some(b'n') => Kind::Null,
            _ => Kind::Number,
        }
    }

    /// A string's text.
    pub fn text(self) -> Option<Cow<'a, str>> {
        let inner = self.0.strip_prefix('"')?.strip_suffix('"')?;
        match inner.contains('\\') {
            true => serde_json::from_str(self.0).ok().map(Cow::Owned),
            false => Some(Cow::Borrowed(inner)),
        }
    }

    /// An array's items, or an object's keys and values in turn.
    fn children(self) -> impl Iterator<Item = Self> {
        let mut rest = self.0.strip_prefix(['[', '{']).unwrap_or_default();
        iter::from_fn(move || {
            rest = rest.trim_start_matches([',', ':', ' ', '\t', '\r', '\n']);
            if rest.is_empty() || rest.starts_with([']', '}']) {
                return None;
            }
            let child = Self::first_of(rest)?;
            rest = &rest[child.0.len()..];
            Some(child)
        })
    }

    /// An array's items. Any other value has none.
    pub fn items(self) -> impl Iterator<Item = Self> {
        self.children().take_while(move |_| self.kind() == Kind::Array)
    }

    /// An object's keys and values as they were written: in order, repeats included.
    pub(crate) fn pairs(self) -> impl Iterator<Item = (Self, Self)> {
        let mut children = self.children().take_while(move |_| self.kind() == Kind::Object);
        iter::from_fn(move || children.next().zip(children.next()))
    }

    /// An object's member, unless it is absent or null. Of a repeated key, the last value counts.
    pub fn get(self, key: &str) -> Option<Self> {
        let named = self.pairs().filter(|(name, _)| name.text().is_some_and(|name| name == key));
        named.last().map(|(_, value)| value).filter(|value| value.kind() != Kind::Null)
    }

    /// An object's members, sorted by key.
    pub fn members(self) -> Members<'a> {
        let (mut members, mut keys) = (Vec::with_capacity(self.pairs().count()), String::new());
        for (key, value) in self.pairs() {
            let at = (value.0.as_ptr().addr() - self.0.as_ptr().addr()) as u32;
            let start = keys.len() as u32;
            keys += &key.text().unwrap_or_default();
            members.push(Member { key: start..keys.len() as u32, first: at, last: at });
        }
        members.sort_unstable_by_key(|member| (member.key(&keys), member.first));
        members.dedup_by(|later, kept| {
            let is_repeat = later.key(&keys) == kept.key(&keys);
            if is_repeat {
                kept.last = later.last;
            }
            is_repeat
        });
        members.shrink_to_fit();
        Members { object: self.0, keys, members }
    }

    /// The same in the order in which they were written.
    pub(crate) fn members_in_order(self) -> Members<'a> {
        let mut members = self.members();
        members.members.sort_unstable_by_key(|member| member.first);
        members
    }

    /// How many values it consists of, itself included.
    pub(crate) fn count_values(self) -> usize {
        let inner = self.items().chain(self.pairs().map(|(_, value)| value));
        1 + inner.map(Self::count_values).sum::<usize>()
    }

    /// Its text without spaces, and with its keys in their order.
    pub fn compact(self) -> String {
        self.dump(Style::COMPACT)
    }

    pub(crate) fn dump(self, style: Style) -> String {
        let mut out = String::new();
        self.write(style, 0, &mut out);
        out
    }

    /// Appends it to `out`, as a value that is nested `depth` levels deep.
    pub(crate) fn write(self, style: Style, depth: usize, out: &mut String) {
        match self.kind() {
            Kind::Number if self.0.contains(['.', 'e', 'E']) => {
                out.push_str(&float(self.0.parse().unwrap_or(f64::NAN)));
            }
            Kind::Number if self.0 == "-0" => out.push('0'),
            Kind::String if self.0.contains('\\') => {
                out.push_str(&quote(&self.text().unwrap_or_default()));
            }
            Kind::Null | Kind::Boolean | Kind::Number | Kind::String => out.push_str(self.0),
            Kind::Array => {
                write_all(['[', ']'], self.items().map(|item| (None, item)), style, depth, out)
            }
            Kind::Object => {
                let members =
                    if style.sort_keys { self.members() } else { self.members_in_order() };
                let entries = members.iter().map(|(key, value)| (Some(key), value));
                write_all(['{', '}'], entries, style, depth, out);
            }
        }
    }
}

fn write_all<'a>(
    brackets: [char; 2],
    entries: impl Iterator<Item = (Option<&'a str>, Json<'a>)>,
    style: Style,
    depth: usize,
    out: &mut String,
) {
    let mut is_empty = true;
    out.push(brackets[0]);
    for (key, value) in entries {
        if !is_empty {
            out.push_str(style.comma);
        }
        is_empty = false;
        style.break_line(depth + 1, out);
        if let Some(key) = key {
            out.push_str(&quote(key));
            out.push_str(style.colon);
        }
        value.write(style, depth + 1, out);
    }
    if !is_empty {
        style.break_line(depth, out);
    }
    out.push(brackets[1]);
}

/// `Debug` has Python's digits and its thresholds for an exponent, but not its padding.
fn float(value: f64) -> String {
    let text = format!("{value:?}");
    match text.split_once('e') {
        Some((digits, exponent)) => match exponent.strip_prefix('-') {
            Some(magnitude) => format!("{digits}e-{magnitude:0>2}"),
            None => format!("{digits}e+{exponent:0>2}"),
        },
        None => text.replace("inf", "Infinity"),
    }
}

/// `text` as a JSON string.
pub fn quote(text: &str) -> String {
    serde_json::to_string(text).expect("any string can be written as JSON")
}

/// An object's members, with each key once: in its first place, and with its last value.
#[derive(Default)]
pub struct Members<'a> {
    object: &'a str,
    /// All keys, decoded, one after another.
    keys: String,
    members: Vec<Member>,
}

/// An object may have millions, so keys and values are kept as offsets.
struct Member {
    key: Range<u32>,
    first: u32,
    last: u32,
}

impl Member {
    fn key<'k>(&self, keys: &'k str) -> &'k str {
        &keys[self.key.start as usize..self.key.end as usize]
    }
}

impl<'a> Members<'a> {
    fn value(&self, member: &Member) -> Json<'a> {
        Json::first_of(&self.object[member.last as usize..]).unwrap_or(Json("null"))
    }

    /// Each key and its value.
    pub fn iter(&self) -> impl Iterator<Item = (&str, Json<'a>)> {
        self.members.iter().map(|member| (member.key(&self.keys), self.value(member)))
    }

    /// A key's value, among members that are sorted.
    pub fn get(&self, key: &str) -> Option<Json<'a>> {
        let index = self.members.binary_search_by(|member| member.key(&self.keys).cmp(key)).ok()?;
        Some(self.value(&self.members[index]))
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
