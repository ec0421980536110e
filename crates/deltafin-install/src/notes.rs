//! What an unfinished download keeps in the store's `download-v1` folder. Losing it costs only time.
//!
//! For shard number N, `N.start` holds the bytes before its tensors, `N.checked` says that it has
//! matched the hub's hash, and `.N-OFFSET.part` is the beginning of a large tensor.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use deltafin_hub::RemoteFile;
use deltafin_storage::internal::{MAX_HEADER_BYTES, NewFile, ShardRange, read_bounded};
use deltafin_storage::store::DOWNLOAD_FOLDER;
use deltafin_storage::{Error, Result};

pub(crate) struct Notes(PathBuf);

impl Notes {
    pub(crate) fn in_store(dir: &Path) -> Self {
        Self(dir.join(DOWNLOAD_FOLDER))
    }

    pub(crate) fn start(&self, shard: usize) -> Option<Vec<u8>> {
        read_bounded(&self.0.join(format!("{shard}.start")), 8 + MAX_HEADER_BYTES).ok()
    }

    pub(crate) fn save_start(&self, shard: usize, bytes: &[u8]) -> Result<()> {
        self.save(&format!("{shard}.start"), bytes)
    }

    pub(crate) fn is_checked(&self, shard: usize, file: &RemoteFile) -> bool {
        let noted = read_bounded(&self.0.join(format!("{shard}.checked")), 64);
        noted.is_ok_and(|noted| noted == file.digest.to_string().as_bytes())
    }

    pub(crate) fn set_checked(&self, shard: usize, file: &RemoteFile) -> Result<()> {
        self.save(&format!("{shard}.checked"), file.digest.to_string().as_bytes())
    }

    pub(crate) fn set_unchecked(&self, shard: usize) -> Result<()> {
        let path = self.0.join(format!("{shard}.checked"));
        deleted(&path, fs::remove_file(&path))
    }

    pub(crate) fn spool(&self, tensor: &ShardRange) -> Result<NewFile> {
        NewFile::resume(&self.0.join(format!("{}-{}", tensor.shard, tensor.offset)))
    }

    fn save(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let file = NewFile::create(&self.0.join(name))?;
        file.append(bytes)?;
        file.publish()
    }
}

fn deleted(path: &Path, result: std::io::Result<()>) -> Result<()> {
    match result {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(Error::io("delete", path)(error)),
        _ => Ok(()),
    }
}
