//! The threads that run the scheduler on real drives.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, ptr, thread};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::emulate::Emulator;
use crate::open_files::OpenFiles;
use crate::schedule::{DEPTH, Read, Scheduler};
use crate::transfer::transfer;
use crate::{DriveStats, Headway, Outcome, Priority, ReadError, ReadPlan, Slot, Topology};

/// How often late reads are looked for, while there are jobs.
const WATCH_EVERY: Duration = Duration::from_millis(10);

/// Those that are not reading check what has arrived. On a busy server one checks 4 GB/s or so.
const THREADS_A_DRIVE: usize = DEPTH + 6;

/// A job that is over. No read into its slot is in flight.
#[derive(Debug)]
#[non_exhaustive]
pub struct Ended<T> {
    /// The id that it was submitted under.
    pub id: u64,
    /// The value that carried its plan.
    pub tag: T,
    /// The slot that was submitted or, if a late read was left behind, a spare.
    pub slot: Slot,
    /// Whether the slot holds the pieces.
    pub outcome: Outcome,
}

/// What the readers tell their owner.
#[derive(Debug)]
pub enum Event<T> {
    /// A job is over.
    Ended(Ended<T>),
    /// A copy failed, and another is being read. This is told once for each volume.
    Bypassed(ReadError),
}

/// Threads for each drive, of which two read at a time. They wake only when handed a read.
///
/// Dropping this abandons the jobs and does not wait for the threads, since a drive may hang.
pub struct Readers<T> {
    shared: Arc<Shared<T>>,
}

struct Shared<T> {
    state: Mutex<State<T>>,
    has_read: Vec<Condvar>,
    has_jobs: Condvar,
    files: OpenFiles,
    emulators: Vec<Emulator>,
    started: Instant,
    tell: Box<dyn Fn(Event<T>) + Send + Sync>,
}

struct State<T> {
    scheduler: Scheduler<T>,
    /// Each job's memory. A read in flight holds a reference too, taken and dropped under the lock.
    slots: HashMap<u64, Arc<Slot>>,
    spares: Vec<Slot>,
    inboxes: Vec<VecDeque<(Read, Arc<Slot>)>>,
    bypassed_volumes: HashSet<usize>,
    closed: bool,
}

impl<T: AsRef<ReadPlan> + Send + 'static> Readers<T> {
    /// Starts the threads. They call `tell` with no lock held.
    ///
    /// `spares` are [`Topology::spare_slots`] slots of the same size as the jobs'.
    pub fn start(
        topology: &Topology,
        spares: Vec<Slot>,
        tell: impl Fn(Event<T>) + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let drives = topology.folders().len();
        let state = State {
            scheduler: Scheduler::new(topology.volumes.clone(), drives),
            slots: HashMap::new(),
            spares,
            inboxes: (0..drives).map(|_| VecDeque::new()).collect(),
            bypassed_volumes: HashSet::new(),
            closed: false,
        };
        let shared = Arc::new(Shared {
            state: Mutex::new(state),
            has_read: (0..drives).map(|_| Condvar::new()).collect(),
            has_jobs: Condvar::new(),
            files: OpenFiles::default(),
            emulators: topology.emulated.iter().cloned().map(Emulator::new).collect(),
            started: Instant::now(),
            tell: Box::new(tell),
        });
        let readers = Self { shared };
        for drive in (0..drives * THREADS_A_DRIVE).map(|reader| reader / THREADS_A_DRIVE) {
            let shared = readers.shared.clone();
            thread::Builder::new()
                .name(format!("drive-{drive}"))
                .spawn(move || shared.serve(drive))?;
        }
        if drives > 1 {
            let shared = readers.shared.clone();
            thread::Builder::new().name("drive-watch".into()).spawn(move || shared.watch())?;
        }
        Ok(readers)
    }

    /// Queues a job that fills `slot` with the pieces of the plan that `tag` carries. A job with nothing to
    /// read, or with a piece that no drive holds, fails at once and is returned.
    ///
    /// # Panics
    /// If the plan does not fit the slot, or a job with this id has not ended.
    #[must_use]
    pub fn submit(&self, id: u64, priority: Priority, tag: T, slot: Slot) -> Option<Ended<T>> {
        assert!(tag.as_ref().slot_bytes() <= slot.size(), "the plan does not fit the slot");
        let mut state = self.shared.state.lock();
        assert!(!state.slots.contains_key(&id), "job {id} has not ended");
        state.slots.insert(id, Arc::new(slot));
        state.scheduler.submit(id, priority, tag).map(|end| state.end(id, end))
    }

    /// Turns a guess into demand, keeping what it has read.
    pub fn promote(&self, id: u64) {
        self.shared.state.lock().scheduler.promote(id);
    }

    /// Starts no more reads for a job. One that has none in flight is returned; another ends
    /// with an [`Event`], perhaps even fully read.
    #[must_use]
    pub fn cancel(&self, id: u64) -> Option<Ended<T>> {
        let mut state = self.shared.state.lock();
        state.scheduler.cancel(id).map(|end| state.end(id, end))
    }

    /// Sets idle drives to work. Call it after submitting, promoting or cancelling: once for a
    /// whole batch, so that the work is shared out with all of it in view.
    pub fn dispatch(&self) {
        self.shared.dispatch(&mut self.shared.state.lock());
        self.shared.has_jobs.notify_one();
    }

    /// Estimates how far a job has got.
    pub fn headway(&self, id: u64) -> Headway {
        self.shared.state.lock().scheduler.headway(id, self.shared.now())
    }

    /// What each drive has done, in the order of [`Topology::folders`].
    pub fn stats(&self) -> Vec<DriveStats> {
        self.shared.state.lock().scheduler.stats()
    }
}

