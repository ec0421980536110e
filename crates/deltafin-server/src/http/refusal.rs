//! Every refusal passes through here, whichever check made it, to be logged and to be spelled in the
//! protocol of its route.

use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::reply::json_response;
use crate::core::error::{ApiError, excerpt};
use crate::protocol::Protocol;
use crate::protocol::messages::Messages;
use crate::protocol::openai::Route;

/// Clients give up after a few retries, so asking for them sooner would waste them.
const RETRY_AFTER_SECONDS: u16 = 5;

/// The body is left to [`explain`].
impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = self.status.into_response();
        let headers = response.headers_mut();
        if self.status == StatusCode::TOO_MANY_REQUESTS {
            headers.insert(header::RETRY_AFTER, RETRY_AFTER_SECONDS.into());
        } else if self.status == StatusCode::UNAUTHORIZED {
            headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response.extensions_mut().insert(self);
        response
    }
}

pub(super) async fn explain(request: Request, next: Next) -> Response {
    let (method, uri) = (request.method().clone(), request.uri().clone());
    let mut response = next.run(request).await;
    let Some(error) = response.extensions_mut().remove::<ApiError>() else { return response };
    log(&format!("{} {}", excerpt(method.as_str()), excerpt(uri.path())), &error);

    let is_messages = uri.path().split('/').any(|segment| segment == "messages");
    let body = if is_messages { Messages::error(&error) } else { Route::error(&error) };
    let mut explained = json_response(error.status, body);
    response.headers_mut().remove(header::CONTENT_LENGTH);
    explained.headers_mut().extend(response.into_parts().0.headers);
    explained
}

/// A message about a body may quote it, so of those only the field is logged.
pub(super) fn log(what: &str, error: &ApiError) {
    let reason = match (error.code, &error.param) {
        ("invalid_request", None) => "the client has the reason".into(),
        ("context_length_exceeded", _) | (_, None) => error.message.clone(),
        // Its keys are the client's own text.
        (_, Some(param)) if param.starts_with("logit_bias") => "see logit_bias".into(),
        (_, Some(param)) => format!("see {}", excerpt(param).escape_debug()),
    };
    tracing::info!("refused {what} with {} {}: {reason}", error.status.as_u16(), error.code);
}
