//! Function, namespace and custom tools, all of which the model sees as functions.

use std::collections::HashMap;

use deltafin_model::text::ToolChoice;
use deltafin_model::text::internal::Field;
use serde_json::json;

use crate::core::error::ApiError;
use crate::protocol::conversation::{Conversation, Function, description, schema, strict, text};

/// The one argument of a custom tool.
pub(super) const INPUT: &str = "input";

/// The client's tools, by the names under which the model calls them.
pub(super) type Callees = HashMap<String, Callee>;

#[derive(Clone, Default)]
pub(super) struct Callee {
    pub(super) namespace: Option<String>,
    pub(super) name: String,
    pub(super) is_custom: bool,
}

/// The model's name for the tool that a call or a choice names.
pub(super) fn full_name(owner: &Field) -> Result<String, ApiError> {
    let namespace = owner.get("namespace")?.map(|field| field.name()).transpose()?;
    Ok(join(namespace.as_deref(), &owner.require("name")?.name()?))
}

fn join(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        None | Some("") => name.to_owned(),
        Some(namespace) => format!("{}__{name}", namespace.trim_end_matches('_')),
    }
}

pub(super) fn choice(field: &Field) -> Result<ToolChoice, ApiError> {
    match field.value.text().as_deref() {
        Some("auto") => Ok(ToolChoice::Auto),
        Some("required") => Ok(ToolChoice::Required),
        Some("none") => Ok(ToolChoice::None),
        _ if field.value.get("name").is_some() => Ok(ToolChoice::Function(full_name(field)?)),
        _ => Err(field.expected("auto, required, none or an object that names a tool").into()),
    }
}

/// Reads a list of tools, and returns them as a chat's.
pub(super) fn read(
    list: Option<Field>,
    conversation: &mut Conversation,
    callees: &mut Callees,
) -> Result<Vec<String>, ApiError> {
    let Some(list) = list else { return Ok(Vec::new()) };
    let mut reader = Reader { conversation, callees, tools: Vec::new() };
    for tool in list.items()? {
        match &*tool.require("type")?.text()? {
            "namespace" => {
                let namespace = tool.declared_name()?;
                // The model sees no namespaces, so the first function carries the description.
                let mut preface = tool.first_text(&["description"])?;
                for inner in tool.require("tools")?.items()? {
                    reader.function(&inner, Some(&namespace), preface.take())?;
                }
            }
            // Codex offers these with every request, and works without them.
            kind if kind.starts_with("web_search") || kind == "tool_search" => {}
            _ => reader.function(&tool, None, None)?,
        }
    }
    Ok(reader.tools)
}

struct Reader<'a> {
    conversation: &'a mut Conversation,
    callees: &'a mut Callees,
    tools: Vec<String>,
}

impl Reader<'_> {
    fn function(
        &mut self,
        tool: &Field,
        namespace: Option<&str>,
        preface: Option<String>,
    ) -> Result<(), ApiError> {
        let kind = tool.require("type")?;
        let custom = match &*kind.text()? {
            "function" => None,
            "custom" => Some(custom_parameters(tool)?),
            _ => return Err(kind.expected("function, custom or namespace").into()),
        };
        let name = tool.declared_name()?.into_owned();
        let description = match (preface, description(tool)?) {
            (Some(preface), Some(own)) if !own.is_empty() => Some(format!("{preface}\n\n{own}")),
            (preface, own) => preface.or(own),
        };
        let joined = join(namespace, &name);
        let function = Function {
            name: &joined,
            description: description.as_deref(),
            parameters: custom.as_deref().or(schema(tool)?),
            strict: strict(tool)?,
        };
        self.tools.push(self.conversation.tool(tool, &function)?);
        let namespace = namespace.map(str::to_owned);
        self.callees.insert(joined, Callee { namespace, name, is_custom: custom.is_some() });
        Ok(())
    }
}

/// One string. Its grammar, if it has one, is shown to the model and not enforced.
fn custom_parameters(tool: &Field) -> Result<String, ApiError> {
    let mut input = json!({ "type": "string" });
    if let Some(format) = tool.get("format")?
        && format.require("type")?.text()? == "grammar"
    {
        let (syntax, definition) = (text(&format, "syntax")?, text(&format, "definition")?);
        input["description"] = format!("Must follow this {syntax} grammar:\n{definition}").into();
    }
    Ok(json!({ "type": "object", "properties": { INPUT: input }, "required": [INPUT] }).to_string())
}
