//! The thread that watches memory pressure and saves the usage counts.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use deltafin_sys::memory;

use crate::runtime::Runtime;
use crate::{CacheOptions, ExpertSource, Usage, UsageError};

const CHECK_MEMORY_EVERY: Duration = Duration::from_millis(250);
const SAVE_EVERY: Duration = Duration::from_secs(300);

/// Dropping this saves the counts and ends the thread.
pub(crate) struct Monitor {
    stop: mpsc::Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl Monitor {
    pub(crate) fn start(
        runtime: Arc<Runtime>,
        slot_bytes: u64,
        keep_free: u64,
        path: Option<PathBuf>,
    ) -> std::io::Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let thread = thread::Builder::new().name("cache-monitor".into()).spawn(move || {
            let mut saver = Saver { path, uses: 0, at: Instant::now() };
            while stopped.recv_timeout(CHECK_MEMORY_EVERY) == Err(RecvTimeoutError::Timeout) {
                let available = memory::available();
                runtime.update(|state| {
                    let (held, capacity) = (runtime.held(state), state.planner.capacity());
                    let fitting = fit(held, capacity, slot_bytes, available, keep_free);
                    state.planner.set_capacity(fitting.min(state.limit));
                });
                if saver.at.elapsed() >= SAVE_EVERY {
                    saver.save(&runtime);
                }
            }
            saver.save(&runtime);
        })?;
        Ok(Self { stop, thread: Some(thread) })
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        // Either call fails only if the thread has panicked, which has been reported already.
        let _ = self.stop.send(());
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// The capacity that leaves `keep_free` bytes available once it is filled, if `held` slots take memory
/// now. It grows only into what is beyond half as much again, so that it does not swing with every small
/// change.
fn fit(held: usize, capacity: usize, slot_bytes: u64, available: u64, keep_free: u64) -> usize {
    let leaving = |free: u64| {
        let room = (held as u64 * slot_bytes).saturating_add(available).saturating_sub(free);
        (room / slot_bytes) as usize
    };
    capacity.clamp(leaving(keep_free.saturating_add(keep_free / 2)), leaving(keep_free))
}

struct Saver {
    path: Option<PathBuf>,
    uses: u64,
    at: Instant,
}

impl Saver {
    fn save(&mut self, runtime: &Runtime) {
        self.at = Instant::now();
        runtime.source.save();
        let state = runtime.state.lock();
        let uses = state.planner.counts().hits + state.planner.counts().misses;
        let Some(path) = self.path.as_ref().filter(|_| uses > self.uses) else { return };
        let usage = state.planner.usage().clone();
        drop(state);
        self.uses = uses;
        if let Err(error) = usage.save(path) {
            tracing::warn!("{error}; this run's counts will not guide later ones");
            self.path = None;
        }
    }
}

/// The counts to start from, and the file to save them to. Counts only guide, so a bad file stops
/// nothing; one that cannot be read, or is from a later release, is left as it is.
pub(crate) fn first_usage(
    source: &dyn ExpertSource,
    options: &CacheOptions,
) -> (Usage, Option<PathBuf>) {
    let mut path = options.usage_file.clone();
    let saved = match path.as_ref().map(Usage::load) {
        None => None,
        Some(Ok(saved)) => saved,
        Some(Err(UsageError::Damaged { path })) => {
            tracing::warn!(
                "the expert usage counts in {} are damaged; counting afresh",
                path.display()
            );
            None
        }
        Some(Err(error)) => {
            tracing::warn!("{error}");
            path = None;
            None
        }
    };
    let fits =
        |usage: &Usage| (usage.layers(), usage.experts()) == (source.layers(), source.experts());
    let usage = saved.filter(fits).or_else(|| options.usage_seed.clone().filter(fits));
    (usage.unwrap_or_else(|| Usage::new(source.layers(), source.experts())), path)
}

#[cfg(test)]
mod tests {
    use super::fit;

    #[test]
    fn the_cache_shrinks_under_pressure_holds_steady_and_grows_back() {
        assert_eq!(fit(50, 50, 10, 20, 100), 42);
        assert_eq!(fit(42, 42, 10, 100, 100), 42);
        assert_eq!(fit(42, 42, 10, 150, 100), 42);
        assert_eq!(fit(42, 42, 10, 250, 100), 52);
        assert_eq!(fit(0, 50, 10, 300, 100), 20, "an empty cache may not fill into the pressure");
        assert_eq!(fit(3, 50, 10, 0, 100), 0);
    }
}
