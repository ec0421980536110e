//! Reading small files, and writing ones that may be resumed.

use std::fs::{self, File};
use std::io::Read;

use std::path::{Path, PathBuf};

use deltafin_sys::disk;
use deltafin_sys::file::{FileId, PositionedIo, flush};

use crate::{Error, Result};

/// A whole file of at most `limit` bytes.
pub fn read_bounded(path: &Path, limit: u64) -> Result<Vec<u8>> {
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
pub fn file_len(path: &Path) -> Option<u64> {
    path.metadata().ok().filter(fs::Metadata::is_file).map(|metadata| metadata.len())
}

/// The bytes that may be written in `dir`, or where it would be made. `u64::MAX` if its file system
/// does not say.
pub fn free_space(dir: &Path) -> Result<u64> {
    Ok(disk::free_space(dir).map_err(Error::io("examine", dir))?.unwrap_or(u64::MAX))
}

/// A file that gets its name only once it is whole. Until then it is `.NAME.part`, and locked.
pub struct NewFile {
    pub file: File,
    part: PathBuf,
    path: PathBuf,
}

impl NewFile {
    /// Opens the file with whatever an earlier run wrote.
    pub fn resume(path: &Path) -> Result<Self> {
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
                if FileId::at(&part) == Some(FileId::of(&file.metadata()?)) {
                    return Ok(file);
                }
            }
        };
        Ok(Self { file: open().map_err(Error::io("create", &part))?, part, path: path.into() })
    }

    pub fn create(path: &Path) -> Result<Self> {
        let new = Self::resume(path)?;
        new.set_len(0)?;
        Ok(new)
    }

    pub fn part(&self) -> &Path {
        &self.part
    }

    pub fn set_len(&self, len: u64) -> Result<()> {
        self.file.set_len(len).map_err(Error::io("write", &self.part))
    }

    pub fn written(&self) -> Result<u64> {
        Ok(self.file.metadata().map_err(Error::io("read", &self.part))?.len())
    }

    pub fn append(&self, bytes: &[u8]) -> Result<()> {
        self.write_at(bytes, self.written()?)
    }

    pub fn write_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        self.file.write_all_at(bytes, offset).map_err(Error::io("write", &self.part))
    }

    pub fn discard(self) -> Result<()> {
        fs::remove_file(&self.part).map_err(Error::io("delete", &self.part))
    }

    pub fn publish(self) -> Result<()> {
        flush(&self.file).map_err(Error::io("write", &self.part))?;
        fs::rename(&self.part, &self.path).map_err(Error::io("write", &self.path))
    }
}
