//! Decides which drive reads what, and when. Time is an argument, in seconds from any start.
//!
//! Nothing is assigned ahead of time. Whenever a drive has room for a read, the scheduler plays
//! the queue forward, giving each piece to the holder that would finish it first, and the drive
//! takes its share of the first job in which it has one. So drives finish together, jobs finish
//! roughly in order, and a slow drive works only on what will not be waited for.

mod depth;
#[cfg(test)]
mod depth_tests;
mod drive;
#[cfg(test)]
mod invariants;
mod job;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::ops::Range;

pub(crate) use depth::MOST_DEPTH;
pub(crate) use drive::DriveSet;
pub use drive::DriveStats;

use self::depth::LEAST_DEPTH;
use self::drive::Drive;
use self::job::{Job, PartState};
use crate::{Cause, Check, CopyFailure, Location, MAX_DRIVES, ReadError, ReadPlan};

/// A read cannot be taken back, so a prefetch goes in this many reads, and demand waits for little.
const READS_PER_PREFETCH: usize = 4;
/// For the same reason, a drive is given no more prefetches than it reads in this time, or one part.
const PREFETCH_SECONDS: f64 = 1e-3;
/// A job of more bytes than the first goes in reads of the second, and so does all read-ahead. Demand
/// then waits for little, and several threads share the checking.
const LONG_JOB: usize = 32 << 20;
const SHORT_READ: usize = 4 << 20;
/// Seconds a byte for moving a job to other memory, which a late read must be worth.
const COPY_COST: f64 = 5e-10;
/// Seconds a byte, until some drive has been timed.
const FIRST_COST: f64 = 1e-8;

/// How urgent a job is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    /// Someone is waiting, or will be.
    Demand,
    /// Sure to be needed, after what is demanded now.
    ReadAhead,
    /// Perhaps to be needed, and so read only by drives that have nothing else to do.
    Prefetch,
}

/// How a job ended.
#[derive(Clone, Debug)]
pub enum Outcome {
    /// Every piece is in the slot, and has passed its checksum.
    Read,
    /// The job was cancelled first.
    Cancelled,
    /// A piece has no good copy.
    Failed(ReadError),
}

/// How far a job has got, as shares of its bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct JobProgress {
    /// What the drives have read.
    pub read: f64,
    /// What they have begun, and must finish even if the job is cancelled.
    pub committed: f64,
}

/// One part's bytes in the slot.
#[derive(Clone, Debug)]
pub(crate) struct Span {
    pub(crate) at: usize,
    pub(crate) len: usize,
    pub(crate) check: Check,
}

/// One request to a drive.
#[derive(Debug)]
pub(crate) struct Read {
    pub(crate) job: u64,
    pub(crate) drive: usize,
    /// Where the first span lies. The others follow at the same distances as in the slot.
    pub(crate) from: Location,
    pub(crate) spans: Vec<Span>,
    pub(crate) bytes: usize,
    priority: Priority,
    serial: u64,
    first_part: usize,
    /// The drive's time on it, once it has arrived.
    seconds: Cell<Option<f64>>,
}

/// What the end of a read led to.
pub(crate) struct Completion<T> {
    /// The sound bytes that it brought.
    pub(crate) bytes: usize,
    /// The job's tag and outcome, if this was its last read.
    pub(crate) ended: Option<(T, Outcome)>,
    /// A copy that failed, with its volume, where another is being tried.
    pub(crate) bypassed: Option<(usize, CopyFailure)>,
}

/// A drive's share of a job.
struct Share {
    priority: Priority,
    job: usize,
    first_part: usize,
    budget: usize,
}

pub(crate) struct Scheduler<T> {
    volumes: Vec<DriveSet>,
    drives: Vec<Drive>,
    /// The jobs of each priority, oldest first.
    queues: [Vec<Job<T>>; 3],
    serials: u64,
}

impl<T: AsRef<ReadPlan>> Scheduler<T> {
    pub(crate) fn new(volumes: Vec<DriveSet>, drives: usize) -> Self {
        let drives = vec![Drive::default(); drives];
        Self { volumes, drives, queues: Default::default(), serials: 0 }
    }

