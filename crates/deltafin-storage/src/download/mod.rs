//! Downloading the released bytes that a model lacks.

pub(crate) mod remote;

use std::sync::Arc;

use deltafin_cache::SourceError;
use deltafin_hub::{Hub, RemoteFile, Repo};
use parking_lot::Mutex;

use crate::{Downloader, Origin, Shard};

/// Fetches from `hub`. Nothing is sent until something is needed.
pub(crate) fn from_hub(hub: Hub) -> Arc<dyn Downloader> {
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

impl Downloader for FromHub {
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
