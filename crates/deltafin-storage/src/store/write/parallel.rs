//! Copying and checking on a few threads, which mostly wait for drives.

use std::ops::Range;

use crate::Result;
use crate::parallel::in_parallel_with;
use crate::store::format::catalog::Catalog;

/// Runs `work` on each of `entries`, with one `state` a thread, and stops at the first error.
pub(crate) fn for_each<S>(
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
