//! Where a model was released, and how to get its bytes from there.

use deltafin_cache::SourceError;
use serde::{Deserialize, Serialize};

use crate::Shard;

/// Where a store's weights were released.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Origin {
    /// The repository, such as `moonshotai/Kimi-K3`.
    pub repo: String,
    /// A commit. A branch would not name the same bytes for ever.
    pub revision: String,
}

impl Origin {
    /// The commit `revision` of `repo`.
    pub fn new(repo: impl Into<String>, revision: impl Into<String>) -> Self {
        Self { repo: repo.into(), revision: revision.into() }
    }
}

/// A way to download released bytes, for sparse stores and for repairs.
pub(crate) trait Downloader: Send + Sync {
    /// Fills `out` with the bytes of `shard` from `offset` on. Several threads call this at once.
    ///
    /// `origin` comes from a manifest, so it is untrusted text.
    fn fetch(
        &self,
        origin: &Origin,
        shard: &Shard,
        offset: u64,
        out: &mut [u8],
    ) -> Result<(), SourceError>;
}
