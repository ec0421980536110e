//! Turns a typed request into a request for the engine. This tokenises, so it runs off the async threads.

use deltafin_engine::Request;
use deltafin_model::text::{self, Controls};

use super::Core;
use super::error::ApiError;
use super::request::{CompletionRequest, Prompt};
use super::response_cache::Key;

/// A prediction only speeds an answer up, so the rest of a longer one can be left out.
const PREDICTION_BYTES: usize = 1 << 20;

pub(crate) struct Prepared {
    pub(crate) request: Request,
    pub(crate) choices: usize,
    pub(crate) prompt_field: &'static str,
    pub(crate) prompt_tokens: usize,
    pub(crate) has_prediction: bool,
    /// Present if the answer may be remembered.
    pub(crate) key: Option<Key>,
}

pub(crate) fn prepare(server: &Core, request: CompletionRequest) -> Result<Prepared, ApiError> {
    let CompletionRequest {
        prompt,
        prompt_field,
        sampling,
        choices,
        logprobs,
        prediction,
        identity,
    } = request;
    let model = server.engine.model();
    check_ids("logit_bias", sampling.largest_biased, model.vocab_size())?;
    let context = model.max_context();
    let tokenizer = server.tokenizer.clone().give_up_beyond(context);
    let explain = |error| match error {
        text::Error::TooLong(_) => ApiError::too_long(format!(
            "the prompt is too long: it has more than the {context} tokens that fit; shorten it"
        ))
        .about(prompt_field),
        error => error.into(),
    };

    let summarise = |ids: &[u32]| {
        if ids.is_empty() {
            return Err(ApiError::field(prompt_field, "is empty; give at least one token"));
        }
        check_ids(prompt_field, ids.iter().copied().max(), model.vocab_size())?;
        Ok((ids.len(), identity.map(|identity| Key::new(&identity, ids))))
    };
    let raw = |ids: Vec<u32>| summarise(&ids).map(|summary| (summary, Request::raw(ids)));
    let ((prompt_tokens, key), mut request) = match prompt {
        Prompt::Ids(ids) => raw(ids)?,
        Prompt::Text(text) => raw(tokenizer.encode(&text).map_err(explain)?)?,
        Prompt::Chat(chat) => {
            let chat = chat.default_reasoning_effort(server.options.effort);
            let prompt = tokenizer.encode_chat(&chat).map_err(explain)?;
            let (summary, constraint) =
                (summarise(&prompt.ids)?, tokenizer.constraint(&chat, &prompt)?);
            (summary, constraint.into_iter().fold(Request::chat(prompt), Request::constraint))
        }
    };

    let max_new = sampling.max_tokens.unwrap_or(usize::MAX).min(server.options.max_tokens);
    let is_traced = server.options.watcher.is_some();
    request = request.settings(sampling.settings.max_new(max_new).trace_routes(is_traced));
    request = request.choices(choices).watch_layers(is_traced);
    if let Some(top) = logprobs {
        request = request.logprobs(top);
    }
    if let Some(text) = &prediction {
        let text = &text[..text.floor_char_boundary(PREDICTION_BYTES)];
        request = request.prediction(tokenizer.encode_with(text, Controls::AsText)?);
    }
    Ok(Prepared {
        request,
        choices,
        prompt_field,
        prompt_tokens,
        has_prediction: prediction.is_some(),
        key,
    })
}

fn check_ids(field: &str, largest: Option<u32>, vocab: usize) -> Result<(), ApiError> {
    match largest.filter(|&id| id as usize >= vocab) {
        Some(id) => Err(ApiError::field(field, format!("has the id {id}; use ids below {vocab}"))),
        None => Ok(()),
    }
}
