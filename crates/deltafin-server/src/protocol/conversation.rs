//! Builds the conversation that a chat request would hold, for the protocols that have other shapes.
//! The same conversation must give the same ids on every route, so that they share its snapshots.

use std::collections::HashSet;

use deltafin_model::text::internal::Field;
use deltafin_model::text::json::{Json, Kind, quote};
use deltafin_model::text::{ChatRequest, Message, Part};

use super::MAX_MESSAGES;
use crate::core::error::{ApiError, excerpt};

/// Each takes a few hundred bytes to declare, however short it is.
const MAX_TOOLS: usize = 4096;

/// A model can ask for a PDF itself, so refusing one would end its conversation.
pub(super) const NOT_READ: &str = "[Left out: this model cannot read such a file.]";

#[derive(Default)]
pub(super) struct Conversation {
    messages: Vec<Message>,
    /// Of all tools, wherever they are declared.
    names: HashSet<String>,
}

/// The assistant's side of one turn.
#[derive(Default)]
pub(super) struct Turn {
    pub(super) reasoning: String,
    pub(super) parts: Vec<Part>,
    /// The id, the tool's name and the arguments of each.
    pub(super) calls: Vec<[String; 3]>,
    pub(super) is_partial: bool,
}

/// All that a model is told of a tool. An empty description and a `strict` that is false stay, since
/// they do in a chat request.
pub(super) struct Function<'a> {
    pub(super) name: &'a str,
    pub(super) description: Option<&'a str>,
    /// A schema's source text.
    pub(super) parameters: Option<&'a str>,
    pub(super) strict: Option<bool>,
}

impl Conversation {
    pub(super) fn push(&mut self, message: Message) -> Result<(), ApiError> {
        if self.messages.len() == MAX_MESSAGES {
            let problem = format!("the conversation has over {MAX_MESSAGES} messages; send fewer");
            return Err(ApiError::invalid(problem));
        }
        self.messages.push(message);
        Ok(())
    }

    pub(super) fn push_turn(&mut self, turn: Turn) -> Result<(), ApiError> {
        let mut message =
            Message::assistant("").with_parts(turn.parts).with_reasoning(turn.reasoning);
        for [id, name, arguments] in turn.calls {
            message = message.with_tool_call(&id, &name, &arguments);
        }
        self.push(if turn.is_partial { message.partial() } else { message })
    }

    /// `function`, which `field` declares, as a tool of a chat request.
    pub(super) fn tool(&mut self, field: &Field, function: &Function) -> Result<String, ApiError> {
        if self.names.len() == MAX_TOOLS {
            return Err(field.error(format!("is beyond {MAX_TOOLS} tools; declare fewer")).into());
        }
        if !self.names.insert(function.name.to_owned()) {
            let name = excerpt(function.name);
            let problem = format!("repeats the name {name:?}; declare each tool once");
            return Err(field.error(problem).into());
        }
        let mut members = format!("\"name\":{}", quote(function.name));
        if let Some(description) = function.description {
            members += &format!(",\"description\":{}", quote(description));
        }
        if let Some(parameters) = function.parameters {
            members += &format!(",\"parameters\":{parameters}");
        }
        if let Some(strict) = function.strict {
            members += &format!(",\"strict\":{strict}");
        }
        Ok(format!(r#"{{"type":"function","function":{{{members}}}}}"#))
    }

    /// Declares these [tools](Self::tool) at this point, which leaves the prompt before it as it is.
    pub(super) fn add_tools(&mut self, tools: Vec<String>) -> Result<(), ApiError> {
        if tools.is_empty() {
            return Ok(());
        }
        self.push(with_array(tools, Message::declaring)?)
    }

    /// The request, with these [tools](Self::tool) at its start.
    pub(super) fn finish(self, tools: Vec<String>) -> Result<ChatRequest, ApiError> {
        with_array(tools, |tools| ChatRequest::new(self.messages).tools_json(tools))
    }
}

fn with_array<T>(tools: Vec<String>, take: impl FnOnce(Json) -> T) -> Result<T, ApiError> {
    let array = format!("[{}]", tools.join(","));
    drop(tools);
    let json = Json::parse(&array)
        .map_err(|error| ApiError::field("tools", format!("has {error}; flatten the schemas")))?;
    Ok(take(json))
}

/// The parts of a content that is a string, or an array each of whose items `read` turns into any number.
pub(super) fn parts<'a, T: From<String>, Read: IntoIterator<Item = T>>(
    content: Option<Field<'a>>,
    mut read: impl FnMut(&Field<'a>) -> Result<Read, ApiError>,
) -> Result<Vec<T>, ApiError> {
    let Some(content) = content else { return Ok(Vec::new()) };
    match content.value.kind() {
        Kind::String => Ok(vec![content.text()?.into_owned().into()]),
        Kind::Array => {
            let mut parts = Vec::new();
            for item in content.items()? {
                parts.extend(read(&item)?);
            }
            parts.shrink_to_fit();
            Ok(parts)
        }
        _ => Err(content.expected("a string or an array").into()),
    }
}

/// A member that must be a string.
pub(super) fn text(owner: &Field, key: &str) -> Result<String, ApiError> {
    Ok(owner.require(key)?.text()?.into_owned())
}

/// The source text of a tool's schema, under either protocol's name for it.
pub(super) fn schema<'a>(tool: &Field<'a>) -> Result<Option<&'a str>, ApiError> {
    let read = |key| tool.get(key)?.map(|field| field.object().map(Json::source)).transpose();
    match (read("input_schema")?, read("parameters")?) {
        (Some(one), Some(other)) if one != other => {
            Err(tool.error("has both input_schema and parameters; send only one").into())
        }
        (one, other) => Ok(one.or(other)),
    }
}

pub(super) fn description(tool: &Field) -> Result<Option<String>, ApiError> {
    Ok(tool.get("description")?.map(|field| field.text()).transpose()?.map(Into::into))
}

pub(super) fn strict(tool: &Field) -> Result<Option<bool>, ApiError> {
    Ok(tool.get("strict")?.map(|field| field.flag()).transpose()?)
}

/// Refuses those members of a chat message that would be lost here.
pub(super) fn refuse_chat_members(message: &Field) -> Result<(), ApiError> {
    for key in ["tools", "tool_calls"] {
        if let Some(field) = message.get(key)?.filter(|field| field.value.source() != "[]") {
            return Err(field.error("is not supported here; use /v1/chat/completions").into());
        }
    }
    Ok(())
}
