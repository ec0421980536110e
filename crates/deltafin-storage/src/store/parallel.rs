//! Copying and checking on a few threads, which mostly wait for drives.

use std::ops::Range;

use parking_lot::Mutex;

use super::catalog::Catalog;
use crate::Result;
use crate::chores::in_parallel_with;

/// Told the bytes that are done and the bytes in all, from any thread, one call at a time.
pub type Progress<'a> = &'a (dyn Fn(u64, u64) + Sync);

/// Adds up the work of several threads for a [`Progress`].
pub(crate) struct Meter<'a> {
    done: Mutex<u64>,
    total: u64,
    progress: Progress<'a>,
}

impl<'a> Meter<'a> {
    pub(crate) fn new(total: u64, progress: Progress<'a>) -> Self {
        progress(0, total);
        Self { done: Mutex::new(0), total, progress }
    }

    pub(crate) fn add(&self, bytes: u64) {
        let mut done = self.done.lock();
        *done += bytes;
        (self.progress)(*done, self.total);
    }
}

/// Runs `work` on each of `entries`, with one `state` a thread, and stops at the first error.
pub(super) fn for_each<S>(
    catalog: &Catalog,
    entries: Range<usize>,
    state: impl Fn() -> Result<S> + Sync,
    work: impl Fn(&mut S, usize) -> Result<()> + Sync,
) -> Result<()> {
    /// A thread holds up to two experts.
    const MEMORY: usize = 384 << 20;
    let affordable = MEMORY / (2 * catalog.geometry.expert_room());
    let threads = (2 + 2 * catalog.drives.len()).min(12).min(affordable).max(1);
    in_parallel_with(entries, threads, state, work)
}
