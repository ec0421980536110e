//! Copying and checking on a few threads, which mostly wait for drives.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use parking_lot::Mutex;

use super::catalog::Catalog;
use crate::Result;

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
    let next = AtomicUsize::new(entries.start);
    let worker = || {
        let mut state = state()?;
        loop {
            let entry = next.fetch_add(1, Relaxed);
            if entry >= entries.end {
                return Ok(());
            }
            work(&mut state, entry).inspect_err(|_| next.store(entries.end, Relaxed))?;
        }
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(worker)).collect();
        workers.into_iter().try_for_each(|worker| worker.join().expect("a worker panicked"))
    })
}
