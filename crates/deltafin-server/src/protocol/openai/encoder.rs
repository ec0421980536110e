//! The JSON of OpenAI's replies. A whole reply is the sum of the deltas that a stream would send.

use deltafin_engine::Token;
use deltafin_model::text::{Event, FinishReason, Tokenizer};
use serde_json::{Map, Value, json};

use super::{Route, Shape};
use crate::core::completion::{Delta, Usage};
use crate::core::error::ApiError;
use crate::core::{Core, now};
use crate::protocol::{Encoder, Protocol, fresh_id};

/// What OpenAI reports for a token that has no chance. JSON cannot hold minus infinity.
const IMPOSSIBLE: f32 = -9999.0;

const DONE: &str = "data: [DONE]\n\n";

pub(crate) struct OpenAiEncoder {
    shape: Shape,
    tokenizer: Tokenizer,
    /// The members that every chunk starts with.
    head: Value,
    choices: Vec<Choice>,
}

#[derive(Default)]
struct Choice {
    unsent: Part,
    calls_begun: usize,
    has_finished: bool,
    /// The characters of the scored tokens that have been sent.
    offset: usize,
}

#[derive(Default)]
struct Part {
    reasoning: String,
    content: String,
    /// What is new of each call.
    calls: Vec<Value>,
    scored: Vec<Token>,
    finish: Option<FinishReason>,
}

impl OpenAiEncoder {
    pub(crate) fn new(server: &Core, shape: Shape) -> Self {
        let (prefix, object) = match (shape.route, shape.stream) {
            (Route::Chat, true) => ("chatcmpl-", "chat.completion.chunk"),
            (Route::Chat, false) => ("chatcmpl-", "chat.completion"),
            (Route::Text, _) => ("cmpl-", "text_completion"),
        };
        Self {
            shape,
            tokenizer: server.tokenizer.clone(),
            head: json!({
                "id": fresh_id(prefix),
                "object": object,
                "created": now(),
                "model": server.model_id,
            }),
            choices: (0..shape.choices).map(|_| Choice::default()).collect(),
        }
    }

    /// The chunks that open a chat's stream.
    fn role_chunks(&self) -> Vec<Value> {
        let role = |index| {
            let delta = json!({ "role": "assistant", "content": "" });
            let choice =
                json!({ "index": index, "delta": delta, "logprobs": null, "finish_reason": null });
            self.envelope(vec![choice], None)
        };
        match self.shape.route {
            Route::Chat => (0..self.choices.len()).map(role).collect(),
            Route::Text => Vec::new(),
        }
    }

    /// Some clients stop reading a chunk at its finish reason, so that gets a chunk of its own.
    fn chunks(&mut self, delta: Delta) -> Vec<Value> {
        let (index, finish) = (delta.choice, delta.finish.as_ref().map(|finish| finish.reason));
        let mut choices = Vec::new();
        if !delta.text.is_empty() || delta.scored.is_some() {
            self.add(Delta { finish: None, ..delta });
            choices.push(self.take(index));
        }
        if finish.is_some() {
            self.choices[index].has_finished = true;
            self.choices[index].unsent.finish = finish;
            choices.push(self.take(index));
        }
        choices.into_iter().map(|choice| self.envelope(vec![choice], None)).collect()
    }

    fn envelope(&self, choices: Vec<Value>, usage: Option<Usage>) -> Value {
        let mut reply = self.head.clone();
        reply["choices"] = choices.into();
        if usage.is_some() || self.shape.usage {
            reply["usage"] = usage.map(usage_json).into();
        }
        reply
    }

    /// What has not been sent of a choice.
    fn take(&mut self, index: usize) -> Value {
        let part = std::mem::take(&mut self.choices[index].unsent);
        let finish = part.finish.map(FinishReason::as_str);
        let is_scored = self.shape.logprobs.is_some();
        let (name, body, logprobs) = match self.shape.route {
            Route::Chat => {
                let logprobs = is_scored.then(|| self.chat_logprobs(&part.scored));
                let name = if self.shape.stream { "delta" } else { "message" };
                (name, self.message(part), logprobs)
            }
            Route::Text => {
                let logprobs = is_scored.then(|| self.text_logprobs(index, &part.scored));
                ("text", part.content.into(), logprobs)
            }
        };
        // `json!` would copy them, and log-probabilities can be large.
        let mut choice =
            json!({ "index": index, name: null, "logprobs": null, "finish_reason": finish });
        (choice[name], choice["logprobs"]) = (body, logprobs.into());
        choice
    }

