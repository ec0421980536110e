//! The conversation in a request for a response: its own items, and the stored ones that it names.

use axum::http::StatusCode;
use deltafin_model::text::internal::Field;
use deltafin_model::text::json::{Json, Kind, quote};
use deltafin_model::text::{ChatRequest, Message, Part};

use super::store::{Item, Store, Stored, bytes_of};
use super::tools::{self, Callees, INPUT};
use crate::core::error::{ApiError, excerpt};
use crate::protocol::conversation::{
    Conversation, NOT_READ, Turn, parts, refuse_chat_members, text,
};
use crate::protocol::fields::Fields;

const PREVIOUS: &str = "previous_response_id";

pub(super) struct Reader<'a> {
    store: &'a Store,
    conversation: Conversation,
    callees: Callees,
    /// The assistant's reasoning, message and calls are items of their own, and make up one turn.
    turn: Option<Turn>,
    /// The items so far, if the response is to be stored and they fit into the store.
    history: Option<Vec<Item>>,
    history_bytes: usize,
    /// Of the stored items that the request has named. A short id could stand for much, many times.
    recalled_bytes: usize,
}

impl<'a> Reader<'a> {
    pub(super) fn new(store: &'a Store, is_stored: bool) -> Self {
        Self {
            store,
            conversation: Conversation::default(),
            callees: Callees::new(),
            turn: None,
            history: is_stored.then(Vec::new),
            history_bytes: 0,
            recalled_bytes: 0,
        }
    }

