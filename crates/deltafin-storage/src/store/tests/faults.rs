//! A disk that fills up, or a process that dies, at a chosen step.

use std::io;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

/// For each folder that is to fail, the changes to files that may still succeed.
static ARMED: Mutex<Vec<(PathBuf, i64)>> = Mutex::new(Vec::new());

/// Called before each change to a file. The first that fails is half done, by `tear`.
pub(in crate::store) fn step(path: &Path, tear: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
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
pub(crate) fn failing_after<T>(root: &Path, steps: i64, work: impl FnOnce() -> T) -> (T, i64) {
    ARMED.lock().push((root.to_owned(), steps));
    let result = work();
    let mut armed = ARMED.lock();
    let index = armed.iter().position(|(armed, _)| armed == root).unwrap();
    (result, steps - armed.remove(index).1)
}
