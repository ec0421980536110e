//! Takes a tool's schema apart into arguments, as K3 writes them: each with its key and type, and a
//! string without quotes or escapes.
//!
//! It understands only the keywords that allow this exactly, and gives `None` for any other schema.

use serde_json::{Map, Value, json};

/// Keywords that allow every value.
const ANNOTATIONS: [&str; 12] = [
    "$comment",
    "$defs",
    "$id",
    "$schema",
    "default",
    "definitions",
    "deprecated",
    "description",
    "examples",
    "readOnly",
    "title",
    "writeOnly",
];
const COMBINATORS: [&str; 4] = ["$ref", "allOf", "anyOf", "oneOf"];
const TYPES: [&str; 6] = ["string", "number", "boolean", "null", "array", "object"];
/// Schemas visited for one argument. References can form a cycle, or double at each step.
const MAX_STEPS: usize = 32;

pub(super) struct Argument<'a> {
    pub(super) key: &'a str,
    pub(super) required: bool,
    /// Its value has one of these. Never empty.
    pub(super) forms: Vec<Form<'a>>,
}

pub(super) enum Form<'a> {
    /// Any string of so many characters.
    Text { min: u64, max: Option<u64> },
    /// One of these strings.
    Choice(Vec<&'a str>),
    /// JSON of another type. Its schema may refer to the tool's definitions.
    Json { kind: &'static str, schema: Value },
}

pub(super) fn is_annotation(keyword: &str) -> bool {
    ANNOTATIONS.contains(&keyword)
}

fn has_only(schema: &Value, keywords: &[&str]) -> bool {
    let is_known = |key: &str| keywords.contains(&key) || is_annotation(key);
    schema.as_object().is_some_and(|members| members.keys().all(|key| is_known(key)))
}

pub(super) fn allows_any_object(schema: &Value) -> bool {
    has_only(schema, &["type"])
}

/// Whether the schema is a list of properties and no more, with no word on keys beyond them.
pub(super) fn lists_every_key(schema: &Value) -> bool {
    has_only(schema, &["type", "properties", "required"]) && required_keys(schema).is_some()
}

/// `None` unless each is one of the properties.
fn required_keys(schema: &Value) -> Option<Vec<&str>> {
    let properties = schema["properties"].as_object()?;
    let Some(required) = schema.get("required") else { return Some(Vec::new()) };
    let keys = required.as_array()?.iter().map(Value::as_str);
    keys.map(|key| key.filter(|key| properties.contains_key(*key))).collect()
}

/// The arguments, if there are at most `limit`. Each copies the definitions that it uses, and the
/// bytes are taken from `room`.
pub(super) fn of<'a>(root: &'a Value, limit: usize, room: &mut usize) -> Option<Vec<Argument<'a>>> {
    let is_plain = has_only(root, &["type", "properties", "required", "additionalProperties"]);
    let properties = root["properties"].as_object()?;
    if !is_plain || root["additionalProperties"] != false || properties.len() > limit {
        return None;
    }
    let required = required_keys(root)?;
    let mut arguments = Vec::with_capacity(properties.len());
    for (key, schema) in properties {
        let mut walk = Walk { root, room, steps: 0, forms: Vec::new() };
        walk.visit(schema)?;
        let forms = Some(walk.forms).filter(|forms| !forms.is_empty())?;
        arguments.push(Argument { key, required: required.contains(&key.as_str()), forms });
    }
    Some(arguments)
}

/// The forms of a value about which nothing is known.
pub(super) fn any_forms() -> Vec<Form<'static>> {
    let json = TYPES[1..].iter().map(|&kind| Form::Json { kind, schema: json!({"type": kind}) });
    [Form::Text { min: 0, max: None }].into_iter().chain(json).collect()
}

struct Walk<'a, 'r> {
    root: &'a Value,
    room: &'r mut usize,
    steps: usize,
    forms: Vec<Form<'a>>,
}

