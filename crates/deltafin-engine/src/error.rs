//! Why a request was refused or failed.

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each message names the cause and the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message describes its variant")]
pub enum Error {
    #[error("the queue of {limit} requests is full; try again later")]
    QueueFull { limit: usize },

    #[error("{}", deltafin_model::Error::ContextExceeded {
        tokens: *.tokens, limit: *.limit, by_memory: *.by_memory
    })]
    ContextExceeded { tokens: usize, limit: usize, by_memory: bool },

    /// The request can never work as it is.
    #[error("{0}")]
    Invalid(String),

    /// The model could not go on. Other requests may still work.
    #[error("{0}")]
    Model(std::sync::Arc<deltafin_model::Error>),
    #[error("the engine lost this request; this is a bug in Deltafin, please report it")]
    Lost,

    #[error("the engine has been shut down; send the request again once it is back")]
    Stopped,
}

impl Error {
    pub(crate) fn rejected(error: deltafin_model::Error) -> Self {
        match error {
            deltafin_model::Error::ContextExceeded { tokens, limit, by_memory } => {
                Self::ContextExceeded { tokens, limit, by_memory }
            }
            other => Self::Invalid(other.to_string()),
        }
    }
}
