//! A checkpoint's shards, on a hub.

use std::sync::Arc;

use deltafin_hub::{Hub, RemoteFile, Repo};
use parking_lot::Mutex;

use crate::{Error, Result, Shard, ShardRange};

/// Reads ranges of the shards that a local model came from. Nothing is sent before the first read.
pub(crate) struct Remote {
    repo: Repo,
    shards: Vec<Shard>,
    /// The local `config.json`, which the repository must have too.
    config: Option<Vec<u8>>,
    /// One for each shard.
    files: Mutex<Option<Arc<[RemoteFile]>>>,
}

impl Remote {
    pub(crate) fn new(hub: &Hub, id: &str, commit: &str, shards: &[Shard]) -> Result<Self> {
        let repo = hub.repo(id, commit)?;
        Ok(Self { repo, shards: shards.to_vec(), config: None, files: Mutex::default() })
    }

    /// For a model whose origin is only presumed: refuses a repository with another configuration.
    pub(crate) fn expecting_config(self, config: Vec<u8>) -> Self {
        Self { config: Some(config), ..self }
    }

    /// The hub's description of each shard.
    pub(crate) fn files(&self) -> Result<Arc<[RemoteFile]>> {
        let mut known = self.files.lock();
        if let Some(files) = &*known {
            return Ok(Arc::clone(files));
        }
        let listed = self.repo.files()?;
        let find = |name: &str, same: &dyn Fn(&RemoteFile) -> bool| {
            listed.iter().find(|file| file.name == name && same(file)).cloned().ok_or_else(|| {
                Error::Invalid(format!(
                    "this model is not {} at {}, whose {name} is different, so nothing can be \
                     downloaded for it; install it afresh with `deltafin setup`",
                    self.repo.id(),
                    self.repo.commit()
                ))
            })
        };
        if let Some(config) = &self.config {
            find("config.json", &|file| file.digest.matches(config))?;
        }
        let files = self.shards.iter().map(|shard| find(&shard.name, &|f| f.size == shard.bytes));
        Ok(Arc::clone(known.insert(files.collect::<Result<_>>()?)))
    }

    /// Fills `out` with `ranges`, back to back. `heard` is told of the bytes as they arrive.
    pub(crate) fn read(
        &self,
        ranges: &[ShardRange],
        mut out: &mut [u8],
        heard: &dyn Fn(u64),
    ) -> Result<()> {
        ranges.iter().try_for_each(|range| {
            self.stream(range, &mut |bytes| {
                let now = out.split_off_mut(..bytes.len()).expect("room for every range");
                now.copy_from_slice(bytes);
                heard(bytes.len() as u64);
                Ok(())
            })
        })
    }

    /// Passes the bytes of `range` to `visit` as they arrive.
    pub(crate) fn stream(
        &self,
        range: &ShardRange,
        visit: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let file = &self.files()?[range.shard];
        let mut reader = self.repo.range(file, range.offset..range.offset + range.len)?;
        let mut buffer = vec![0; range.len.min(128 << 10) as usize];
        loop {
            match reader.read(&mut buffer)? {
                0 => return Ok(()),
                count => visit(&buffer[..count])?,
            }
        }
    }
}
