//! Deltafin's own layout: checksummed, and spread over any number of drives.
//!
//! | To | Use |
//! |---|---|
//! | make a store from weights on disk | [`Pack`] |
//! | make one from a download | [`Setup`](crate::install::Setup) |
//! | run one | [`Weights::open`](crate::Weights::open) |
//! | check or repair one | [`verify`] |
//! | change its drives | [`status`], [`rebalance`], [`relocate`] |
//!
//! `docs/storage-format.md` describes the files.

mod budget;
mod catalog;
mod commit;
mod disk;
mod drive;
mod fetch;
mod geometry;
mod headroom;
mod index;
mod lock;
mod manifest;
mod moving;
mod options;
mod owner;
mod pack;
mod parallel;
mod pieces;
mod place;
mod placement;
mod plan;
mod read;
mod rebalance;
mod recency;
mod salvage;
mod same_disk;
pub(crate) mod scale4;
mod sketch;
mod small_files;
mod sparse;
mod speed;
mod status;
mod tensor_writer;
#[cfg(test)]
pub(crate) mod tests;
mod unusable;
mod verify;
mod writer;
mod zeros;

use std::path::Path;

pub use drive::DriveOptions;
pub(crate) use fetch::{Fetch, from_hub};
pub use options::{Origin, StoreOptions};
pub(crate) use pack::MODEL_FILES;
pub use pack::Pack;
pub(crate) use parallel::Meter;
pub use parallel::Progress;
pub use plan::StorePlan;
pub(crate) use read::{Store, meta_dir};
pub use rebalance::{Changes, rebalance, relocate};
pub(crate) use sketch::Sketch;
pub use speed::measure_drive;
pub use status::{DriveStatus, Status, status};
use tensor_writer::TensorWriter;
pub use verify::{Repair, Report, verify};
pub(crate) use writer::StoreWriter;

/// On each drive, the file with all its pieces.
const WEIGHTS_FILE: &str = "weights.bin";
/// On each drive, the folder with a copy of everything that is not weights.
const BACKUP_FOLDER: &str = "backup";
/// A small file is written under this name and then renamed.
const DRAFT_FILE: &str = "deltafin.draft";

/// Whether `dir` holds a store, finished or not.
pub fn is_store(dir: impl AsRef<Path>) -> bool {
    has_manifest(dir.as_ref()) || dir.as_ref().join(lock::FILE).exists()
}

fn has_manifest(dir: &Path) -> bool {
    dir.join(manifest::FILE).exists() || dir.join(BACKUP_FOLDER).join(manifest::FILE).exists()
}

/// Whether this is the name of a store's file that changes, and so has no checksum in the manifest.
fn is_mutable(name: &str) -> bool {
    [
        WEIGHTS_FILE,
        BACKUP_FOLDER,
        DRAFT_FILE,
        manifest::FILE,
        index::FILE,
        lock::FILE,
        pack::STAMP,
        recency::FILE,
        crate::fingerprint::DOWNLOAD_LOG,
    ]
    .iter()
    .any(|own| own.eq_ignore_ascii_case(name))
}

/// Whether this is the name of a file that came with the model.
fn is_model_file(name: &str) -> bool {
    !is_mutable(name) && name != manifest::ORIGIN_FILE && !name.starts_with("placement-")
}

/// A size for people, in powers of 1,000.
fn size(bytes: u64) -> String {
    let units = [(1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")];
    match units.into_iter().find(|&(unit, _)| bytes as f64 >= unit) {
        Some((unit, name)) => format!("{:.2} {name}", bytes as f64 / unit),
        None => format!("{bytes} B"),
    }
}

/// A `deltafin` command for the store in `dir`, ready to be pasted into a shell.
fn command(words: &str, dir: &Path) -> String {
    format!("`deltafin {words} --model {}`", quoted(dir))
}

/// A path as one word of a shell command.
fn quoted(path: &Path) -> String {
    let path = path.to_string_lossy();
    if path.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c)) {
        path.into_owned()
    } else {
        format!("'{}'", path.replace('\'', r"'\''"))
    }
}
