//! Anthropic's Messages.

mod encoder;
mod read;

use deltafin_model::text::internal::Thinking;
use deltafin_model::text::{ChatRequest, ReasoningEffort};
use serde_json::{Value, json};

use self::encoder::MessagesEncoder;
use super::fields::Fields;
use super::sampling::{self, Unset};
use super::{Protocol, plain_request, unsupported, with_named_effort};
use crate::Options;
use crate::core::Core;
use crate::core::error::ApiError;
use crate::core::prepare::Prepared;
use crate::core::request::{CompletionRequest, Prompt};

#[derive(Clone, Copy)]
pub(crate) struct Messages;

pub(crate) struct Shape {
    stream: bool,
    forces_a_call: bool,
}

impl Protocol for Messages {
    type Reply = Shape;
    type Encoder = MessagesEncoder;

    fn path(&self) -> &'static str {
        "/v1/messages"
    }

    fn parse(&self, body: &str, options: &Options) -> Result<(CompletionRequest, Shape), ApiError> {
        let fields = Fields::parse(body)?;
        unsupported::check(
            &fields,
            &[unsupported::IN_BLOCKS, unsupported::IN_MESSAGES, unsupported::OF_RESPONSES],
        )?;
        let chat = with_thinking(read::request(&fields)?, &fields)?;
        let shape = Shape { stream: fields.flag("stream")?, forces_a_call: chat.forces_a_call() };
        let sampling = sampling::read(&fields, options, Unset::Sampled)?;
        Ok((plain_request(&fields, Prompt::Chat(chat), "messages", sampling), shape))
    }

    fn encoder(&self, core: &Core, shape: Shape, prepared: &Prepared) -> MessagesEncoder {
        MessagesEncoder::new(core, &shape, prepared)
    }

    fn error(error: &ApiError) -> Value {
        let kind = match error.status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 => "request_too_large",
            429 => "rate_limit_error",
            503 => "overloaded_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        };
        // Claude Code reads the counts from these words, and compacts by them.
        let message = match (error.overflow, error.message.split_once("; ")) {
            (Some([tokens, limit]), Some((_, remedy))) => {
                format!("prompt is too long: {tokens} tokens > {limit} maximum; {remedy}")
            }
            _ => error.message.clone(),
        };
        json!({ "type": "error", "error": { "type": kind, "message": message } })
    }
}

/// In this protocol, a request that does not ask for thinking gets none, whatever the model's name.
fn with_thinking(chat: ChatRequest, fields: &Fields) -> Result<ChatRequest, ApiError> {
    let thinking = Thinking::read(&fields.root())?;
    Ok(match thinking.is_on() {
        true => with_named_effort(chat.thinking(thinking), fields),
        false => chat.reasoning_effort(ReasoningEffort::None),
    })
}
