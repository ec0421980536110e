//! Files: positioned and uncached I/O, holes, identities, and writes that last.

use std::ffi::OsString;
use std::fs::{File, Metadata, OpenOptions};
use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;

use crate::os;

/// Reads and writes at an offset, which any number of threads may do at once.
pub trait PositionedIo {
    /// Reads some bytes, and returns how many.
    fn read_at(&self, out: &mut [u8], offset: u64) -> io::Result<usize>;
    /// Fills `out`.
    fn read_exact_at(&self, out: &mut [u8], offset: u64) -> io::Result<()>;
    /// Writes all of `bytes`.
    fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;
}

/// Further ways to open a file.
pub trait OpenOptionsExt {
    /// A file that this creates can be read by its owner alone.
    fn private(&mut self) -> &mut Self;
    /// Refuses a symbolic link.
    fn no_follow(&mut self) -> &mut Self;
}

/// What tells a file from every other. It outlasts a rename, and a copy has another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileId {
    /// The file system.
    pub device: u64,
    /// The file within it.
    pub inode: u64,
}

impl FileId {
    /// The id of the file that `metadata` describes.
    pub fn of(metadata: &Metadata) -> Self {
        os::file_id(metadata)
    }

    /// The id of the file or folder at `path`, if there is one.
    pub fn at(path: &Path) -> Option<Self> {
        Some(Self::of(&path.metadata().ok()?))
    }
}

/// Bytes that change whenever the file is written or replaced, even if its date is set back.
pub fn change_stamp(metadata: &Metadata) -> Vec<u8> {
    os::change_stamp(metadata)
}

/// The space that a file takes, which is less than its length if it has holes.
pub fn allocated_bytes(metadata: &Metadata) -> u64 {
    os::allocated_bytes(metadata)
}

/// Makes reads and writes of `file` bypass the page cache, or use it again.
pub fn set_direct(file: &File, direct: bool) -> io::Result<()> {
    os::set_direct(file, direct)
}

/// Makes what was written to `file` as safe from a power cut as its file system can.
pub fn flush(file: &File) -> io::Result<()> {
    os::flush(file)
}

/// Gives a range's space back to the file system, if that has sparse files.
pub fn punch_hole(file: &File, range: Range<u64>) -> io::Result<()> {
    match os::punch_hole(file, range) {
        Err(error) if os::is_unsupported(&error) => Ok(()),
        result => result,
    }
}

/// Whether a large file that is to be filled out of order is better [preallocated](preallocate)
/// even where it could be sparse. Such files are reported to have lost writes on APFS.
pub const AVOIDS_SPARSE_FILES: bool = cfg!(target_os = "macos");

/// Lengthens a file to `len`, and sets the space of the new part aside if the file system can.
pub fn preallocate(file: &File, len: u64) -> io::Result<()> {
    let old = file.metadata()?.len();
    if old >= len {
        return Ok(());
    }
    if os::allocate(file, old..len).is_err() {
        // An attempt that ran out of space may have kept all that there was.
        file.set_len(old)?;
    }
    file.set_len(len)
}

/// The first hole at or after `offset`. The end of the file counts as an empty one.
pub fn next_hole(file: &File, offset: u64) -> io::Result<Range<u64>> {
    os::next_hole(file, offset)
}

/// Fails if a file or folder exists and may not be written.
pub fn check_writable(path: &Path) -> io::Result<()> {
    match os::check_writable(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

/// Creates a folder, and any above it, that only its owner can enter.
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    os::create_private_dir(path)
}

/// Makes `link` a symbolic link to `target`.
pub fn symlink(target: impl AsRef<Path>, link: impl AsRef<Path>) -> io::Result<()> {
    os::symlink(target.as_ref(), link.as_ref())
}

/// The path that [`OsStr::as_encoded_bytes`](std::ffi::OsStr::as_encoded_bytes) gave these bytes for.
pub fn path_from_bytes(bytes: &[u8]) -> OsString {
    os::path_from_bytes(bytes)
}

/// Makes the file at `path` hold `bytes`. It has either its old content or the new at every moment,
/// and after a power cut. Only its owner can read it.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    replace_with(path, |mut file| {
        file.write_all(bytes)?;
        flush(file)
    })
}

/// The same for content that `write` produces, which is flushed only if `write` does that.
///
/// A process that is killed meanwhile leaves a file called `NAME.RANDOM.part`.
pub fn replace_with(path: &Path, write: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let mut prefix = path.file_name().unwrap_or_default().to_owned();
    prefix.push(".");
    let folder = path.parent().unwrap_or(&path);
    let new = tempfile::Builder::new().prefix(&prefix).suffix(".part").tempfile_in(folder)?;
    write(new.as_file())?;
    new.persist(&path)?;
    Ok(())
}

/// Opens a file to be written from its start, which only its owner can read.
pub fn create_private(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create(true).truncate(true).private().open(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_preallocated_file_keeps_its_bytes_has_its_space_and_never_shrinks() {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(b"old", 0).unwrap();
        for len in [32 << 20, 1] {
            preallocate(&file, len).unwrap();
            let (metadata, mut start) = (file.metadata().unwrap(), [1; 4]);
            file.read_exact_at(&mut start, 0).unwrap();
            assert_eq!((metadata.len(), &start), (32 << 20, b"old\0"));
            assert!((32 << 20..40 << 20).contains(&allocated_bytes(&metadata)));
        }
    }

    #[test]
    fn a_replacement_that_fails_leaves_the_old_file_and_nothing_else() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("file");
        replace(&path, b"old").unwrap();
        let failing = |mut file: &File| file.write_all(b"new").and(Err(io::Error::other("full")));
        replace_with(&path, failing).unwrap_err();
        assert_eq!(std::fs::read(&path).unwrap(), b"old");
        assert_eq!(dir.path().read_dir().unwrap().count(), 1);
    }
}
