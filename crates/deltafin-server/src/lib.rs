//! An OpenAI-compatible HTTP server over a [`deltafin_engine::Engine`].
//!
//! [`Server::router`] gives the routes, to be mounted in any axum application. [`Server::serve`]
//! and [`Server::run`] add the limits on connections and a graceful shutdown.
//!
//! ```no_run
//! use deltafin_engine::Engine;
//! use deltafin_model::Model;
//! use deltafin_server::{Options, Server};
//!
//! let options = Options::default().max_tokens(4096);
//! let listener = options.bind("127.0.0.1", 8000)?;
//! let engine = Engine::builder(&Model::open("kimi-k3")?).start()?;
//! Server::new(engine, options)?.run(listener)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod body;
mod complete;
mod error;
mod guard;
mod listen;
mod memo;
mod metrics;
mod options;
mod page;
mod prepare;
mod refusal;
mod reply;
mod request;
mod server;
mod socket;
mod status;
mod trace;

pub use error::Error;
pub use options::Options;
pub use server::Server;

/// Runs the parser of request bodies, for both kinds of request.
#[doc(hidden)]
pub fn fuzz_request(bytes: &[u8]) {
    for route in [request::Route::Chat, request::Route::Text] {
        let _ = request::Parsed::read(route, bytes);
    }
}
