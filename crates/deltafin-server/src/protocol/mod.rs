//! The protocols. Each one parses a body, encodes an answer and spells an error, and does nothing else.

mod fields;
pub(crate) mod openai;
mod scan;

use std::borrow::Cow;

use serde_json::Value;

use crate::core::Core;
use crate::core::completion::{Delta, Usage};
use crate::core::error::ApiError;
use crate::core::request::CompletionRequest;

/// One route that completes a prompt.
pub(crate) trait Protocol: Copy + Send + Sync + 'static {
    /// What the request has said about the form of its reply.
    type Reply: Send + 'static;
    type Encoder: Encoder;

    fn parse(self, body: &str) -> Result<(CompletionRequest, Self::Reply), ApiError>;

    fn encoder(self, core: &Core, reply: Self::Reply) -> Self::Encoder;

    /// The body of a response that is an error.
    fn error(error: &ApiError) -> Value;
}

/// Writes one reply. The text of a stream is server-sent events.
pub(crate) trait Encoder: Send + 'static {
    fn is_stream(&self) -> bool;

    /// What a stream begins with.
    fn opening(&mut self) -> String;

    /// What a stream says of `delta`.
    fn streamed(&mut self, delta: Delta) -> String;

    /// What a stream ends with.
    fn closing(&mut self, end: Result<Usage, ApiError>) -> String;

    /// Takes in `delta`, for a reply that is not streamed.
    fn add(&mut self, delta: Delta);

    /// That reply.
    fn whole(&mut self, usage: Usage) -> Value;
}

/// A body's text, if its JSON is within the limits on nesting and on values.
pub(crate) fn decode(body: &[u8]) -> Result<Cow<'_, str>, ApiError> {
    let text = deltafin_sys::text::decode(body)
        .map_err(|error| ApiError::invalid(format!("the body {error}")))?;
    scan::check_shape(&text)?;
    Ok(text)
}
