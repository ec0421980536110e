//! The conversation in a request for a message.

use std::collections::HashMap;

use deltafin_model::text::internal::{Field, response_format};
use deltafin_model::text::{ChatRequest, Image, Message, Part, ToolChoice};

use crate::core::error::ApiError;
use crate::protocol::conversation::{
    Conversation, Function, NOT_READ, Turn, description, parts, refuse_chat_members, schema,
    strict, text,
};
use crate::protocol::fields::Fields;
use crate::protocol::messages_of;

/// Claude Code begins its system text with this line. It differs between conversations, so none of
/// them could share what follows it.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

#[derive(Default)]
struct Reader {
    conversation: Conversation,
    /// By name, the deferred tools that no result has named yet. A client adds them in the middle of
    /// `tools`, so declaring them at the start would change the whole prompt.
    deferred: HashMap<String, String>,
    /// Those that the present message has named.
    loaded: Vec<String>,
}

pub(super) fn request(fields: &Fields) -> Result<ChatRequest, ApiError> {
    let mut reader = Reader::default();
    let tools = reader.tools(fields)?;
    reader.system(fields.field("system"))?;
    let messages = messages_of(fields)?;
    let mut messages = messages.items()?.peekable();
    while let Some(message) = messages.next() {
        reader.message(&message, messages.peek().is_none())?;
    }

    let mut is_parallel = fields.get("parallel_tool_calls", "true or false")?.unwrap_or(true);
    let mut choice = ToolChoice::Auto;
    if let Some(field) = fields.field("tool_choice") {
        is_parallel &= !field.is_set("disable_parallel_tool_use")?;
        choice = tool_choice(&field)?;
    }
    if let ToolChoice::Function(name) = &choice {
        reader.conversation.add_tools(Vec::from_iter(reader.deferred.remove(name)))?;
    }
    let request = reader.conversation.finish(tools)?;
    let request = request.tool_choice(choice).parallel_tool_calls(is_parallel);
    // The second is the field's earlier name.
    match fields.object("output_config")?.field("format").or(fields.field("output_format")) {
        Some(format) => Ok(request.response_format(response_format(&format)?)),
        None => Ok(request),
    }
}

impl Reader {
    /// Returns the tools that are not deferred.
    fn tools(&mut self, fields: &Fields) -> Result<Vec<String>, ApiError> {
        let mut declared = Vec::new();
        let Some(tools) = fields.field("tools") else { return Ok(declared) };
        for tool in tools.items()? {
            if let Some(kind) = tool.get("type")?
                && kind.text()? != "custom"
            {
                return Err(kind.expected("\"custom\", since this server runs no tools").into());
            }
            let (name, description) = (tool.declared_name()?, description(&tool)?);
            let function = Function {
                name: &name,
                description: description.as_deref(),
                parameters: schema(&tool)?,
                strict: strict(&tool)?,
            };
            let json = self.conversation.tool(&tool, &function)?;
            if tool.is_set("defer_loading")? {
                self.deferred.insert(name.into_owned(), json);
            } else {
                declared.push(json);
            }
        }
        Ok(declared)
    }

    fn system(&mut self, system: Option<Field>) -> Result<(), ApiError> {
        let mut parts = parts(system, block_parts)?;
        for part in &mut parts {
            if let Part::Text(text) = part
                && text.starts_with(BILLING_LINE)
            {
                text.drain(..text.find('\n').map_or(text.len(), |end| end + 1));
            }
        }
        if parts.iter().all(|part| matches!(part, Part::Text(text) if text.is_empty())) {
            return Ok(());
        }
        self.conversation.push(Message::system("").with_parts(parts))
    }

    fn message(&mut self, message: &Field, is_last: bool) -> Result<(), ApiError> {
        refuse_chat_members(message)?;
        let (role, content) = (message.require("role")?, message.get("content")?);
        if let Some(partial) = message.get("partial")?
            && partial.flag()?
            && !(is_last && role.text()? == "assistant")
        {
            let problem = "can only mark a last message of the assistant's; leave it out";
            return Err(partial.error(problem).into());
        }
        match &*role.text()? {
            "user" => self.user(content),
            "assistant" => self.assistant(content, is_last),
            "system" => {
                let parts = parts(content, block_parts)?;
                self.conversation.push(Message::system("").with_parts(parts))
            }
            _ => Err(role.expected("user, assistant or system").into()),
        }
    }

