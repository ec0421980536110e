//! A response, and the events that stream one.

use std::sync::Arc;

use deltafin_model::text::FinishReason;
use serde_json::{Value, json};

use super::Shape;
use super::items::{Inner, InputStream, OutputItem};
use super::store::{Item, Store, Stored};
use crate::core::completion::{Delta, Usage};
use crate::core::error::ApiError;
use crate::core::{Core, now};
use crate::protocol::blocks::{Blocks, Change};
use crate::protocol::{Encoder, fresh_id, merge, named_event};

pub(crate) struct ResponsesEncoder {
    shape: Shape,
    store: Arc<Store>,
    id: String,
    /// The response before it has any output.
    head: Value,
    blocks: Blocks,
    /// Follows the open block.
    input: InputStream,
    /// Whether the answer has met its token limit.
    is_cut: bool,
    events_sent: u64,
}

impl ResponsesEncoder {
    pub(super) fn new(core: &Core, shape: Shape, store: Arc<Store>) -> Self {
        let id = fresh_id("resp_");
        let head = json!({
            "id": id,
            "object": "response",
            "created_at": now(),
            "model": core.model_id,
            "status": "in_progress",
            "error": null,
            "incomplete_details": null,
            "output": [],
            "usage": null,
        });
        let (blocks, input) = (Blocks::default(), InputStream::default());
        Self { shape, store, id, head, blocks, input, is_cut: false, events_sent: 0 }
    }

    /// The response's text, with `changes` to its head.
    fn response(&self, changes: Value) -> String {
        let mut response = self.head.clone();
        merge(&mut response, changes);
        let mut text = response.to_string();
        text.insert_str(text.len() - 1, &self.shape.echo);
        text
    }

    /// The finished response. It is stored first, since the client may name it at once.
    fn finished(&mut self, usage: Usage) -> String {
        let output = self.output();
        if self.shape.is_stored {
            let mut history = self.shape.history.take();
            for item in &output {
                let (id, text) = (item["id"].as_str().unwrap_or_default(), item.to_string());
                let text = Item::from(text);
                self.store.insert(id.to_owned(), Stored::Item(text.clone()));
                if let Some(history) = &mut history {
                    history.push(text);
                }
            }
            if let Some(history) = history {
                self.store.insert(self.id.clone(), Stored::Response(history.into()));
            }
        }
        let details = self.is_cut.then(|| json!({ "reason": "max_output_tokens" }));
        self.response(json!({
            "status": self.status(),
            "incomplete_details": details,
            "output": output,
            "usage": usage_json(usage),
        }))
    }

    fn status(&self) -> &'static str {
        if self.is_cut { "incomplete" } else { "completed" }
    }

    fn output(&self) -> Vec<Value> {
        (0..self.blocks.all.len()).map(|index| self.whole_item(index)).collect()
    }

    fn whole_item(&self, index: usize) -> Value {
        let is_last = index + 1 == self.blocks.all.len();
        OutputItem::new(&self.blocks.all[index], &self.shape.callees).whole(self.is_cut && is_last)
    }

    fn events(&mut self, changes: impl IntoIterator<Item = Change>) -> String {
        let mut text = String::new();
        for change in changes {
            for (name, members) in self.describe(change) {
                let (kind, mut data) = self.event_head(name);
                merge(&mut data, members);
                text += &named_event(&kind, data);
            }
        }
        text
    }

    fn describe(&mut self, change: Change) -> Vec<Inner> {
        let (Change::Start(index) | Change::Delta(index, _) | Change::Stop(index)) = change;
        let item = OutputItem::new(&self.blocks.all[index], &self.shape.callees);
        let within = |(name, mut members): Inner| {
            merge(&mut members, json!({ "item_id": item.id(), "output_index": index }));
            (name, members)
        };
        match change {
            Change::Start(_) => {
                self.input = InputStream::default();
                let added = json!({ "output_index": index, "item": item.begun() });
                [("output_item.added", added)]
                    .into_iter()
                    .chain(item.opening().map(within))
                    .collect()
            }
            Change::Delta(_, text) => vec![within(item.delta(&text, &mut self.input))],
            Change::Stop(_) => {
                let done = json!({ "output_index": index, "item": self.whole_item(index) });
                let inner = item.closing(&self.input).into_iter().map(within);
                inner.chain([("output_item.done", done)]).collect()
            }
        }
    }

    /// The next event's type, and the members that every event has.
    fn event_head(&mut self, name: &str) -> (String, Value) {
        let kind = format!("response.{name}");
        let head = json!({ "type": kind, "sequence_number": self.events_sent });
        self.events_sent += 1;
        (kind, head)
    }

    fn response_event(&mut self, name: &str, response: &str) -> String {
        let (kind, head) = self.event_head(name);
        let mut data = head.to_string();
        data.insert_str(data.len() - 1, &format!(",\"response\":{response}"));
        named_event(&kind, data)
    }

    fn take_in(&mut self, delta: Delta) -> Vec<Change> {
        self.is_cut = delta.finish.is_some_and(|finish| finish.reason == FinishReason::Length);
        self.blocks.push(delta.text)
    }
}

impl Encoder for ResponsesEncoder {
    fn is_stream(&self) -> bool {
        self.shape.stream
    }

    fn kept_bytes(&self) -> usize {
        self.shape.bytes()
    }

    fn opening(&mut self) -> String {
        let response = self.response(json!({}));
        self.response_event("created", &response) + &self.response_event("in_progress", &response)
    }

    fn streamed(&mut self, delta: Delta) -> String {
        let changes = self.take_in(delta);
        self.events(changes)
    }

    fn filler(&mut self) -> String {
        match self.blocks.append(String::new()) {
            Some(change) => self.events([change]),
            None => self.response_event("in_progress", &self.response(json!({}))),
        }
    }

    fn closing(&mut self, end: Result<Usage, ApiError>) -> String {
        match end {
            Ok(usage) => {
                let response = self.finished(usage);
                self.events(self.blocks.stop()) + &self.response_event(self.status(), &response)
            }
            // The open item is never done, so no client runs half a call.
            Err(error) => {
                let error = json!({ "code": "server_error", "message": error.message });
                let response = self.response(json!({ "status": "failed", "error": error }));
                self.response_event("failed", &response)
            }
        }
    }

    fn add(&mut self, delta: Delta) {
        self.take_in(delta);
    }

    fn whole(&mut self, usage: Usage) -> String {
        self.finished(usage)
    }
}

fn usage_json(usage: Usage) -> Value {
    json!({
        "input_tokens": usage.prompt,
        "input_tokens_details": { "cached_tokens": usage.cached, "cache_write_tokens": 0 },
        "output_tokens": usage.completion,
        "output_tokens_details": { "reasoning_tokens": usage.reasoning },
        "total_tokens": usage.prompt + usage.completion,
    })
}
