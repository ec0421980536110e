//! Sends an answer, streamed or whole. Neither kind is ever silent for long.

mod answer;
mod wire;

use std::{
    convert::Infallible,
    future::ready,
    io,
    time::{Duration, SystemTime},
};

use axum::{
    body::Body,
    http::{HeaderName, StatusCode, header},
    response::{IntoResponse, Response},
};
use futures_util::{
    StreamExt,
    stream::{once, unfold},
};
use serde_json::Value;
use tokio::time::timeout;

use self::answer::Step;
pub(crate) use self::{
    answer::{Answer, Delta, Usage},
    wire::Wire,
};
use crate::refusal::{Refusal, json_response};

/// A whole reply's headers wait so long, so that a failure at the start still gets its status.
const HEADER_DELAY: Duration = Duration::from_millis(500);

/// Seconds since 1970.
pub(crate) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

/// Server-sent events. Progress and keep-alives are comments, which clients skip.
pub(crate) fn stream(answer: Answer, wire: Wire, keep_alive: Duration) -> Response {
    let opening = format!("{}: queued\n\n", events(wire.opening()));
    let rest = unfold(Some((answer, wire)), move |state| async move {
        let (mut answer, mut wire) = state?;
        let text = match timeout(keep_alive, answer.next()).await {
            Err(_) => ": keep-alive\n\n".to_owned(),
            Ok(Step::Prefill(done)) => format!(": prefill {done:.3}\n\n"),
            Ok(Step::Delta(delta)) => events(wire.chunks(delta)),
            Ok(Step::End(Ok(usage))) => {
                return Some((events(wire.closing(usage)) + "data: [DONE]\n\n", None));
            }
            Ok(Step::End(Err(refusal))) => return Some((events([refusal.to_json()]), None)),
        };
        Some((text, Some((answer, wire))))
    });
    respond(
        "text/event-stream",
        Body::from_stream(once(ready(opening)).chain(rest).map(Ok::<_, Infallible>)),
    )
}

fn events(chunks: impl IntoIterator<Item = Value>) -> String {
    chunks.into_iter().map(|chunk| format!("data: {chunk}\n\n")).collect()
}

/// One JSON object. A slow one is preceded by line breaks, which JSON allows.
pub(crate) async fn whole(
    mut answer: Answer,
    mut wire: Wire,
    keep_alive: Duration,
) -> Result<Response, Refusal> {
    if let Ok(reply) = timeout(HEADER_DELAY, gather(&mut answer, &mut wire)).await {
        return Ok(json_response(StatusCode::OK, &reply?));
    }
    enum State {
        Waiting(Answer, Wire),
        Failed,
    }
    let rest = unfold(Some(State::Waiting(answer, wire)), move |state| async move {
        let State::Waiting(mut answer, mut wire) = state? else {
            // The status has gone out as 200. Breaking the reply off, once the error has been
            // flushed, is the only way left to keep a client from taking it for an answer.
            tokio::task::yield_now().await;
            return Some((Err(io::Error::other("the answer failed")), None));
        };
        let (text, next) = match timeout(keep_alive, gather(&mut answer, &mut wire)).await {
            Err(_) => (String::new(), Some(State::Waiting(answer, wire))),
            Ok(Ok(reply)) => (reply.to_string(), None),
            Ok(Err(refusal)) => (refusal.to_json().to_string(), Some(State::Failed)),
        };
        Some((Ok(text + "\n"), next))
    });
    Ok(respond("application/json", Body::from_stream(rest)))
}

/// If the future is dropped, what it has gathered stays in `wire`.
async fn gather(answer: &mut Answer, wire: &mut Wire) -> Result<Value, Refusal> {
    loop {
        match answer.next().await {
            Step::Prefill(_) => {}
            Step::Delta(delta) => wire.add(delta),
            Step::End(usage) => return Ok(wire.whole(usage?)),
        }
    }
}

fn respond(content_type: &'static str, body: Body) -> Response {
    // nginx would otherwise hold the keep-alives back.
    let unbuffered = (HeaderName::from_static("x-accel-buffering"), "no");
    ([(header::CONTENT_TYPE, content_type), unbuffered], body).into_response()
}
