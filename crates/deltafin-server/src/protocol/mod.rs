//! The protocols. Each one parses a body, encodes an answer and spells an error, and does nothing else.

mod blocks;
mod conversation;
mod fields;
pub(crate) mod messages;
pub(crate) mod openai;
pub(crate) mod responses;
pub(crate) mod sampling;
mod scan;
mod unsupported;

use std::borrow::Cow;
use std::fmt::Display;

use deltafin_model::text::internal::{Field, replace_unpaired};
use deltafin_model::text::{ChatRequest, ReasoningEffort};
use serde_json::Value;
use sha2::{Digest, Sha256};

use self::fields::Fields;
use crate::Options;
use crate::core::Core;
use crate::core::completion::{Delta, Usage};
use crate::core::error::ApiError;
use crate::core::prepare::Prepared;
use crate::core::request::{CompletionRequest, Prompt, Sampling};

/// Each message takes a few hundred bytes to render, however short it is.
const MAX_MESSAGES: usize = 65_536;

/// One route that completes a prompt.
pub(crate) trait Protocol: Clone + Send + Sync + 'static {
    /// What the request has said about the form of its reply.
    type Reply: Send + 'static;
    type Encoder: Encoder;

    /// The route's name in the log.
    fn path(&self) -> &'static str;

    fn parse(
        &self,
        body: &str,
        options: &Options,
    ) -> Result<(CompletionRequest, Self::Reply), ApiError>;

    fn encoder(&self, core: &Core, reply: Self::Reply, prepared: &Prepared) -> Self::Encoder;

    /// The body of a response that is an error.
    fn error(error: &ApiError) -> Value;
}

/// Writes one reply. The text of a stream is server-sent events.
pub(crate) trait Encoder: Send + 'static {
    fn is_stream(&self) -> bool;

    /// How much of the request it keeps until the reply ends.
    fn kept_bytes(&self) -> usize {
        0
    }

    /// What a stream begins with.
    fn opening(&mut self) -> String;

    /// What a stream says of `delta`.
    fn streamed(&mut self, delta: Delta) -> String;

    /// An event that adds nothing to the answer. Clients time the silence between events, and to
    /// them a comment is none.
    fn filler(&mut self) -> String;

    /// What a stream ends with.
    fn closing(&mut self, end: Result<Usage, ApiError>) -> String;

    /// Takes in `delta`, for a reply that is not streamed.
    fn add(&mut self, delta: Delta);

    /// That reply's JSON.
    fn whole(&mut self, usage: Usage) -> String;
}

/// A body's text, if its JSON is within the limits on nesting and on values.
pub(crate) fn decode(body: &[u8]) -> Result<Cow<'_, str>, ApiError> {
    let text = deltafin_sys::text::decode(body)
        .map_err(|error| ApiError::invalid(format!("the body {error}")))?;
    scan::check_shape(&text)?;
    Ok(replace_unpaired(text))
}

/// Splits a model's name such as `deltafin-kimi-k3:low`.
pub(crate) fn split_effort(model: &str) -> Option<(&str, ReasoningEffort)> {
    let (name, effort) = model.rsplit_once(':')?;
    Some((name, effort.parse().ok()?))
}

/// Sets the effort in the model's name. A name is all that many clients let their user set, so it outranks
/// the level that they send. Only turning the thinking off outranks the name.
fn with_named_effort(chat: ChatRequest, fields: &Fields) -> ChatRequest {
    let model = fields.json("model").and_then(|model| model.text());
    match model.as_deref().and_then(split_effort) {
        Some((_, effort)) if chat.thinks() => chat.reasoning_effort(effort),
        _ => chat,
    }
}

/// The field `messages`, if their number is within the limits.
fn messages_of<'a>(fields: &Fields<'a>) -> Result<Field<'a>, ApiError> {
    let fits = |field: &Field| (1..=MAX_MESSAGES).contains(&field.value.items().count());
    let wanted = || format!("an array of 1 to {MAX_MESSAGES} messages");
    fields.field("messages").filter(fits).ok_or_else(|| fields.expected("messages", &wanted()))
}

/// A request for one answer, without log-probabilities.
fn plain_request(
    fields: &Fields,
    prompt: Prompt,
    prompt_field: &'static str,
    sampling: Sampling,
) -> CompletionRequest {
    CompletionRequest {
        identity: sampling.is_deterministic.then(|| identity(fields)),
        prompt,
        prompt_field,
        sampling,
        choices: 1,
        logprobs: None,
        prediction: None,
    }
}

/// Every field counts unless it is known not to, so a new one cannot be forgotten here.
fn identity(fields: &Fields) -> [u8; 32] {
    /// These cannot change an answer. `prompt` and `model` count through the ids.
    const INERT: [&str; 7] =
        ["model", "stream", "stream_options", "user", "metadata", "store", "prompt"];
    let mut hash = Sha256::new();
    for (name, source) in fields.iter().filter(|(name, _)| !INERT.contains(name)) {
        for text in [name, source] {
            hash.update(text.len().to_le_bytes());
            hash.update(text);
        }
    }
    hash.finalize().into()
}

fn fresh_id(prefix: &str) -> String {
    format!("{prefix}{:016x}", deltafin_sys::random_u64())
}

fn named_event(name: &str, data: impl Display) -> String {
    format!("event: {name}\ndata: {data}\n\n")
}

/// Sets the members of the object `more` in the object `base`.
fn merge(base: &mut Value, more: Value) {
    if let (Value::Object(base), Value::Object(more)) = (base, more) {
        base.extend(more);
    }
}
