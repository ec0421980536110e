//! Carries out the ledger's commands with real memory and real readers.

use std::collections::HashMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use deltafin_io::{Ended, Event, Outcome, Priority, ReadError, ReadPlan, Readers, Slot, Topology};
use parking_lot::{Condvar, Mutex};

use super::download::Downloads;
use super::ledger::{Command, End, Key, Ledger};
use super::{CacheError, ExpertRead, ExpertSource, MatrixPlace, SourceError};

/// An expert in memory: its slot, and where its gate, up and down matrices lie.
pub(super) struct Resident {
    pub(super) slot: Slot,
    pub(super) matrices: [MatrixPlace; 3],
}

impl AsRef<ReadPlan> for ExpertRead {
    fn as_ref(&self) -> &ReadPlan {
        &self.plan
    }
}

pub(super) struct State {
    pub(super) ledger: Ledger,
    pub(super) residents: Vec<Option<Arc<Resident>>>,
    pub(super) errors: HashMap<Key, CacheError>,
    pub(super) downloads: Downloads,
    pub(super) waited: Duration,
    /// The most experts that the owner allows in the cache, memory pressure aside.
    pub(super) limit: usize,
    /// Free slots whose pages are in memory. They are used first.
    pub(super) warm: Vec<Slot>,
    cold: Vec<Slot>,
}

/// What the handle, its fetches and its threads share. Its lock is taken before the readers'.
pub(super) struct Engine {
    pub(super) state: Mutex<State>,
    pub(super) delivery: Condvar,
    pub(super) readers: Readers<ExpertRead>,
    pub(super) source: Arc<dyn ExpertSource>,
    pub(super) layers: Range<usize>,
    pub(super) experts: usize,
    /// The most experts that the arena has room to cache.
    pub(super) most_cached: usize,
    this: Weak<Self>,
}

impl Engine {
    /// `slots` are the ring's and the cache's.
    pub(super) fn start(
        source: Arc<dyn ExpertSource>,
        ledger: Ledger,
        topology: &Topology,
        mut slots: Vec<Slot>,
        spares: Vec<Slot>,
    ) -> std::io::Result<Arc<Self>> {
        let owner = Arc::new(OnceLock::<Weak<Self>>::new());
        let readers = Readers::start(topology, spares, {
            let owner = owner.clone();
            move |event| {
                if let Some(engine) = owner.get().and_then(Weak::upgrade) {
                    match event {
                        Event::Ended(ended) => engine.read_ended(ended),
                        Event::Bypassed(error) => engine.warn_of(&error),
                    }
                }
            }
        })?;
        let (layers, experts, most_cached) = (source.layers(), source.experts(), ledger.capacity());
        // Slots are taken from the end, and neighbours share huge pages.
        slots.reverse();
        let state = State {
            ledger,
            residents: vec![None; layers.len() * experts],
            errors: HashMap::new(),
            downloads: Downloads::default(),
            waited: Duration::ZERO,
            limit: most_cached,
            warm: slots,
            cold: Vec::new(),
        };
        Ok(Arc::new_cyclic(|this| Self {
            state: Mutex::new(state),
            delivery: Condvar::new(),
            readers,
            source,
            layers,
            experts,
            most_cached,
            this: owner.get_or_init(|| this.clone()).clone(),
        }))
    }

    /// The layer and id of an expert.
    pub(super) fn name(&self, key: Key) -> (usize, usize) {
        (self.layers.start + key / self.experts, key % self.experts)
    }

    /// Makes a change under the lock, and does all that follows from it.
    pub(super) fn update<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let result = change(&mut state);
        self.run(&mut state);
        result
    }

    pub(super) fn run(&self, state: &mut State) {
        let mut changed = false;
        while let Some(command) = state.ledger.next_command() {
            changed |= !matches!(command, Command::Free(_));
            match command {
                Command::Start(key, priority) => self.begin(state, key, priority),
                Command::Promote(key) => self.readers.promote(key as u64),
                Command::Cancel(key) => {
                    let unread = self.readers.cancel(key as u64).map(|ended| ended.slot);
                    if let Some(slot) = unread.or_else(|| state.downloads.cancel(key)) {
                        self.abandon(state, key, slot, None);
                    }
                }
                Command::Free(key) => {
                    state.errors.remove(&key);
                    let resident = state.residents[key].take().and_then(Arc::into_inner);
                    state.warm.extend(resident.map(|resident| resident.slot));
                }
            }
        }
        if changed {
            self.readers.dispatch();
        }
        // What the cache may no longer use goes back to the system.
        while state.cold.len() + state.ledger.capacity() < self.most_cached
            && let Some(mut slot) = state.warm.pop()
        {
            slot.release();
            state.cold.push(slot);
        }
        if state.ledger.wakes() {
            self.delivery.notify_all();
        }
    }

    fn begin(&self, state: &mut State, key: Key, priority: Priority) {
        let slot = state.warm.pop().or_else(|| state.cold.pop());
        let slot = slot.expect("the ledger starts a read only when a slot is free");
        let (layer, expert) = self.name(key);
        match self.ask(key, || self.source.locate(layer, expert)) {
            Ok(Some(read)) => self.submit(state, key, priority, read, slot),
            Ok(None) if priority == Priority::Guess => self.abandon(state, key, slot, None),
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
        if let Some(ended) = self.readers.submit(key as u64, priority, read, slot) {
            self.abandon(state, key, ended.slot, self.error_of(key, ended.outcome));
        }
    }

    /// Runs on a thread of its own, with no lock held.
    pub(super) fn download(&self, key: Key, mut slot: Slot) {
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

    fn warn_of(&self, error: &ReadError) {
        if error.failures.iter().any(|failure| deltafin_io::is_first_warning(&failure.path)) {
            tracing::warn!("{error}; using other copies; {}", self.source.remedy(error));
        }
    }

    fn read_ended(&self, ended: Ended<ExpertRead>) {
        let key = ended.id as Key;
        match ended.outcome {
            Outcome::Read => self.finish(key, ended.tag, ended.slot),
            outcome => {
                let error = self.error_of(key, outcome);
                self.update(|state| self.abandon(state, key, ended.slot, error));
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
            state.residents[key] = Some(resident);
            state.ledger.ended(key, End::Read);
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
        state.warm.push(slot);
        state.ledger.ended(key, if error.is_some() { End::Failed } else { End::Cancelled });
        state.errors.extend(error.map(|error| (key, error)));
    }
}
