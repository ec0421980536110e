//! What a long download needs of the disk that it goes to: room, and writes that last.

use std::fs::File;
use std::io;
use std::path::Path;

use rustix::io::Errno;

use crate::error::at;
use crate::{Error, Result};

/// The bytes that may be written in `dir`, or where it would be made. `None` if the file system
/// reports no size, as some network ones do.
pub fn free_space(dir: &Path) -> io::Result<Option<u64>> {
    let dir = std::path::absolute(dir)?;
    let existing = dir.ancestors().find(|dir| dir.exists()).unwrap_or(&dir);
    // The `statvfs` of macOS counts blocks in 32 bits, which is too few beyond 16 TiB.
    #[cfg(target_os = "macos")]
    let (stats, block) = rustix::fs::statfs(existing).map(|s| (s, u64::from(s.f_bsize)))?;
    #[cfg(not(target_os = "macos"))]
    let (block, stats) = rustix::fs::statvfs(existing).map(|s| (s.f_frsize, s))?;
    Ok((stats.f_blocks > 0).then(|| stats.f_bavail.saturating_mul(block)))
}

/// Refuses `needed` more bytes if they are known not to fit in `dir`.
pub fn check_space(dir: &Path, needed: u64) -> Result<()> {
    match free_space(dir).map_err(at(dir))? {
        Some(free) if free < needed => Err(Error::NoSpace { dir: dir.into(), needed, free }),
        _ => Ok(()),
    }
}

/// Makes what was written to `file` as safe from a power cut as its file system can.
pub fn flush(file: &File) -> io::Result<()> {
    or_fsync(file.sync_data(), file)
}

/// On macOS the standard library asks for `F_FULLFSYNC` alone, which network drives may refuse.
fn or_fsync(flushed: io::Result<()>, file: &File) -> io::Result<()> {
    let refusals = [Errno::NOTSUP, Errno::OPNOTSUPP, Errno::NOTTY, Errno::INVAL];
    match flushed {
        Err(error) if Errno::from_io_error(&error).is_some_and(|e| refusals.contains(&e)) => {
            Ok(rustix::io::retry_on_intr(|| rustix::fs::fsync(file))?)
        }
        flushed => flushed,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn space_is_that_of_the_nearest_folder_and_an_unknown_size_refuses_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let unmade = dir.path().join("not/yet");
        check_space(&unmade, 1).unwrap();
        assert!(matches!(check_space(&unmade, u64::MAX), Err(Error::NoSpace { .. })));
        if cfg!(target_os = "linux") {
            assert_eq!(free_space(Path::new("/proc")).unwrap(), None);
            check_space(Path::new("/proc"), u64::MAX).unwrap();
        }
    }

    #[test]
    fn a_flush_that_is_refused_falls_back_and_one_that_fails_does_not() {
        let file = tempfile::tempfile().unwrap();
        or_fsync(Err(Errno::NOTSUP.into()), &file).unwrap();
        or_fsync(Err(Errno::IO.into()), &file).unwrap_err();
    }
}
