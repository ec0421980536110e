//! The threads that run the scheduler on real drives.

use std::collections::{HashMap, HashSet, VecDeque};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{fmt, io, ptr, thread};

use parking_lot::{Condvar, Mutex, MutexGuard};

#[cfg(feature = "emulation")]
use crate::emulate::Emulator;
use crate::open_files::OpenFiles;
use crate::schedule::{MOST_DEPTH, Read, Scheduler};
use crate::transfer::transfer;
use crate::{
    CopyFailure, DriveStats, JobProgress, Outcome, Priority, ReadError, ReadPlan, Slot, Topology,
};

/// How often late reads are looked for, while there are jobs.
const WATCH_EVERY: Duration = Duration::from_millis(10);
/// Those that are not reading check what has arrived. On a busy server one checks 4 GB/s or so.
const THREADS_PER_DRIVE: usize = MOST_DEPTH + 6;

/// Names a job until it is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JobId(u64);

/// A job that is over. No read into its slot is in flight.
#[derive(Debug)]
#[non_exhaustive]
pub struct Finished {
    /// What was to be read.
    pub plan: ReadPlan,
    /// The slot that was submitted or, if a late read was left behind, another of its size.
    pub slot: Slot,
    /// Whether the slot holds the pieces.
    pub outcome: Outcome,
    /// Copies that failed, and in whose place another was tried. Only a volume's first is listed.
    pub bypassed: Vec<CopyFailure>,
}

/// The only reader of weights: threads for each drive, of which two to eight read at a time.
///
/// Clones share the threads, which start with the first job. Dropping the last clone abandons the
/// jobs and does not wait for the threads, since a drive may hang.
#[derive(Clone)]
pub struct Readers {
    threads: Arc<Threads>,
    bytes_read: Arc<AtomicU64>,
}

/// Ends the threads when it is dropped.
struct Threads(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    has_read: Vec<Condvar>,
    has_jobs: Condvar,
    files: OpenFiles,
    topology: Topology,
    #[cfg(feature = "emulation")]
    emulators: Vec<Emulator>,
    started: Instant,
}

struct State {
    scheduler: Scheduler<ReadPlan>,
    jobs: HashMap<u64, Submitted>,
    next_id: u64,
    /// For each drive, the reads that wait for one of its threads.
    assigned: Vec<VecDeque<Assigned>>,
    bypassed_volumes: HashSet<usize>,
    threads: usize,
    closed: bool,
}

type Callback = Box<dyn FnOnce(Finished) + Send>;

/// What the scheduler need not know of a job.
struct Submitted {
    /// A read in flight holds a reference too, taken and dropped under the lock.
    slot: Arc<Slot>,
    on_finish: Callback,
    bytes_read: Arc<AtomicU64>,
    bypassed: Vec<CopyFailure>,
}

struct Assigned {
    read: Read,
    slot: Arc<Slot>,
    bytes_read: Arc<AtomicU64>,
}

impl Readers {
    /// Readers for these drives.
    pub fn new(topology: &Topology) -> Self {
        let drives = topology.folders().len();
        let state = State {
            scheduler: Scheduler::new(topology.volumes.clone(), drives),
            jobs: HashMap::new(),
            next_id: 0,
            assigned: (0..drives).map(|_| VecDeque::new()).collect(),
            bypassed_volumes: HashSet::new(),
            threads: 0,
            closed: false,
        };
        let shared = Shared {
            state: Mutex::new(state),
            has_read: (0..drives).map(|_| Condvar::new()).collect(),
            has_jobs: Condvar::new(),
            files: OpenFiles::default(),
            topology: topology.clone(),
            #[cfg(feature = "emulation")]
            emulators: topology.emulated.iter().cloned().map(Emulator::new).collect(),
            started: Instant::now(),
        };
        Self { threads: Arc::new(Threads(Arc::new(shared))), bytes_read: Arc::default() }
    }

    /// A clone whose [`bytes_read`](Self::bytes_read) are counted apart, from zero.
    #[must_use]
    pub fn with_own_count(&self) -> Self {
        Self { threads: self.threads.clone(), bytes_read: Arc::default() }
    }