impl<'a> Walk<'a, '_> {
    fn charge(&mut self, copied: &Value) -> Option<()> {
        *self.room = self.room.saturating_sub(copied.to_string().len());
        (*self.room > 0).then_some(())
    }

    fn visit(&mut self, schema: &'a Value) -> Option<()> {
        self.steps += 1;
        if self.steps > MAX_STEPS {
            return None;
        }
        self.charge(schema)?;
        if *schema == false {
            Some(())
        } else if *schema == true || has_only(schema, &[]) {
            self.forms.extend(any_forms());
            Some(())
        } else if has_only(schema, &["$ref"]) {
            self.visit(self.root.pointer(definition(&schema["$ref"])?)?)
        } else if has_only(schema, &["anyOf"]) {
            schema["anyOf"].as_array()?.iter().try_for_each(|option| self.visit(option))
        } else if has_only(schema, &["type", "enum"]) && schema.get("enum").is_some() {
            self.values(schema, schema["enum"].as_array()?)
        } else if has_only(schema, &["type", "const"]) && schema.get("const").is_some() {
            self.values(schema, std::slice::from_ref(&schema["const"]))
        } else {
            let types = types(schema.get("type")?)?;
            // Under these, one of several types could turn out to have no values.
            let narrows = COMBINATORS.iter().chain(&["enum", "const"]);
            if types.len() > 1 && narrows.into_iter().any(|key| schema.get(key).is_some()) {
                return None;
            }
            types.into_iter().try_for_each(|name| self.typed(schema, name))
        }
    }

    fn values(&mut self, schema: &Value, values: &'a [Value]) -> Option<()> {
        let types = schema.get("type").map_or(Some(TYPES.to_vec()), types)?;
        for name in types {
            let fitting = values.iter().filter(|value| is_of_type(value, name));
            if fitting.clone().next().is_none() {
                continue;
            }
            self.forms.push(match name {
                "string" => Form::Choice(fitting.filter_map(Value::as_str).collect()),
                _ => Form::Json {
                    kind: kind(name)?,
                    schema: json!({"enum": Vec::from_iter(fitting)}),
                },
            });
        }
        Some(())
    }

    fn typed(&mut self, schema: &Value, name: &str) -> Option<()> {
        if name == "string" {
            let length = |key| schema.get(key).map_or(Some(None), |n| n.as_u64().map(Some));
            let (min, max) = (length("minLength")?.unwrap_or(0), length("maxLength")?);
            let fits = min <= max.unwrap_or(min) && max.unwrap_or(min) <= u32::MAX.into();
            let is_plain = has_only(schema, &["type", "minLength", "maxLength"]);
            return (fits && is_plain).then(|| self.forms.push(Form::Text { min, max }));
        }
        let mut members: Map<_, _> = schema.as_object()?.clone();
        members.insert("type".into(), name.into());
        if has_references(schema)? {
            for key in ["$defs", "definitions"] {
                members.remove(key);
                if let Some(definitions) = self.root.get(key) {
                    has_references(definitions)?;
                    self.charge(definitions)?;
                    members.insert(key.to_owned(), definitions.clone());
                }
            }
        }
        self.forms.push(Form::Json { kind: kind(name)?, schema: members.into() });
        Some(())
    }
}

fn types(names: &Value) -> Option<Vec<&str>> {
    match names {
        Value::Array(names) if names.len() > TYPES.len() + 1 => None,
        Value::Array(names) => names.iter().map(Value::as_str).collect(),
        name => Some(vec![name.as_str()?]),
    }
}

/// K3's name for a type.
fn kind(name: &str) -> Option<&'static str> {
    TYPES.into_iter().find(|&kind| kind == name || (kind, name) == ("number", "integer"))
}

fn is_of_type(value: &Value, name: &str) -> bool {
    match value {
        Value::Null => name == "null",
        Value::Bool(_) => name == "boolean",
        Value::Number(number) => name == "number" || (name == "integer" && !number.is_f64()),
        Value::String(_) => name == "string",
        Value::Array(_) => name == "array",
        Value::Object(_) => name == "object",
    }
}

/// The JSON pointer of a reference into the tool's definitions.
fn definition(reference: &Value) -> Option<&str> {
    let pointer = reference.as_str()?.strip_prefix('#')?;
    (pointer.starts_with("/$defs/") || pointer.starts_with("/definitions/")).then_some(pointer)
}

/// `None` if one leads outside the definitions, and so would mean something else in a part of the
/// schema than in the whole.
fn has_references(value: &Value) -> Option<bool> {
    let any = |found, child| Some(found | has_references(child)?);
    match value {
        Value::Array(items) => items.iter().try_fold(false, any),
        Value::Object(members) => {
            let own = members.get("$ref").map_or(Some(false), |to| definition(to).map(|_| true))?;
            members.values().try_fold(own, any)
        }
        _ => Some(false),
    }
}