    /// Its results come first, then the tools that they name, and then its own text.
    fn user(&mut self, content: Option<Field>) -> Result<(), ApiError> {
        let mut has_results = false;
        let own = parts(content, |block| {
            if block.require("type")?.text()? != "tool_result" {
                return block_parts(block);
            }
            has_results = true;
            let parts = parts(block.get("content")?, |block| self.result_parts(block))?;
            let result = Message::tool(text(block, "tool_use_id")?, "").with_parts(parts);
            self.conversation.push(result).map(|()| Vec::new())
        })?;
        self.conversation.add_tools(std::mem::take(&mut self.loaded))?;
        if has_results && own.is_empty() {
            return Ok(());
        }
        self.conversation.push(Message::user("").with_parts(own))
    }

    fn result_parts(&mut self, block: &Field) -> Result<Vec<Part>, ApiError> {
        if block.require("type")?.text()? != "tool_reference" {
            return block_parts(block);
        }
        let name = text(block, "tool_name")?;
        self.loaded.extend(self.deferred.remove(&name));
        Ok(vec![Part::Text(name + "\n")])
    }

    /// A last message of the assistant's asks to be continued.
    fn assistant(&mut self, content: Option<Field>, is_last: bool) -> Result<(), ApiError> {
        let mut turn = Turn { is_partial: is_last, ..Turn::default() };
        turn.parts = parts(content, |block| {
            let kind = block.require("type")?;
            match &*kind.text()? {
                "text" => return Ok(Some(Part::Text(text(block, "text")?))),
                "thinking" => turn.reasoning += &block.require("thinking")?.text()?,
                "redacted_thinking" => {}
                "tool_use" if is_last => {
                    return Err(block.error("has no result; add a message with one").into());
                }
                "tool_use" => turn.calls.push([
                    text(block, "id")?,
                    block.require("name")?.name()?.into_owned(),
                    // That is how a generated call is spelled, so its ids come back.
                    block.require("input")?.object()?.compact(),
                ]),
                _ => return Err(kind.expected("text, thinking or tool_use").into()),
            }
            Ok(None)
        })?;
        self.conversation.push_turn(turn)
    }
}

fn block_parts(block: &Field) -> Result<Vec<Part>, ApiError> {
    match &*block.require("type")?.text()? {
        "text" => Ok(vec![text(block, "text")?.into()]),
        "image" => {
            let (source, name) = (block.require("source")?, block.path());
            let image = match &*source.require("type")?.text()? {
                "base64" => Image::from_base64(name, &source.require("data")?.text()?),
                "url" => Image::from_data_url(name, &source.require("url")?.text()?),
                _ => Err(Image::not_data(name)),
            };
            Ok(vec![image?.into()])
        }
        "document" => {
            let source = block.require("source")?;
            match &*source.require("type")?.text()? {
                "text" => Ok(vec![text(&source, "data")?.into()]),
                "content" => Ok(join_texts(parts(source.get("content")?, block_parts)?)),
                _ => Ok(vec![NOT_READ.into()]),
            }
        }
        _ => Err(block.unknown_part("text, image or document").into()),
    }
}

/// A document is one text, but for its images.
fn join_texts(mut parts: Vec<Part>) -> Vec<Part> {
    parts.dedup_by(|next, earlier| match (earlier, next) {
        (Part::Text(earlier), Part::Text(next)) => {
            earlier.push_str(next);
            true
        }
        _ => false,
    });
    parts
}

fn tool_choice(field: &Field) -> Result<ToolChoice, ApiError> {
    let kind = field.require("type")?;
    match &*kind.text()? {
        "auto" => Ok(ToolChoice::Auto),
        "any" => Ok(ToolChoice::Required),
        "none" => Ok(ToolChoice::None),
        "tool" => Ok(ToolChoice::Function(text(field, "name")?)),
        _ => Err(kind.expected("auto, any, tool or none").into()),
    }
}