    /// Queues a job that fills `slot` with the pieces of `plan`. When it is over, a reader's thread
    /// calls `on_finish` with no lock held.
    ///
    /// A job that cannot begin, as when no drive holds one of its pieces, is returned at once, and
    /// `on_finish` is not called.
    ///
    /// # Panics
    /// If the plan does not fit the slot.
    pub fn submit(
        &self,
        priority: Priority,
        plan: ReadPlan,
        slot: Slot,
        on_finish: impl FnOnce(Finished) + Send + 'static,
    ) -> Result<JobId, Box<Finished>> {
        assert!(plan.slot_bytes() <= slot.size(), "the plan does not fit the slot");
        let mut state = self.shared().state.lock();
        if let Err(error) = self.start_threads(&mut state) {
            let path = self.shared().topology.folders()[0].as_path().into();
            let failures = vec![CopyFailure { path, offset: 0, cause: error.into() }];
            let outcome = Outcome::Failed(ReadError { failures });
            return Err(Box::new(Finished { plan, slot, outcome, bypassed: Vec::new() }));
        }
        let id = state.next_id;
        state.next_id += 1;
        let job = Submitted {
            slot: Arc::new(slot),
            on_finish: Box::new(on_finish),
            bytes_read: self.bytes_read.clone(),
            bypassed: Vec::new(),
        };
        state.jobs.insert(id, job);
        match state.scheduler.submit(id, priority, plan) {
            Some(end) => Err(Box::new(state.finish(id, end).0)),
            None => Ok(JobId(id)),
        }
    }

    /// Turns a job into demand, keeping what it has read.
    pub fn promote(&self, JobId(id): JobId) {
        self.shared().state.lock().scheduler.promote(id);
    }

    /// Starts no more reads for a job. One that has none in flight is returned. Any other finishes
    /// as usual, perhaps even fully read.
    #[must_use]
    pub fn cancel(&self, JobId(id): JobId) -> Option<Finished> {
        let mut state = self.shared().state.lock();
        let end = state.scheduler.cancel(id)?;
        Some(state.finish(id, end).0)
    }

    /// Sets idle drives to work. Call it after submitting, promoting or cancelling: once for a
    /// whole batch, so that the work is shared out with all of it in view.
    pub fn dispatch(&self) {
        let shared = self.shared();
        shared.dispatch(&mut shared.state.lock());
        shared.has_jobs.notify_one();
    }

    /// Estimates how far a job has got.
    pub fn progress(&self, JobId(id): JobId) -> JobProgress {
        self.shared().state.lock().scheduler.progress(id, self.shared().now())
    }

    /// The bytes that the drives have delivered for the jobs of this value and its clones.
    pub fn bytes_read(&self) -> u64 {
        self.bytes_read.load(Ordering::Relaxed)
    }

    /// A folder on each drive, and all that the drive has done.
    pub fn stats(&self) -> Vec<(PathBuf, DriveStats)> {
        let stats = self.shared().state.lock().scheduler.stats();
        self.shared().topology.folders().iter().cloned().zip(stats).collect()
    }

    /// Opens a file now, so that it can still be read after it has lost its name.
    pub fn keep_open(&self, path: &std::path::Path) -> io::Result<()> {
        self.shared().files.get(path).map(drop)
    }

    /// Which of the drives in [`stats`](Self::stats) a volume is on.
    pub fn drive_of(&self, volume: usize) -> Option<usize> {
        self.shared().topology.volumes.get(volume)?.iter().next()
    }

    fn shared(&self) -> &Shared {
        &self.threads.0
    }

    /// Starts the threads that are not running yet: those that read, and one to watch several drives.
    fn start_threads(&self, state: &mut State) -> io::Result<()> {
        let drives = self.shared().topology.folders().len();
        while state.threads < drives * THREADS_PER_DRIVE + usize::from(drives > 1) {
            let (shared, drive) = (self.threads.0.clone(), state.threads / THREADS_PER_DRIVE);
            let thread = thread::Builder::new();
            if drive < drives {
                thread.name(format!("drive-{drive}")).spawn(move || shared.serve(drive))?;
            } else {
                thread.name("drive-watch".into()).spawn(move || shared.watch())?;
            }
            state.threads += 1;
        }
        Ok(())
    }
}

