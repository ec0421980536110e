//! Every way in which a store changes its files.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use deltafin_hub::disk::flush;
use deltafin_io::set_direct;
use rustix::fs::{Access, OFlags};
use rustix::io::Errno;

#[cfg(test)]
use super::tests::faults;
use crate::chores::free_space;
use crate::{Error, Result};

/// A regular file's bytes, up to one more than `limit`.
pub(super) fn read(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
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
pub(super) fn open(path: &Path) -> Result<File> {
    #[cfg(test)]
    faults::check_writable(path).map_err(Error::io("write", path))?;
    let mut options = File::options();
    options.read(true).write(true).create(true).custom_flags(OFlags::NOFOLLOW.bits() as i32);
    options.open(path).map_err(Error::io("write", path))
}

/// Fails if a file or folder exists and may not be written.
pub(super) fn check_writable(path: &Path) -> io::Result<()> {
    #[cfg(test)]
    faults::check_writable(path)?;
    match rustix::fs::access(path, Access::WRITE_OK) {
        Err(Errno::NOENT) => Ok(()),
        result => Ok(result?),
    }
}

/// Creates a folder of the store's own, in a parent that exists.
pub(super) fn make_folder(path: &Path) -> Result<()> {
    if path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir()) {
        return Ok(());
    }
    fs::create_dir(path).and_then(|()| sync_parent(path)).map_err(Error::io("create", path))
}

/// Makes a file hold `bytes`. It holds either those or its old ones at every moment.
pub(super) fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    if read(path, bytes.len() as u64).is_ok_and(|old| old == bytes) {
        return Ok(());
    }
    let draft = path.with_file_name(super::DRAFT_FILE);
    let mut file = open(&draft)?;
    let mut write = || {
        file.set_len(0)?;
        file.write_all(bytes)?;
        flush(&file)?;
        #[cfg(test)]
        faults::step(path, || Ok(()))?;
        fs::rename(&draft, path)?;
        sync_parent(path)
    };
    write().map_err(Error::io("write", path))
}

/// Renames a file to `NAME.changed-N`, with the first N that is free, and returns that path.
pub(super) fn move_aside(path: &Path) -> Result<PathBuf> {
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
pub(super) fn remove(path: &Path) -> Result<()> {
    #[cfg(test)]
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
pub(super) struct Writable {
    file: File,
    path: PathBuf,
}

impl Writable {
    pub(super) fn open(path: PathBuf) -> Result<Self> {
        Ok(Self { file: open(&path)?, path })
    }

    /// Bypasses the page cache where the file system can. Writes must be aligned from now on.
    pub(super) fn uncached(self) -> Self {
        let _ = set_direct(&self.file, true);
        self
    }

    pub(super) fn write_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        let write = |bytes| match self.file.write_all_at(bytes, offset) {
            // Some file systems accept the flag and refuse the writes.
            Err(e) if Errno::from_io_error(&e) == Some(Errno::INVAL) => {
                set_direct(&self.file, false)?;
                self.file.write_all_at(bytes, offset)
            }
            result => result,
        };
        #[cfg(test)]
        faults::step(&self.path, || write(&bytes[..bytes.len() / 2]))
            .and_then(|()| faults::take(&self.path, bytes.len()))
            .map_err(Error::io("write", &self.path))?;
        write(bytes).map_err(Error::io("write", &self.path))
    }

    pub(super) fn sync(&self) -> Result<()> {
        flush(&self.file).map_err(Error::io("write", &self.path))
    }

    pub(super) fn len(&self) -> Result<u64> {
        Ok(self.file.metadata().map_err(Error::io("examine", &self.path))?.len())
    }

    pub(super) fn set_len(&self, len: u64) -> Result<()> {
        self.file.set_len(len).map_err(Error::io("resize", &self.path))
    }

    /// Gives a range's space back to the file system, if that has sparse files.
    pub(super) fn punch(&self, range: Range<u64>) -> Result<()> {
        #[cfg(test)]
        faults::step(&self.path, || Ok(())).map_err(Error::io("shrink", &self.path))?;
        let unsupported = [Errno::NOTSUP, Errno::OPNOTSUPP, Errno::NOSYS, Errno::NOTTY];
        match punch(&self.file, range.start, range.end - range.start) {
            Err(e) if unsupported.iter().any(|&u| Errno::from_io_error(&e) == Some(u)) => Ok(()),
            result => result.map_err(Error::io("shrink", &self.path)),
        }
    }
}

#[cfg(target_os = "linux")]
fn punch(file: &File, offset: u64, len: u64) -> io::Result<()> {
    use rustix::fs::{FallocateFlags, fallocate};
    let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    Ok(rustix::io::retry_on_intr(|| fallocate(file, mode, offset, len))?)
}

#[cfg(target_os = "macos")]
fn punch(file: &File, offset: u64, len: u64) -> io::Result<()> {
    use std::os::fd::AsRawFd;
    let (fp_offset, fp_length) = (offset as libc::off_t, len as libc::off_t);
    let hole = libc::fpunchhole_t { fp_flags: 0, reserved: 0, fp_offset, fp_length };
    // SAFETY: the descriptor is open, and this command reads one `fpunchhole_t` during the call.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_PUNCHHOLE, &raw const hole) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// The space that a file takes, which is less than its length if it has holes.
pub(super) fn allocated(path: &Path) -> u64 {
    path.metadata().map_or(0, |metadata| metadata.blocks() * 512)
}

/// The file system that holds a path, or would if it were created.
#[derive(Clone, Debug)]
pub(super) struct Volume {
    /// The nearest folder that exists.
    pub(super) folder: PathBuf,
    pub(super) device: u64,
    /// `u64::MAX` if the file system does not say.
    pub(super) free: u64,
}

impl Volume {
    pub(super) fn of(path: &Path) -> Result<Self> {
        let folder = path.ancestors().find(|folder| folder.exists()).unwrap_or(path);
        #[cfg(test)]
        if let Some(volume) = faults::small_drive(path) {
            return Ok(volume);
        }
        let device = folder.metadata().map_err(Error::io("examine", folder))?.dev();
        Ok(Self { folder: folder.to_owned(), device, free: free_space(folder)? })
    }

    /// The device of the whole disk, where Linux says that this is a partition. Otherwise its own.
    pub(super) fn disk(&self) -> u64 {
        #[cfg(target_os = "linux")]
        {
            use rustix::fs::{major, makedev, minor};
            let node = format!("/sys/dev/block/{}:{}", major(self.device), minor(self.device));
            if Path::new(&node).join("partition").exists()
                && let Ok(whole) = fs::read_to_string(format!("{node}/../dev"))
                && let Some((major, minor)) = whole.trim().split_once(':')
                && let (Ok(major), Ok(minor)) = (major.parse(), minor.parse())
            {
                return makedev(major, minor);
            }
        }
        self.device
    }

    /// The free bytes that a plan may count on. File systems need some for their own tables.
    pub(super) fn usable(&self) -> u64 {
        self.free - (self.free / 100).min(1 << 30)
    }
}
