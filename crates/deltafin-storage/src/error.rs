//! What can go wrong with weights on disk. Every message names the cause and the remedy.

use std::io;
use std::path::{Path, PathBuf};

/// The result of this crate's operations.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error from reading or writing weights.
///
/// A message is complete in itself and includes that of the error which caused it.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields mean")]
pub enum Error {
    /// The operating system refused an operation on a file.
    #[error("cannot {action} {path}: {cause}{}", io_remedy(cause))]
    Io { action: &'static str, path: PathBuf, cause: io::Error },

    /// The folder is none of the layouts that we read.
    #[error(
        "{path} is not a model: {reason}; name a checkpoint folder or a store, \
         or run `deltafin setup`"
    )]
    NotAModel { path: PathBuf, reason: String },

    /// A file of a checkpoint is missing, cut or malformed.
    #[error("{path} {problem}; download this file again")]
    BadFile { path: PathBuf, problem: String },

    /// The weights are not those that `config.json` describes.
    #[error(
        "{path} does not match config.json: {problem}; \
         download the weights and config.json from the same revision"
    )]
    Mismatch { path: PathBuf, problem: String },

    /// A weight is infinite, not a number, or too large to quantise.
    #[error(
        "{path} is damaged: {tensor} holds an infinite, undefined or absurdly large value; \
         download this file again"
    )]
    NonFinite { path: PathBuf, tensor: String },

    /// An expert has the scale byte 255, which MXFP4 reserves for "not a number".
    #[error(
        "{path} is damaged: expert {expert} of layer {layer} has the invalid scale byte 255; \
         download this file again"
    )]
    BadScale { path: PathBuf, layer: usize, expert: usize },

    /// Weights hold a run of zeros that training does not leave.
    #[error("{what} has a run of zeros in {place}, which no trained weight has; {remedy}")]
    Zeros { what: String, place: String, remedy: String },

    /// No copy in a store has the right bytes.
    #[error("{what} has no sound copy: {causes}; {repair}")]
    Damaged { what: String, causes: String, repair: String },

    /// A download failed.
    #[error(transparent)]
    Hub(#[from] deltafin_hub::Error),

    /// A store's manifest or one of its tables cannot be used.
    #[error(
        "{path} is damaged: {problem}; copy the files in the `backup` folder of another of the \
         store's drives over it, or pack or set up the model again in a new folder"
    )]
    BadStore { path: PathBuf, problem: String },

    /// A store is in a format that this version does not know.
    #[error("{path} has format version {found}, which is not supported; run `deltafin upgrade`")]
    Version { path: PathBuf, found: u64 },

    /// Something that only a store can do was asked of another folder.
    #[error("{path} is not a store; `deltafin pack` and `deltafin setup` make one")]
    NotAStore { path: PathBuf },

    /// A store was begun and not finished.
    #[error("{path} is unfinished; run the same {command} again, and it goes on where it stopped")]
    Unfinished { path: PathBuf, command: &'static str },

    /// Another process has a lock on the store.
    #[error("{path} is in use: another process {activity}; wait for that, or stop it")]
    Busy { path: PathBuf, activity: &'static str },

    /// One of a store's drives is needed and is not there.
    #[error("{path} is missing; {remedy}")]
    Unplugged { path: PathBuf, remedy: String },

    /// A store is for another model than the one that was to be written to it.
    #[error("{path} holds another model or revision; name another folder, or delete that one")]
    OtherModel { path: PathBuf },

    /// Bytes were given for a tensor or expert of which a store has other bytes.
    #[error(
        "{path} was made from other weights: {what} differs; use the source that it was made \
         from, or make a new store"
    )]
    Differs { path: PathBuf, what: String },

    /// The drives are too small or too full. The text says by how much.
    #[error("not enough space: {0}")]
    NoRoom(String),

    /// Two copies would lie on one disk. The text names the drives.
    #[error("{0}")]
    SameDisk(String),
    /// There are more copies than drives.
    #[error("{0}")]
    TooFewDrives(String),
    /// What a store lacks could not be downloaded.
    #[error("{0}")]
    Download(deltafin_cache::SourceError),

    /// The request cannot be met as it stands. The text says what to change.
    #[error("{0}")]
    Invalid(String),
}

impl Error {
    /// For `map_err`: `action` completes "cannot ... PATH".
    #[doc(hidden)]
    pub fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.to_owned(), cause }
    }

    /// `problem` continues a sentence that starts with the path.
    #[doc(hidden)]
    pub fn bad_file(path: &Path, problem: impl Into<String>) -> Self {
        Self::BadFile { path: path.to_owned(), problem: problem.into() }
    }

    pub(crate) fn mismatch(path: &Path, problem: impl Into<String>) -> Self {
        Self::Mismatch { path: path.to_owned(), problem: problem.into() }
    }
}

fn io_remedy(cause: &io::Error) -> &'static str {
    use io::ErrorKind::*;
    match cause.kind() {
        StorageFull | QuotaExceeded => "; free some space and run the same command again",
        FileTooLarge => "; use a file system that holds large files, and lift any `ulimit -f`",
        PermissionDenied | ReadOnlyFilesystem => "; check its permissions and how it is mounted",
        NotFound => "; check the path, and that its drive is connected",
        OutOfMemory => "; close other programs, or give the model less memory",
        _ => "; check the file and its drive",
    }
}
