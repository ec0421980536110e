//! A conversation to be turned into a prompt, and what form the reply may take.

mod effort;
mod part;
mod read;
mod tools;

use std::{borrow::Cow, fmt, str::FromStr};

pub use self::effort::Thinking;
pub use self::part::Part;
pub use self::read::response_format;
use self::tools::to_buf;
pub use self::tools::{ResponseFormat, Tool, ToolChoice};
use crate::json::{Json, JsonBuf};
use crate::{Error, Image, Reply, Result, surrogates};

/// How much a model that can think should do so before it answers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReasoningEffort {
    /// Answer at once.
    None,
    /// Think briefly.
    Low,
    /// Think at length.
    High,
    /// Think as long as it takes. This is Kimi K3's own default.
    #[default]
    Max,
}

impl FromStr for ReasoningEffort {
    type Err = Error;

    /// Also takes OpenAI's `minimal`, `medium` and `xhigh`, as the next level that K3 has.
    fn from_str(name: &str) -> Result<Self> {
        match name {
            "none" => Ok(Self::None),
            "low" | "minimal" => Ok(Self::Low),
            "high" | "medium" => Ok(Self::High),
            "max" | "xhigh" => Ok(Self::Max),
            _ => Err(Error::request(format!(
                "{} is not a reasoning effort; use none, low, high or max",
                excerpt(name)
            ))),
        }
    }
}

impl fmt::Display for ReasoningEffort {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::None => "none",
            Self::Low => "low",
            Self::High => "high",
            Self::Max => "max",
        })
    }
}

/// Quotes the start of a client's string, for an error message.
pub(crate) fn excerpt(text: &str) -> String {
    format!("{:?}", text.chars().take(40).collect::<String>())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    System,
    User,
    Assistant,
    Tool,
}

impl Role {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }
}

/// A call that the assistant made in an earlier turn.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PastCall {
    pub(crate) id: Option<String>,
    pub(crate) name: String,
    pub(crate) arguments: Arguments,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Arguments {
    /// The string that the client sent, which need not be JSON.
    Text(String),
    Object(JsonBuf),
}

impl Arguments {
    /// The text is JSON of its own, and so may have half a character of its own.
    fn text(text: Cow<str>) -> Self {
        Self::Text(surrogates::replace_unpaired(text).into_owned())
    }
}

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    pub(crate) role: Role,
    /// The speaker's name, or for a tool's result the tool's. Never empty.
    pub(crate) name: Option<String>,
    pub(crate) parts: Vec<Part>,
    pub(crate) reasoning: String,
    pub(crate) calls: Vec<PastCall>,
    /// The id of the call that a tool's result answers.
    pub(crate) call_id: Option<String>,
    /// Tools that a system message adds in mid-conversation: an array that is not empty.
    pub(crate) tools: Option<JsonBuf>,
    pub(crate) is_partial: bool,
}

impl Message {
    fn new(role: Role, parts: Vec<Part>) -> Self {
        Self {
            role,
            name: None,
            parts,
            reasoning: String::new(),
            calls: Vec::new(),
            call_id: None,
            tools: None,
            is_partial: false,
        }
    }

    /// Instructions for the model.
    pub fn system(text: impl Into<String>) -> Self {
        Self::new(Role::System, vec![Part::Text(text.into())])
    }

    /// What the user said.
    pub fn user(text: impl Into<String>) -> Self {
        Self::new(Role::User, vec![Part::Text(text.into())])
    }

    /// What the model answered. For a generated turn, convert its [`Reply`] instead: K3 expects to
    /// see its reasoning and its calls again.
    pub fn assistant(text: impl Into<String>) -> Self {
        Self::new(Role::Assistant, vec![Part::Text(text.into())])
    }

    /// Adds the thinking that led to the model's answer.
    #[must_use]
    pub fn with_reasoning(self, reasoning: impl Into<String>) -> Self {
        Self { reasoning: reasoning.into(), ..self }
    }

    /// Adds a call that the model made in this turn. `arguments` is JSON text.
    #[must_use]
    pub fn with_tool_call(mut self, id: &str, name: &str, arguments: &str) -> Self {
        let arguments = Arguments::text(arguments.into());
        self.calls.push(PastCall { id: Some(id.into()), name: name.into(), arguments });
        self
    }