    pub(crate) fn stats(&self) -> Vec<DriveStats> {
        self.drives
            .iter()
            .map(|drive| DriveStats { depth: drive.depth.best(), ..drive.stats })
            .collect()
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.queues.iter().all(Vec::is_empty)
    }

    /// Queues a job, or ends it at once if it has nothing to read or a piece has no copy.
    pub(crate) fn submit(&mut self, id: u64, priority: Priority, tag: T) -> Option<(T, Outcome)> {
        self.serials += 1;
        let queue = priority as usize;
        self.queues[queue].push(Job::new(id, self.serials, tag, &self.volumes));
        self.end_if_over(queue, self.queues[queue].len() - 1)
    }

    /// Makes a job the latest demand, unless it is demanded already.
    pub(crate) fn promote(&mut self, id: u64) {
        let [demand, others @ ..] = &mut self.queues;
        for queue in others {
            demand.extend(queue.extract_if(.., |job| job.id == id));
        }
    }

    /// Starts no more reads for a job, and ends it at once if it has none in flight.
    pub(crate) fn cancel(&mut self, id: u64) -> Option<(T, Outcome)> {
        let (queue, index) = self.find(|job| job.id == id)?;
        self.queues[queue][index].stopped.get_or_insert(Outcome::Cancelled);
        self.end_if_over(queue, index)
    }

    /// Estimates how far a job has got.
    pub(crate) fn progress(&self, id: u64, now: f64) -> JobProgress {
        let Some(job) = self.queues.iter().flatten().find(|job| job.id == id) else {
            return JobProgress::default();
        };
        let mut begun = 0;
        let mut in_flight = [0; MAX_DRIVES];
        for part in job.parts.iter().filter(|part| part.state != PartState::Pending) {
            begun += part.len;
            if let PartState::Reading { drive, .. } = part.state {
                in_flight[drive] += part.len;
            }
        }
        let left = |(drive, bytes): (&Drive, usize)| {
            (drive.backlog(now) / drive.cost().unwrap_or(FIRST_COST)).min(bytes as f64)
        };
        let left: f64 = self.drives.iter().zip(in_flight).map(left).sum();
        let bytes = job.bytes as f64;
        JobProgress { read: (begun as f64 - left) / bytes, committed: left / bytes }
    }

    /// The next read to start. Call it until it gives `None`, after every change and, where there
    /// are several drives, as time passes.
    pub(crate) fn next(&mut self, now: f64) -> Option<Read> {
        // Every step ends with a call of this.
        #[cfg(test)]
        self.check_invariants();

        // A drive that has not been timed is taken for the best, so that it gets a first read.
        let best = self.drives.iter().filter_map(Drive::cost).reduce(f64::min);
        let mut costs = [0.0; MAX_DRIVES];
        for (cost, drive) in costs.iter_mut().zip(&self.drives) {
            *cost = drive.cost().or(best).unwrap_or(FIRST_COST);
        }
        let mut free = (0..self.drives.len()).filter(|&drive| self.drives[drive].has_room());
        let (drive, share) =
            free.find_map(|drive| Some((drive, self.share(drive, now, &costs)?)))?;

        let Share { priority, job, first_part, budget } = share;
        let job = &mut self.queues[priority as usize][job];
        let cuts = self.drives[drive].cuts();
        let budget = match priority {
            Priority::Demand if job.bytes <= LONG_JOB && cuts == 1 => budget,
            Priority::Demand if job.bytes <= LONG_JOB => {
                let part = &job.parts[first_part];
                let summed_rate: f64 = part.holders.iter().map(|holder| 1.0 / costs[holder]).sum();
                let own_bytes = (job.bytes as f64 / costs[drive] / summed_rate) as usize;
                // A part to spare, so that no stub is left for a further read.
                budget.min(own_bytes / cuts + part.len)
            }
            Priority::Demand | Priority::ReadAhead => budget.min(SHORT_READ / cuts),
            Priority::Prefetch => {
                let short = (PREFETCH_SECONDS / LEAST_DEPTH as f64 / costs[drive]) as usize;
                budget.min(short).min(job.bytes / READS_PER_PREFETCH)
            }
        };
        let parts = job.run(first_part, drive, budget, &self.volumes);
        let (_, copy, offset) = job.copy(first_part, drive, &self.volumes)?;
        let from = Location { offset, ..copy.clone() };
        let span = |index: usize| {
            let part = &job.parts[index];
            Span { at: part.at, len: part.len, check: job.piece(index).check.clone() }
        };
        let spans: Vec<_> = parts.clone().map(span).collect();
        let bytes = spans.iter().map(|span| span.len).sum();
        let late_at = self.drives[drive].start(now, bytes, costs[drive], priority);
        for part in &mut job.parts[parts] {
            part.state = PartState::Reading { drive, late_at };
        }
        job.pending -= spans.len();
        job.reading += spans.len();
        let (job, serial) = (job.id, job.serial);
        let seconds = Cell::new(None);
        Some(Read { job, drive, from, spans, bytes, priority, serial, first_part, seconds })
    }

