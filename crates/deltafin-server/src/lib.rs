//! An HTTP server over a [`deltafin_engine::Engine`], with OpenAI's and Anthropic's protocols.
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
mod markdown;
mod options;
mod protocol;

pub use self::error::Error;
pub use self::http::Server;
pub use self::options::Options;

/// What the server shares with Deltafin's own command line.
#[doc(hidden)]
pub mod internal {
    pub use crate::core::answers::{Ending, Failure, Phase, Report, answer_files};
    pub use crate::core::completion::Details;
    pub use crate::markdown::events as markdown_events;
    pub use crate::protocol::sampling::MOONSHOT_SAMPLING;
}

/// Runs every route's parser of request bodies, and returns the conversations that they have read.
#[cfg(any(test, feature = "fuzzing"))]
pub fn fuzz_request(bytes: &[u8]) -> Vec<deltafin_model::text::ChatRequest> {
    use self::core::request::Prompt;
    use self::protocol::Protocol;
    use self::protocol::{messages::Messages, openai::Route, responses::Responses};

    let (Ok(text), options) = (protocol::decode(bytes), Options::default()) else {
        return Vec::new();
    };
    let requests = [
        Route::Chat.parse(&text, &options).map(|(request, _)| request),
        Route::Text.parse(&text, &options).map(|(request, _)| request),
        Messages.parse(&text, &options).map(|(request, _)| request),
        Responses::new(&options).parse(&text, &options).map(|(request, _)| request),
    ];
    let chats = requests.into_iter().flatten().filter_map(|request| match request.prompt {
        Prompt::Chat(chat) => Some(chat),
        _ => None,
    });
    chats.collect()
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
        let (messages, responses) = (
            include_bytes!("../../../fuzz/seeds/request_body/messages.json"),
            include_bytes!("../../../fuzz/seeds/request_body/responses.json"),
        );
        assert_eq!([fuzz_request(messages).len(), fuzz_request(responses).len()], [1, 1]);
        for body in [body.to_string().as_bytes(), messages, responses] {
            for at in 0..body.len() {
                fuzz_request(&body[..at]);
                for byte in *b"\"\\[}0\xff" {
                    fuzz_request(&[&body[..at], &[byte], &body[at + 1..]].concat());
                }
            }
        }
    }
}
