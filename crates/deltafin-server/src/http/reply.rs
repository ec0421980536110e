//! Sends an answer, streamed or whole, or an error. No reply is ever silent for long.

use std::convert::Infallible;
use std::future::ready;
use std::io;
use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderName, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use futures_util::stream::{once, unfold};
use serde_json::Value;
use tokio::time::timeout;

use crate::core::completion::{Completion, Step};
use crate::core::error::ApiError;
use crate::protocol::openai::Route;
use crate::protocol::{Encoder, Protocol};

/// A whole reply's headers wait so long, so that a failure at the start still gets its status.
const HEADER_DELAY: Duration = Duration::from_millis(500);
/// Clients give up after a few retries, so asking for them sooner would waste them.
const RETRY_AFTER_SECONDS: u16 = 5;

/// Server-sent events. Progress and keep-alives are comments, which clients skip.
pub(super) fn stream(
    completion: Completion,
    mut encoder: impl Encoder,
    keep_alive: Duration,
) -> Response {
    let opening = format!("{}: queued\n\n", encoder.opening());
    let rest = unfold(Some((completion, encoder)), move |state| async move {
        let (mut completion, mut encoder) = state?;
        let text = match timeout(keep_alive, completion.next()).await {
            Err(_) => ": keep-alive\n\n".to_owned(),
            Ok(Step::Prefill(done)) => format!(": prefill {done:.3}\n\n"),
            Ok(Step::Delta(delta)) => encoder.streamed(delta),
            Ok(Step::End(end)) => return Some((encoder.closing(end), None)),
        };
        Some((text, Some((completion, encoder))))
    });
    respond(
        "text/event-stream",
        Body::from_stream(once(ready(opening)).chain(rest).map(Ok::<_, Infallible>)),
    )
}

/// One JSON object. A slow one is preceded by line breaks, which JSON allows.
pub(super) async fn whole<P: Protocol>(
    mut completion: Completion,
    mut encoder: P::Encoder,
    keep_alive: Duration,
) -> Result<Response, ApiError> {
    if let Ok(reply) = timeout(HEADER_DELAY, gather(&mut completion, &mut encoder)).await {
        return Ok(json_response(StatusCode::OK, &reply?));
    }
    enum State<E> {
        Waiting(Completion, E),
        Failed,
    }
    let rest = unfold(Some(State::Waiting(completion, encoder)), move |state| async move {
        let State::Waiting(mut completion, mut encoder) = state? else {
            // The status has gone out as 200. Breaking the reply off, once the error has been
            // flushed, is the only way left to keep a client from taking it for an answer.
            tokio::task::yield_now().await;
            return Some((Err(io::Error::other("the answer failed")), None));
        };
        let (text, next) = match timeout(keep_alive, gather(&mut completion, &mut encoder)).await {
            Err(_) => (String::new(), Some(State::Waiting(completion, encoder))),
            Ok(Ok(reply)) => (reply.to_string(), None),
            Ok(Err(error)) => (P::error(&error).to_string(), Some(State::Failed)),
        };
        Some((Ok(text + "\n"), next))
    });
    Ok(respond("application/json", Body::from_stream(rest)))
}

/// If the future is dropped, what it has gathered stays in `encoder`.
async fn gather(
    completion: &mut Completion,
    encoder: &mut impl Encoder,
) -> Result<Value, ApiError> {
    loop {
        match completion.next().await {
            Step::Prefill(_) => {}
            Step::Delta(delta) => encoder.add(delta),
            Step::End(usage) => return Ok(encoder.whole(usage?)),
        }
    }
}

fn respond(content_type: &'static str, body: Body) -> Response {
    // nginx would otherwise hold the keep-alives back.
    let unbuffered = (HeaderName::from_static("x-accel-buffering"), "no");
    ([(header::CONTENT_TYPE, content_type), unbuffered], body).into_response()
}

pub(super) fn error_response<P: Protocol>(error: &ApiError) -> Response {
    let mut response = json_response(error.status, &P::error(error));
    let headers = response.headers_mut();
    if error.status == StatusCode::TOO_MANY_REQUESTS {
        headers.insert(header::RETRY_AFTER, RETRY_AFTER_SECONDS.into());
    } else if error.status == StatusCode::UNAUTHORIZED {
        headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response
}

/// An error that belongs to no one protocol is spelled in OpenAI's way.
impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        error_response::<Route>(&self)
    }
}

pub(crate) fn json_response(status: StatusCode, body: &Value) -> Response {
    (status, [(header::CONTENT_TYPE, "application/json")], format!("{body}\n")).into_response()
}
