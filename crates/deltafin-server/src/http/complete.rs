//! A route that completes a prompt, in any protocol.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use axum::routing::{MethodRouter, post};

use super::{Shared, reply};
use crate::core::completion::Completion;
use crate::core::error::ApiError;
use crate::core::prepare::prepare;
use crate::protocol::{self, Encoder, Protocol};

pub(super) fn route<P: Protocol>(protocol: P) -> MethodRouter<Arc<Shared>> {
    post(move |State(server): State<Arc<Shared>>, body: Body| async move {
        let response = complete(&server, protocol, body).await;
        response.unwrap_or_else(|error| reply::error_response::<P>(&error))
    })
}

async fn complete<P: Protocol>(
    server: &Shared,
    protocol: P,
    body: Body,
) -> Result<Response, ApiError> {
    let (core, limit) = (server.core.clone(), &server.body_limit);
    let read = move |bytes: &[u8]| {
        let (request, reply) = protocol.parse(&protocol::decode(bytes)?)?;
        Ok((prepare(&core, request)?, protocol.encoder(&core, reply)))
    };
    let (prepared, encoder) = limit.parse(limit.receive(body).await?, read).await?;
    let (completion, keep_alive) =
        (Completion::start(server.core.clone(), prepared)?, server.options.keep_alive);
    if encoder.is_stream() {
        return Ok(reply::stream(completion, encoder, keep_alive));
    }
    reply::whole::<P>(completion, encoder, keep_alive).await
}
