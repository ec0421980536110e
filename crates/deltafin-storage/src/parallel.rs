//! Long jobs on a few threads, and their progress.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::Result;

/// Told the bytes that are done and the bytes in all, from any thread, one call at a time.
pub type Progress<'a> = &'a (dyn Fn(u64, u64) + Sync);

/// Adds up the work of several threads for a [`Progress`].
pub struct Meter<'a> {
    done: Mutex<u64>,
    total: u64,
    progress: Progress<'a>,
}

impl<'a> Meter<'a> {
    pub fn new(total: u64, progress: Progress<'a>) -> Self {
        progress(0, total);
        Self { done: Mutex::new(0), total, progress }
    }

    pub fn add(&self, bytes: u64) {
        let mut done = self.done.lock();
        *done += bytes;
        (self.progress)(*done, self.total);
    }
}

/// Calls `work` on each item, in order of starting, from `workers` threads. The first error ends it.
pub fn in_parallel<T: Sync>(
    items: &[T],
    workers: usize,
    work: impl Fn(&T) -> Result<()> + Sync,
) -> Result<()> {
    in_parallel_with(0..items.len(), workers, || Ok(()), |(), index| work(&items[index]))
}

/// The same for a range of numbers, with one `state` a thread.
pub fn in_parallel_with<S>(
    numbers: Range<usize>,
    workers: usize,
    state: impl Fn() -> Result<S> + Sync,
    work: impl Fn(&mut S, usize) -> Result<()> + Sync,
) -> Result<()> {
    let next = AtomicUsize::new(numbers.start);
    let run = || {
        let mut state = state()?;
        loop {
            let number = next.fetch_add(1, Relaxed);
            if number >= numbers.end {
                return Ok(());
            }
            work(&mut state, number).inspect_err(|_| next.store(numbers.end, Relaxed))?;
        }
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> =
            (0..workers.max(1).min(numbers.len())).map(|_| scope.spawn(run)).collect();
        threads.into_iter().try_for_each(|thread| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    })
}
