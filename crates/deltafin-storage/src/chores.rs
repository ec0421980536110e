//! Small helpers for long jobs on files.

use std::fs::{self, File};
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use deltafin_hub::disk;

use crate::{Error, Result};

/// Calls `work` on each item, in order of starting, from `workers` threads. The first error ends it.
pub(crate) fn in_parallel<T: Sync>(
    items: &[T],
    workers: usize,
    work: impl Fn(&T) -> Result<()> + Sync,
) -> Result<()> {
    in_parallel_with(0..items.len(), workers, || Ok(()), |(), index| work(&items[index]))
}

/// The same for a range of numbers, with one `state` a thread.
pub(crate) fn in_parallel_with<S>(
    numbers: Range<usize>,
    workers: usize,
    state: impl Fn() -> Result<S> + Sync,
    work: impl Fn(&mut S, usize) -> Result<()> + Sync,
) -> Result<()> {
    let next = AtomicUsize::new(numbers.start);
    let run = || {
        let mut state = state()?;
        loop {
            let number = next.fetch_add(1, Relaxed);
            if number >= numbers.end {
                return Ok(());
            }
            work(&mut state, number).inspect_err(|_| next.store(numbers.end, Relaxed))?;
        }
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> =
            (0..workers.max(1).min(numbers.len())).map(|_| scope.spawn(run)).collect();
        threads.into_iter().try_for_each(|thread| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    })
}

/// A whole file of at most `limit` bytes.
pub(crate) fn read_bounded(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let metadata = path.metadata().map_err(Error::io("read", path))?;
    if !metadata.is_file() || metadata.len() > limit {
        return Err(Error::bad_file(path, format!("is not a file of at most {limit} bytes")));
    }
    let mut bytes = Vec::with_capacity(metadata.len() as usize);
    let read = File::open(path).and_then(|file| file.take(limit).read_to_end(&mut bytes));
    read.map_err(Error::io("read", path))?;
    Ok(bytes)
}

/// The length of the regular file at `path`, if there is one.
pub(crate) fn file_len(path: &Path) -> Option<u64> {
    path.metadata().ok().filter(fs::Metadata::is_file).map(|metadata| metadata.len())
}

/// The bytes that may be written in `dir`, or where it would be made. `u64::MAX` if its file system
/// does not say.
pub fn free_space(dir: &Path) -> Result<u64> {
    Ok(disk::free_space(dir).map_err(Error::io("examine", dir))?.unwrap_or(u64::MAX))
}

/// A file that gets its name only once it is whole. Until then it is `.NAME.part`, and locked.
pub(crate) struct NewFile {
    pub(crate) file: File,
    part: PathBuf,
    path: PathBuf,
}

impl NewFile {
    /// Opens the file with whatever an earlier run wrote.
    pub(crate) fn resume(path: &Path) -> Result<Self> {
        let dir = path.parent().unwrap_or(Path::new("."));
        fs::create_dir_all(dir).map_err(Error::io("create", dir))?;
        let part = dir.join(format!(".{}.part", path.file_name().unwrap_or_default().display()));
        let open = || -> std::io::Result<File> {
            loop {
                let file = File::options()
                    .read(true)
                    .write(true)
                    .create(true)
                    .truncate(false)
                    .open(&part)?;
                file.lock()?;
                // The process that we waited for may have given this very file its name.
                let locked = file.metadata()?.ino();
                if part.metadata().is_ok_and(|named| named.ino() == locked) {
                    return Ok(file);
                }
            }
        };
        Ok(Self { file: open().map_err(Error::io("create", &part))?, part, path: path.into() })
    }

    pub(crate) fn create(path: &Path) -> Result<Self> {
        let new = Self::resume(path)?;
        new.set_len(0)?;
        Ok(new)
    }

    pub(crate) fn part(&self) -> &Path {
        &self.part
    }

    pub(crate) fn set_len(&self, len: u64) -> Result<()> {
        self.file.set_len(len).map_err(Error::io("write", &self.part))
    }

    pub(crate) fn len(&self) -> Result<u64> {
        Ok(self.file.metadata().map_err(Error::io("read", &self.part))?.len())
    }

    pub(crate) fn append(&self, bytes: &[u8]) -> Result<()> {
        self.write_at(bytes, self.len()?)
    }

    pub(crate) fn write_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        self.file.write_all_at(bytes, offset).map_err(Error::io("write", &self.part))
    }

    pub(crate) fn discard(self) -> Result<()> {
        fs::remove_file(&self.part).map_err(Error::io("delete", &self.part))
    }

    pub(crate) fn publish(self) -> Result<()> {
        disk::flush(&self.file).map_err(Error::io("write", &self.part))?;
        fs::rename(&self.part, &self.path).map_err(Error::io("write", &self.path))
    }
}
