//! What a caller says about a store that is to be made.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::DriveOptions;

use crate::cache::Usage;

/// Where a store's weights were released.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Origin {
    /// The repository, such as `moonshotai/Kimi-K3`.
    pub repo: String,
    /// A commit. A branch would not name the same bytes for ever.
    pub revision: String,
}

impl Origin {
    /// The commit `revision` of `repo`.
    pub(crate) fn new(repo: impl Into<String>, revision: impl Into<String>) -> Self {
        Self { repo: repo.into(), revision: revision.into() }
    }
}

/// Where and how a store is to be made.
#[derive(Clone, Debug)]
pub struct StoreOptions {
    pub(super) dir: PathBuf,
    pub(super) drives: Vec<DriveOptions>,
    pub(super) copies: Option<usize>,
    pub(super) allow_same_disk: bool,
    pub(super) spare: Option<u64>,
    pub(super) usage: Option<Usage>,
    pub(super) origin: Option<Origin>,
    pub(super) sparse: bool,
    pub(super) budget: Option<u64>,
    pub(super) reserve: u64,
    pub(super) piece_bytes: usize,
    /// The weights come from disk, not from a download.
    pub(super) packing: bool,
}

impl StoreOptions {
    /// A store in `dir`, which is also its first drive, with one copy of everything.
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self {
            dir: dir.into(),
            drives: Vec::new(),
            copies: None,
            allow_same_disk: false,
            spare: None,
            usage: None,
            origin: None,
            sparse: false,
            budget: None,
            reserve: 0,
            // Drives reach their full rate at this size, and K3's experts have 17 such pieces to
            // share out.
            piece_bytes: 1 << 20,
            packing: false,
        }
    }

    /// Adds a drive. Naming the store's own folder sets the first drive's limit or speed.
    pub fn drive(mut self, drive: DriveOptions) -> Self {
        self.drives.push(drive);
        self
    }

    /// Keeps everything on this many different drives.
    pub fn copies(mut self, copies: usize) -> Self {
        self.copies = Some(copies);
        self
    }

    /// Lets copies share a disk, now and in later changes.
    pub fn allow_same_disk(mut self, allow: bool) -> Self {
        self.allow_same_disk = allow;
        self
    }

    /// Grants this many bytes, over all drives, to further copies of experts.
    pub fn spare(mut self, bytes: u64) -> Self {
        self.spare = Some(bytes);
        self
    }

    /// Gives further copies to the most used experts first.
    pub fn usage(mut self, usage: Usage) -> Self {
        self.usage = Some(usage);
        self
    }

    /// Records where the weights can be downloaded again.
    pub(crate) fn origin(mut self, origin: Origin) -> Self {
        self.origin = Some(origin);
        self
    }

    /// Leaves this many bytes of a new store's first drive to other files.
    pub fn reserve(mut self, bytes: u64) -> Self {
        self.reserve = bytes;
        self
    }

    /// Needs room for the spine alone. Experts that are fetched later may take up to `budget`.
    pub(crate) fn sparse(mut self, budget: Option<u64>) -> Self {
        (self.sparse, self.budget) = (true, budget);
        self
    }
}
