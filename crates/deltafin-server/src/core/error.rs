//! Why a request is refused or has failed. Each protocol spells that in its own way.

use std::fmt::Display;

use axum::http::StatusCode;
use deltafin_model::text;

use crate::Options;

#[derive(Clone, Debug)]
pub(crate) struct ApiError {
    pub(crate) status: StatusCode,
    pub(crate) code: &'static str,
    /// The field at fault.
    pub(crate) param: Option<String>,
    pub(crate) message: String,
    /// The tokens of a prompt that is too long, and those that fit.
    pub(crate) overflow: Option<[usize; 2]>,
}

impl ApiError {
    pub(crate) fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, param: None, message: message.into(), overflow: None }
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

    /// Adds what the operator has to say about errors of this kind.
    pub(crate) fn advised(mut self, options: &Options) -> Self {
        if let Some((_, advice)) = options.advice.iter().find(|(code, _)| code == self.code) {
            self.message = format!("{} ({advice})", self.message);
        }
        self
    }

    pub(crate) fn about(self, param: &str) -> Self {
        Self { param: Some(param.to_owned()), ..self }
    }
}

impl From<deltafin_engine::Error> for ApiError {
    fn from(error: deltafin_engine::Error) -> Self {
        use deltafin_engine::Error;
        let message = error.to_string();
        match error {
            Error::QueueFull { .. } => Self::busy(message),
            Error::ContextExceeded { tokens, limit, .. } => {
                Self { overflow: Some([tokens, limit]), ..Self::too_long(message) }
            }
            Error::Invalid(_) => Self::invalid(message),
            Error::Stopped => Self::new(StatusCode::SERVICE_UNAVAILABLE, "shutting_down", message),
            _ => Self::internal(message),
        }
    }
}

impl From<text::Error> for ApiError {
    /// The messages about a field start with its path, such as `messages[2].content`.
    fn from(error: text::Error) -> Self {
        const ROOTS: [&str; 18] = [
            "enable_thinking",
            "input",
            "instructions",
            "output_config",
            "output_format",
            "previous_response_id",
            "reasoning",
            "system",
            "text",
            "messages",
            "tools",
            "tool_choice",
            "parallel_tool_calls",
            "response_format",
            "reasoning_effort",
            "think",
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

/// The start of something that a client sent, for a message.
pub(crate) fn excerpt(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}
