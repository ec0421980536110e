//! A store's files, and what they say. `docs/internals/storage-format.md` describes them.

pub(crate) mod catalog;
pub(crate) mod disk;
pub(crate) mod drive;
#[cfg(feature = "testing")]
pub(crate) mod faults;
pub(crate) mod geometry;
pub(crate) mod index;
pub(crate) mod lock;
pub(crate) mod manifest;
pub(crate) mod owner;
pub(crate) mod placement;
pub(crate) mod recency;
pub(crate) mod same_disk;
pub(crate) mod small_files;
pub(crate) mod status;
pub(crate) mod unusable;
pub(crate) mod zeros;

use std::path::Path;
use std::{fs, io};

use crate::{Error, Result};

/// The folder in which an unfinished download keeps its notes.
pub const DOWNLOAD_FOLDER: &str = "download-v1";
/// While a store is being packed, this file says from what.
pub(crate) const PACK_STAMP: &str = "packing.txt";

/// On each drive, the file with all its pieces.
pub(crate) const WEIGHTS_FILE: &str = "weights.bin";

/// On each drive, the folder with a copy of everything that is not weights.
pub(crate) const BACKUP_FOLDER: &str = "backup";

/// A small file is written under this name and then renamed.
pub(crate) const DRAFT_FILE: &str = "deltafin.draft";

/// Whether `dir` holds a store, finished or not.
pub fn is_store(dir: impl AsRef<Path>) -> bool {
    has_manifest(dir.as_ref()) || dir.as_ref().join(lock::FILE).exists()
}

pub(crate) fn has_manifest(dir: &Path) -> bool {
    dir.join(manifest::FILE).exists() || dir.join(BACKUP_FOLDER).join(manifest::FILE).exists()
}

/// Whether this is the name of a store's file that changes, and so has no checksum in the manifest.
pub(crate) fn is_mutable(name: &str) -> bool {
    [
        WEIGHTS_FILE,
        BACKUP_FOLDER,
        DRAFT_FILE,
        manifest::FILE,
        index::FILE,
        lock::FILE,
        PACK_STAMP,
        recency::FILE,
        crate::fingerprint::DOWNLOAD_LOG,
    ]
    .iter()
    .any(|own| own.eq_ignore_ascii_case(name))
}

/// Whether this is the name of a file that came with the model.
pub(crate) fn is_model_file(name: &str) -> bool {
    !is_mutable(name) && name != manifest::ORIGIN_FILE && !name.starts_with("placement-")
}

/// A `deltafin` command for the store in `dir`, ready to be pasted into a shell.
pub(crate) fn command(words: &str, dir: &Path) -> String {
    format!("`deltafin {words} --model {}`", quoted(dir))
}

/// A path as one word of a shell command.
pub(crate) fn quoted(path: &Path) -> String {
    // Only a NUL byte cannot be quoted, and no path has one.
    shlex::try_quote(&path.to_string_lossy()).unwrap_or_default().into_owned()
}

/// Makes the next setup check every shard of the store in `dir`, whatever it has found before.
pub fn forget_checks(dir: &Path) -> Result<()> {
    let notes = dir.join(DOWNLOAD_FOLDER);
    match fs::remove_dir_all(&notes) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(Error::io("delete", &notes)(error))
        }
        _ => Ok(()),
    }
}
