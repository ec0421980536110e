//! The thread that watches memory pressure and saves the usage counts.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::engine::Engine;
use super::{CacheOptions, ExpertSource, Usage, UsageError};
use crate::memory;

const CHECK_MEMORY_EVERY: Duration = Duration::from_millis(250);
const SAVE_EVERY: Duration = Duration::from_secs(300);

/// Dropping this saves the counts and ends the thread.
pub(super) struct Upkeep {
    stop: mpsc::Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl Upkeep {
    pub(super) fn start(
        engine: Arc<Engine>,
        slot_bytes: u64,
        keep_free: u64,
        path: Option<PathBuf>,
    ) -> std::io::Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let thread = thread::Builder::new().name("cache-upkeep".into()).spawn(move || {
            let mut saver = Saver { path, uses: 0, at: Instant::now() };
            while stopped.recv_timeout(CHECK_MEMORY_EVERY) == Err(RecvTimeoutError::Timeout) {
                let available = memory::available();
                engine.update(|state| {
                    let (cached, capacity) = (state.ledger.cached(), state.ledger.capacity());
                    let fitting = fit(cached, capacity, slot_bytes, available, keep_free);
                    state.ledger.set_capacity(fitting.min(state.limit));
                });
                if saver.at.elapsed() >= SAVE_EVERY {
                    saver.save(&engine);
                }
            }
            saver.save(&engine);
        })?;
        Ok(Self { stop, thread: Some(thread) })
    }
}

impl Drop for Upkeep {
    fn drop(&mut self) {
        // Either call fails only if the thread has panicked, which has been reported already.
        let _ = self.stop.send(());
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// The capacity that leaves `keep_free` bytes available once it is filled. It grows only into
/// what is beyond half as much again, so that it does not swing with every small change.
fn fit(cached: usize, capacity: usize, slot_bytes: u64, available: u64, keep_free: u64) -> usize {
    let leaving = |free: u64| {
        let room = (cached as u64 * slot_bytes).saturating_add(available).saturating_sub(free);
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
    fn save(&mut self, engine: &Engine) {
        self.at = Instant::now();
        engine.source.save();
        let state = engine.state.lock();
        let uses = state.ledger.counts().hits + state.ledger.counts().misses;
        let Some(path) = self.path.as_ref().filter(|_| uses > self.uses) else { return };
        let usage = state.ledger.usage().clone();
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
pub(super) fn first_usage(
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