impl<T> Drop for Readers<T> {
    fn drop(&mut self) {
        self.shared.state.lock().closed = true;
        for sleepers in self.shared.has_read.iter().chain([&self.shared.has_jobs]) {
            sleepers.notify_all();
        }
    }
}

impl<T> State<T> {
    fn end(&mut self, id: u64, (tag, outcome): (T, Outcome)) -> Ended<T> {
        let slot = self.slots.remove(&id).and_then(Arc::into_inner);
        Ended { id, tag, slot: slot.expect("a job ends with no read in flight"), outcome }
    }
}

impl<T: AsRef<ReadPlan>> Shared<T> {
    fn now(&self) -> f64 {
        self.started.elapsed().as_secs_f64()
    }

    fn dispatch(&self, state: &mut State<T>) {
        let now = self.now();
        while let Some(read) = state.scheduler.next(now) {
            let (drive, slot) = (read.drive, state.slots[&read.job].clone());
            state.inboxes[drive].push_back((read, slot));
            self.has_read[drive].notify_one();
        }
    }

    fn serve(&self, drive: usize) {
        crate::wake::promptly();
        let mut state = self.state.lock();
        while !state.closed {
            let Some((read, slot)) = state.inboxes[drive].pop_front() else {
                self.has_read[drive].wait(&mut state);
                continue;
            };
            let arrived = || {
                let mut state = self.state.lock();
                state.scheduler.arrive(self.now(), &read);
                self.dispatch(&mut state);
            };
            // SAFETY: the scheduler has one read of a part in flight per slot, parts share no
            // blocks, and the slot is handed on only when this reference to it is gone.
            let failures = MutexGuard::unlocked(&mut state, || unsafe {
                transfer(&read, &slot, &self.files, self.emulators.get(drive), arrived)
            });
            // Ours is the last reference only if the job has left this slot behind.
            state.spares.extend(Arc::into_inner(slot));
            let completion = state.scheduler.complete(self.now(), &read, failures);
            let ended = completion.ended.map(|end| state.end(read.job, end));
            self.dispatch(&mut state);
            if let Some((volume, failure)) = completion.bypassed
                && state.bypassed_volumes.insert(volume)
            {
                let error = ReadError { failures: vec![failure] };
                MutexGuard::unlocked(&mut state, || (self.tell)(Event::Bypassed(error)));
            }
            if let Some(ended) = ended {
                MutexGuard::unlocked(&mut state, || (self.tell)(Event::Ended(ended)));
            }
        }
    }

    /// Moves work away from drives that are late, which no finished read would get round to.
    fn watch(&self) {
        let mut state = self.state.lock();
        while !state.closed {
            if state.scheduler.is_idle() {
                self.has_jobs.wait(&mut state);
                continue;
            }
            MutexGuard::unlocked(&mut state, || thread::sleep(WATCH_EVERY));
            let ended = self.reissue(&mut state);
            self.dispatch(&mut state);
            if let Some(ended) = ended {
                MutexGuard::unlocked(&mut state, || (self.tell)(Event::Ended(ended)));
            }
        }
    }

    /// Moves a job that waits for late reads to a spare slot. Returns it if it was cancelled, and
    /// waited for nothing else.
    fn reissue(&self, state: &mut State<T>) -> Option<Ended<T>> {
        let spare = state.spares.pop()?;
        let Some((id, done)) = state.scheduler.reissue(self.now()) else {
            state.spares.push(spare);
            return None;
        };
        let old = &state.slots[&id];
        assert_eq!(old.size(), spare.size(), "spares are the size of the jobs' slots");
        for range in done {
            // SAFETY: the range is within both slots. Its read has ended, the late reads write to
            // other blocks, and nobody else holds the spare.
            unsafe {
                let (from, to) = (old.start().add(range.start), spare.start().add(range.start));
                ptr::copy_nonoverlapping(from, to, range.len());
            }
        }
        state.slots.insert(id, Arc::new(spare));
        state.scheduler.reap(id).map(|end| state.end(id, end))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::{BLOCK, Location, checksum};

    #[test]
    fn a_bad_copy_is_reported_once_and_a_copy_at_any_alignment_takes_its_place() {
        let dir = tempfile::tempdir().unwrap();
        let bytes: Vec<u8> = (0..3 * BLOCK).map(|at| (at % 251) as u8).collect();
        let copy = |volume, name: &str, offset: usize, bytes: &[u8]| {
            std::fs::write(dir.path().join(name), [&vec![9; offset], bytes].concat()).unwrap();
            Location { volume, path: dir.path().join(name).into(), offset: offset as u64 }
        };
        let copies = vec![copy(0, "zeroed", 0, &[0; 3 * BLOCK]), copy(1, "sound", 24, &bytes)];
        let mut plan = ReadPlan::new();
        let at = plan.push(bytes.len(), Some(checksum(&bytes)), copies);

        let (sender, events) = mpsc::channel();
        let topology = Topology::discover(&[dir.path().into(), dir.path().into()]);
        let readers =
            Readers::start(&topology, Vec::new(), move |e| sender.send(e).unwrap()).unwrap();
        for (id, slot) in (0..).zip(Slot::arena(plan.slot_bytes(), 5).unwrap()) {
            assert!(readers.submit(id, Priority::Demand, plan.clone(), slot).is_none());
        }
        readers.dispatch();
        let mut warnings = Vec::new();
        for event in events.iter().take(6) {
            match event {
                Event::Ended(ended) => assert!(ended.slot[at..][..bytes.len()] == bytes),
                Event::Bypassed(error) => warnings.push(error.to_string()),
            }
        }
        drop(readers);
        assert_eq!(events.iter().count(), 0);
        assert_eq!(
            warnings,
            [format!("{}/zeroed fails its checksum at byte 0", dir.path().display())]
        );
    }
}
