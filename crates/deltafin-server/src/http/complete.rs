//! A route that completes a prompt, in any protocol, and the one that only counts its tokens.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use axum::routing::{MethodRouter, post};
use http_body_util::BodyExt;
use serde_json::json;

use super::{Shared, reply};
use crate::core::completion::Completion;
use crate::core::error::ApiError;
use crate::core::prepare::{count_tokens, prepare};
use crate::protocol::messages::Messages;
use crate::protocol::{self, Encoder, Protocol};

pub(super) fn route<P: Protocol>(protocol: P) -> MethodRouter<Arc<Shared>> {
    post(move |State(server): State<Arc<Shared>>, body: Body| async move {
        complete(&server, protocol, body).await
    })
}

async fn complete<P: Protocol>(
    server: &Shared,
    protocol: P,
    body: Body,
) -> Result<Response, ApiError> {
    let (core, limit) = (server.core.clone(), &server.body_limit);
    let read = move |bytes: &[u8]| {
        let (request, reply) = protocol.parse(&protocol::decode(bytes)?, &core.options)?;
        let prepared = prepare(&core, protocol.path(), request)?;
        Ok((protocol.encoder(&core, reply, &prepared), prepared))
    };
    let (encoder, prepared) = limit.parse(limit.receive(body).await?, read).await?;
    let room = limit.keep(encoder.kept_bytes())?;
    let (completion, keep_alive) =
        (Completion::start(server.core.clone(), prepared)?, server.options.keep_alive);
    let response = match encoder.is_stream() {
        true => reply::stream(completion, encoder, keep_alive),
        false => reply::whole::<P>(completion, encoder, keep_alive).await,
    };
    // The body owns this closure, and so holds the room until it has been sent or the client leaves.
    let hold = move |error| {
        let _held = &room;
        error
    };
    Ok(response.map(|body| Body::new(body.map_err(hold))))
}

pub(super) async fn count(
    State(server): State<Arc<Shared>>,
    body: Body,
) -> Result<Response, ApiError> {
    let (core, limit) = (server.core.clone(), &server.body_limit);
    let read = move |bytes: &[u8]| {
        let (request, _) = Messages.parse(&protocol::decode(bytes)?, &core.options)?;
        count_tokens(&core, request)
    };
    let tokens = limit.parse(limit.receive(body).await?, read).await?;
    let number = server.counters.next_request();
    tracing::info!("request {number} to /v1/messages/count_tokens: {tokens} prompt tokens");
    Ok(reply::json_response(StatusCode::OK, json!({ "input_tokens": tokens })))
}
