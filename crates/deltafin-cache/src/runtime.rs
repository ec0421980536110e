//! Carries out the planner's commands with real memory and real readers.

use std::collections::HashMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::time::Duration;

use deltafin_io::{CopyFailure, Finished, JobId, Outcome, Priority, ReadError, Readers, Slot};
use parking_lot::{Condvar, Mutex};

use crate::download::Downloads;
use crate::planner::{Command, End, Key, Planner};
use crate::pool::Pool;
use crate::{CacheError, ExpertRead, ExpertSource, MatrixPlace, SourceError};

/// An expert in memory: its slot, and where its gate, up and down matrices lie.
pub(crate) struct Resident {
    pub(crate) slot: Slot,
    pub(crate) matrices: [MatrixPlace; 3],
}

pub(crate) struct State {
    pub(crate) planner: Planner,
    pub(crate) residents: Vec<Option<Arc<Resident>>>,
    pub(crate) errors: HashMap<Key, CacheError>,
    /// The reads that are with the readers.
    pub(crate) jobs: HashMap<Key, JobId>,
    pub(crate) downloads: Downloads,
    pub(crate) waited: Duration,
    /// The most experts that the owner allows in the cache, memory pressure aside.
    pub(crate) limit: usize,
    pub(crate) pool: Pool,
}

/// What the handle, its fetches and its threads share. Its lock is taken before the readers'.
pub(crate) struct Runtime {
    pub(crate) state: Mutex<State>,
    pub(crate) delivery: Condvar,
    pub(crate) readers: Readers,
    pub(crate) source: Arc<dyn ExpertSource>,
    pub(crate) layers: Range<usize>,
    pub(crate) experts: usize,
    /// The most experts that the arena has room to cache.
    pub(crate) most_cached: usize,
    this: Weak<Self>,
}

impl Runtime {
    pub(crate) fn start(source: Arc<dyn ExpertSource>, planner: Planner, pool: Pool) -> Arc<Self> {
        let (layers, experts, limit) = (source.layers(), source.experts(), planner.capacity());
        let most_cached = limit + pool.cold();
        let state = State {
            planner,
            residents: vec![None; layers.len() * experts],
            errors: HashMap::new(),
            jobs: HashMap::new(),
            downloads: Downloads::default(),
            waited: Duration::ZERO,
            limit,
            pool,
        };
        Arc::new_cyclic(|this| Self {
            state: Mutex::new(state),
            delivery: Condvar::new(),
            readers: source.readers().with_own_count(),
            source,
            layers,
            experts,
            most_cached,
            this: this.clone(),
        })
    }

    /// The layer and id of an expert.
    pub(crate) fn name(&self, key: Key) -> (usize, usize) {
        (self.layers.start + key / self.experts, key % self.experts)
    }

