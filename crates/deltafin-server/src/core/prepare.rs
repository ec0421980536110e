//! Turns a typed request into a request for the engine. This tokenises, so it runs off the async threads.

use deltafin_engine::Request;
use deltafin_model::text::{self, ChatRequest, Controls, Tokenizer};

use super::Core;
use super::error::ApiError;
use super::request::{CompletionRequest, Prompt};
use super::response_cache::Key;

/// A prediction only speeds an answer up, so the rest of a longer one can be left out.
const PREDICTION_BYTES: usize = 1 << 20;

pub(crate) struct Prepared {
    pub(crate) request: Request,
    pub(crate) route: &'static str,
    pub(crate) choices: usize,
    pub(crate) prompt_field: &'static str,
    pub(crate) prompt_tokens: usize,
    /// Those among them that stand for pixels.
    pub(crate) image_tokens: usize,
    /// Whether the answer begins with thinking.
    pub(crate) is_thinking: bool,
    pub(crate) has_prediction: bool,
    /// Present if the answer may be remembered.
    pub(crate) key: Option<Key>,
}

pub(crate) fn prepare(
    server: &Core,
    route: &'static str,
    request: CompletionRequest,
) -> Result<Prepared, ApiError> {
    let CompletionRequest {
        prompt,
        prompt_field,
        sampling,
        choices,
        logprobs,
        prediction,
        identity,
    } = request;
    let (vocab, tokenizer) = (server.engine.model().vocab_size(), bounded_tokenizer(server));
    check_ids("logit_bias", sampling.largest_biased, vocab)?;
    let (prompt, chat) = encode(server, prompt, prompt_field)?;
    if prompt.ids.is_empty() {
        return Err(ApiError::field(prompt_field, "is empty; give at least one token"));
    }
    check_ids(prompt_field, prompt.ids.iter().copied().max(), vocab)?;
    let (prompt_tokens, is_thinking) = (prompt.ids.len(), prompt.thinking);
    let key = identity.map(|identity| Key::new(route, &identity, &prompt));
    let image_tokens = prompt.images().iter().map(|image| image.scaled().tokens()).sum();

    let max_new = sampling.max_tokens.unwrap_or(usize::MAX).min(server.options.max_tokens);
    let is_traced = server.options.watcher.is_some();
    let settings = sampling.settings.max_new(max_new).trace_routes(is_traced);
    #[cfg(feature = "scripting")]
    let settings = match &server.options.script {
        Some(script) => settings.script(script(&prompt.ids)),
        None => settings,
    };
    let mut request = match chat {
        Some(chat) => {
            let constraint = tokenizer.constraint(&chat, &prompt)?;
            constraint.into_iter().fold(Request::chat(prompt), Request::constraint)
        }
        None => Request::raw(prompt.ids),
    };
    request = request.settings(settings).choices(choices).watch_layers(is_traced);
    if let Some(top) = logprobs {
        request = request.logprobs(top);
    }
    if let Some(text) = &prediction {
        let text = &text[..text.floor_char_boundary(PREDICTION_BYTES)];
        request = request.prediction(tokenizer.encode_with(text, Controls::AsText)?);
    }
    Ok(Prepared {
        request,
        route,
        choices,
        prompt_field,
        prompt_tokens,
        image_tokens,
        is_thinking,
        has_prediction: prediction.is_some(),
        key,
    })
}

/// The length of a request's prompt. It needs nothing of the engine, and so never waits for it.
pub(crate) fn count_tokens(server: &Core, request: CompletionRequest) -> Result<usize, ApiError> {
    match encode(server, request.prompt, request.prompt_field) {
        Ok((prompt, _)) => Ok(prompt.ids.len()),
        Err(ApiError { overflow: Some([tokens, _]), .. }) => Ok(tokens),
        Err(error) => Err(error),
    }
}

/// The prompt's ids, and the conversation if it is one.
fn encode(
    server: &Core,
    prompt: Prompt,
    field: &str,
) -> Result<(text::Prompt, Option<ChatRequest>), ApiError> {
    let tokenizer = bounded_tokenizer(server);
    let encoded = match prompt {
        Prompt::Ids(ids) => Ok((tokenizer.prompt(ids), None)),
        Prompt::Text(text) => tokenizer.encode(&text).map(|ids| (tokenizer.prompt(ids), None)),
        Prompt::Chat(chat) => {
            let chat = chat.default_reasoning_effort(server.options.effort);
            tokenizer.encode_chat(&chat).map(|prompt| (prompt, Some(chat)))
        }
    };
    encoded.map_err(|error| match error {
        text::Error::TooLong(context) => ApiError::too_long(format!(
            "the prompt is too long: it has more than the {context} tokens that fit; shorten it"
        ))
        .about(field),
        text::Error::TooLongWithImages { tokens, limit } => {
            let error = ApiError::too_long(error.to_string()).about(field);
            ApiError { overflow: Some([tokens, limit]), ..error }
        }
        error => error.into(),
    })
}

fn bounded_tokenizer(server: &Core) -> Tokenizer {
    server.tokenizer.clone().give_up_beyond(server.engine.model().max_context())
}

fn check_ids(field: &str, largest: Option<u32>, vocab: usize) -> Result<(), ApiError> {
    match largest.filter(|&id| id as usize >= vocab) {
        Some(id) => Err(ApiError::field(field, format!("has the id {id}; use ids below {vocab}"))),
        None => Ok(()),
    }
}
