//! Whole files: resumed across runs, hashed, and given their name only when they are right.

use std::fs::{self, File, TryLockError};
use std::io::{self, Seek, Write};
use std::path::Path;

use deltafin_sys::file::flush;

use crate::check_space;
use crate::error::at;
use crate::file::{BUFFER_BYTES, hash, partial_path};
use crate::{Digest, Error, RemoteFile, Repo, Result};

const TRIES: u32 = 3;

impl Repo {
    /// Downloads `file` to `path`, unless it [is there](RemoteFile::is_at). `progress` hears how
    /// many of its bytes are on disk.
    ///
    /// An interrupted download continues from `.NAME.part` beside `path`. A second process that
    /// wants the same file waits for the first.
    pub fn download(
        &self,
        file: &RemoteFile,
        path: &Path,
        progress: &mut dyn FnMut(u64),
    ) -> Result<()> {
        if file.is_at(path) {
            progress(file.size);
            return Ok(());
        }
        let dir = path.parent().filter(|dir| *dir != Path::new("")).unwrap_or(Path::new("."));
        fs::create_dir_all(dir).map_err(at(dir))?;
        let partial_path = partial_path(path);
        let mut partial = lock(&partial_path).map_err(at(&partial_path))?;
        if file.is_at(path) {
            // Another process finished it; whatever has the partial name now is empty.
            let _ = fs::remove_file(&partial_path);
            progress(file.size);
            return Ok(());
        }
        check_space(dir, file.missing_at(path))?;

        for tried in 1.. {
            let found = self.complete(file, &mut partial, &partial_path, progress)?;
            if found == file.digest {
                break;
            }
            partial.set_len(0).map_err(at(&partial_path))?;
            let what = self.describe(&file.name);
            if tried == TRIES {
                let (expected, found) = (file.digest.to_string(), found.to_string());
                return Err(Error::Checksum { what, expected, found });
            }
            tracing::warn!("{what} arrived damaged; downloading it again");
        }
        flush(&partial).map_err(at(&partial_path))?;
        fs::rename(&partial_path, path).map_err(at(path))
    }

    /// Appends what `partial` lacks, and returns the digest of the whole.
    fn complete(
        &self,
        file: &RemoteFile,
        partial: &mut File,
        path: &Path,
        progress: &mut dyn FnMut(u64),
    ) -> Result<Digest> {
        if partial.metadata().map_err(at(path))?.len() > file.size {
            partial.set_len(0).map_err(at(path))?;
        }
        let mut hasher = file.digest.hasher(file.size);
        partial.rewind().map_err(at(path))?;
        let mut done = hash(partial, &mut hasher).map_err(at(path))?;
        let mut reader = self.range(&file.name, file.size, done..file.size)?;
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            progress(done);
            let count = reader.read(&mut buffer)?;
            if count == 0 {
                return Ok(hasher.finish());
            }
            partial.write_all(&buffer[..count]).map_err(at(path))?;
            hasher.update(&buffer[..count]);
            done += count as u64;
        }
    }
}

fn lock(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).append(true).create(true).open(path)?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            tracing::warn!("waiting for another process that is writing {}", path.display());
            file.lock()?;
        }
        Err(TryLockError::Error(error)) => return Err(error),
    }
    Ok(file)
}
