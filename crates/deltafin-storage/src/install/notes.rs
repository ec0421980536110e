//! What an unfinished download keeps in the store's `download-v1` folder. Losing it costs only time.
//!
//! For shard number N, `N.start` holds the bytes before its tensors, `N.checked` says that it has
//! matched the hub's hash, and `.N-OFFSET.part` is the beginning of a large tensor.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use deltafin_hub::RemoteFile;

use crate::chores::{NewFile, read_bounded};
use crate::{Error, MAX_HEADER_BYTES, Result, ShardRange};

pub(super) struct Notes(PathBuf);

impl Notes {
    pub(super) fn in_store(dir: &Path) -> Self {
        Self(dir.join("download-v1"))
    }

    pub(super) fn start(&self, shard: usize) -> Option<Vec<u8>> {
        read_bounded(&self.0.join(format!("{shard}.start")), 8 + MAX_HEADER_BYTES).ok()
    }

    pub(super) fn save_start(&self, shard: usize, bytes: &[u8]) -> Result<()> {
        self.save(&format!("{shard}.start"), bytes)
    }

    pub(super) fn is_checked(&self, shard: usize, file: &RemoteFile) -> bool {
        let noted = read_bounded(&self.0.join(format!("{shard}.checked")), 64);
        noted.is_ok_and(|noted| noted == file.digest.to_string().as_bytes())
    }

    pub(super) fn set_checked(&self, shard: usize, file: &RemoteFile) -> Result<()> {
        self.save(&format!("{shard}.checked"), file.digest.to_string().as_bytes())
    }

    pub(super) fn set_unchecked(&self, shard: usize) -> Result<()> {
        let path = self.0.join(format!("{shard}.checked"));
        deleted(&path, fs::remove_file(&path))
    }

    pub(super) fn spool(&self, tensor: &ShardRange) -> Result<NewFile> {
        NewFile::resume(&self.0.join(format!("{}-{}", tensor.shard, tensor.offset)))
    }

    pub(super) fn delete(&self) -> Result<()> {
        deleted(&self.0, fs::remove_dir_all(&self.0))
    }

    fn save(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let file = NewFile::create(&self.0.join(name))?;
        file.append(bytes)?;
        file.publish()
    }
}

/// Makes the next setup check every shard of the store in `dir`, whatever it has found before.
pub(crate) fn forget_checks(dir: &Path) -> Result<()> {
    Notes::in_store(dir).delete()
}

fn deleted(path: &Path, result: std::io::Result<()>) -> Result<()> {
    match result {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(Error::io("delete", path)(error)),
        _ => Ok(()),
    }
}