    fn message(&self, part: Part) -> Value {
        let Part { reasoning, content, calls, .. } = part;
        let mut message = match self.shape.stream {
            true => json!({}),
            false => {
                let content = calls.is_empty().then_some("");
                json!({ "role": "assistant", "content": content, "refusal": null })
            }
        };
        for (name, text) in [("reasoning_content", reasoning), ("content", content)] {
            if !text.is_empty() {
                message[name] = text.into();
            }
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        message
    }

    fn chat_logprobs(&self, tokens: &[Token]) -> Value {
        let entry = |&(id, logprob): &(u32, f32)| {
            let bytes = self.tokenizer.token_bytes(id).unwrap_or_default();
            let token = String::from_utf8_lossy(bytes);
            json!({ "token": token, "logprob": finite(logprob), "bytes": bytes })
        };
        let scored = |token: &Token| {
            let mut scored = entry(&(token.id, token.logprob.unwrap_or(IMPOSSIBLE)));
            scored["top_logprobs"] = token.top.iter().map(entry).collect();
            scored
        };
        Value::from_iter([
            ("content", tokens.iter().map(scored).collect()),
            ("refusal", Value::Null),
        ])
    }

    fn text_logprobs(&mut self, index: usize, tokens: &[Token]) -> Value {
        // Spellings are keys here, so parts of characters must not all become U+FFFD.
        let spell = |id| {
            let bytes = self.tokenizer.token_bytes(id).unwrap_or_default();
            let escaped = |_| format!("bytes:{}", bytes.escape_ascii());
            str::from_utf8(bytes).map_or_else(escaped, str::to_owned)
        };
        let offset = &mut self.choices[index].offset;
        let start = |token: &Token| {
            let bytes = self.tokenizer.token_bytes(token.id).unwrap_or_default();
            let characters = bytes.iter().filter(|&&byte| byte & 0xc0 != 0x80).count();
            std::mem::replace(offset, *offset + characters)
        };
        let top = |token: &Token| {
            Map::from_iter(token.top.iter().map(|&(id, logprob)| (spell(id), finite(logprob))))
        };
        let logprob = |token: &Token| finite(token.logprob.unwrap_or(IMPOSSIBLE));
        json!({
            "tokens": Value::from_iter(tokens.iter().map(|token| spell(token.id))),
            "token_logprobs": Value::from_iter(tokens.iter().map(logprob)),
            "top_logprobs": Value::from_iter(tokens.iter().map(top)),
            "text_offset": Value::from_iter(tokens.iter().map(start)),
        })
    }
}

impl Encoder for OpenAiEncoder {
    fn is_stream(&self) -> bool {
        self.shape.stream
    }

    fn opening(&mut self) -> String {
        events(self.role_chunks())
    }

    fn streamed(&mut self, delta: Delta) -> String {
        events(self.chunks(delta))
    }

    fn filler(&mut self) -> String {
        let index = self.choices.iter().position(|choice| !choice.has_finished);
        let empty = index.map(|index| self.take(index));
        events(empty.map(|choice| self.envelope(vec![choice], None)))
    }

    fn closing(&mut self, end: Result<Usage, ApiError>) -> String {
        match end {
            Ok(usage) if self.shape.usage => {
                events([self.envelope(Vec::new(), Some(usage))]) + DONE
            }
            Ok(_) => DONE.into(),
            Err(error) => events([Route::error(&error)]),
        }
    }

    fn add(&mut self, delta: Delta) {
        let Choice { unsent: part, calls_begun, .. } = &mut self.choices[delta.choice];
        for event in delta.text {
            match event {
                Event::Reasoning(text) => part.reasoning += &text,
                Event::Content(text) => part.content += &text,
                Event::CallStart(name) => {
                    // An answer from the response cache must not repeat the ids of its first telling.
                    let function = json!({ "name": name, "arguments": "" });
                    let mut call = json!({ "id": fresh_id("call_"), "type": "function", "function": function });
                    if self.shape.stream {
                        call["index"] = (*calls_begun).into();
                    }
                    part.calls.push(call);
                    *calls_begun += 1;
                }
                Event::CallArguments(text) => {
                    append_arguments(&mut part.calls, *calls_begun - 1, &text);
                }
                _ => {}
            }
        }
        part.scored.extend(delta.scored);
        part.finish = delta.finish.map(|finish| finish.reason);
    }

    fn whole(&mut self, usage: Usage) -> String {
        let choices = (0..self.choices.len()).map(|index| self.take(index)).collect();
        self.envelope(choices, Some(usage)).to_string()
    }
}

/// Adds to the latest call, which has this index. A chunk that lacks its start gets an entry for it.
fn append_arguments(calls: &mut Vec<Value>, index: usize, text: &str) {
    match calls.last_mut().map(|call| &mut call["function"]["arguments"]) {
        Some(Value::String(arguments)) => *arguments += text,
        _ => calls.push(json!({ "index": index, "function": { "arguments": text } })),
    }
}

fn events(chunks: impl IntoIterator<Item = Value>) -> String {
    chunks.into_iter().map(|chunk| format!("data: {chunk}\n\n")).collect()
}

fn finite(logprob: f32) -> Value {
    logprob.max(IMPOSSIBLE).into()
}

fn usage_json(usage: Usage) -> Value {
    let mut details = json!({ "reasoning_tokens": usage.reasoning });
    if let Some([accepted, rejected]) = usage.predicted {
        details["accepted_prediction_tokens"] = accepted.into();
        details["rejected_prediction_tokens"] = rejected.into();
    }
    json!({
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.completion,
        "total_tokens": usage.prompt + usage.completion,
        "prompt_tokens_details": { "cached_tokens": usage.cached },
        "completion_tokens_details": details,
    })
}
