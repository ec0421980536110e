//! Errors as OpenAI's clients expect them.

use std::fmt::Display;

use axum::{
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use deltafin_model::text;
use serde_json::{Value, json};

/// Clients give up after a few retries, so asking for them sooner would waste them.
const RETRY_AFTER_SECONDS: u16 = 5;

#[derive(Debug)]
pub(crate) struct Refusal {
    status: StatusCode,
    code: &'static str,
    /// The field at fault.
    param: Option<String>,
    message: String,
}

impl Refusal {
    pub(crate) fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, param: None, message: message.into() }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_request", message)
    }

    /// `problem` continues a sentence that starts with the field's name.
    pub(crate) fn field(name: &str, problem: impl Display) -> Self {
        Self::invalid(format!("{name} {problem}")).about(name)
    }

    pub(crate) fn too_long(message: String) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "context_length_exceeded", message)
    }

    pub(crate) fn busy(message: impl Into<String>) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, "server_busy", message)
    }

    pub(crate) fn internal(message: impl Into<String>) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "engine_failure", message)
    }

    pub(crate) fn about(self, param: &str) -> Self {
        Self { param: Some(param.to_owned()), ..self }
    }

    pub(crate) fn to_json(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        let Self { code, param, message, .. } = self;
        json!({ "error": { "message": message, "type": kind, "param": param, "code": code } })
    }
}

impl From<deltafin_engine::Error> for Refusal {
    fn from(error: deltafin_engine::Error) -> Self {
        use deltafin_engine::Error;
        let message = error.to_string();
        match error {
            Error::QueueFull { .. } => Self::busy(message),
            Error::ContextExceeded { .. } => Self::too_long(message),
            Error::Invalid(_) => Self::invalid(message),
            Error::Stopped => Self::new(StatusCode::SERVICE_UNAVAILABLE, "shutting_down", message),
            _ => Self::internal(message),
        }
    }
}

impl From<text::Error> for Refusal {
    /// The messages about a field start with its path, such as `messages[2].content`.
    fn from(error: text::Error) -> Self {
        const ROOTS: [&str; 8] = [
            "messages",
            "tools",
            "tool_choice",
            "parallel_tool_calls",
            "response_format",
            "reasoning_effort",
            "thinking",
            "chat_template_kwargs",
        ];
        let message = error.to_string();
        let path = message.split([' ', ':']).next().unwrap_or_default();
        let root = path.split(['.', '[']).next().unwrap_or_default();
        let param = ROOTS.contains(&root).then(|| path.to_owned());
        Self { param, ..Self::invalid(message) }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let mut response = json_response(self.status, &self.to_json());
        let headers = response.headers_mut();
        if self.status == StatusCode::TOO_MANY_REQUESTS {
            headers.insert(header::RETRY_AFTER, RETRY_AFTER_SECONDS.into());
        } else if self.status == StatusCode::UNAUTHORIZED {
            headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}

pub(crate) fn json_response(status: StatusCode, body: &Value) -> Response {
    (status, [(header::CONTENT_TYPE, "application/json")], format!("{body}\n")).into_response()
}

/// The start of something that a client sent, for a message.
pub(crate) fn excerpt(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}
