//! The tools that a model may call, and the formats that its answer may be held to.

use serde_json::{Value, json};

use crate::json::{Json, JsonBuf};
use crate::{Error, Result};

/// A function that the model may call.
#[derive(Clone, Debug, PartialEq)]
pub struct Tool(pub(super) Value);

impl Tool {
    /// `parameters` is the JSON Schema of an object with the function's arguments.
    pub fn new(name: &str, description: &str, parameters: Value) -> Self {
        let function = json!({"name": name, "description": description, "parameters": parameters});
        Self(json!({"type": "function", "function": function}))
    }

    /// Guarantees that the arguments of every call fit the schema.
    #[must_use]
    pub fn strict(mut self) -> Self {
        self.0["function"]["strict"] = true.into();
        self
    }
}

/// Whether the model must call a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// It must call at least one.
    Required,
    /// It must make one call, of the function with this name.
    Function(String),
    /// It must not call any.
    None,
}

impl ToolChoice {
    pub(crate) fn forces_a_call(&self) -> bool {
        matches!(self, Self::Required | Self::Function(_))
    }
}

/// What the text of the answer must be.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum ResponseFormat {
    /// Anything.
    #[default]
    Text,
    /// A JSON object.
    JsonObject,
    /// JSON that fits a schema. [`ResponseFormat::json_schema`] makes one.
    JsonSchema(JsonBuf),
}

impl ResponseFormat {
    /// JSON that fits `schema`, which must be an object.
    pub fn json_schema(schema: &Value) -> Result<Self> {
        if !schema.is_object() {
            return Err(Error::request("the schema is not a JSON object; give one that is"));
        }
        Ok(Self::JsonSchema(to_buf(schema)?))
    }
}

pub(super) fn to_buf(value: &Value) -> Result<JsonBuf> {
    match Json::parse(&value.to_string()) {
        Ok(json) => Ok(json.to_buf()),
        Err(error) => {
            Err(Error::request(format!("a schema cannot be used ({error}); simplify it")))
        }
    }
}
