//! A fork-join pool for jobs that last microseconds.
//!
//! A token is hundreds of short parallel jobs with a little serial work between them. Workers spin
//! across those gaps instead of sleeping, and the caller works too and never waits for a worker
//! that has not started. General pools do neither.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Longer than the serial work between two jobs, and far shorter than a wait for a drive.
const SPIN: Duration = Duration::from_micros(200);

/// Element-wise work is shared out in pieces of about this many values.
const GRAIN: usize = 2048;

type Task<'a> = &'a (dyn Fn(usize) + Sync);

pub(crate) struct Pool {
    board: Arc<Board>,
    workers: Vec<JoinHandle<()>>,
}

#[derive(Default)]
struct Board {
    job: Mutex<Option<Arc<Job>>>,
    posted: AtomicUsize,
    closed: AtomicBool,
    /// How many of the first workers take part. The others sleep.
    awake: AtomicUsize,
}

struct Job {
    /// Dangles once `done` has reached `count`.
    task: *const (dyn Fn(usize) + Sync),
    count: usize,
    next: AtomicUsize,
    done: AtomicUsize,
    panicked: AtomicBool,
}

// SAFETY: `task` points to a `Sync` closure, and the other fields are plain data and atomics.
unsafe impl Send for Job {}
// SAFETY: as for `Send`.
unsafe impl Sync for Job {}

impl Pool {
    pub(crate) fn new(threads: usize) -> std::io::Result<Self> {
        let mut pool = Self { board: Arc::default(), workers: Vec::new() };
        for index in 1..threads {
            let board = Arc::clone(&pool.board);
            let builder = thread::Builder::new().name(format!("compute-{index}"));
            pool.workers.push(builder.spawn(move || board.serve(index))?);
        }
        pool.limit(threads);
        Ok(pool)
    }

    /// Has no more than `threads` take part from now on, the caller's included.
    pub(crate) fn limit(&self, threads: usize) {
        self.board
            .awake
            .store(self.workers.len().min(threads.saturating_sub(1)), Ordering::Relaxed);
    }

    /// Those that take part.
    pub(crate) fn threads(&self) -> usize {
        self.board.awake.load(Ordering::Relaxed) + 1
    }

    /// Calls `task` once for each index below `count`, and returns when all calls have.
    pub(crate) fn run(&self, count: usize, task: Task<'_>) {
        if count <= 1 || self.workers.is_empty() {
            return (0..count).for_each(task);
        }
        // SAFETY: only the lifetime changes, and the wait below outlasts every call of the task.
        let task = unsafe { std::mem::transmute::<Task<'_>, Task<'static>>(task) };
        let (next, done, panicked) = Default::default();
        let job = Arc::new(Job { task, count, next, done, panicked });
        *self.board.job.lock() = Some(Arc::clone(&job));
        self.board.posted.fetch_add(1, Ordering::Release);
        self.workers
            .iter()
            .take(count.min(self.threads()) - 1)
            .for_each(|worker| worker.thread().unpark());

        job.work();
        while !spin_until(|| job.done.load(Ordering::Acquire) == count) {
            thread::yield_now();
        }
        assert!(!job.panicked.load(Ordering::Relaxed), "a kernel panicked");
    }

    /// Calls `task` with each item, in parallel.
    pub(crate) fn each<T: Send>(&self, items: impl Iterator<Item = T>, task: impl Fn(T) + Sync) {
        let items: Vec<_> = items.map(|item| Mutex::new(Some(item))).collect();
        self.run(items.len(), &|index| items[index].lock().take().into_iter().for_each(&task));
    }

    /// Calls `task` with the index and the values of each row of `out`, in parallel.
    pub(crate) fn rows(
        &self,
        out: &mut [f32],
        width: usize,
        task: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        let together = GRAIN.div_ceil(width).max(out.len() / width / (16 * self.threads()));
        self.each(out.chunks_mut(together * width).enumerate(), |(piece, rows)| {
            for (index, row) in rows.chunks_mut(width).enumerate() {
                task(piece * together + index, row);
            }
        });
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.board.closed.store(true, Ordering::Release);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // Panics of tasks are caught and reported by `run`.
            let _ = worker.join();
        }
    }
}

impl Board {
    /// Workers are numbered from 1.
    fn serve(&self, number: usize) {
        let mut seen = 0;
        while !self.closed.load(Ordering::Acquire) {
            if number > self.awake.load(Ordering::Relaxed)
                || !spin_until(|| self.posted.load(Ordering::Acquire) != seen)
            {
                thread::park();
                continue;
            }
            seen = self.posted.load(Ordering::Acquire);
            let job = self.job.lock().clone();
            job.filter(|_| number <= self.awake.load(Ordering::Relaxed)).inspect(|job| job.work());
        }
    }
}

impl Job {
    fn work(&self) {
        loop {
            let index = self.next.fetch_add(1, Ordering::Relaxed);
            if index >= self.count {
                return;
            }
            // SAFETY: this index is not yet counted in `done`, so `run` still borrows the task.
            let task = unsafe { &*self.task };
            if catch_unwind(AssertUnwindSafe(|| task(index))).is_err() {
                self.panicked.store(true, Ordering::Relaxed);
            }
            self.done.fetch_add(1, Ordering::Release);
        }
    }
}

/// Whether `ready` came true within [`SPIN`]. It is asked before the clock is, or a worker that is
/// preempted just after waking would go back to sleep without a look at its job.
fn spin_until(ready: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    loop {
        for _ in 0..32 {
            if ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        if start.elapsed() >= SPIN {
            return false;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_when_callers_share_a_pool() {
        let pool = Pool::new(3).unwrap();
        thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    for count in 0..100 {
                        let mut runs = vec![0; count];
                        pool.each(runs.iter_mut(), |runs| *runs += 1);
                        assert_eq!(runs, vec![1; count]);
                    }
                });
            }
        });
    }

    #[test]
    fn a_limit_leaves_workers_out_until_it_is_lifted() {
        let pool = Pool::new(4).unwrap();
        pool.limit(1);
        let caller = thread::current().id();
        pool.run(50, &|_| assert_eq!(thread::current().id(), caller));
        pool.limit(usize::MAX);
        let all = std::sync::Barrier::new(4);
        pool.run(4, &|_| _ = all.wait());
    }

    #[test]
    fn a_panic_reaches_the_caller_and_spares_the_pool() {
        let pool = Pool::new(2).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(8, &|i| assert_ne!(i, 5)))).is_err());
        let total = AtomicUsize::new(0);
        pool.run(8, &|i| _ = total.fetch_add(i, Ordering::Relaxed));
        assert_eq!(total.into_inner(), 28);
    }
}
