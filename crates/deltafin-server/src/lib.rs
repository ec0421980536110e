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

// `http` moves bytes, a `protocol` gives them their meaning, and the `core` knows neither.
mod core;
mod error;
mod http;
mod options;
mod protocol;

pub use self::error::Error;
pub use self::http::Server;
pub use self::options::Options;

/// Runs the parser of request bodies, for both kinds of request.
#[cfg(any(test, feature = "fuzzing"))]
pub fn fuzz_request(bytes: &[u8]) {
    use self::protocol::Protocol;
    use self::protocol::openai::Route;
    for route in [Route::Chat, Route::Text] {
        let _ = protocol::decode(bytes).and_then(|text| route.parse(&text));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::fuzz_request;

    #[test]
    fn no_cut_or_changed_byte_makes_the_parser_panic() {
        let body = json!({
            "messages": [{ "role": "user", "content": "é\\\"\u{1}" }], "prompt": [[1]], "stop": ["世"],
            "logit_bias": { "1": -1e2 }, "prediction": { "content": [{ "text": "a" }] }, "seed": -1,
        });
        let body = body.to_string().into_bytes();
        for at in 0..body.len() {
            fuzz_request(&body[..at]);
            for byte in *b"\"\\[}0\xff" {
                fuzz_request(&[&body[..at], &[byte], &body[at + 1..]].concat());
            }
        }
    }
}
