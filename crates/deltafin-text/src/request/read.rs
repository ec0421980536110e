//! Reads a request from JSON. Every error names the field, as in `messages[2].content`.

use std::borrow::Cow;

use super::{
    Arguments, ChatRequest, Message, PastCall, ReasoningEffort, ResponseFormat, Role, ToolChoice,
    excerpt,
};
use crate::json::{Json, JsonBuf, Kind};
use crate::{Error, Result};

/// K3's format repeats a call's name in each of its results.
const MAX_NAME_BYTES: usize = 256;

/// A value, and where it stands in the request.
struct Field<'a> {
    path: String,
    value: Json<'a>,
}

impl<'a> Field<'a> {
    fn error(&self, problem: impl std::fmt::Display) -> Error {
        let subject = if self.path.is_empty() { "the request" } else { &self.path };
        Error::request(format!("{subject} {problem}"))
    }

    fn expected(&self, wanted: &str) -> Error {
        match self.value.text() {
            Some(text) => self.error(format!("is {}; it must be {wanted}", excerpt(&text))),
            None => {
                self.error(format!("is a JSON {}; it must be {wanted}", self.value.kind().name()))
            }
        }
    }

    /// A member of this object. Null counts as absent.
    fn get(&self, key: &str) -> Result<Option<Self>> {
        if self.value.kind() != Kind::Object {
            return Err(self.expected("an object"));
        }
        let dot = if self.path.is_empty() { "" } else { "." };
        Ok(self
            .value
            .get(key)
            .map(|value| Self { path: format!("{}{dot}{key}", self.path), value }))
    }

    fn require(&self, key: &str) -> Result<Self> {
        self.get(key)?.ok_or_else(|| self.error(format!("has no `{key}`; add that field")))
    }

    fn text(&self) -> Result<Cow<'a, str>> {
        self.value.text().ok_or_else(|| self.expected("a string"))
    }

    fn flag(&self) -> Result<bool> {
        self.value.source().parse().map_err(|_| self.expected("true or false"))
    }

    fn items(&self) -> Result<impl Iterator<Item = Self>> {
        if self.value.kind() != Kind::Array {
            return Err(self.expected("an array"));
        }
        let field = |(index, value)| Self { path: format!("{}[{index}]", self.path), value };
        Ok(self.value.items().enumerate().map(field))
    }

    /// The first of these members that is a string with something in it.
    fn first_text(&self, keys: &[&str]) -> Result<Option<String>> {
        for key in keys {
            if let Some(field) = self.get(key)?
                && let text = field.text()?
                && !text.is_empty()
            {
                return Ok(Some(text.into_owned()));
            }
        }
        Ok(None)
    }
}

pub(super) fn request(body: &str) -> Result<ChatRequest> {
    let json = Json::parse(body.trim_start_matches('\u{FEFF}')).map_err(|error| {
        Error::request(format!("the request is not valid JSON ({error}); send one JSON object"))
    })?;
    let root = Field { path: String::new(), value: json };
    let request = ChatRequest {
        messages: root.require("messages")?.items()?.map(message).collect::<Result<_>>()?,
        tools: tools(&root)?,
        tool_choice: root.get("tool_choice")?.map_or(Ok(ToolChoice::Auto), tool_choice)?,
        parallel_calls: root.get("parallel_tool_calls")?.map_or(Ok(true), |field| field.flag())?,
        response_format: root.get("response_format")?.map_or(Ok(ResponseFormat::Text), format)?,
        effort: effort(&root)?,
    };
    request.check()?;
    Ok(request)
}

fn message(field: Field) -> Result<Message> {
    let role = field.require("role")?;
    let role = match &*role.text()? {
        "system" | "developer" => Role::System,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        "tool" => Role::Tool,
        _ => return Err(role.expected("system, developer, user, assistant or tool")),
    };
    let mut message = Message::new(role, field.get("content")?.map_or(Ok(Vec::new()), content)?);
    message.name =
        field.first_text(if role == Role::Tool { &["tool", "name"] } else { &["name"] })?;
    match role {
        Role::User => {}
        Role::Tool => message.call_id = field.first_text(&["tool_call_id"])?,
        Role::System => {
            message.tools = tools(&field)?;
            if message.tools.is_some() && message.parts.iter().any(|part| !part.is_empty()) {
                return Err(field.error("has both tools and content; send them as two messages"));
            }
        }
        Role::Assistant => {
            let reasoning = field.first_text(&["reasoning_content", "reasoning"])?;
            message.reasoning = reasoning.unwrap_or_default();
            if let Some(calls) = field.get("tool_calls")? {
                message.calls = calls.items()?.map(call).collect::<Result<_>>()?;
            }
        }
    }
    Ok(message)
}

