use std::io;
use std::path::{Path, PathBuf};

use deltafin_sys::size;

/// The result of a call into this crate.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a request or a download failed. No variant holds the token or a signed address.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message describes its variant and fields")]
pub enum Error {
    #[error("{0}")]
    Invalid(String),

    #[error(
        "the hub refused access to {what} (HTTP {status}); check the name, accept the model's \
         licence on its page, and set HF_TOKEN to a token that may read it"
    )]
    Denied { what: String, status: u16 },

    #[error(
        "the hub does not accept the token in {token_source}, and refuses {what} without one; run \
         `hf auth login`, or set HF_TOKEN to a token that has not expired"
    )]
    BadToken { what: String, token_source: String },

    #[error("the hub does not have {what}; check the repository and the revision")]
    NotFound { what: String },

    #[error(
        "cannot download {what} from {host}: {reason}; check the connection and HF_ENDPOINT, \
         then run the same command again to resume"
    )]
    Network { what: String, host: String, reason: String },

    #[error(
        "the hub's answer for {what} is unusable: {reason}; try again later, or set HF_ENDPOINT \
         to another mirror"
    )]
    Answer { what: String, reason: String },

    #[error(
        "{what} keeps arriving with the checksum {found} instead of {expected}; check this \
         machine's memory and any proxy, or set HF_ENDPOINT to another mirror"
    )]
    Checksum { what: String, expected: String, found: String },

    #[error(
        "{} needs {} more but has {} free; make room there and run the same command \
         again",
        dir.display(), size::decimal(*needed), size::decimal(*free)
    )]
    NoSpace { dir: PathBuf, needed: u64, free: u64 },

    #[error(
        "cannot use {}: {error}; put that right and run the same command again to resume",
        path.display()
    )]
    Io { path: PathBuf, error: io::Error },
}

pub(crate) fn at(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::Io { path: path.to_owned(), error }
}
