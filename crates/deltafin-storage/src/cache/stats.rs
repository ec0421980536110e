//! What a cache has done.

use std::path::PathBuf;
use std::time::Duration;

use super::DriveStats;

/// A cache's counters since it was made, and its present size.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct CacheStats {
    /// Requested experts that were in memory from an earlier use.
    pub hits: u64,
    /// Requested experts that had to be read, those that lookahead read included.
    pub misses: u64,
    /// Bytes that the drives delivered, wrong guesses included and padding not.
    pub bytes_read: u64,
    /// Experts that lookahead queued for reading. The drives may not have reached them.
    pub guesses: u64,
    /// Those among them that were then requested.
    pub guesses_used: u64,
    /// The time that callers spent waiting for reads.
    pub waited: Duration,
    /// The memory that cached experts take now.
    pub cached_bytes: u64,
    /// The most that they may take now, which memory pressure lowers.
    pub capacity_bytes: u64,
    /// A folder on each drive, and what that drive has done.
    pub drives: Vec<(PathBuf, DriveStats)>,
}
