//! The scheduler on ideal drives, in virtual time.

use std::collections::VecDeque;

use crate::schedule::{DriveSet, Read, Scheduler};
use crate::{DriveStats, JobProgress, MAX_DRIVES, Outcome, Priority, ReadPlan};

/// Drives that serve reads one after another at a fixed rate, as paced drives do, and move no
/// bytes. Volume `i` is on drive `i`. The scheduler is not told the rates, and learns them.
///
/// The methods are those of [`Readers`](crate::Readers). Times are in seconds.
pub struct Simulation<T> {
    scheduler: Scheduler<T>,
    rates: Vec<f64>,
    /// For each drive, its reads in flight and when they end.
    in_flight: Vec<VecDeque<(f64, Read)>>,
    now: f64,
}

impl<T: AsRef<ReadPlan>> Simulation<T> {
    /// Drives with these rates, in bytes a second. Only the first [`MAX_DRIVES`] count.
    pub fn new(rates: &[f64]) -> Self {
        let drives = rates.len().min(MAX_DRIVES);
        Self {
            scheduler: Scheduler::new((0..drives).map(DriveSet::of).collect(), drives),
            rates: rates.to_vec(),
            in_flight: (0..drives).map(|_| VecDeque::new()).collect(),
            now: 0.0,
        }
    }

    /// The virtual time.
    pub fn now(&self) -> f64 {
        self.now
    }

    /// Queues a job. One that cannot be read fails at once.
    #[must_use]
    pub fn submit(&mut self, id: u64, priority: Priority, plan: T) -> Option<Outcome> {
        self.scheduler.submit(id, priority, plan).map(|(_, outcome)| outcome)
    }

    /// Turns a prefetch into demand.
    pub fn promote(&mut self, id: u64) {
        self.scheduler.promote(id);
    }

    /// Starts no more reads for a job, and ends it at once if it has none in flight.
    #[must_use]
    pub fn cancel(&mut self, id: u64) -> Option<Outcome> {
        self.scheduler.cancel(id).map(|(_, outcome)| outcome)
    }

    /// Lets time pass until a job ends, and returns it. Gives `None` once `deadline` is reached
    /// or, if that is infinite, once the drives are idle.
    pub fn advance(&mut self, deadline: f64) -> Option<(u64, Outcome)> {
        self.dispatch();
        loop {
            let ends = |reads: &VecDeque<(f64, Read)>| reads.front().map_or(f64::INFINITY, |r| r.0);
            let first = self.in_flight.iter_mut().min_by(|a, b| ends(a).total_cmp(&ends(b)));
            let Some((end, read)) = first.and_then(|reads| reads.pop_front_if(|r| r.0 <= deadline))
            else {
                if deadline.is_finite() {
                    self.now = self.now.max(deadline);
                }
                return None;
            };
            self.now = end;
            let ended = self.scheduler.complete(end, &read, Vec::new()).ended;
            self.dispatch();
            if let Some((_, outcome)) = ended {
                return Some((read.job, outcome));
            }
        }
    }

    /// Estimates how far a job has got.
    pub fn progress(&self, id: u64) -> JobProgress {
        self.scheduler.progress(id, self.now)
    }

    /// What each drive has done.
    pub fn stats(&self) -> Vec<DriveStats> {
        self.scheduler.stats()
    }

    fn dispatch(&mut self) {
        while let Some(read) = self.scheduler.next(self.now) {
            let reads = &mut self.in_flight[read.drive];
            let start = reads.back().map_or(self.now, |last| last.0);
            reads.push_back((start + read.bytes as f64 / self.rates[read.drive], read));
        }
    }
}
