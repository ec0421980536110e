//! Text in and out of Deltafin's models: tokenizers, chat formats and the streaming output parser.
//!
//! [`Tokenizer::open`] reads Kimi K3's `tiktoken.model`, whose chat format is built in, or a
//! byte-level BPE `tokenizer.json` with its Jinja chat template. Either way the text of a chat
//! message stays text: spelling a control token never produces one.
//!
//! A message to K3 may hold [images](Image), which are scaled here and keep their place in the
//! [`Prompt`].
//!
//! The `constraints` feature adds `Tokenizer::constraint`, which guarantees a request's
//! `response_format` and `tool_choice` while tokens are chosen.
//!
//! ```
//! use deltafin_text::{ChatRequest, Message, Tokenizer};
//!
//! # let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/tiny-k3-tokenizer");
//! let tokenizer = Tokenizer::open(folder)?;
//! let prompt = tokenizer.encode_chat(&ChatRequest::new(vec![Message::user("Hi")]))?;
//!
//! let mut parser = tokenizer.parser(&prompt);
//! # let generated = [&tokenizer.encode("Easy.")?, tokenizer.end_thinking_ids(), &tokenizer.encode("Hello!")?].concat();
//! for id in generated {
//!     for event in parser.push(id) {
//!         println!("{event:?}");
//!     }
//! }
//! let (_last_events, reply) = parser.finish();
//! assert_eq!((reply.reasoning.as_str(), reply.content.as_str()), ("Easy.", "Hello!"));
//! # Ok::<(), deltafin_text::Error>(())
//! ```

#[cfg(feature = "constraints")]
mod constraint;
mod decoder;
mod error;
mod field;
mod files;
mod image;
#[doc(hidden)]
pub mod json;
mod k3;
mod parser;
mod request;
mod segments;
mod stop;
mod surrogates;
mod template;
mod tokenizer;
mod turn;
mod vocabulary;

pub use self::image::{Canvas, Image, ImageLimits, PromptImage, ScaledImage};
#[cfg(feature = "constraints")]
pub use constraint::Constraint;
pub use decoder::Decoder;
pub use error::{Error, Result};
pub use parser::{Event, FinishReason, Parser, Reply, ToolCall};
pub use request::{ChatRequest, Message, Part, ReasoningEffort, ResponseFormat, Tool, ToolChoice};
pub use stop::StopStrings;
pub use tokenizer::{Controls, Prompt, Tokenizer};
pub use turn::TurnParser;

/// For the server's other protocols, which read the same conversations from other JSON.
#[doc(hidden)]
pub mod internal {
    pub use crate::field::Field;
    pub use crate::request::{Thinking, response_format};
    pub use crate::surrogates::replace_unpaired;
}
