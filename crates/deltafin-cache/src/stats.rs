//! What a cache has done.

use std::time::Duration;

/// A cache's counters since it was made, and its present size.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct CacheStats {
    /// Requested experts that were in memory from an earlier use.
    pub hits: u64,
    /// Requested experts that had to be read, those that prefetch read included.
    pub misses: u64,
    /// Bytes that the drives delivered, wrong prefetches included and padding not.
    pub bytes_read: u64,
    /// Experts that prefetch queued for reading. The drives may not have reached them.
    pub prefetches: u64,
    /// Those among them that were then requested.
    pub prefetches_used: u64,
    /// The time that callers spent waiting for reads.
    pub waited: Duration,
    /// The memory that cached experts take now.
    pub cached_bytes: u64,
    /// The most that they may take now, which memory pressure lowers.
    pub capacity_bytes: u64,
}
