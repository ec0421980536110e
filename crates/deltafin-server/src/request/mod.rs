//! Reads the body of a completion request. Nothing here knows the model.

mod fields;
mod sampling;
mod scan;
mod unsupported;

use deltafin_engine::{MAX_CHOICES, MAX_TOP_LOGPROBS};
use deltafin_model::text::ChatRequest;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::value::RawValue;

pub(crate) use self::fields::Fields;
use self::sampling::Sampling;
use crate::refusal::Refusal;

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

pub(crate) enum Input {
    Chat(ChatRequest),
    Text(String),
    Ids(Vec<u32>),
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

pub(crate) struct Parsed<'a> {
    pub(crate) fields: Fields<'a>,
    pub(crate) input: Input,
    pub(crate) sampling: Sampling,
    pub(crate) prediction: Option<String>,
    pub(crate) shape: Shape,
}

impl<'a> Parsed<'a> {
    pub(crate) fn read(route: Route, body: &'a [u8]) -> Result<Self, Refusal> {
        let text = str::from_utf8(body).map_err(|error| {
            let at = error.valid_up_to();
            Refusal::invalid(format!("the body is not UTF-8 at byte {at}; encode it as UTF-8"))
        })?;
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        scan::check_shape(text)?;
        let fields = Fields::parse(text)?;
        unsupported::check(route, &fields)?;
        let shape = Shape {
            route,
            choices: fields.count("n", 1..=MAX_CHOICES)?.unwrap_or(1),
            stream: fields.flag("stream")?,
            usage: fields.object("stream_options")?.flag("include_usage")?,
            logprobs: logprobs(route, &fields)?,
        };
        let (sampling, prediction) = (Sampling::read(&fields)?, prediction(&fields)?);
        let input = match route {
            Route::Chat => conversation(&fields, text)?,
            Route::Text => prompt(&fields)?,
        };
        Ok(Self { fields, input, sampling, prediction, shape })
    }
}

fn conversation(fields: &Fields, body: &str) -> Result<Input, Refusal> {
    let wanted = format!("an array of 1 to {MAX_MESSAGES} messages");
    let messages: Option<Vec<IgnoredAny>> = fields.get("messages", &wanted)?;
    if !messages.is_some_and(|messages| (1..=MAX_MESSAGES).contains(&messages.len())) {
        return Err(fields.expected("messages", &wanted));
    }
    Ok(Input::Chat(ChatRequest::from_json(body)?))
}

/// Text or ids, either of which may be wrapped in a batch of one.
fn prompt(fields: &Fields) -> Result<Input, Refusal> {
    let read = |source: &str| match source.starts_with('"') {
        true => serde_json::from_str(source).ok().map(Input::Text),
        false => serde_json::from_str(source).ok().map(Input::Ids),
    };
    let source = fields.source("prompt").unwrap_or_default();
    let input = read(source).or_else(|| {
        let [only]: [&RawValue; 1] = serde_json::from_str(source).ok()?;
        read(only.get())
    });
    input.ok_or_else(|| fields.expected("prompt", "one string, or one array of token ids"))
}

fn logprobs(route: Route, fields: &Fields) -> Result<Option<usize>, Refusal> {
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

fn prediction(fields: &Fields) -> Result<Option<String>, Refusal> {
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
