//! A checkpoint's shards, on a hub.

use deltafin_hub::{RangeReader, RemoteFile, Repo};

use crate::files::NewFile;
use crate::{Error, Result, Shard, ShardRange};

/// Reads ranges of the shards that a local model came from.
pub struct Remote {
    repo: Repo,
    shards: Vec<Shard>,
}

impl Remote {
    pub fn new(repo: Repo, shards: &[Shard]) -> Self {
        Self { repo, shards: shards.to_vec() }
    }

    /// The hub's description of each shard. Fails if its shards are not ours, or its `config.json`
    /// is not the one given.
    pub fn identify(&self, config: Option<&[u8]>) -> Result<Vec<RemoteFile>> {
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
        if let Some(config) = config {
            find("config.json", &|file| file.digest.matches(config))?;
        }
        self.shards.iter().map(|shard| find(&shard.name, &|f| f.size == shard.bytes)).collect()
    }

    /// Fills `out` with `ranges`, back to back. `heard` is told of the bytes as they arrive.
    pub fn read(
        &self,
        ranges: &[ShardRange],
        mut out: &mut [u8],
        heard: &dyn Fn(u64),
    ) -> Result<()> {
        ranges.iter().try_for_each(|range| {
            self.open(range)?.take(range.len, &mut |bytes| {
                let now = out.split_off_mut(..bytes.len()).expect("room for every range");
                now.copy_from_slice(bytes);
                heard(bytes.len() as u64);
                Ok(())
            })
        })
    }

    /// Makes `file` hold `range`, going on from what it has.
    pub fn append(&self, range: &ShardRange, file: &NewFile, heard: &dyn Fn(u64)) -> Result<()> {
        if file.written()? > range.len {
            file.set_len(0)?;
        }
        let had = file.written()?;
        heard(had);
        let rest = ShardRange { offset: range.offset + had, len: range.len - had, ..*range };
        self.open(&rest)?.take(rest.len, &mut |bytes| {
            heard(bytes.len() as u64);
            file.append(bytes)
        })
    }

    /// Passes the bytes of `range` to `visit` as they arrive.
    pub fn visit(&self, range: &ShardRange, visit: &mut dyn FnMut(&[u8])) -> Result<()> {
        self.open(range)?.take(range.len, &mut |bytes| {
            visit(bytes);
            Ok(())
        })
    }

    /// Begins a range. Nothing is sent before its first byte is taken.
    pub fn open(&self, range: &ShardRange) -> Result<Stream> {
        let (Shard { name, bytes }, end) = (&self.shards[range.shard], range.offset + range.len);
        Ok(Stream(self.repo.range(name, *bytes, range.offset..end)?))
    }
}

/// A range that is arriving.
pub struct Stream(RangeReader);

impl Stream {
    /// Passes the next `len` bytes to `visit` as they arrive.
    pub fn take(&mut self, mut len: u64, visit: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let mut buffer = vec![0; len.min(128 << 10) as usize];
        while len > 0 {
            let wanted = len.min(buffer.len() as u64) as usize;
            let count = self.0.read(&mut buffer[..wanted])?;
            assert!(count > 0, "more was taken than the range has");
            visit(&buffer[..count])?;
            len -= count as u64;
        }
        Ok(())
    }
}