    /// The result of the call whose [`id`](crate::ToolCall::id) is `call_id`.
    pub fn tool(call_id: impl Into<String>, text: impl Into<String>) -> Self {
        Self {
            call_id: Some(call_id.into()),
            ..Self::new(Role::Tool, vec![Part::Text(text.into())])
        }
    }

    /// Puts these parts in place of its content.
    #[must_use]
    pub fn with_parts(self, parts: Vec<Part>) -> Self {
        Self { parts, ..self }
    }

    /// Adds an image before its text, and after any images that it begins with.
    #[must_use]
    pub fn with_image(mut self, image: Image) -> Self {
        let images = self.parts.iter().take_while(|part| matches!(part, Part::Image(_))).count();
        self.parts.insert(images, Part::Image(image));
        self
    }

    /// Marks the start of an answer, which the model is to continue. It must be the last message, and
    /// the assistant's. The reply holds only what follows it.
    #[must_use]
    pub fn partial(self) -> Self {
        Self { is_partial: true, ..self }
    }

    /// A system message that adds tools. `tools` is an array as in a chat request, and not empty.
    #[doc(hidden)]
    pub fn declaring(tools: Json) -> Self {
        Self { tools: Some(tools.to_buf()), ..Self::new(Role::System, Vec::new()) }
    }

    pub(crate) fn has_text(&self) -> bool {
        self.parts.iter().any(|part| !part.text().is_empty())
    }

    /// Its content, for a model without a vision tower.
    pub(crate) fn text(&self) -> String {
        self.parts.iter().map(Part::text).collect()
    }
}

impl From<Reply> for Message {
    fn from(reply: Reply) -> Self {
        let calls = reply.tool_calls.into_iter().map(|call| PastCall {
            id: Some(call.id),
            name: call.name,
            arguments: Arguments::Text(call.arguments),
        });
        Self {
            reasoning: reply.reasoning,
            calls: calls.collect(),
            ..Self::assistant(reply.content)
        }
    }
}

/// A declared tool that can be called.
#[cfg_attr(not(feature = "constraints"), expect(dead_code))]
pub(crate) struct Function<'a> {
    pub(crate) name: Cow<'a, str>,
    pub(crate) parameters: Option<Json<'a>>,
    pub(crate) strict: bool,
}

impl<'a> Function<'a> {
    fn of(tool: Json<'a>) -> Option<Self> {
        let function = tool.get("function")?;
        let name = function.get("name")?.text()?;
        let strict = function.get("strict").is_some_and(|strict| strict.source() == "true");
        (!name.is_empty()).then(|| Self { name, parameters: function.get("parameters"), strict })
    }
}

/// The part of a chat request that decides the prompt, and what form the reply may take.
#[derive(Clone, Debug, PartialEq)]
pub struct ChatRequest {
    pub(crate) messages: Vec<Message>,
    /// An array that is not empty, kept whole because the model sees every field.
    pub(crate) tools: Option<JsonBuf>,
    pub(crate) tool_choice: ToolChoice,
    pub(crate) parallel_calls: bool,
    pub(crate) response_format: ResponseFormat,
    pub(crate) effort: Option<ReasoningEffort>,
    /// Whether it turns the thinking on, and leaves the effort open.
    must_think: bool,
}

impl ChatRequest {
    /// A conversation without tools.
    pub fn new(messages: Vec<Message>) -> Self {
        Self {
            messages,
            tools: None,
            tool_choice: ToolChoice::Auto,
            parallel_calls: true,
            response_format: ResponseFormat::Text,
            effort: None,
            must_think: false,
        }
    }

    /// Reads the body of an OpenAI chat request, nested at most 64 levels deep.
    ///
    /// It takes `messages`, `tools`, `tool_choice`, `parallel_tool_calls`, `response_format`,
    /// `reasoning_effort` and other servers' fields for thinking, and leaves the rest to the caller.
    /// An image must be a `data:` URL. An escape of half a character reads as U+FFFD.
    pub fn from_json(body: &str) -> Result<Self> {
        read::request(body)
    }

    /// Offers these tools, in place of any earlier ones. A schema may be nested up to 64 levels deep.
    pub fn tools(mut self, tools: impl IntoIterator<Item = Tool>) -> Result<Self> {
        let tools: Vec<_> = tools.into_iter().map(|tool| tool.0).collect();
        self.tools = if tools.is_empty() { None } else { Some(to_buf(&tools.into())?) };
        Ok(self)
    }