    /// Plays the queues forward, until a job has work for drive `me`.
    fn share(&self, me: usize, now: f64, costs: &[f64]) -> Option<Share> {
        let mut clocks = [0.0; MAX_DRIVES];
        for (clock, drive) in clocks.iter_mut().zip(&self.drives) {
            *clock = drive.free_at(now);
        }
        for priority in [Priority::Demand, Priority::ReadAhead, Priority::Prefetch] {
            let drive = &self.drives[me];
            let is_deep = drive.reads >= LEAST_DEPTH;
            let must_wait = match priority {
                Priority::Demand => false,
                // Its parts may be too long to be cut as the depth asks.
                Priority::ReadAhead => is_deep && drive.bytes_in_flight >= LEAST_DEPTH * SHORT_READ,
                // Reads in flight share the drive, so a prefetch would slow the demand beside it.
                Priority::Prefetch => {
                    is_deep || drive.sure_reads > 0 || drive.backlog(now) > PREFETCH_SECONDS
                }
            };
            if must_wait {
                break;
            }
            let queue = &self.queues[priority as usize];
            let mut loaded = false;
            for (index, job) in queue.iter().enumerate() {
                let share = |first_part, budget| Share { priority, job: index, first_part, budget };
                let first_held_by = |holders| job.waiting().find(|(_, p)| p.holders == holders);
                if let Some((first, _)) = first_held_by(DriveSet::of(me)) {
                    return Some(share(first, usize::MAX));
                }
                let mut mine: Option<(DriveSet, usize)> = None;
                for (_, part) in job.waiting().filter(|(_, part)| part.holders.sole().is_none()) {
                    if !std::mem::replace(&mut loaded, true) {
                        add_unshared_work(queue, &mut clocks, costs);
                    }
                    let end = |drive: usize| clocks[drive] + part.len as f64 * costs[drive];
                    let ends = part.holders.iter().map(|drive| (drive, end(drive)));
                    let (taker, end) = ends.min_by(|a, b| a.1.total_cmp(&b.1))?;
                    let timed = self.drives[taker].cost().is_some();
                    if taker == me && end.is_finite() {
                        let (holders, budget) = mine.get_or_insert((part.holders, 0));
                        *budget += if *holders == part.holders { part.len } else { 0 };
                    }
                    // Until it has been timed, a drive is trusted with one part.
                    clocks[taker] = if timed { end } else { f64::INFINITY };
                }
                if let Some((holders, budget)) = mine {
                    return Some(share(first_held_by(holders)?.0, budget));
                }
            }
        }
        None
    }

    /// Frees a read's drive for another while its bytes are checked, which at 13 GB/s takes as long
    /// as reading them. Returns the drive's time on it.
    pub(crate) fn arrive(&mut self, now: f64, read: &Read) -> f64 {
        if let Some(seconds) = read.seconds.get() {
            return seconds;
        }
        let seconds = self.drives[read.drive].end(now, read.bytes, read.priority);
        for (index, drive) in self.drives.iter_mut().enumerate() {
            if index != read.drive {
                drive.pass_over(seconds);
            }
        }
        read.seconds.set(Some(seconds));
        seconds
    }