    pub(super) fn read(
        mut self,
        fields: &Fields,
    ) -> Result<(ChatRequest, Callees, Option<Vec<Item>>), ApiError> {
        let tools = tools::read(fields.field("tools"), &mut self.conversation, &mut self.callees)?;
        // As at OpenAI, instructions and tools are not handed on to a next response.
        if let Some(text) = fields.root().first_text(&["instructions"])? {
            self.conversation.push(Message::system(text))?;
        }
        let previous: Option<String> = fields.get(PREVIOUS, "a string")?;
        if let Some(id) = &previous {
            let Some(Stored::Response(items)) = self.store.get(id) else {
                return Err(unknown("previous_response_not_found", "response", id).about(PREVIOUS));
            };
            items.iter().try_for_each(|item| self.recall(item, PREVIOUS))?;
        }
        match fields.field("input") {
            Some(input) if input.value.kind() == Kind::String => {
                self.note(|| {
                    format!(r#"{{"role":"user","content":{}}}"#, input.value.source()).into()
                });
                self.push(Message::user(input.text()?))?;
            }
            Some(input) if input.value.kind() == Kind::Array => {
                input.items()?.try_for_each(|item| self.own(&item))?;
            }
            None if previous.is_some() => {}
            _ => return Err(fields.expected("input", "a string or an array of items")),
        }
        self.end_turn()?;
        Ok((self.conversation.finish(tools)?, self.callees, self.history))
    }

    /// An item of the request's own input.
    fn own(&mut self, item: &Field) -> Result<(), ApiError> {
        if kind_of(item)? != "item_reference" {
            self.note(|| item.value.source().into());
            return self.item(item);
        }
        let id = text(item, "id")?;
        match self.store.get(&id) {
            Some(Stored::Item(stored)) => self.recall(&stored, "input"),
            _ => Err(unknown("item_not_found", "item", &id).about("input")),
        }
    }

    /// A stored item, which the field `source` has named.
    fn recall(&mut self, item: &Item, source: &str) -> Result<(), ApiError> {
        self.recalled_bytes += bytes_of(item);
        if self.recalled_bytes > self.store.max_bytes {
            let limit = self.store.max_bytes;
            let problem = format!("names more than {limit} bytes of stored items; name fewer");
            return Err(ApiError::field(source, problem));
        }
        self.note(|| item.clone());
        let json = Json::parse(item).map_err(|error| ApiError::internal(error.to_string()))?;
        self.item(&Field::new(source, json))
    }

    fn note(&mut self, item: impl FnOnce() -> Item) {
        let Some(history) = &mut self.history else { return };
        let item = item();
        self.history_bytes += bytes_of(&item);
        history.push(item);
        if self.history_bytes > self.store.max_bytes {
            self.history = None;
        }
    }

    fn item(&mut self, item: &Field) -> Result<(), ApiError> {
        match kind_of(item)?.as_str() {
            "message" => self.message(item)?,
            "reasoning" => {
                let read = |key| Ok::<_, ApiError>(parts(item.get(key)?, part_text)?.concat());
                let content = read("content")?;
                let reasoning = if content.is_empty() { read("summary")? } else { content };
                self.unanswered_turn()?.reasoning += &reasoning;
            }
            "function_call" => self.call(item, text(item, "arguments")?)?,
            "custom_tool_call" => {
                self.call(item, format!("{{\"{INPUT}\":{}}}", quote(&text(item, "input")?)))?;
            }
            "function_call_output" | "custom_tool_call_output" => {
                let output = parts(Some(item.require("output")?), part)?;
                self.push(Message::tool(text(item, "call_id")?, "").with_parts(output))?;
            }
            "additional_tools" => {
                self.end_turn()?;
                let list = Some(item.require("tools")?);
                let tools = tools::read(list, &mut self.conversation, &mut self.callees)?;
                self.conversation.add_tools(tools)?;
            }
            _ => {
                let wanted =
                    "message, reasoning, or the call or output of a function or custom tool";
                return Err(item.require("type")?.expected(wanted).into());
            }
        }
        Ok(())
    }

    fn message(&mut self, item: &Field) -> Result<(), ApiError> {
        refuse_chat_members(item)?;
        let role = item.require("role")?;
        let is_partial = item.is_set("partial")? || item.is_set("prefix")?;
        let parts = parts(item.get("content")?, part)?;
        let message = match &*role.text()? {
            "system" | "developer" => Message::system(""),
            "user" => Message::user(""),
            "assistant" => {
                let turn = self.unanswered_turn()?;
                turn.parts.extend(parts);
                turn.is_partial = is_partial;
                return Ok(());
            }
            _ => return Err(role.expected("system, developer, user or assistant").into()),
        };
        self.push(if is_partial { message.partial() } else { message }.with_parts(parts))
    }

    fn call(&mut self, item: &Field, arguments: String) -> Result<(), ApiError> {
        let call = [text(item, "call_id")?, tools::full_name(item)?, arguments];
        let turn = self.turn.get_or_insert_default();
        turn.calls.push(call);
        turn.is_partial = false;
        Ok(())
    }

    /// The present turn if it has only reasoning so far, and otherwise a new one. A partial turn goes
    /// on too, since in a stored response its continuation follows it.
    fn unanswered_turn(&mut self) -> Result<&mut Turn, ApiError> {
        let is_answered = |turn: &Turn| !turn.parts.is_empty() || !turn.calls.is_empty();
        if self.turn.as_ref().is_some_and(|turn| is_answered(turn) && !turn.is_partial) {
            self.end_turn()?;
        }
        let turn = self.turn.get_or_insert_default();
        turn.is_partial = false;
        Ok(turn)
    }

    fn end_turn(&mut self) -> Result<(), ApiError> {
        self.turn.take().map_or(Ok(()), |turn| self.conversation.push_turn(turn))
    }

    fn push(&mut self, message: Message) -> Result<(), ApiError> {
        self.end_turn()?;
        self.conversation.push(message)
    }
}

/// A message and a reference may both leave out their `type`.
fn kind_of(item: &Field) -> Result<String, ApiError> {
    let is_reference = item.get("role")?.is_none() && item.get("id")?.is_some();
    let implied = if is_reference { "item_reference" } else { "message" };
    Ok(item.first_text(&["type"])?.unwrap_or_else(|| implied.into()))
}

fn part(part: &Field) -> Result<Option<Part>, ApiError> {
    match &*part.require("type")?.text()? {
        "input_image" => Ok(Some(part.image_url()?.into())),
        "input_file" => Ok(Some(NOT_READ.into())),
        _ => Ok(part_text(part)?.map(Part::Text)),
    }
}

fn part_text(part: &Field) -> Result<Option<String>, ApiError> {
    Ok(Some(match &*part.require("type")?.text()? {
        "input_text" | "output_text" | "summary_text" | "reasoning_text" | "text" => {
            text(part, "text")?
        }
        "refusal" => text(part, "refusal")?,
        _ => {
            return Err(part
                .unknown_part("input_text, output_text or, in a message, input_image")
                .into());
        }
    }))
}

fn unknown(code: &'static str, what: &str, id: &str) -> ApiError {
    let message = format!(
        "the {what} {:?} is not stored, since only recent ones are kept, within a limit on their \
         size, and none over a restart; send the whole conversation in input, as clients do with `store: false`",
        excerpt(id)
    );
    ApiError::new(StatusCode::BAD_REQUEST, code, message)
}
