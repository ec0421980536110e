//! Turns the ids of a generated chat turn into reasoning, content and tool calls as they arrive.

use crate::{Tokenizer, k3, template};

/// A piece of a reply. Text is never empty, and never ends inside a character.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// More of the model's thinking.
    Reasoning(String),
    /// More of the answer.
    Content(String),
    /// A call of the tool with this name begins. Its arguments follow, and then either
    /// [`ToolCall`](Self::ToolCall) or [`CallDropped`](Self::CallDropped), with nothing else between.
    CallStart(String),
    /// More of that call's arguments. The pieces add up to [`ToolCall::arguments`].
    CallArguments(String),
    /// The whole call. Who has no use for the pieces needs only this.
    ToolCall(ToolCall),
    /// The call was cut short or is malformed, and must not be run. Its pieces are no JSON object.
    CallDropped,
}

/// The model's request to run a tool.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// A fresh opaque id for the result to quote. The model never sees it.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// A JSON object, unless the model wrote a raw block of something else.
    pub arguments: String,
}

impl ToolCall {
    pub(crate) fn new(name: String, arguments: String) -> Self {
        Self { id: format!("call_{:016x}", deltafin_sys::random_u64()), name, arguments }
    }
}

/// Why a reply ended, in OpenAI's terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FinishReason {
    /// The model ended its turn.
    Stop,
    /// The model ended its turn and awaits the results of its calls.
    ToolCalls,
    /// The output ended before the model ended its turn.
    Length,
}

impl FinishReason {
    /// OpenAI's name for it.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::ToolCalls => "tool_calls",
            Self::Length => "length",
        }
    }
}

/// A whole turn: the sum of its [`Event`]s. It converts into the [`Message`](crate::Message) that
/// continues the conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reply {
    /// The thinking, untrimmed.
    pub reasoning: String,
    /// The answer, untrimmed.
    pub content: String,
    /// The calls that were well formed.
    pub tool_calls: Vec<ToolCall>,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// The stop string that ended it, if one did.
    pub stop_string: Option<String>,
}

#[derive(Debug)]
pub(crate) enum Grammar {
    K3(Box<k3::Turn>),
    Template(template::Turn),
}

/// The streaming output parser. Made by [`Tokenizer::parser`].
#[derive(Debug)]
pub struct Parser {
    tokenizer: Tokenizer,
    grammar: Grammar,
    stopped: bool,
    answering: bool,
    reply: Reply,
}

impl Parser {
    pub(crate) fn new(tokenizer: Tokenizer, grammar: Grammar) -> Self {
        let reply = Reply {
            reasoning: String::new(),
            content: String::new(),
            tool_calls: Vec::new(),
            finish_reason: FinishReason::Length,
            stop_string: None,
        };
        Self { tokenizer, grammar, stopped: false, answering: false, reply }
    }

    /// Takes the next generated id, a stop id included. Ids after the turn's end are ignored.
    pub fn push(&mut self, id: u32) -> Vec<Event> {
        let mut events = Vec::new();
        self.answering = false;
        if self.is_complete() {
            return events;
        }
        if self.tokenizer.stop_ids().contains(&id) {
            self.stopped = true;
            self.end(&mut events);
        } else {
            match (&mut self.grammar, self.tokenizer.vocabulary().ordinary(id)) {
                (Grammar::K3(turn), Some(bytes)) => {
                    turn.ordinary(bytes, &mut events);
                    self.answering = turn.is_answering();
                }
                (Grammar::K3(turn), None) => turn.control(id, &mut events),
                (Grammar::Template(turn), Some(bytes)) => {
                    turn.ordinary(bytes, &mut events);
                    self.answering = turn.is_answering();
                }
                (Grammar::Template(turn), None) => turn.control(id, &mut events),
            }
        }
        self.record(&events);
        events
    }

    /// Whether the next ordinary token would be reasoning. This is the moment at which
    /// [`Tokenizer::end_thinking_ids`] may be forced; it is false in the middle of a tag.
    pub fn is_thinking(&self) -> bool {
        !self.stopped && matches!(&self.grammar, Grammar::K3(turn) if turn.is_thinking())
    }

    /// Whether the last id was part of the answer, rather than of thinking, markup or a call.
    pub fn is_answering(&self) -> bool {
        self.answering
    }

    /// Whether K3 has opened its tool calls.
    #[doc(hidden)]
    pub fn has_begun_calls(&self) -> bool {
        matches!(&self.grammar, Grammar::K3(turn) if turn.has_begun_calls)
    }

    /// Whether the model has ended its turn.
    pub fn is_complete(&self) -> bool {
        self.stopped || matches!(&self.grammar, Grammar::K3(turn) if turn.is_complete())
    }

    /// Ends the output. Returns the events that were still held back, and the whole reply.
    pub fn finish(mut self) -> (Vec<Event>, Reply) {
        let mut events = Vec::new();
        if !self.is_complete() {
            self.end(&mut events);
            self.record(&events);
        } else if self.reply.tool_calls.is_empty() {
            self.reply.finish_reason = FinishReason::Stop;
        } else {
            self.reply.finish_reason = FinishReason::ToolCalls;
        }
        (events, self.reply)
    }

    fn end(&mut self, events: &mut Vec<Event>) {
        match &mut self.grammar {
            Grammar::K3(turn) => turn.end(self.stopped, events),
            Grammar::Template(turn) => turn.end(self.stopped, events),
        }
    }

    fn record(&mut self, events: &[Event]) {
        for event in events {
            match event {
                Event::Reasoning(text) => self.reply.reasoning.push_str(text),
                Event::Content(text) => self.reply.content.push_str(text),
                Event::ToolCall(call) => self.reply.tool_calls.push(call.clone()),
                Event::CallStart(_) | Event::CallArguments(_) | Event::CallDropped => {}
            }
        }
    }
}