    /// Takes a read's result: the index and cause of each span that failed.
    pub(crate) fn complete(
        &mut self,
        now: f64,
        read: &Read,
        failures: Vec<(usize, Cause)>,
    ) -> Completion<T> {
        let good =
            read.bytes - failures.iter().map(|(span, _)| read.spans[*span].len).sum::<usize>();
        let seconds = self.arrive(now, read);
        self.drives[read.drive].judge(now, read.bytes, good, seconds);
        let Some((queue, index)) = self.find(|job| job.serial == read.serial) else {
            return Completion { bytes: good, ended: None, bypassed: None };
        };
        let job = &mut self.queues[queue][index];
        for part in &mut job.parts[read.first_part..][..read.spans.len()] {
            part.state = PartState::Done;
        }
        job.reading -= read.spans.len();
        job.pending += failures.len();
        let mut bypassed = None;
        for (span, cause) in failures {
            job.parts[read.first_part + span].state = PartState::Pending;
            bypassed =
                bypassed.or(job.fail(read.first_part + span, read.drive, cause, &self.volumes));
        }
        Completion { bytes: good, ended: self.end_if_over(queue, index), bypassed }
    }

    /// Finds a job that waits only for late reads, none of which it needs from that drive.
    pub(crate) fn late_job(&self, now: f64) -> Option<u64> {
        let is_stuck = |job: &&Job<T>| {
            job.parts.iter().all(|part| match part.state {
                PartState::Reading { drive, late_at } => {
                    let overdue = now - late_at - job.bytes as f64 * COPY_COST;
                    let is_sooner = |other: usize| self.drives[other].free_at(now) < now + overdue;
                    overdue > 0.0
                        && (job.stopped.is_some()
                            || part.holders.without(drive).iter().any(is_sooner))
                }
                PartState::Pending => job.stopped.is_some(),
                PartState::Done => true,
            })
        };
        Some(self.queues.iter().flatten().filter(|job| job.reading > 0).find(is_stuck)?.id)
    }

    /// Disowns the reads that a [late job](Self::late_job) has in flight. They may still write at
    /// any time, so the caller must move the job to other memory. Returns the ranges that are read.
    pub(crate) fn reissue(&mut self, id: u64) -> Vec<Range<usize>> {
        let Some((queue, index)) = self.find(|job| job.id == id) else { return Vec::new() };
        let job = &mut self.queues[queue][index];
        let mut late = DriveSet::default();
        for part in &mut job.parts {
            if let PartState::Reading { drive, .. } = part.state {
                late = late.union(DriveSet::of(drive));
                part.holders = part.holders.without(drive);
                part.state = PartState::Pending;
                job.has_unshared = true;
            }
        }
        for drive in late.iter() {
            self.drives[drive].stats.reissued += 1;
        }
        self.serials += 1;
        job.serial = self.serials;
        job.pending += std::mem::take(&mut job.reading);
        let done = job.parts.iter().filter(|part| part.state == PartState::Done);
        done.map(|part| part.at..part.at + part.len).collect()
    }

    /// Ends a stopped job that [`reissue`](Self::reissue) has freed of its last reads.
    pub(crate) fn reap(&mut self, id: u64) -> Option<(T, Outcome)> {
        let (queue, index) = self.find(|job| job.id == id)?;
        self.end_if_over(queue, index)
    }

    fn find(&self, wanted: impl Fn(&Job<T>) -> bool) -> Option<(usize, usize)> {
        let mut queues = self.queues.iter().enumerate();
        queues.find_map(|(queue, jobs)| Some((queue, jobs.iter().position(&wanted)?)))
    }

    fn end_if_over(&mut self, queue: usize, index: usize) -> Option<(T, Outcome)> {
        let job = self.queues[queue][index].is_over().then(|| self.queues[queue].remove(index))?;
        let complete = job.pending == 0 && !job.parts.is_empty();
        Some((job.tag, job.stopped.filter(|_| !complete).unwrap_or(Outcome::Read)))
    }
}

/// Charges each drive with the parts that only it holds, wherever they stand in the queue, so that
/// shared parts go to the drives that have least else to do.
fn add_unshared_work<T: AsRef<ReadPlan>>(queue: &[Job<T>], clocks: &mut [f64], costs: &[f64]) {
    for (_, part) in queue.iter().filter(|job| job.has_unshared).flat_map(Job::waiting) {
        if let Some(drive) = part.holders.sole() {
            clocks[drive] += part.len as f64 * costs[drive];
        }
    }
}
