//! The two completion routes.

use std::sync::Arc;

use axum::{body::Body, extract::State, response::Response};

use crate::{
    prepare::prepare,
    refusal::Refusal,
    reply::{self, Answer, Wire},
    request::Route,
    server::Shared,
};

type Reply = Result<Response, Refusal>;

pub(crate) async fn chat(State(server): State<Arc<Shared>>, body: Body) -> Reply {
    complete(server, Route::Chat, body).await
}

pub(crate) async fn text(State(server): State<Arc<Shared>>, body: Body) -> Reply {
    complete(server, Route::Text, body).await
}

async fn complete(server: Arc<Shared>, route: Route, body: Body) -> Reply {
    let (body, shared) = (server.intake.receive(body).await?, server.clone());
    let prepared = server.intake.digest(body, move |bytes| prepare(&shared, route, bytes)).await?;
    let (shape, keep_alive) = (prepared.shape, server.options.keep_alive);
    let wire = Wire::new(&server, shape);
    let answer = Answer::start(server, prepared)?;
    match shape.stream {
        true => Ok(reply::stream(answer, wire, keep_alive)),
        false => reply::whole(answer, wire, keep_alive).await,
    }
}
