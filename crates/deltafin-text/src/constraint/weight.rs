//! Estimates how large a schema becomes once llguidance has multiplied out its combinations.
//!
//! llguidance bounds its steps but not the size of what each step copies, so a few hundred bytes of
//! `$ref`s with siblings, or of `allOf`s around `anyOf`s, could take all memory. Nor does it bound
//! the time that a wide object takes.

use serde_json::Value;

use super::arguments::is_annotation;

/// Nodes, each of which takes llguidance a few hundred bytes.
pub(super) const MAX_NODES: u64 = 500_000;
const MAX_DEPTH: usize = 200;

/// A union of so many alternatives, with so many nodes in all.
#[derive(Clone, Copy)]
struct Weight {
    alternatives: u64,
    nodes: u64,
}

impl Weight {
    const LEAF: Self = Self { alternatives: 1, nodes: 1 };
    const NONE: Self = Self { alternatives: 0, nodes: 0 };

    fn or(self, other: Self) -> Option<Self> {
        Self::bounded(self.alternatives + other.alternatives, self.nodes + other.nodes)
    }

    /// Each alternative of one side takes a copy of the other.
    fn and(self, other: Self) -> Option<Self> {
        let nodes = self.nodes * other.alternatives + other.nodes * self.alternatives;
        Self::bounded(self.alternatives * other.alternatives, nodes)
    }

    fn bounded(alternatives: u64, nodes: u64) -> Option<Self> {
        (alternatives.max(nodes) <= MAX_NODES).then_some(Self { alternatives, nodes })
    }
}

/// `None` if there are far too many.
pub(super) fn nodes(schema: &Value) -> Option<u64> {
    let mut walk = Walk { root: schema, entered: Vec::new(), steps: 0, defined: 0 };
    Some(walk.weigh(schema, false, 0)?.nodes + walk.defined)
}

/// The work of ordering an object's keys, as a number of nodes. One object reaches the limit with
/// 1,000 properties, with 100 if their number is bounded too, or with 50 patterns.
fn cost_of_keys(schema: &Value) -> u64 {
    let count = |key: &str| schema[key].as_object().map_or(0, |named| named.len() as u64);
    let required = schema["required"].as_array().map_or(0, |keys| keys.len() as u64);
    let (keys, patterns) = (count("properties").max(required), count("patternProperties"));
    let is_counted = schema.get("minProperties").or(schema.get("maxProperties")).is_some();
    keys.pow(if is_counted { 3 } else { 2 }) / 2 + patterns * (200 * patterns + 20 * keys)
}

struct Walk<'a> {
    root: &'a Value,
    /// The references that are being written out.
    entered: Vec<&'a str>,
    steps: u64,
    /// The nodes of definitions, which count once.
    defined: u64,
}

impl<'a> Walk<'a> {
    /// A reference is written out only where it is `merged` with another schema.
    fn weigh(&mut self, schema: &'a Value, merged: bool, depth: usize) -> Option<Weight> {
        self.steps += 1;
        if depth > MAX_DEPTH || self.steps > MAX_NODES {
            return None;
        }
        let members = match schema {
            Value::Object(members) => members,
            Value::Array(items) => return self.union(items, merged, depth),
            _ => return Some(Weight::LEAF),
        };
        let combines = |key: &str| matches!(key, "$ref" | "allOf" | "anyOf" | "oneOf" | "enum");
        let keywords = members.keys().filter(|key| !is_annotation(key));
        let merged = merged
            || (keywords.clone().count() > 1 && keywords.clone().any(|key| combines(key)))
            || schema["allOf"].as_array().is_some_and(|all| all.len() > 1);

        let (mut own, mut combined) = (Weight::LEAF, Weight::LEAF);
        for (key, value) in members {
            match (key.as_str(), value) {
                ("$ref", Value::String(to)) if merged => {
                    combined = combined.and(self.follow(to, depth)?)?;
                }
                ("allOf", Value::Array(all)) => {
                    for part in all {
                        combined = combined.and(self.weigh(part, merged, depth + 1)?)?;
                    }
                }
                (key, Value::Array(options)) if combines(key) => {
                    combined = combined.and(self.union(options, merged, depth)?)?;
                }
                // The keys of these are names, not keywords.
                ("properties" | "patternProperties", Value::Object(named)) => {
                    own.nodes += self.union(named.values(), merged, depth)?.nodes;
                }
                ("$defs" | "definitions", Value::Object(named)) => {
                    self.defined += self.union(named.values(), false, depth)?.nodes;
                }
                _ => own.nodes += self.weigh(value, merged, depth + 1)?.nodes,
            }
        }
        Weight::bounded(1, own.nodes + cost_of_keys(schema))?.and(combined)
    }

    fn union(
        &mut self,
        options: impl IntoIterator<Item = &'a Value>,
        merged: bool,
        depth: usize,
    ) -> Option<Weight> {
        let mut options = options.into_iter();
        options
            .try_fold(Weight::NONE, |sum, option| sum.or(self.weigh(option, merged, depth + 1)?))
    }

    fn follow(&mut self, reference: &'a str, depth: usize) -> Option<Weight> {
        let target = reference.strip_prefix('#').and_then(|pointer| self.root.pointer(pointer));
        let Some(target) = target.filter(|_| !self.entered.contains(&reference)) else {
            return Some(Weight::LEAF);
        };
        self.entered.push(reference);
        let weight = self.weigh(target, true, depth + 1);
        self.entered.pop();
        weight
    }
}
