//! What can go wrong in the cache.

use std::io;
use std::sync::Arc;

use deltafin_io::ReadError;

use crate::SourceError;

/// An error of the [`ExpertCache`](crate::ExpertCache). Every fetch that waits for the same expert
/// gets the same error.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CacheError {
    /// A piece of an expert has no good copy.
    #[error("expert {expert} of layer {layer} cannot be read: {error}; {remedy}")]
    Unreadable {
        /// The layer.
        layer: usize,
        /// The expert.
        expert: usize,
        /// The copies that were tried.
        error: ReadError,
        /// What the user can do.
        remedy: String,
    },
    /// The source could not find or download an expert, or refused its bytes.
    #[error("{0}")]
    Source(Arc<dyn std::error::Error + Send + Sync>),
    /// The caller asked for something that makes no sense.
    #[error("the expert cache was asked for {0}")]
    Invalid(String),
    /// The system would not give the memory or the threads.
    #[error("cannot set up the expert cache: {0}; give it less memory")]
    Resources(Arc<io::Error>),
}

impl From<SourceError> for CacheError {
    fn from(error: SourceError) -> Self {
        Self::Source(error.into())
    }
}

impl CacheError {
    pub(crate) fn resources(error: io::Error) -> Self {
        Self::Resources(Arc::new(error))
    }
}
