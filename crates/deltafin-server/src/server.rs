//! The routes, and what they share.

use std::sync::Arc;

use axum::{
    Router,
    http::{Method, StatusCode, Uri},
    middleware::from_fn_with_state,
    routing::{get, post},
};
use deltafin_engine::Engine;
use deltafin_model::{Family, text::Tokenizer};

use crate::{
    Error, Options,
    body::Intake,
    complete, guard,
    memo::Memo,
    metrics::{self, Counters},
    page,
    refusal::{Refusal, excerpt},
    reply, status,
};

/// The OpenAI protocol over one engine. Clones are cheap, and share it.
#[derive(Clone)]
pub struct Server(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) engine: Engine,
    pub(crate) tokenizer: Tokenizer,
    pub(crate) options: Options,
    pub(crate) model_id: String,
    /// In seconds since 1970.
    pub(crate) started: u64,
    pub(crate) intake: Intake,
    pub(crate) memo: Memo,
    pub(crate) counters: Counters,
}

impl Server {
    /// A server for the engine's model, which must have a tokenizer.
    pub fn new(engine: Engine, options: Options) -> Result<Self, Error> {
        options.check_key()?;
        let by_family = match engine.model().family() {
            Family::KimiK3 => "deltafin-kimi-k3",
            Family::GraniteMoe => "deltafin-granite-moe",
            Family::Qwen3 => "deltafin-qwen3",
            Family::Llama => "deltafin-llama",
            _ => "deltafin",
        };
        Ok(Self(Arc::new(Shared {
            tokenizer: engine.model().tokenizer()?.clone(),
            model_id: options.model_id.clone().unwrap_or(by_family.into()),
            started: reply::now(),
            intake: Intake::new(&options),
            memo: Memo::new(options.memo_entries, options.memo_bytes),
            counters: Counters::default(),
            engine,
            options,
        })))
    }

    /// Every route, behind the checks of host, origin and key. It needs a Tokio runtime with timers.
    pub fn router(&self) -> Router {
        let openai = Router::new()
            .route("/chat/completions", post(complete::chat))
            .route("/completions", post(complete::text))
            .route("/models", get(status::models))
            .route("/models/{*id}", get(status::model));
        let private = Router::new()
            .nest("/v1", openai.clone())
            .merge(openai)
            .route("/metrics", get(metrics::render))
            .route_layer(from_fn_with_state(self.0.clone(), guard::key));
        private
            .merge(page::routes())
            .route("/health", get(status::health))
            .fallback(no_route)
            .method_not_allowed_fallback(wrong_method)
            .layer(from_fn_with_state(self.0.clone(), guard::browsers))
            .layer(from_fn_with_state(self.0.clone(), metrics::count))
            .with_state(self.0.clone())
    }
}

async fn no_route(uri: Uri) -> Refusal {
    let message = format!(
        "there is no route {}; use /v1/chat/completions, /v1/completions or /v1/models",
        excerpt(uri.path())
    );
    Refusal::new(StatusCode::NOT_FOUND, "unknown_url", message)
}

async fn wrong_method(method: Method) -> Refusal {
    let message = format!(
        "this route does not take {}; use POST for completions, and GET for the rest",
        excerpt(method.as_str())
    );
    Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
}
