//! Why a piece could not be read.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use parking_lot::Mutex;

/// Whether this process has yet to warn of damage in a file. Whoever is told so must warn.
///
/// A file may be read by several means, and should have one warning from all of them together.
pub fn is_first_warning(path: &Path) -> bool {
    static WARNED: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    WARNED.lock().insert(path.to_owned())
}

/// What went wrong with one copy.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    /// The file could not be opened or read.
    #[error("cannot be read ({0})")]
    Io(Arc<io::Error>),
    /// The file ends before the piece does.
    #[error("is cut short")]
    Cut,
    /// The bytes are not those that were written.
    #[error("fails its checksum")]
    Checksum,
}

impl From<io::Error> for Cause {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::Cut,
            _ => Self::Io(Arc::new(error)),
        }
    }
}

/// A copy that did not give the right bytes.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{} {cause} at byte {offset}", path.display())]
#[non_exhaustive]
pub struct CopyFailure {
    /// The file that holds the copy.
    pub path: Arc<Path>,
    /// Where the piece starts in that file.
    pub offset: u64,
    /// What went wrong.
    pub cause: Cause,
}

/// The copies of a piece that failed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ReadError {
    /// The copies, in the order that they were tried.
    pub failures: Vec<CopyFailure>,
}

impl From<CopyFailure> for ReadError {
    fn from(failure: CopyFailure) -> Self {
        Self { failures: vec![failure] }
    }
}

impl fmt::Display for ReadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((first, rest)) = self.failures.split_first() else {
            return f.write_str("no drive holds a copy");
        };
        write!(f, "{first}")?;
        rest.iter().try_for_each(|failure| write!(f, ", and {failure}"))
    }
}

impl std::error::Error for ReadError {}
