//! Collects a grammar in llguidance's dialect of Lark, and the JSON schemas that it refers to.

use std::{collections::HashMap, fmt::Write};

use serde_json::Value;

use super::rules::{Origin, Schema};
use crate::json;

/// Any text that is not empty.
pub(super) const TEXT: &str = "/(?s:.)+/";

#[derive(Default)]
pub(super) struct Grammar {
    pub(super) lark: String,
    /// Schema `n` is `@schema_n` in the grammar.
    pub(super) schemas: Vec<Schema>,
    places: HashMap<(String, bool), usize>,
    names: usize,
}

impl Grammar {
    /// A name that nothing else has. In Lark, a rule's is lower case and a terminal's upper case.
    pub(super) fn name(&mut self, stem: &str) -> String {
        self.names += 1;
        format!("{stem}_{}", self.names)
    }

    pub(super) fn define(&mut self, name: &str, body: &str) {
        _ = writeln!(self.lark, "{name}: {body}");
    }

    pub(super) fn rule(&mut self, body: &str) -> String {
        let name = self.name("rule");
        self.define(&name, body);
        name
    }

    /// Unlike a rule, a terminal is one automaton, however many alternatives it has.
    pub(super) fn terminal(&mut self, body: &str) -> String {
        let name = self.name("TERMINAL");
        self.define(&name, body);
        name
    }

    /// JSON that fits the schema, which is an object.
    pub(super) fn json(&mut self, origin: &Origin, value: &Value) -> String {
        let place =
            *self.places.entry((value.to_string(), origin.is_lenient)).or_insert_with(|| {
                self.schemas.push(Schema { origin: origin.clone(), value: value.clone() });
                self.schemas.len() - 1
            });
        format!("@schema_{place}")
    }
}

/// Exactly this text. Lark's strings are JSON's, except that U+007F needs an escape too.
pub(super) fn literal(text: &str) -> String {
    json::quote(text).replace('\u{7F}', "\\u007f")
}

pub(super) fn token(id: u32) -> String {
    format!("<[{id}]>")
}
