//! Every way in which a store changes its files.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use deltafin_sys::disk;
use deltafin_sys::file::{self, OpenOptionsExt, PositionedIo, flush, set_direct};
use deltafin_sys::size::decimal;

use crate::files::free_space;
use crate::{Error, Result};

#[cfg(feature = "testing")]
use super::faults;

/// A regular file's bytes, up to one more than `limit`.
pub(crate) fn read(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let metadata = path.metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    let mut bytes = Vec::with_capacity(metadata.len().min(limit) as usize + 1);
    File::open(path)?.take(limit + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Opens a file for writing, creating it if need be. A link could lead out of the store, so it is
/// refused.
pub(crate) fn open(path: &Path) -> Result<File> {
    #[cfg(feature = "testing")]
    faults::check_writable(path).map_err(Error::io("write", path))?;
    let mut options = File::options();
    options.read(true).write(true).create(true).no_follow();
    options.open(path).map_err(Error::io("write", path))
}

/// Fails if a file or folder exists and may not be written.
pub(crate) fn check_writable(path: &Path) -> io::Result<()> {
    #[cfg(feature = "testing")]
    faults::check_writable(path)?;
    file::check_writable(path)
}

/// Writes a file in `folder` and deletes it. A failing drive may claim to be writable until then.
pub(crate) fn try_writing(folder: &Path) -> Result<()> {
    let draft = folder.join(super::DRAFT_FILE);
    open(&draft)?
        .write_all(b"\n")
        .and_then(|()| fs::remove_file(&draft))
        .map_err(Error::io("write", &draft))
}

/// Whether the file system of `folder` has sparse files. exFAT and HFS+ have none.
pub(crate) fn has_holes(folder: &Path) -> Result<bool> {
    const PROBE: u64 = 16 << 20;
    let draft = folder.join(super::DRAFT_FILE);
    let lengthened = Writable::open(draft.clone())?.set_len(PROBE);
    let has_holes = allocated(&draft) < PROBE;
    remove(&draft)?;
    match lengthened {
        // A hole would have needed no space.
        Err(Error::Io { cause, .. }) if cause.kind() == io::ErrorKind::StorageFull => Ok(false),
        lengthened => lengthened.map(|()| has_holes),
    }
}

/// Refuses a drive that would take the space of the whole model for a part of it.
pub(crate) fn check_holes(dir: &Path) -> Result<()> {
    if has_holes(dir)? {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "the file system of {} has no sparse files, so it cannot hold part of a model; \
         use APFS, ext4, XFS or the like, or install the whole model",
        dir.display()
    )))
}

/// Creates a folder of the store's own, in a parent that exists.
pub(crate) fn make_folder(path: &Path) -> Result<()> {
    if path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir()) {
        return Ok(());
    }
    fs::create_dir(path).and_then(|()| sync_parent(path)).map_err(Error::io("create", path))
}

/// Makes a file hold `bytes`. It holds either those or its old ones at every moment.
pub(crate) fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    if read(path, bytes.len() as u64).is_ok_and(|old| old == bytes) {
        return Ok(());
    }
    let draft = path.with_file_name(super::DRAFT_FILE);
    let mut file = open(&draft)?;
    let mut write = || {
        file.set_len(0)?;
        file.write_all(bytes)?;
        flush(&file)?;
        #[cfg(feature = "testing")]
        faults::step(path, || Ok(()))?;
        fs::rename(&draft, path)?;
        sync_parent(path)
    };
    write().map_err(Error::io("write", path))
}

/// Renames a file to `NAME.changed-N`, with the first N that is free, and returns that path.
pub(crate) fn move_aside(path: &Path) -> Result<PathBuf> {
    let mut number = 1;
    loop {
        let aside = path.with_added_extension(format!("changed-{number}"));
        if aside.symlink_metadata().is_err() {
            fs::rename(path, &aside).map_err(Error::io("rename", path))?;
            return Ok(aside);
        }
        number += 1;
    }
}

/// Deletes a file, if it exists.
pub(crate) fn remove(path: &Path) -> Result<()> {
    #[cfg(feature = "testing")]
    faults::step(path, || Ok(())).map_err(Error::io("delete", path))?;
    match fs::remove_file(path) {
        Err(e) if e.kind() != io::ErrorKind::NotFound => Err(Error::io("delete", path)(e)),
        _ => Ok(()),
    }
}

fn sync_parent(path: &Path) -> io::Result<()> {
    let folder = File::open(path.parent().unwrap_or(path))?;
    // Some file systems cannot do this to a folder, and have no other way.
    let _ = flush(&folder);
    Ok(())
}

/// A file that is changed in place.
pub(crate) struct Writable {
    file: File,
    path: PathBuf,
}

