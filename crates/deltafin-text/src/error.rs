use std::{
    fmt::Display,
    io,
    path::{Path, PathBuf},
};

/// The result of this crate's fallible calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a tokenizer could not be opened, or could not encode or decode.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The folder holds neither kind of tokenizer.
    #[error(
        "{} has no tokenizer; copy the model's tiktoken.model or tokenizer.json, with its \
         tokenizer_config.json, into that folder",
        .0.display()
    )]
    NoTokenizer(PathBuf),

    /// A tokenizer file is missing or unreadable.
    #[error("cannot read {}: {cause}; check its permissions, or download it again", path.display())]
    Read {
        /// The file.
        path: PathBuf,
        /// What the system reported.
        cause: io::Error,
    },

    /// A tokenizer file does not hold what it should.
    #[error("{} is not usable: {reason}; download it again", path.display())]
    Damaged {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },

    /// A `tokenizer.json` is of a kind that is not implemented.
    #[error(
        "{} uses {feature}, which is not supported; use a model with a plain byte-level BPE tokenizer",
        path.display()
    )]
    Unsupported {
        /// The file.
        path: PathBuf,
        /// The part of it that is not implemented.
        feature: String,
    },

    /// The model has no chat format.
    #[error("this model has no chat template; give it a raw prompt, or use an instruct model")]
    NoChatTemplate,

    /// The model's chat template is faulty, or refused the conversation.
    #[error("the model's chat template failed: {0}; check the messages and the template")]
    Template(String),

    /// The request is at fault. The text names the field and what it should hold.
    #[error("{0}")]
    Request(String),

    /// A text has more ids than [`Tokenizer::give_up_beyond`](crate::Tokenizer::give_up_beyond) allows.
    #[error("the text has more than {0} tokens; shorten it")]
    TooLong(usize),

    /// The same for a prompt with images, none of which has been decoded.
    #[error(
        "the prompt is too long: it has {tokens} tokens with its images, and {limit} fit; shorten \
         it, or use fewer or smaller images"
    )]
    TooLongWithImages {
        /// Those of the whole prompt.
        tokens: usize,
        /// The most that are allowed.
        limit: usize,
    },

    /// Constrained decoding could not go on.
    #[error(
        "constrained decoding failed: {0}; simplify the schema, or send the request without it"
    )]
    Constraint(String),

    /// An id is outside the vocabulary.
    #[error("id {id} is not in the vocabulary; use ids of this tokenizer, which are below {size}")]
    UnknownId {
        /// The id.
        id: u32,
        /// One more than the largest id.
        size: usize,
    },

    /// The `tokenizers` crate refused a text.
    #[error("cannot tokenize the text: {0}; check that the tokenizer files are the model's own")]
    Encode(String),
}

impl Error {
    pub(crate) fn damaged(path: &Path, reason: impl Display) -> Self {
        Self::Damaged { path: path.to_owned(), reason: reason.to_string() }
    }

    pub(crate) fn request(message: impl Into<String>) -> Self {
        Self::Request(message.into())
    }
}
