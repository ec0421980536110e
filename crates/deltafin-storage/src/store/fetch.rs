//! How a store gets released bytes that it lacks.

use std::sync::Arc;

use deltafin_hub::{Hub, RemoteFile, Repo};
use parking_lot::Mutex;

use super::Origin;
use crate::Shard;
use crate::cache::SourceError;

/// A way to download released bytes, for sparse stores and for repairs.
pub(crate) trait Fetch: Send + Sync {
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

/// Fetches from `hub`. Nothing is sent until something is needed.
pub(crate) fn from_hub(hub: Hub) -> Arc<dyn Fetch> {
    Arc::new(FromHub { hub, listed: Mutex::new(None) })
}

struct FromHub {
    hub: Hub,
    /// The origin that was asked for last, and its files.
    listed: Mutex<Option<(Origin, Repo, Vec<RemoteFile>)>>,
}

impl FromHub {
    fn find(&self, origin: &Origin, shard: &Shard) -> Result<(Repo, RemoteFile), SourceError> {
        let mut listed = self.listed.lock();
        let (_, repo, files) = match listed.take().filter(|(known, ..)| known == origin) {
            Some(known) => listed.insert(known),
            None => {
                let repo = self.hub.repo(&origin.repo, &origin.revision)?;
                let files = repo.files()?;
                listed.insert((origin.clone(), repo, files))
            }
        };
        let file = files.iter().find(|file| file.name == shard.name && file.size == shard.bytes);
        let file = file.ok_or_else(|| {
            format!(
                "{} at {} has no {} of {} bytes, so this store does not come from there; \
                 check HF_ENDPOINT",
                repo.id(),
                repo.commit(),
                shard.name,
                shard.bytes
            )
        })?;
        Ok((repo.clone(), file.clone()))
    }
}

impl Fetch for FromHub {
    fn fetch(
        &self,
        origin: &Origin,
        shard: &Shard,
        offset: u64,
        out: &mut [u8],
    ) -> Result<(), SourceError> {
        let (repo, file) = self.find(origin, shard)?;
        Ok(repo.read_at(&file.name, file.size, offset, out)?)
    }
}