    /// Makes a change under the lock, and does all that follows from it.
    pub(crate) fn update<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let result = change(&mut state);
        self.run(&mut state);
        result
    }

    pub(crate) fn run(&self, state: &mut State) {
        let mut changed = false;
        while let Some(command) = state.planner.next_command() {
            changed |= !matches!(command, Command::Free(_));
            match command {
                Command::Start(key, priority) => self.begin(state, key, priority),
                Command::Promote(key) => {
                    if let Some(&job) = state.jobs.get(&key) {
                        self.readers.promote(job);
                    }
                }
                Command::Cancel(key) => self.cancel(state, key),
                Command::Free(key) => {
                    state.errors.remove(&key);
                    let resident = state.residents[key].take().and_then(Arc::into_inner);
                    if let Some(resident) = resident {
                        state.pool.give_back(resident.slot);
                    }
                }
            }
        }
        if changed {
            self.readers.dispatch();
        }
        // What the cache may no longer use goes back to the system.
        state.pool.release(self.most_cached - state.planner.capacity(), &mut state.residents);
        if state.planner.wakes() {
            self.delivery.notify_all();
        }
    }

    /// How many of the cache's slots take memory.
    pub(crate) fn held(&self, state: &State) -> usize {
        match state.pool.is_resident() {
            true => self.most_cached.saturating_sub(state.pool.cold()),
            false => state.planner.cached(),
        }
    }

    fn cancel(&self, state: &mut State, key: Key) {
        if let Some(finished) = state.jobs.get(&key).and_then(|&job| self.readers.cancel(job)) {
            self.warn_of(finished.bypassed);
            self.abandon(state, key, finished.slot, None);
        } else if let Some(slot) = state.downloads.cancel(key) {
            self.abandon(state, key, slot, None);
        }
    }

    fn begin(&self, state: &mut State, key: Key, priority: Priority) {
        let slot = state.pool.take().expect("the planner starts a read only when a slot is free");
        let (layer, expert) = self.name(key);
        match self.ask(key, || self.source.locate(layer, expert)) {
            Ok(Some(read)) => self.submit(state, key, priority, read, slot),
            Ok(None) if priority == Priority::Prefetch => self.abandon(state, key, slot, None),
            Ok(None) => {
                if let Err((slot, error)) = state.downloads.push(key, slot, &self.this) {
                    self.abandon(state, key, slot, Some(CacheError::resources(error)));
                }
            }
            Err(error) => self.abandon(state, key, slot, Some(error)),
        }
    }

    fn submit(
        &self,
        state: &mut State,
        key: Key,
        priority: Priority,
        read: ExpertRead,
        slot: Slot,
    ) {
        if let Err(error) = self.check(key, &read, slot.len()) {
            return self.abandon(state, key, slot, Some(error));
        }
        let (ExpertRead { plan, gate, up, down }, this) = (read, self.this.clone());
        let on_finish = move |finished| {
            if let Some(runtime) = this.upgrade() {
                runtime.read_finished(key, [gate, up, down], finished);
            }
        };
        match self.readers.submit(priority, plan, slot, on_finish) {
            Ok(job) => _ = state.jobs.insert(key, job),
            Err(failed) => {
                self.abandon(state, key, failed.slot, self.error_of(key, failed.outcome))
            }
        }
    }

    /// Runs on a thread of its own, with no lock held.
    pub(crate) fn download(&self, key: Key, mut slot: Slot) {
        let (layer, expert) = self.name(key);
        let read = self.ask(key, || self.source.download(layer, expert, &mut slot));
        match read.and_then(|read| self.check(key, &read, slot.len()).map(|()| read)) {
            Ok(read) if read.plan.pieces().is_empty() => self.finish(key, read, slot),
            Ok(read) => {
                self.update(|state| self.submit(state, key, Priority::Demand, read, slot));
                self.readers.dispatch();
            }
            Err(error) => self.update(|state| self.abandon(state, key, slot, Some(error))),
        }
    }

    fn warn_of(&self, bypassed: Vec<CopyFailure>) {
        for failure in bypassed {
            if deltafin_io::is_first_warning(&failure.path) {
                let error = ReadError::from(failure);
                tracing::warn!("{error}; using other copies; {}", self.source.remedy(&error));
            }
        }
    }

    /// Runs on a reader's thread, with no lock held.
    fn read_finished(&self, key: Key, [gate, up, down]: [MatrixPlace; 3], finished: Finished) {
        let Finished { plan, slot, outcome, bypassed, .. } = finished;
        self.warn_of(bypassed);
        match outcome {
            Outcome::Read => self.finish(key, ExpertRead { plan, gate, up, down }, slot),
            outcome => {
                let error = self.error_of(key, outcome);
                self.update(|state| self.abandon(state, key, slot, error));
            }
        }
    }

    fn finish(&self, key: Key, read: ExpertRead, mut slot: Slot) {
        let (layer, expert) = self.name(key);
        if let Err(error) = self.ask(key, || self.source.finish(layer, expert, &read, &mut slot)) {
            return self.update(|state| self.abandon(state, key, slot, Some(error)));
        }
        let resident = Arc::new(Resident { slot, matrices: [read.gate, read.up, read.down] });
        self.update(|state| {
            state.jobs.remove(&key);
            state.residents[key] = Some(resident);
            state.planner.ended(key, End::Read);
        });
    }

    fn error_of(&self, key: Key, outcome: Outcome) -> Option<CacheError> {
        let Outcome::Failed(error) = outcome else { return None };
        let (layer, expert) = self.name(key);
        Some(CacheError::Unreadable { layer, expert, remedy: self.source.remedy(&error), error })
    }

    /// Calls the source. A panic on one of our threads would leave the caller waiting for ever.
    fn ask<R>(
        &self,
        key: Key,
        call: impl FnOnce() -> Result<R, SourceError>,
    ) -> Result<R, CacheError> {
        let result = catch_unwind(AssertUnwindSafe(call));
        Ok(result.unwrap_or_else(|_| Err(self.bug(key, "made its source panic")))?)
    }

    fn check(&self, key: Key, read: &ExpertRead, slot_len: usize) -> Result<(), CacheError> {
        let within = |range: &Range<usize>| range.start <= range.end && range.end <= slot_len;
        let fits = [&read.gate, &read.up, &read.down].into_iter().all(|matrix| match matrix {
            MatrixPlace::Mxfp4 { packed, scales } => within(packed) && within(scales),
            MatrixPlace::Bf16(values) => within(values),
        });
        if fits && read.plan.slot_bytes() <= slot_len {
            return Ok(());
        }
        Err(self.bug(key, "does not fit its slot").into())
    }

    fn bug(&self, key: Key, what: &str) -> SourceError {
        let (layer, expert) = self.name(key);
        format!("expert {expert} of layer {layer} {what}; please report this bug").into()
    }

    /// Ends a read that failed or, with no error, was cancelled.
    fn abandon(&self, state: &mut State, key: Key, slot: Slot, error: Option<CacheError>) {
        let (layer, expert) = self.name(key);
        self.source.abandon(layer, expert);
        state.jobs.remove(&key);
        state.pool.give_back(slot);
        state.planner.ended(key, if error.is_some() { End::Failed } else { End::Cancelled });
        if let Some(error) = error {
            state.errors.insert(key, error);
        }
    }
}
