//! A bounded set of open files.

use std::io;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::file::DirectFile;

/// A quarter of the 256 descriptors that macOS gives a process.
const MOST_OPEN: usize = 64;

/// The files that were read most lately, the latest last.
#[derive(Default)]
pub(crate) struct OpenFiles(Mutex<Vec<Arc<DirectFile>>>);

impl OpenFiles {
    pub(crate) fn get(&self, path: &Path) -> io::Result<Arc<DirectFile>> {
        let mut files = self.0.lock();
        if let Some(at) = files.iter().rposition(|file| is_at(file, path)) {
            files[at..].rotate_left(1);
            return Ok(files[files.len() - 1].clone());
        }
        // Opening or closing a file on a failing drive can hang, which must not stop the others.
        drop(files);
        let file = Arc::new(DirectFile::open(path)?);
        let mut files = self.0.lock();
        files.push(file.clone());
        let oldest = (files.len() > MOST_OPEN).then(|| files.remove(0));
        drop(files);
        drop(oldest);
        Ok(file)
    }

    /// Makes the next read open the file again, which finds it repaired or its drive plugged in.
    pub(crate) fn forget(&self, path: &Path) {
        let closing: Vec<_> = self.0.lock().extract_if(.., |file| is_at(file, path)).collect();
        drop(closing);
    }
}

/// Compares bytes, which is several times faster than comparing components.
fn is_at(file: &DirectFile, path: &Path) -> bool {
    file.path().as_os_str() == path.as_os_str()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_files_stay_open() {
        let dir = tempfile::tempdir().unwrap();
        let files = OpenFiles::default();
        let open = |index: usize| {
            let path = dir.path().join(index.to_string());
            std::fs::write(&path, b"x").unwrap();
            Arc::downgrade(&files.get(&path).unwrap())
        };
        let opened: Vec<_> = (0..300).map(open).collect();
        let closed = opened.iter().take_while(|file| file.strong_count() == 0).count();
        assert_eq!(closed, 300 - MOST_OPEN);
        assert!(open(299).ptr_eq(&opened[299]));
    }
}
