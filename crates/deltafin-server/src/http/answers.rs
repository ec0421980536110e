//! The routes under `/answers`, which the page and Deltafin's own command line use.
//!
//! | Route | |
//! |---|---|
//! | `POST /answers/ID` | Starts the answer to a chat completions request, which goes on without its client. |
//! | `POST /answers/ID/chat`, `/text` | The same for a client that stays: it gets a line for each report, and the answer ends when it leaves. |
//! | `GET /answers/ID/since/R/C` | Reports on it, with what follows R bytes of thinking and C of content. |
//! | `POST /answers/ID/stop`, `/end-thinking` | Steers it. |
//! | `POST /answers/ID/forget` | Ends it, and deletes it from memory and from disk. |

use std::convert::Infallible;
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::Response;
use axum::routing::{MethodRouter, get, post};
use deltafin_engine::Ticket;
use futures_util::stream::unfold;
use serde_json::json;
use tokio::time::timeout;

use super::Shared;
use super::body::Received;
use super::reply::{json_response, respond};
use crate::core::Core;
use crate::core::answers::{Answer, AnswerId, Answers};
use crate::core::error::ApiError;
use crate::core::prepare::{Prepared, prepare};
use crate::protocol::openai::Route;
use crate::protocol::{self, Protocol};

type Server = State<Arc<Shared>>;
type Parsed<T> = Result<Path<T>, PathRejection>;

pub(super) fn routes() -> Router<Arc<Shared>> {
    Router::new()
        .route("/answers/{id}", post(start))
        .route("/answers/{id}/chat", attend(Route::Chat))
        .route("/answers/{id}/text", attend(Route::Text))
        .route("/answers/{id}/since/{reasoning}/{content}", get(since))
        .route("/answers/{id}/stop", steer(Ticket::interrupt))
        .route("/answers/{id}/end-thinking", steer(Ticket::end_thinking))
        .route("/answers/{id}/forget", post(forget))
}

async fn start(
    State(server): Server,
    id: Parsed<String>,
    body: Body,
) -> Result<Response, ApiError> {
    let (id, body) = (read_id(id)?, server.body_limit.receive(body).await?);
    // A client may repeat a request whose reply it missed.
    let answer = match server.answers.get(id).await {
        Some(answer) => answer,
        None => Answers::start(&server.core, id, read(&server, Route::Chat, body).await?, false)?,
    };
    report(answer, [0, 0])
}

fn attend(route: Route) -> MethodRouter<Arc<Shared>> {
    post(move |State(server): Server, id: Parsed<String>, body: Body| async move {
        let (id, body) = (read_id(id)?, server.body_limit.receive(body).await?);
        // A remembered answer has neither its ids nor its statistics.
        let prepared = Prepared { key: None, ..read(&server, route, body).await? };
        let answer = Answers::start(&server.core, id, prepared, true)?;
        let attended = Attended { core: server.core.clone(), id, answer, sent: [0, 0] };
        let lines = unfold(Some(attended), |attended| async move {
            let mut attended = attended?;
            let _ = timeout(attended.core.options.keep_alive, attended.answer.changed()).await;
            let report = attended.answer.report(attended.sent)?;
            attended.sent = report.lengths;
            let line = Ok::<_, Infallible>(format!("{}\n", json!(report)));
            Some((line, report.end.is_none().then_some(attended)))
        });
        Ok::<_, ApiError>(respond("application/x-ndjson", Body::from_stream(lines)))
    })
}

/// An answer that lasts as long as the reply that tells of it.
struct Attended {
    core: Arc<Core>,
    id: AnswerId,
    answer: Answer,
    sent: [usize; 2],
}

impl Drop for Attended {
    fn drop(&mut self) {
        self.core.answers.forget(self.id);
    }
}

async fn since(
    State(server): Server,
    path: Parsed<(String, usize, usize)>,
) -> Result<Response, ApiError> {
    let Path((id, reasoning, content)) = path.map_err(|_| not_found())?;
    let answer = server.answers.get(read_id(Ok(Path(id)))?).await;
    report(answer.ok_or_else(not_found)?, [reasoning, content])
}

async fn forget(State(server): Server, id: Parsed<String>) -> Result<StatusCode, ApiError> {
    server.answers.forget(read_id(id)?);
    Ok(StatusCode::NO_CONTENT)
}

fn steer(order: fn(&Ticket)) -> MethodRouter<Arc<Shared>> {
    post(move |State(server): Server, id: Parsed<String>| async move {
        server.answers.get(read_id(id)?).await.ok_or_else(not_found)?.steer(order);
        Ok::<_, ApiError>(StatusCode::NO_CONTENT)
    })
}

async fn read(server: &Shared, route: Route, body: Received) -> Result<Prepared, ApiError> {
    let core = server.core.clone();
    let read = move |bytes: &[u8]| {
        let (request, _) = route.parse(&protocol::decode(bytes)?, &core.options)?;
        if request.choices > 1 {
            return Err(ApiError::field("n", "is above 1; start each answer on its own"));
        }
        prepare(&core, "/answers", request)
    };
    server.body_limit.parse(body, read).await
}

fn report(mut answer: Answer, since: [usize; 2]) -> Result<Response, ApiError> {
    // After a crash, the disk may have less than the client has seen.
    let report = answer.report(since).ok_or_else(not_found)?;
    Ok(json_response(StatusCode::OK, json!(report)))
}

fn read_id(id: Parsed<String>) -> Result<AnswerId, ApiError> {
    let message = "that is no id for an answer; use 32 random hexadecimal digits, in lower case";
    id.ok().and_then(|Path(id)| AnswerId::parse(&id)).ok_or_else(|| ApiError::invalid(message))
}

fn not_found() -> ApiError {
    let message = "the server has no such answer, and may have been restarted; start it again";
    ApiError::new(StatusCode::NOT_FOUND, "answer_not_found", message)
}
