//! OpenAI's chat completions and text completions.

mod encoder;
mod sampling;
mod unsupported;

use deltafin_engine::{MAX_CHOICES, MAX_TOP_LOGPROBS};
use deltafin_model::text::ChatRequest;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use self::encoder::OpenAiEncoder;
use super::Protocol;
use super::fields::Fields;
use crate::core::Core;
use crate::core::error::ApiError;
use crate::core::request::{CompletionRequest, Prompt};

/// Each message takes a few hundred bytes to render, however short it is.
const MAX_MESSAGES: usize = 65_536;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Route {
    Chat,
    Text,
}

impl Route {
    /// The field that holds the prompt.
    pub(crate) fn input(self) -> &'static str {
        match self {
            Self::Chat => "messages",
            Self::Text => "prompt",
        }
    }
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

    fn parse(self, body: &str) -> Result<(CompletionRequest, Shape), ApiError> {
        let fields = Fields::parse(body)?;
        unsupported::check(self, &fields)?;
        let shape = Shape {
            route: self,
            choices: fields.count("n", 1..=MAX_CHOICES)?.unwrap_or(1),
            stream: fields.flag("stream")?,
            usage: fields.object("stream_options")?.flag("include_usage")?,
            logprobs: logprobs(self, &fields)?,
        };
        let (sampling, prediction) = (sampling::read(&fields)?, prediction(&fields)?);
        let prompt = match self {
            Self::Chat => conversation(&fields, body)?,
            Self::Text => prompt(&fields)?,
        };
        let request = CompletionRequest {
            prompt,
            prompt_field: self.input(),
            identity: sampling.is_deterministic.then(|| identity(self, &fields)),
            sampling,
            choices: shape.choices,
            logprobs: shape.logprobs,
            prediction,
        };
        Ok((request, shape))
    }

    fn encoder(self, core: &Core, shape: Shape) -> OpenAiEncoder {
        OpenAiEncoder::new(core, shape)
    }

    fn error(error: &ApiError) -> Value {
        let ApiError { status, code, param, message } = error;
        let kind = match status.as_u16() {
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        json!({ "error": { "message": message, "type": kind, "param": param, "code": code } })
    }
}

/// Every field counts unless it is known not to, so a new one cannot be forgotten here.
fn identity(route: Route, fields: &Fields) -> [u8; 32] {
    /// These cannot change an answer. `prompt` counts through its ids.
    const INERT: [&str; 7] =
        ["model", "stream", "stream_options", "user", "metadata", "store", "prompt"];
    let mut hash = Sha256::new_with_prefix(route.input());
    for (name, source) in fields.iter().filter(|(name, _)| !INERT.contains(name)) {
        for text in [name, source] {
            hash.update(text.len().to_le_bytes());
            hash.update(text);
        }
    }
    hash.finalize().into()
}

fn conversation(fields: &Fields, body: &str) -> Result<Prompt, ApiError> {
    let wanted = format!("an array of 1 to {MAX_MESSAGES} messages");
    let messages: Option<Vec<IgnoredAny>> = fields.get("messages", &wanted)?;
    if !messages.is_some_and(|messages| (1..=MAX_MESSAGES).contains(&messages.len())) {
        return Err(fields.expected("messages", &wanted));
    }
    Ok(Prompt::Chat(ChatRequest::from_json(body)?))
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