impl Writable {
    pub(crate) fn open(path: PathBuf) -> Result<Self> {
        Ok(Self { file: open(&path)?, path })
    }

    /// Bypasses the page cache where the file system can. Writes must be aligned from now on.
    pub(crate) fn uncached(self) -> Self {
        let _ = set_direct(&self.file, true);
        self
    }

    pub(crate) fn write_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        let write = |bytes| match self.file.write_all_at(bytes, offset) {
            // Some file systems accept the flag and refuse the writes.
            Err(e) if e.kind() == io::ErrorKind::InvalidInput => {
                set_direct(&self.file, false)?;
                self.file.write_all_at(bytes, offset)
            }
            result => result,
        };
        #[cfg(feature = "testing")]
        faults::step(&self.path, || write(&bytes[..bytes.len() / 2]))
            .and_then(|()| faults::take(&self.path, bytes.len()))
            .map_err(Error::io("write", &self.path))?;
        write(bytes).map_err(Error::io("write", &self.path))
    }

    pub(crate) fn sync(&self) -> Result<()> {
        flush(&self.file).map_err(Error::io("write", &self.path))
    }

    pub(crate) fn len(&self) -> Result<u64> {
        Ok(self.file.metadata().map_err(Error::io("examine", &self.path))?.len())
    }

    pub(crate) fn set_len(&self, len: u64) -> Result<()> {
        self.file.set_len(len).map_err(Error::io("resize", &self.path))
    }

    /// Lengthens a file of weights to `len`, if it is shorter. The new space is set aside at once
    /// where the file system has no holes. If all of it `will_be_filled`, that is also done where
    /// they are better avoided.
    pub(crate) fn grow(&self, len: u64, will_be_filled: bool) -> Result<()> {
        /// A drive may take longer than a few seconds to write this many zeros.
        const SLOW_TO_CLEAR: u64 = 4 << 30;
        let growth = len.saturating_sub(self.len()?);
        if growth == 0 {
            return Ok(());
        }
        let has_holes = has_holes(&self.path.with_file_name(super::BACKUP_FOLDER))?;
        if has_holes && !(will_be_filled && file::AVOIDS_SPARSE_FILES) {
            return self.set_len(len);
        }
        let free = Volume::of(&self.path)?.free;
        if !has_holes && growth > free {
            let cause = format!(
                "its file system has no sparse files, so it needs {} at once, and {} is free",
                decimal(growth),
                decimal(free)
            );
            let cause = io::Error::new(io::ErrorKind::StorageFull, cause);
            return Err(Error::io("resize", &self.path)(cause));
        }
        if !has_holes && growth > SLOW_TO_CLEAR {
            tracing::warn!(
                "the file system of {} has no sparse files, so it may write {} of zeros before the \
                 weights, with no sign of progress; APFS, ext4 and XFS do not",
                self.path.display(),
                decimal(growth)
            );
        }
        file::preallocate(&self.file, len).map_err(Error::io("resize", &self.path))
    }

    /// Gives a range's space back to the file system, if that has sparse files.
    pub(crate) fn punch(&self, range: Range<u64>) -> Result<()> {
        #[cfg(feature = "testing")]
        faults::step(&self.path, || Ok(())).map_err(Error::io("shrink", &self.path))?;
        file::punch_hole(&self.file, range).map_err(Error::io("shrink", &self.path))
    }
}

/// The space that a file takes, which is less than its length if it has holes.
pub(crate) fn allocated(path: &Path) -> u64 {
    path.metadata().map_or(0, |metadata| file::allocated_bytes(&metadata))
}

/// The file system that holds a path, or would if it were created.
#[derive(Clone, Debug)]
pub(crate) struct Volume {
    /// The nearest folder that exists.
    pub(crate) folder: PathBuf,
    /// Equal for all that share their free space, as the volumes of an APFS container do.
    pub(crate) device: u64,
    /// `u64::MAX` if the file system does not say.
    pub(crate) free: u64,
}

impl Volume {
    pub(crate) fn of(path: &Path) -> Result<Self> {
        let folder = disk::nearest_existing(path);
        #[cfg(feature = "testing")]
        if let Some(volume) = faults::small_drive(path) {
            return Ok(volume);
        }
        let device = disk::pool(folder).map_err(Error::io("examine", folder))?;
        Ok(Self { folder: folder.to_owned(), device, free: free_space(folder)? })
    }

    /// The device of the whole disk, where the system says that this is a partition. Otherwise its own.
    pub(crate) fn disk(&self) -> u64 {
        disk::whole_disk(self.device)
    }

    /// The free bytes that a plan may count on. File systems need some for their own tables.
    pub(crate) fn usable(&self) -> u64 {
        self.free - (self.free / 100).min(1 << 30)
    }
}