fn content(field: Field) -> Result<Vec<String>> {
    match field.value.kind() {
        Kind::String => Ok(vec![field.text()?.into_owned()]),
        Kind::Array => field.items()?.map(part).collect(),
        _ => Err(field.expected("a string or an array of text parts")),
    }
}

fn part(field: Field) -> Result<String> {
    let kind = field.require("type")?;
    match &*kind.text()? {
        "text" => Ok(field.require("text")?.text()?.into_owned()),
        "image_url" | "image" => {
            Err(field.error("is an image, and only text is supported; remove the image"))
        }
        _ => Err(kind.expected("\"text\"")),
    }
}

fn call(field: Field) -> Result<PastCall> {
    let function = field.require("function")?;
    let arguments = match function.get("arguments")? {
        None => Arguments::Text(String::new()),
        Some(arguments) => match arguments.value.kind() {
            Kind::String => Arguments::Text(arguments.text()?.into_owned()),
            Kind::Object => Arguments::Object(arguments.value.to_buf()),
            _ => return Err(arguments.expected("a string or an object")),
        },
    };
    let name = function.require("name")?;
    if name.text()?.len() > MAX_NAME_BYTES {
        return Err(name.error(format!("is longer than {MAX_NAME_BYTES} bytes; shorten it")));
    }
    Ok(PastCall { id: field.first_text(&["id"])?, name: name.text()?.into_owned(), arguments })
}

fn tools(owner: &Field) -> Result<Option<JsonBuf>> {
    let Some(tools) = owner.get("tools")? else { return Ok(None) };
    if let Some(odd) = tools.items()?.find(|tool| tool.value.kind() != Kind::Object) {
        return Err(odd.expected("an object"));
    }
    Ok(tools.items()?.next().map(|_| tools.value.to_buf()))
}

fn tool_choice(field: Field) -> Result<ToolChoice> {
    match field.text().as_deref() {
        Ok("auto") => Ok(ToolChoice::Auto),
        Ok("required") => Ok(ToolChoice::Required),
        Ok("none") => Ok(ToolChoice::None),
        _ if field.value.get("function").is_some() => Ok(ToolChoice::Function(
            field.require("function")?.require("name")?.text()?.into_owned(),
        )),
        _ => Err(field.expected("auto, required, none or an object that names a function")),
    }
}

fn format(field: Field) -> Result<ResponseFormat> {
    let kind = field.require("type")?;
    match &*kind.text()? {
        "text" => Ok(ResponseFormat::Text),
        "json_object" => Ok(ResponseFormat::JsonObject),
        "json_schema" => {
            let schema = field.require("json_schema")?.require("schema")?;
            match schema.value.kind() {
                Kind::Object => Ok(ResponseFormat::JsonSchema(schema.value.to_buf())),
                _ => Err(schema.expected("an object")),
            }
        }
        _ => Err(kind.expected("text, json_object or json_schema")),
    }
}

/// Clients have three ways to ask: OpenAI's field, Moonshot's, which outranks it, and vLLM's.
fn effort(root: &Field) -> Result<Option<ReasoningEffort>> {
    let level = |owner: &Field, key| match owner.get(key)? {
        Some(field) => match field.text()?.parse::<ReasoningEffort>() {
            Ok(effort) => Ok(Some(effort)),
            Err(_) => Err(field.expected("none, low, high or max")),
        },
        None => Ok(None),
    };
    let mut effort = level(root, "reasoning_effort")?;
    let mut enabled = None;
    if let Some(options) = root.get("chat_template_kwargs")?
        && let Some(switch) = options.get("thinking")?
    {
        enabled = Some(switch.flag()?);
    }
    if let Some(thinking) = root.get("thinking")? {
        effort = level(&thinking, "effort")?.or(effort);
        if let Some(kind) = thinking.get("type")? {
            enabled = match &*kind.text()? {
                "enabled" => Some(true),
                "disabled" => Some(false),
                _ => return Err(kind.expected("enabled or disabled")),
            };
        }
    }
    Ok(match (enabled, effort) {
        (Some(false), _) => Some(ReasoningEffort::None),
        (Some(true), None | Some(ReasoningEffort::None)) => Some(ReasoningEffort::default()),
        _ => effort,
    })
}