    /// The same for an array as in a chat request.
    #[doc(hidden)]
    #[must_use]
    pub fn tools_json(self, tools: Json) -> Self {
        Self { tools: tools.items().next().map(|_| tools.to_buf()), ..self }
    }

    /// Says whether a tool must be called.
    #[must_use]
    pub fn tool_choice(self, tool_choice: ToolChoice) -> Self {
        Self { tool_choice, ..self }
    }

    /// Says whether one turn may have several calls, as it may by default.
    #[must_use]
    pub fn parallel_tool_calls(self, parallel_calls: bool) -> Self {
        Self { parallel_calls, ..self }
    }

    /// Holds the answer to a format.
    #[must_use]
    pub fn response_format(self, response_format: ResponseFormat) -> Self {
        Self { response_format, ..self }
    }

    /// Whether it restricts the reply in a way that only constrained decoding can guarantee.
    pub fn restricts_reply(&self) -> bool {
        let has_tools = self.functions().next().is_some();
        self.response_format != ResponseFormat::Text
            || self.functions().any(|function| function.strict)
            || has_tools && (self.tool_choice != ToolChoice::Auto || !self.parallel_calls)
    }

    /// Whether the reply must be a call.
    pub fn forces_a_call(&self) -> bool {
        self.tool_choice.forces_a_call()
    }

    /// Whether it leaves the thinking on, for a model that can think.
    pub fn thinks(&self) -> bool {
        self.effort != Some(ReasoningEffort::None)
    }

    /// The messages that are whole, and the one that is to be continued.
    pub(crate) fn history_and_partial(&self) -> (&[Message], Option<&Message>) {
        match self.messages.split_last() {
            Some((last, history)) if last.is_partial => (history, Some(last)),
            _ => (&self.messages, None),
        }
    }

    /// The first image that is not in a tool's result.
    pub(crate) fn first_own_image(&self) -> Option<&Image> {
        let own = self.messages.iter().filter(|message| message.role != Role::Tool);
        own.flat_map(|message| &message.parts).find_map(|part| match part {
            Part::Image(image) => Some(image),
            Part::Text(_) => None,
        })
    }

    /// Refuses a message that cannot be continued, and a choice of tool that cannot be met.
    pub(crate) fn check(&self) -> Result<()> {
        let (history, partial) = self.history_and_partial();
        if history.iter().any(|message| message.is_partial)
            || partial.is_some_and(|last| last.role != Role::Assistant || !last.calls.is_empty())
        {
            return Err(Error::request(
                "a partial message cannot be continued here; it must be the last, the \
                 assistant's, and without tool calls",
            ));
        }
        match &self.tool_choice {
            ToolChoice::Required if self.functions().next().is_none() => {
                Err(Error::request("tool_choice is \"required\" but there are no tools; add some"))
            }
            ToolChoice::Function(name) if self.functions().all(|known| known.name != **name) => {
                Err(Error::request(format!(
                    "tool_choice names the function {}, which is not in tools; declare it there",
                    excerpt(name)
                )))
            }
            _ => Ok(()),
        }
    }

    /// Sets the effort. Models that cannot think ignore it.
    #[must_use]
    pub fn reasoning_effort(self, effort: ReasoningEffort) -> Self {
        Self { effort: Some(effort), must_think: false, ..self }
    }

    /// Takes what a request's fields say about thinking.
    #[doc(hidden)]
    #[must_use]
    pub fn thinking(self, thinking: Thinking) -> Self {
        let effort = thinking.effort();
        Self { effort, must_think: effort.is_none() && thinking.is_on(), ..self }
    }

    /// Sets the effort unless the request has chosen its own. A request that only turns the thinking
    /// on gets this effort too, or the model's own if this is none.
    #[must_use]
    pub fn default_reasoning_effort(self, effort: ReasoningEffort) -> Self {
        let effort = match effort {
            ReasoningEffort::None if self.must_think => ReasoningEffort::default(),
            usual => self.effort.unwrap_or(usual),
        };
        self.reasoning_effort(effort)
    }

    /// The request's own functions, then those that its messages add.
    pub(crate) fn functions(&self) -> impl Iterator<Item = Function<'_>> {
        let lists = self.tools.iter().chain(self.messages.iter().flat_map(|m| &m.tools));
        lists.flat_map(|list| list.json().items()).filter_map(Function::of)
    }
}
