//! Who may use a store when. The system drops these locks when their process dies.

use std::fs::{File, TryLockError};
use std::path::Path;
use std::thread;
use std::time::Duration;

use super::disk;
use crate::{Error, Result};

/// Its presence also marks a folder as ours before there is a manifest.
pub(crate) const FILE: &str = "deltafin.lock";

pub(crate) struct Lock(File);

impl Lock {
    /// The right to write to one of a store's folders, which one process has at a time.
    pub(crate) fn write(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE);
        // A repair goes on without a folder that has become read-only, and must still be alone.
        let file = match disk::check_writable(&path) {
            Ok(()) => disk::open(&path)?,
            Err(_) => File::open(&path).map_err(Error::io("lock", &path))?,
        };
        match file.try_lock() {
            Ok(()) => Ok(Self(file)),
            Err(TryLockError::WouldBlock) => Err(busy(folder, "is writing to it")),
            Err(TryLockError::Error(e)) => Err(Error::io("lock", &path)(e)),
        }
    }

    /// The assurance that no weights move or vanish, which any number of processes can have.
    ///
    /// It is a lock on the folder itself, so it needs no right to write.
    pub(crate) fn read(dir: &Path) -> Result<Self> {
        let lock = Self(File::open(dir).map_err(Error::io("open", dir))?);
        // An eviction is over in moments.
        for _ in 0..40 {
            if !matches!(lock.0.try_lock_shared(), Err(TryLockError::WouldBlock)) {
                return Ok(lock);
            }
            thread::sleep(Duration::from_millis(50));
        }
        Err(busy(dir, "is moving its weights"))
    }

    /// Runs `work` while nobody else has a [read](Self::read) lock, or fails if somebody has.
    pub(crate) fn alone<T>(&self, dir: &Path, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let result = match self.0.try_lock() {
            Err(TryLockError::WouldBlock) => Err(busy(dir, "has the model open")),
            // A file system that cannot lock folders leaves it to the checksums.
            _ => work(),
        };
        // Even an attempt that fails may have released the shared lock.
        let _ = self.0.lock_shared();
        result
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough while a child process that is being started shares the file.
        let _ = self.0.unlock();
    }
}

fn busy(path: &Path, activity: &'static str) -> Error {
    Error::Busy { path: path.to_owned(), activity }
}