impl fmt::Debug for Readers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Readers").field(&self.shared().topology.folders()).finish()
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.0.state.lock().closed = true;
        for sleepers in self.0.has_read.iter().chain([&self.0.has_jobs]) {
            sleepers.notify_all();
        }
    }
}

impl State {
    fn finish(&mut self, id: u64, (plan, outcome): (ReadPlan, Outcome)) -> (Finished, Callback) {
        let Submitted { slot, on_finish, bypassed, .. } =
            self.jobs.remove(&id).expect("the scheduler ends a job once");
        let slot = Arc::into_inner(slot).expect("a job ends with no read in flight");
        (Finished { plan, slot, outcome, bypassed }, on_finish)
    }
}

impl Shared {
    fn now(&self) -> f64 {
        self.started.elapsed().as_secs_f64()
    }

    fn dispatch(&self, state: &mut State) {
        let now = self.now();
        while let Some(read) = state.scheduler.next(now) {
            let (drive, job) = (read.drive, &state.jobs[&read.job]);
            let (slot, bytes_read) = (job.slot.clone(), job.bytes_read.clone());
            state.assigned[drive].push_back(Assigned { read, slot, bytes_read });
            self.has_read[drive].notify_one();
        }
    }

    fn serve(&self, drive: usize) {
        deltafin_sys::process::wake_promptly();
        let mut state = self.state.lock();
        while !state.closed {
            let Some(Assigned { read, slot, bytes_read }) = state.assigned[drive].pop_front()
            else {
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
                transfer(
                    &read,
                    &slot,
                    &self.files,
                    #[cfg(feature = "emulation")]
                    self.emulators.get(drive),
                    arrived,
                )
            });
            // Ours is the last reference only if the job has left this slot behind.
            if let Some(mut abandoned) = Arc::into_inner(slot) {
                MutexGuard::unlocked(&mut state, move || abandoned.release());
            }
            let completion = state.scheduler.complete(self.now(), &read, failures);
            bytes_read.fetch_add(completion.bytes as u64, Ordering::Relaxed);
            if let Some((volume, failure)) = completion.bypassed
                && state.bypassed_volumes.insert(volume)
                && let Some(job) = state.jobs.get_mut(&read.job)
            {
                job.bypassed.push(failure);
            }
            let finished = completion.ended.map(|end| state.finish(read.job, end));
            self.dispatch(&mut state);
            if let Some((finished, on_finish)) = finished {
                MutexGuard::unlocked(&mut state, || on_finish(finished));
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
            let finished = self.reissue(&mut state);
            self.dispatch(&mut state);
            if let Some((finished, on_finish)) = finished {
                MutexGuard::unlocked(&mut state, || on_finish(finished));
            }
        }
    }

    /// Moves a job that waits only for late reads to a new slot, since those may still write at any
    /// time. Returns the job if it was cancelled, and waited for nothing else.
    fn reissue(&self, state: &mut State) -> Option<(Finished, Callback)> {
        let id = state.scheduler.late_job(self.now())?;
        let job = state.jobs.get_mut(&id)?;
        let new = Slot::new(job.slot.size()).ok()?;
        for range in state.scheduler.reissue(id) {
            // SAFETY: the range's read has ended, and the late reads write to other blocks.
            unsafe { move_range(&job.slot, &new, range) };
        }
        job.slot = Arc::new(new);
        let end = state.scheduler.reap(id)?;
        Some(state.finish(id, end))
    }
}

/// Copies a range between slots of one size and frees its old pages, so that it is not held twice.
///
/// # Safety
/// Nothing else may use that range of either slot.
unsafe fn move_range(from: &Slot, to: &Slot, range: Range<usize>) {
    // SAFETY: the plan was checked against the slots' size, and the caller has the range alone.
    unsafe {
        let (source, target) = (from.start().add(range.start), to.start().add(range.start));
        ptr::copy_nonoverlapping(source, target, range.len());
        from.release_range(range);
    }
}
