//! OpenAI's chat completions and text completions.

mod encoder;

use deltafin_engine::{MAX_CHOICES, MAX_TOP_LOGPROBS};
use deltafin_model::text::ChatRequest;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use self::encoder::OpenAiEncoder;
use super::fields::Fields;
use super::sampling::{self, Unset};
use super::{Protocol, messages_of, plain_request, unsupported, with_named_effort};
use crate::Options;
use crate::core::Core;
use crate::core::error::ApiError;
use crate::core::prepare::Prepared;
use crate::core::request::{CompletionRequest, Prompt};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Route {
    Chat,
    Text,
}

/// What a reply is to look like.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) route: Route,
    pub(crate) choices: usize,
    pub(crate) stream: bool,
    /// Whether a stream ends with the usage. A whole reply always has it.
    pub(crate) usage: bool,
    /// How many alternatives go with each token, if log-probabilities are wanted.
    pub(crate) logprobs: Option<usize>,
}

impl Protocol for Route {
    type Reply = Shape;
    type Encoder = OpenAiEncoder;

    fn path(&self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Text => "/v1/completions",
        }
    }

    fn parse(&self, body: &str, options: &Options) -> Result<(CompletionRequest, Shape), ApiError> {
        let fields = Fields::parse(body)?;
        let own = if *self == Self::Text { unsupported::IN_TEXT } else { &[] };
        unsupported::check(&fields, &[own, unsupported::OF_MESSAGES, unsupported::OF_RESPONSES])?;
        let shape = Shape {
            route: *self,
            choices: fields.count("n", 1..=MAX_CHOICES)?.unwrap_or(1),
            stream: fields.flag("stream")?,
            usage: fields.object("stream_options")?.flag("include_usage")?,
            logprobs: logprobs(*self, &fields)?,
        };
        let sampling = sampling::read(&fields, options, Unset::Greedy)?;
        let prediction = prediction(&fields)?;
        let plain = match self {
            Self::Chat => {
                plain_request(&fields, conversation(&fields, body)?, "messages", sampling)
            }
            Self::Text => plain_request(&fields, prompt(&fields)?, "prompt", sampling),
        };
        let Shape { choices, logprobs, .. } = shape;
        Ok((CompletionRequest { choices, logprobs, prediction, ..plain }, shape))
    }

    fn encoder(&self, core: &Core, shape: Shape, _: &Prepared) -> OpenAiEncoder {
        OpenAiEncoder::new(core, shape)
    }

    fn error(error: &ApiError) -> Value {
        let ApiError { status, code, param, message, .. } = error;
        let kind = match status.as_u16() {
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        json!({ "error": { "message": message, "type": kind, "param": param, "code": code } })
    }
}

fn conversation(fields: &Fields, body: &str) -> Result<Prompt, ApiError> {
    messages_of(fields)?;
    Ok(Prompt::Chat(with_named_effort(ChatRequest::from_json(body)?, fields)))
}

/// Text or ids, either of which may be wrapped in a batch of one.
fn prompt(fields: &Fields) -> Result<Prompt, ApiError> {
    let read = |source: &str| match source.starts_with('"') {
        true => serde_json::from_str(source).ok().map(Prompt::Text),
        false => serde_json::from_str(source).ok().map(Prompt::Ids),
    };
    let source = fields.source("prompt").unwrap_or_default();
    let input = read(source).or_else(|| {
        let [only]: [&RawValue; 1] = serde_json::from_str(source).ok()?;
        read(only.get())
    });
    input.ok_or_else(|| fields.expected("prompt", "one string, or one array of token ids"))
}

fn logprobs(route: Route, fields: &Fields) -> Result<Option<usize>, ApiError> {
    if route == Route::Text {
        return fields.count("logprobs", 0..=MAX_TOP_LOGPROBS);
    }
    let top = fields.count("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
    match fields.flag("logprobs")? {
        true => Ok(Some(top)),
        false if top == 0 => Ok(None),
        false => Err(fields.refuse("top_logprobs", "needs logprobs; set logprobs to true")),
    }
}

fn prediction(fields: &Fields) -> Result<Option<String>, ApiError> {
    #[derive(Deserialize)]
    struct Part {
        text: String,
    }
    let Some(_) = fields.source("prediction") else { return Ok(None) };
    let (prediction, wanted) = (fields.object("prediction")?, "a string or an array of text parts");
    match prediction.source("content") {
        None => Err(prediction.expected("content", wanted)),
        Some(source) if source.starts_with('"') => prediction.get("content", wanted),
        Some(_) => {
            let parts: Option<Vec<Part>> = prediction.get("content", wanted)?;
            Ok(parts.map(|parts| parts.into_iter().map(|part| part.text).collect()))
        }
    }
}
