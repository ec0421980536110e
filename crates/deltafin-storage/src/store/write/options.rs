//! What a caller says about a store that is to be made.

use std::path::PathBuf;

use deltafin_cache::Usage;

use crate::Origin;
use crate::store::format::drive::DriveOptions;

/// Where and how a store is to be made.
#[derive(Clone, Debug)]
pub struct StoreOptions {
    pub(crate) dir: PathBuf,
    pub(crate) drives: Vec<DriveOptions>,
    pub(crate) copies: Option<usize>,
    pub(crate) allow_same_disk: bool,
    pub(crate) spare: Option<u64>,
    pub(crate) usage: Option<Usage>,
    pub(crate) origin: Option<Origin>,
    pub(crate) sparse: bool,
    pub(crate) budget: Option<u64>,
    pub(crate) reserve: u64,
    pub(crate) piece_bytes: usize,
    /// The weights come from disk, not from a download.
    pub(crate) packing: bool,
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
    pub fn origin(mut self, origin: Origin) -> Self {
        self.origin = Some(origin);
        self
    }

    /// Leaves this many bytes of a new store's first drive to other files.
    pub fn reserve(mut self, bytes: u64) -> Self {
        self.reserve = bytes;
        self
    }

    /// Needs room for the spine alone. Experts that are fetched later may take up to `budget`.
    pub fn sparse(mut self, budget: Option<u64>) -> Self {
        (self.sparse, self.budget) = (true, budget);
        self
    }
}
