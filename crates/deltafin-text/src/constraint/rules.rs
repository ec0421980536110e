//! What a request demands of the next turn, whatever the model's markup.

use std::borrow::Cow;

use serde_json::{Value, json};

use super::{arguments, recursion, relax, weight};
use crate::{
    ChatRequest, Error, Result,
    json::Json,
    request::{ResponseFormat, ToolChoice, excerpt},
};

const MAX_TOOLS: usize = 512;
pub(super) const MAX_SCHEMA_BYTES: usize = 256 << 10;

/// The part of the request that a schema comes from.
#[derive(Clone)]
pub(super) struct Origin {
    pub(super) name: String,
    /// Whether a rule that cannot be enforced is left to the model, and not refused.
    pub(super) is_lenient: bool,
}

#[derive(Clone)]
pub(super) struct Schema {
    pub(super) origin: Origin,
    /// An object.
    pub(super) value: Value,
}

pub(super) enum Answer {
    Text,
    Json(Schema),
    /// The turn is calls alone.
    Forbidden,
}

#[derive(Clone)]
pub(super) struct Tool<'a> {
    pub(super) name: Cow<'a, str>,
    pub(super) parameters: Schema,
}

impl Tool<'_> {
    pub(super) fn allow_any_arguments(&mut self) {
        self.parameters = any_object(self.parameters.origin.clone());
    }
}

pub(super) struct Rules<'a> {
    pub(super) answer: Answer,
    /// The tools that may be called.
    pub(super) tools: Vec<Tool<'a>>,
    pub(super) parallel: bool,
}

impl<'a> Rules<'a> {
    /// The tools that have rules which may be left to the model.
    pub(super) fn lenient_tools(&mut self) -> impl Iterator<Item = &mut Tool<'a>> {
        self.tools.iter_mut().filter(|Tool { parameters, .. }| {
            parameters.origin.is_lenient && !arguments::allows_any_object(&parameters.value)
        })
    }

    pub(super) fn of(request: &'a ChatRequest, writes_calls: bool) -> Result<Option<Self>> {
        let mut functions: Vec<_> = request.functions().filter(|_| writes_calls).collect();
        let forced = request.tool_choice.forces_a_call();
        let limits_calls = request.tool_choice != ToolChoice::Auto
            || !request.parallel_calls
            || functions.iter().any(|function| function.strict);
        if request.response_format == ResponseFormat::Text
            && !forced
            && (functions.is_empty() || !limits_calls)
        {
            return Ok(None);
        }

        functions.retain(|function| match &request.tool_choice {
            ToolChoice::Auto | ToolChoice::Required => true,
            ToolChoice::Function(name) => function.name == **name,
            ToolChoice::None => false,
        });
        if forced && functions.is_empty() {
            return Err(Error::request("this model cannot be made to call a tool; use Kimi K3"));
        }
        if functions.len() > MAX_TOOLS {
            return Err(Error::request(format!(
                "tools has {} functions, and calls can be guaranteed for at most {MAX_TOOLS}; \
                 declare fewer",
                functions.len()
            )));
        }

        let mut reader = Reader { bytes: 0, nodes: 0 };
        let origin = || Origin { name: "response_format".into(), is_lenient: false };
        let answer = match &request.response_format {
            _ if forced => Answer::Forbidden,
            ResponseFormat::Text => Answer::Text,
            ResponseFormat::JsonObject => Answer::Json(any_object(origin())),
            ResponseFormat::JsonSchema(schema) => {
                Answer::Json(reader.read(origin(), schema.json())?)
            }
        };
        let mut tools = Vec::with_capacity(functions.len());
        for function in functions {
            let name = format!("the tool {}", excerpt(&function.name));
            let origin = Origin { name, is_lenient: !function.strict };
            let parameters = match function.parameters {
                _ if !forced && !function.strict => any_object(origin),
                Some(schema) if function.strict => reader.read_parameters(origin, schema)?,
                Some(schema) => {
                    let before = reader;
                    reader.read_parameters(origin.clone(), schema).unwrap_or_else(|_| {
                        reader = before;
                        any_object(origin)
                    })
                }
                None => {
                    let value =
                        json!({"type": "object", "properties": {}, "additionalProperties": false});
                    Schema { origin, value }
                }
            };
            tools.push(Tool { name: function.name, parameters });
        }
        let is_named = matches!(request.tool_choice, ToolChoice::Function(_));
        Ok(Some(Self { answer, tools, parallel: request.parallel_calls && !is_named }))
    }
}

fn any_object(origin: Origin) -> Schema {
    Schema { origin, value: json!({"type": "object"}) }
}

pub(super) fn refusal(origin: &Origin, reason: impl std::fmt::Display) -> Error {
    Error::request(format!(
        "the schema of {} cannot be guaranteed: {reason}; simplify the schema",
        origin.name
    ))
}

/// Reads schemas within their common limits.
#[derive(Clone, Copy)]
struct Reader {
    bytes: usize,
    nodes: u64,
}

impl Reader {
    fn read(&mut self, origin: Origin, schema: Json) -> Result<Schema> {
        let text = schema.compact();
        self.bytes += text.len();
        if self.bytes > MAX_SCHEMA_BYTES {
            return Err(refusal(&origin, "the request's schemas exceed the limit of 256 KiB"));
        }
        let mut value = match serde_json::from_str(&text) {
            Ok(value @ Value::Object(_)) => value,
            Ok(_) => return Err(refusal(&origin, "it is not a JSON object")),
            Err(_) => return Err(refusal(&origin, "it holds a number that is out of range")),
        };
        relax::remove_empty_rules(&mut value);
        self.nodes = self.nodes.saturating_add(weight::nodes(&value).unwrap_or(u64::MAX));
        if self.nodes > weight::MAX_NODES {
            let reason = "its references, combinations or lists of properties expand too far";
            return Err(refusal(&origin, reason));
        }
        if recursion::recurses_forever(&value) {
            return Err(refusal(&origin, "it refers to itself without an end"));
        }
        Ok(Schema { origin, value })
    }

    /// Arguments are always an object. A list of properties is taken as complete unless the schema
    /// says otherwise, since a tool has no use for arguments that the model invents.
    fn read_parameters(&mut self, origin: Origin, schema: Json) -> Result<Schema> {
        let Schema { origin, mut value } = self.read(origin, schema)?;
        let kind = &value["type"];
        let lists_object = kind.as_array().is_some_and(|kinds| kinds.contains(&json!("object")));
        if !(kind.is_null() || kind == "object" || lists_object) {
            return Err(refusal(&origin, "its type is not \"object\""));
        }
        value["type"] = "object".into();
        // `propertyNames` marks a map, even where it forbids nothing and has been removed.
        if arguments::lists_every_key(&value) && schema.get("propertyNames").is_none() {
            value["additionalProperties"] = false.into();
        }
        // In JSON, properties must come in the schema's order. K3 is shown them sorted, and the
        // starter writes them so.
        value.sort_all_objects();
        Ok(Schema { origin, value })
    }
}
