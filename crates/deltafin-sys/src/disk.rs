//! File systems and the disks that they are on.

use std::io;
use std::path::Path;

use crate::file::FileId;
use crate::os;

/// The bytes that may be written in `dir`, or where it would be made. `None` if the file system
/// reports no size, as some network ones do.
pub fn free_space(dir: &Path) -> io::Result<Option<u64>> {
    let dir = std::path::absolute(dir)?;
    os::free_space(nearest_existing(&dir))
}

/// `path` if it exists, and otherwise the closest folder above it that does.
pub fn nearest_existing(path: &Path) -> &Path {
    path.ancestors().find(|folder| folder.exists()).unwrap_or(path)
}

/// The file system that holds `path`, if that exists.
pub fn device(path: &Path) -> Option<u64> {
    Some(FileId::at(path)?.device)
}

/// The same, except that file systems which share their space and their drive have one number. The
/// volumes of an APFS container do.
pub fn pool(path: &Path) -> io::Result<u64> {
    let device = FileId::of(&path.metadata()?).device;
    Ok(os::container(path).unwrap_or(device))
}

/// The whole disk, where the system says that `device` is a partition. Otherwise `device` itself.
pub fn whole_disk(device: u64) -> u64 {
    os::whole_disk(device).unwrap_or(device)
}

/// Keeps the system's search index and backups off a folder of weights. Only macOS needs that.
pub fn exclude_from_backups(folder: &Path) -> io::Result<()> {
    os::exclude_from_backups(folder)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn space_is_that_of_the_nearest_folder_or_unknown() {
        let dir = tempfile::tempdir().unwrap();
        assert!(free_space(&dir.path().join("not/yet")).unwrap().is_some_and(|free| free > 0));
        if cfg!(target_os = "linux") {
            assert_eq!(free_space(Path::new("/proc")).unwrap(), None);
        }
    }
}
