//! Takes rules out of a schema: those that forbid nothing, and those that are left to the model.

use serde_json::{Map, Value, json};

use super::arguments::is_annotation;

/// The values of `format` that llguidance enforces. Any other only describes its string.
const FORMATS: [&str; 10] =
    ["date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid"];

/// Keywords whose value is a schema or a list of them.
const WITH_SCHEMAS: [&str; 7] =
    ["additionalItems", "additionalProperties", "allOf", "anyOf", "items", "oneOf", "prefixItems"];
/// Keywords whose value is an object of schemas.
const WITH_NAMED_SCHEMAS: [&str; 4] = ["$defs", "definitions", "patternProperties", "properties"];

/// Keywords that llguidance enforces for some values only, with the type that each is about.
const DOUBTFUL: [(&str, &str); 4] = [
    ("pattern", "string"),
    ("multipleOf", "number"),
    ("patternProperties", "object"),
    ("$ref", "object"),
];

/// Removes what zod and pydantic write for maps, paths and optional values. The same values fit.
pub(super) fn remove_empty_rules(schema: &mut Value) {
    visit(schema, &mut |members| {
        members.retain(|keyword, value| match keyword.as_str() {
            "propertyNames" => !allows_any_string(value),
            "format" => value.as_str().is_none_or(|format| FORMATS.contains(&format)),
            "uniqueItems" => *value != false,
            "deprecated" => false,
            _ => true,
        });
        for keyword in ["anyOf", "oneOf"] {
            let options = members.get_mut(keyword).and_then(Value::as_array_mut);
            for option in options.into_iter().flatten() {
                // It keeps its place, since a `$ref` may point to a later one.
                if option.get("not").is_some_and(|not| *not == true || *not == json!({})) {
                    *option = false.into();
                }
            }
        }
    });
}

/// Removes each doubtful rule that is not `enforceable` as a schema of its own.
pub(super) fn remove_unenforceable_rules(
    schema: &mut Value,
    enforceable: &mut dyn FnMut(Value) -> bool,
) {
    visit(schema, &mut |members| {
        for (keyword, kind) in DOUBTFUL {
            let is_kept = match members.get(keyword) {
                None => true,
                Some(to) if keyword == "$ref" => to.as_str().is_some_and(|to| to.starts_with('#')),
                Some(value) => enforceable(json!({"type": kind, keyword: value})),
            };
            if !is_kept {
                members.shift_remove(keyword);
                if keyword == "patternProperties" {
                    // It would now apply to the keys that the patterns allowed.
                    members.shift_remove("additionalProperties");
                }
            }
        }
    });
}

fn allows_any_string(schema: &Value) -> bool {
    let is_empty = |(keyword, value): (&String, &Value)| {
        is_annotation(keyword) || keyword == "type" && value == "string"
    };
    *schema == true || schema.as_object().is_some_and(|members| members.iter().all(is_empty))
}

/// Edits each schema within this one, inner ones first. Names of properties and constants are no schemas.
fn visit(schema: &mut Value, edit: &mut dyn FnMut(&mut Map<String, Value>)) {
    let Value::Object(members) = schema else { return };
    for (keyword, value) in members.iter_mut() {
        match value {
            Value::Object(named) if WITH_NAMED_SCHEMAS.contains(&keyword.as_str()) => {
                named.values_mut().for_each(|inner| visit(inner, edit));
            }
            _ if !WITH_SCHEMAS.contains(&keyword.as_str()) => {}
            Value::Array(list) => list.iter_mut().for_each(|inner| visit(inner, edit)),
            inner => visit(inner, edit),
        }
    }
    edit(members);
}
