//! A block of an answer as an output item, and the events within such an item.

use deltafin_model::text::json::Json;
use serde_json::{Value, json};

use super::tools::{Callee, Callees, INPUT};
use crate::protocol::blocks::{Block, Kind};

/// The thinking is in the summary. Some clients send back only reasoning that also has this.
const ENCRYPTED_CONTENT: &str = "deltafin";

/// An event's name after `response.`, and its own members.
pub(super) type Inner = (&'static str, Value);

pub(super) struct OutputItem<'a> {
    block: &'a Block,
    /// Meaningless unless the block is a call.
    callee: Callee,
}

impl<'a> OutputItem<'a> {
    pub(super) fn new(block: &'a Block, callees: &Callees) -> Self {
        let callee = match &block.kind {
            // A model can call a tool that it was never offered.
            Kind::Call(name) => (callees.get(name).cloned())
                .unwrap_or_else(|| Callee { name: name.clone(), ..Callee::default() }),
            _ => Callee::default(),
        };
        Self { block, callee }
    }

    pub(super) fn id(&self) -> String {
        let prefix = match self.block.kind {
            Kind::Thinking => "rs",
            Kind::Text => "msg",
            Kind::Call(_) if self.callee.is_custom => "ctc",
            Kind::Call(_) => "fc",
        };
        format!("{prefix}_{}", self.block.id)
    }

    /// The item before it has any text.
    pub(super) fn begun(&self) -> Value {
        self.json(None, "in_progress")
    }

    /// `is_cut` says whether the answer broke off in it.
    pub(super) fn whole(&self, is_cut: bool) -> Value {
        let is_incomplete = match self.block.kind {
            Kind::Call(_) => self.block.is_dropped,
            _ => is_cut,
        };
        self.json(Some(&self.text()), if is_incomplete { "incomplete" } else { "completed" })
    }

    pub(super) fn opening(&self) -> Option<Inner> {
        match self.block.kind {
            Kind::Thinking => Some((
                "reasoning_summary_part.added",
                json!({ "summary_index": 0, "part": self.part("") }),
            )),
            Kind::Text => {
                Some(("content_part.added", json!({ "content_index": 0, "part": self.part("") })))
            }
            Kind::Call(_) => None,
        }
    }

    /// The block's text has grown by `text`. `input` has followed it so far.
    pub(super) fn delta(&self, text: &str, input: &mut InputStream) -> Inner {
        match self.block.kind {
            Kind::Thinking => {
                ("reasoning_summary_text.delta", json!({ "summary_index": 0, "delta": text }))
            }
            Kind::Text => {
                ("output_text.delta", json!({ "content_index": 0, "delta": text, "logprobs": [] }))
            }
            Kind::Call(_) if self.callee.is_custom => {
                ("custom_tool_call_input.delta", json!({ "delta": input.push(text) }))
            }
            Kind::Call(_) => ("function_call_arguments.delta", json!({ "delta": text })),
        }
    }

    pub(super) fn closing(&self, input: &InputStream) -> Vec<Inner> {
        let text = self.text();
        match self.block.kind {
            Kind::Thinking => vec![
                ("reasoning_summary_text.done", json!({ "summary_index": 0, "text": text })),
                (
                    "reasoning_summary_part.done",
                    json!({ "summary_index": 0, "part": self.part(&text) }),
                ),
            ],
            Kind::Text => vec![
                ("output_text.done", json!({ "content_index": 0, "text": text, "logprobs": [] })),
                ("content_part.done", json!({ "content_index": 0, "part": self.part(&text) })),
            ],
            Kind::Call(_) if self.callee.is_custom => {
                let rest = text.strip_prefix(&input.sent).unwrap_or_default();
                vec![
                    ("custom_tool_call_input.delta", json!({ "delta": rest })),
                    ("custom_tool_call_input.done", json!({ "input": text })),
                ]
            }
            Kind::Call(_) => vec![(
                "function_call_arguments.done",
                json!({ "name": self.callee.name, "arguments": text }),
            )],
        }
    }

    /// For a custom tool that is its one argument. Half a command looks like a whole one, so a call
    /// that was dropped has none. Other arguments are passed on, for the tool to complain about.
    fn text(&self) -> String {
        let text = &self.block.text;
        match (self.callee.is_custom, self.block.is_dropped) {
            (false, _) => text.clone(),
            (true, true) => String::new(),
            (true, false) => {
                let input = Json::parse(text).ok().and_then(|json| json.get(INPUT)?.text());
                input.map_or_else(|| text.clone(), Into::into)
            }
        }
    }

    fn part(&self, text: &str) -> Value {
        match self.block.kind {
            Kind::Thinking => json!({ "type": "summary_text", "text": text }),
            _ => json!({ "type": "output_text", "text": text, "annotations": [], "logprobs": [] }),
        }
    }

    fn json(&self, text: Option<&str>, status: &str) -> Value {
        let parts = || Value::from_iter(text.map(|text| self.part(text)));
        let mut item = match self.block.kind {
            Kind::Thinking => json!({
                "type": "reasoning", "summary": parts(), "encrypted_content": ENCRYPTED_CONTENT,
            }),
            Kind::Text => json!({ "type": "message", "role": "assistant", "content": parts() }),
            Kind::Call(_) => {
                let Callee { namespace, name, is_custom } = &self.callee;
                let (kind, member) = match is_custom {
                    true => ("custom_tool_call", "input"),
                    false => ("function_call", "arguments"),
                };
                let call_id = format!("call_{}", self.block.id);
                let mut call = json!({ "type": kind, "call_id": call_id, "name": name });
                call[member] = text.unwrap_or_default().into();
                if let Some(namespace) = namespace {
                    call["namespace"] = namespace.as_str().into();
                }
                call
            }
        };
        (item["id"], item["status"]) = (self.id().into(), status.into());
        item
    }
}

/// Takes a custom tool's input out of its call's arguments as they arrive. It follows them only in
/// their usual spelling. What it misses is sent when the call is whole.
#[derive(Default)]
pub(super) struct InputStream {
    /// The arguments that have not been decoded.
    pending: String,
    has_begun: bool,
    sent: String,
}

impl InputStream {
    fn push(&mut self, arguments: &str) -> String {
        self.pending += arguments;
        if !self.has_begun {
            let Some(rest) = self.pending.strip_prefix(&format!("{{\"{INPUT}\":\"")) else {
                return String::new();
            };
            (self.pending, self.has_begun) = (rest.to_owned(), true);
        }
        // This fails inside an escape, and from the string's end on.
        let Ok(text) = serde_json::from_str::<String>(&format!("\"{}\"", self.pending)) else {
            return String::new();
        };
        self.pending.clear();
        self.sent += &text;
        text
    }
}
