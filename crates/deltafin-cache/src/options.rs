//! How a cache is set up.

use std::path::PathBuf;

use crate::Usage;

/// The least memory that a cache leaves to the rest of the machine, unless told otherwise.
const LEAST_FREE: u64 = 128 << 20;

/// The settings of an [`ExpertCache`](crate::ExpertCache).
#[derive(Clone, Debug)]
pub struct CacheOptions {
    pub(crate) cache_bytes: u64,
    pub(crate) most_bytes: u64,
    pub(crate) read_slots: usize,
    pub(crate) keep_free: u64,
    pub(crate) usage_file: Option<PathBuf>,
    pub(crate) usage_seed: Option<Usage>,

    pub(crate) prefetch: bool,
    pub(crate) prefault: bool,
    pub(crate) group: usize,
}

impl CacheOptions {
    /// A cache of at most `cache_bytes`, which may be 0, beside a ring of `read_slots` experts
    /// that are being read or computed on.
    ///
    /// One read slot works. Twice the experts that a token uses in a layer lets the next layer be
    /// read ahead. With several drives, two more slots are taken if a late read is reissued.
    pub fn new(cache_bytes: u64, read_slots: usize) -> Self {
        Self {
            cache_bytes,
            most_bytes: cache_bytes,
            read_slots,
            keep_free: (cache_bytes / 32).clamp(LEAST_FREE, 4 << 30),
            usage_file: None,
            usage_seed: None,

            prefetch: true,
            prefault: false,
            group: 1,
        }
    }

    /// Lets the cache's [limit](crate::ExpertCache::set_limit) be raised to this many bytes.
    #[must_use]
    pub fn may_grow_to(self, bytes: u64) -> Self {
        Self { most_bytes: bytes.max(self.cache_bytes), ..self }
    }

    /// Shrinks the cache while less than this much memory is [available](deltafin_sys::memory::available).
    /// The default is a 32nd of the cache, between 128 MiB and 4 GiB.
    #[must_use]
    pub fn keep_free(self, bytes: u64) -> Self {
        Self { keep_free: bytes, ..self }
    }

    /// Starts from the usage counts in this file, and saves them there every few minutes and when
    /// the cache is dropped. The file must not be inside someone else's checkpoint or install.
    #[must_use]
    pub fn usage_file(self, path: impl Into<PathBuf>) -> Self {
        Self { usage_file: Some(path.into()), ..self }
    }

    /// Starts from these counts if the usage file has none.
    #[must_use]
    pub fn usage_seed(self, usage: Usage) -> Self {
        Self { usage_seed: Some(usage), ..self }
    }

    /// Takes the memory at once, if the experts do not all fit. The first prompt would fill such a
    /// cache anyway, and its reads would wait while their pages are cleared one at a time.
    #[must_use]
    pub fn prefault(self) -> Self {
        Self { prefault: true, ..self }
    }

    /// Lets this many neighbouring slots share an [attachment](crate::Expert::attachment).
    #[must_use]
    pub fn attach_in_groups(self, group: usize) -> Self {
        Self { group, ..self }
    }

    /// Whether predictions are followed, as they are by default. Benchmarks measure their gain with this.
    #[must_use]
    pub fn prefetch(self, prefetch: bool) -> Self {
        Self { prefetch, ..self }
    }
}
