//! OpenAI's Responses.

mod encoder;
mod input;
mod items;
mod store;
mod tools;

use std::sync::Arc;

use deltafin_model::text::internal::{Thinking, response_format};
use serde_json::Value;

use self::encoder::ResponsesEncoder;
use self::input::Reader;
use self::store::{Item, Store, bytes_of};
use self::tools::Callees;
use super::fields::Fields;
use super::openai::Route;
use super::sampling::{self, Unset};
use super::{Protocol, plain_request, unsupported, with_named_effort};
use crate::Options;
use crate::core::Core;
use crate::core::error::ApiError;
use crate::core::prepare::Prepared;
use crate::core::request::{CompletionRequest, Prompt};

/// A response repeats these fields of its request. Each has its value for a request without it.
const ECHOED: [(&str, &str); 9] = [
    ("instructions", "null"),
    ("max_output_tokens", "null"),
    ("metadata", "{}"),
    ("parallel_tool_calls", "true"),
    ("previous_response_id", "null"),
    ("store", "true"),
    ("text", r#"{"format":{"type":"text"}}"#),
    ("tool_choice", r#""auto""#),
    ("tools", "[]"),
];

/// Clones share the stored responses.
#[derive(Clone)]
pub(crate) struct Responses(Arc<Store>);

pub(crate) struct Shape {
    stream: bool,
    /// Members of a JSON object, each with a comma before it.
    echo: String,
    callees: Callees,
    is_stored: bool,
    /// The items that lead up to the response, if it is to be stored and they fit into the store.
    history: Option<Vec<Item>>,
}

impl Shape {
    /// About how much memory it takes. Items that the store shares count too, since it may drop them.
    fn bytes(&self) -> usize {
        // A callee's own names add up to the one by which the model calls it.
        let names: usize = self.callees.keys().map(|name| 2 * name.len()).sum();
        self.echo.len() + names + self.history.iter().flatten().map(bytes_of).sum::<usize>()
    }
}

impl Responses {
    pub(crate) fn new(options: &Options) -> Self {
        Self(Arc::new(Store::new(options.stored_response_bytes)))
    }
}

impl Protocol for Responses {
    type Reply = Shape;
    type Encoder = ResponsesEncoder;

    fn path(&self) -> &'static str {
        "/v1/responses"
    }

    fn parse(&self, body: &str, options: &Options) -> Result<(CompletionRequest, Shape), ApiError> {
        let fields = Fields::parse(body)?;
        unsupported::check(
            &fields,
            &[unsupported::IN_BLOCKS, unsupported::IN_RESPONSES, unsupported::OF_MESSAGES],
        )?;
        refuse_logprobs(&fields)?;
        let is_stored = fields.get("store", "true or false")?.unwrap_or(true);
        let (mut chat, callees, history) = Reader::new(&self.0, is_stored).read(&fields)?;
        if let Some(choice) = fields.field("tool_choice") {
            chat = chat.tool_choice(tools::choice(&choice)?);
        }
        if let Some(is_parallel) = fields.get("parallel_tool_calls", "true or false")? {
            chat = chat.parallel_tool_calls(is_parallel);
        }
        if let Some(format) = fields.object("text")?.field("format") {
            chat = chat.response_format(response_format(&format)?);
        }
        chat = chat.thinking(Thinking::read(&fields.root())?);
        let prompt = Prompt::Chat(with_named_effort(chat, &fields));
        let shape = Shape {
            stream: fields.flag("stream")?,
            echo: echo(&fields),
            callees,
            is_stored,
            history,
        };
        let sampling = sampling::read(&fields, options, Unset::Sampled)?;
        Ok((plain_request(&fields, prompt, "input", sampling), shape))
    }

    fn encoder(&self, core: &Core, shape: Shape, _: &Prepared) -> ResponsesEncoder {
        ResponsesEncoder::new(core, shape, self.0.clone())
    }

    fn error(error: &ApiError) -> Value {
        Route::error(error)
    }
}

fn refuse_logprobs(fields: &Fields) -> Result<(), ApiError> {
    let mut included = fields.json("include").into_iter().flat_map(|list| list.items());
    if included.any(|name| name.text().is_some_and(|name| name == "message.output_text.logprobs")) {
        return Err(fields.refuse("include", "asks for logprobs; use /v1/chat/completions"));
    }
    Ok(())
}

fn echo(fields: &Fields) -> String {
    let member =
        |(name, default)| format!(",\"{name}\":{}", fields.source(name).unwrap_or(default));
    // An event is one line. Inside a string, JSON has no raw line break.
    ECHOED.map(member).concat().replace(['\r', '\n'], " ")
}
