//! A disk that fills up, or a process that dies, at a chosen step.

use std::io;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use super::disk::{Volume, allocated};

/// For each folder that is to fail, the changes to files that may still succeed.
static ARMED: Mutex<Vec<(PathBuf, i64)>> = Mutex::new(Vec::new());

/// Called before each change to a file. The first that fails is half done, by `tear`.
pub(crate) fn step(path: &Path, tear: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    check_writable(path)?;
    let mut armed = ARMED.lock();
    let Some((_, left)) = armed.iter_mut().find(|(root, _)| path.starts_with(root)) else {
        return Ok(());
    };
    *left -= 1;
    if *left == -1 {
        tear()?;
    }
    if *left < 0 { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
}

/// Runs `work`, in which only the first `steps` changes under `root` succeed. No cleaning up can
/// follow, just as after a kill. Also returns the number of changes that were tried.
pub fn failing_after<T>(root: &Path, steps: i64, work: impl FnOnce() -> T) -> (T, i64) {
    ARMED.lock().push((root.to_owned(), steps));
    let result = work();
    let mut armed = ARMED.lock();
    let index = armed.iter().position(|(armed, _)| armed == root).unwrap();
    (result, steps - armed.remove(index).1)
}

/// Folders that stand for file systems of their own, and their sizes.
static SMALL: Mutex<Vec<(PathBuf, u64)>> = Mutex::new(Vec::new());

/// Makes `root` a file system with `free` bytes left, from now on.
#[cfg(test)]
pub(crate) fn leave_free(root: &Path, free: u64) {
    let mut small = SMALL.lock();
    match small.iter_mut().find(|(known, _)| known == root) {
        Some((_, size)) => *size = used(root) + free,
        None => small.push((root.to_owned(), used(root) + free)),
    }
}

pub(crate) fn small_drive(path: &Path) -> Option<Volume> {
    let small = SMALL.lock();
    let (index, (root, size)) = (0..).zip(&*small).find(|(_, (root, _))| path.starts_with(root))?;
    let free = size.saturating_sub(used(root));
    Some(Volume { folder: root.clone(), device: u64::MAX - index, free })
}

/// Called before weights are written.
pub(crate) fn take(path: &Path, bytes: usize) -> io::Result<()> {
    match small_drive(path) {
        Some(volume) if volume.free < bytes as u64 => Err(io::ErrorKind::StorageFull.into()),
        _ => Ok(()),
    }
}

/// Only weights count, since the blocks of small files differ between file systems.
fn used(path: &Path) -> u64 {
    match path.read_dir() {
        Ok(entries) => entries.flatten().map(|entry| used(&entry.path())).sum(),
        Err(_) if path.ends_with(super::WEIGHTS_FILE) => allocated(path),
        Err(_) => 0,
    }
}

static READ_ONLY: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Makes `root` a read-only file system, from now on. Permissions would not stop a superuser.
#[cfg(test)]
pub(crate) fn make_read_only(root: &Path) {
    READ_ONLY.lock().push(root.to_owned());
}

pub(crate) fn check_writable(path: &Path) -> io::Result<()> {
    match READ_ONLY.lock().iter().any(|root| path.starts_with(root)) {
        true => Err(io::ErrorKind::ReadOnlyFilesystem.into()),
        false => Ok(()),
    }
}
