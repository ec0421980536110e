//! Reads OpenAI's chat request from JSON.

use std::borrow::Cow;
use std::collections::HashSet;

use super::{
    Arguments, ChatRequest, Message, Part, PastCall, ResponseFormat, Role, Thinking, ToolChoice,
    excerpt,
};
use crate::field::Field;
use crate::json::{Json, JsonBuf, Kind};
use crate::{Error, Result, surrogates};

/// The names of the tools that have been declared.
type Names<'a> = HashSet<Cow<'a, str>>;

pub(super) fn request(body: &str) -> Result<ChatRequest> {
    let body = surrogates::replace_unpaired(body.trim_start_matches('\u{FEFF}').into());
    let json = Json::parse(&body).map_err(|error| {
        Error::request(format!("the request is not valid JSON ({error}); send one JSON object"))
    })?;
    let (root, mut names) = (Field::new("", json), Names::new());
    let tools = own_tools(&root, &mut names)?;
    let messages = root.require("messages")?;
    let request = ChatRequest {
        messages: messages.items()?.map(|one| message(one, &mut names)).collect::<Result<_>>()?,
        tools,
        tool_choice: root.get("tool_choice")?.map_or(Ok(ToolChoice::Auto), tool_choice)?,
        parallel_calls: root.get("parallel_tool_calls")?.map_or(Ok(true), |field| field.flag())?,
        response_format: match root.get("response_format")? {
            Some(field) => response_format(&field)?,
            None => ResponseFormat::Text,
        },
        effort: None,
        must_think: false,
    }
    .thinking(Thinking::read(&root)?);
    request.check()?;
    Ok(request)
}

fn message<'a>(field: Field<'a>, names: &mut Names<'a>) -> Result<Message> {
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
    // `prefix` is DeepSeek's and Mistral's word.
    message.is_partial = field.is_set("partial")? || field.is_set("prefix")?;
    if let Some(tools) = field.get("tools")?
        && tools.items()?.next().is_some()
    {
        if role != Role::System {
            return Err(tools.error("can only be added by a system message; send them in one"));
        }
        if message.has_text() {
            return Err(field.error("has both tools and content; send them as two messages"));
        }
        message.tools = Some(added_tools(&tools, names)?);
    }
    match role {
        Role::User | Role::System => {}
        Role::Tool => message.call_id = field.first_text(&["tool_call_id"])?,
        Role::Assistant => {
            let reasoning = field.first_text(&["reasoning_content", "reasoning"])?;
            message.reasoning = reasoning.unwrap_or_default();
            if let Some(calls) = field.get("tool_calls")? {
                message.calls = calls.items()?.map(call).collect::<Result<_>>()?;
            }
            if let Some(call) = field.get("function_call")? {
                return Err(call.error("is not supported; use tool_calls"));
            }
        }
    }
    Ok(message)
}

fn content(field: Field) -> Result<Vec<Part>> {
    match field.value.kind() {
        Kind::String => Ok(vec![Part::Text(field.text()?.into_owned())]),
        Kind::Array => field.items()?.map(part).collect(),
        _ => Err(field.expected("a string or an array of parts")),
    }
}

fn part(field: Field) -> Result<Part> {
    match &*field.require("type")?.text()? {
        "text" => Ok(Part::Text(field.require("text")?.text()?.into_owned())),
        "image_url" => field.image_url().map(Part::Image),
        _ => Err(field.unknown_part("text or image_url")),
    }
}

fn call(field: Field) -> Result<PastCall> {
    let function = field.require("function")?;
    let arguments = match function.get("arguments")? {
        None => Arguments::Text(String::new()),
        Some(arguments) => match arguments.value.kind() {
            Kind::String => Arguments::text(arguments.text()?),
            Kind::Object => Arguments::Object(arguments.value.to_buf()),
            _ => return Err(arguments.expected("a string or an object")),
        },
    };
    let name = function.require("name")?.name()?.into_owned();
    Ok(PastCall { id: field.first_text(&["id"])?, name, arguments })
}

/// The request's own tools. Two may have one name, and a chat template may take them in another shape.
fn own_tools<'a>(root: &Field<'a>, names: &mut Names<'a>) -> Result<Option<JsonBuf>> {
    let Some(tools) = root.get("tools")? else { return Ok(None) };
    for tool in tools.items()? {
        check_type(&tool)?;
        match tool.get("function")? {
            None if tool.get("name")?.is_some() => _ = tool.declared_name()?,
            _ => _ = names.insert(tool.require("function")?.declared_name()?),
        }
    }
    Ok(tools.items()?.next().map(|_| tools.value.to_buf()))
}

/// Tools that a system message adds, checked as Moonshot checks them.
fn added_tools<'a>(tools: &Field<'a>, names: &mut Names<'a>) -> Result<JsonBuf> {
    for tool in tools.items()? {
        tool.require("type")?;
        check_type(&tool)?;
        let name = tool.require("function")?.declared_name()?;
        if !names.insert(name.clone()) {
            let name = excerpt(&name);
            return Err(tool.error(format!("repeats the name {name}; declare each tool once")));
        }
    }
    Ok(tools.value.to_buf())
}

fn check_type(tool: &Field) -> Result<()> {
    match tool.get("type")? {
        Some(kind) if kind.text()? != "function" => Err(kind.expected("\"function\"")),
        _ => Ok(()),
    }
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

/// Reads a format whose schema is in `json_schema`, as in chat, or beside its `type`, as elsewhere.
pub fn response_format(field: &Field) -> Result<ResponseFormat> {
    let schema = match (field.get("json_schema")?, field.get("schema")?) {
        (Some(_), Some(second)) => return Err(second.error("is a second schema; send only one")),
        (Some(wrapper), None) => Some(wrapper.require("schema")?),
        (None, schema) => schema,
    };
    let kind = field.require("type")?;
    match (&*kind.text()?, schema) {
        ("text", None) => Ok(ResponseFormat::Text),
        ("json_object", None) => Ok(ResponseFormat::JsonObject),
        ("json_object" | "json_schema", Some(schema)) => {
            Ok(ResponseFormat::JsonSchema(schema.object()?.to_buf()))
        }
        ("json_schema", None) => Err(field.error("has no schema; add one")),
        ("text", Some(_)) => Err(kind.expected("json_schema, since there is a schema")),
        _ => Err(kind.expected("text, json_object or json_schema")),
    }
}
