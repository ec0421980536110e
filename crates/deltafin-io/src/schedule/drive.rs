//! What the scheduler has learned about a drive.

use std::time::Duration;

use super::Priority;
use super::depth::{Depth, LEAST_DEPTH, MOST_DEPTH};

/// What is left of the rate's history after each read.
const MEMORY: f64 = 0.97;
/// A drive that is passed over is measured afresh once the others have worked for as long as it
/// needs for this many bytes. A probe is a megabyte or two, so it costs under 1% at the worst.
const PROBE_AFTER_BYTES: f64 = 256e6;
const PROBE_AFTER_SECONDS: f64 = 1.0;
/// Fewer bytes than this, as of a norm or an embedding row, show a drive's latency and not its rate.
/// It is then tried again after only so many times as long as they took.
const ENOUGH_BYTES: f64 = 256e3;
const PROBE_AFTER_SMALL_READS: f64 = 16.0;
/// A read is late after this many times its expected wait, plus the time that a busy machine may
/// take to run a reader's thread.
const LATE_FACTOR: f64 = 3.0;
const LATE_SLACK: f64 = 0.025;
/// How long other copies are preferred after a failure. It doubles with each failure in a row.
const FIRST_REST: f64 = 0.005;
const LONGEST_REST: f64 = 5.0;

fn is_large(bytes: usize) -> bool {
    bytes as f64 >= ENOUGH_BYTES
}

/// A set of drives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct DriveSet(u32);

impl DriveSet {
    pub(crate) fn of(drive: usize) -> Self {
        Self(1 << drive)
    }

    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub(crate) fn contains(self, drive: usize) -> bool {
        self.0 >> drive & 1 == 1
    }

    /// The drive, if there is exactly one.
    pub(crate) fn sole(self) -> Option<usize> {
        self.0.is_power_of_two().then(|| self.0.trailing_zeros() as usize)
    }

    pub(crate) fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub(crate) fn without(self, drive: usize) -> Self {
        Self(self.0 & !(1 << drive))
    }

    pub(crate) fn iter(mut self) -> impl Iterator<Item = usize> {
        std::iter::from_fn(move || {
            let drive = (!self.is_empty()).then(|| self.0.trailing_zeros() as usize)?;
            self = self.without(drive);
            Some(drive)
        })
    }
}

impl FromIterator<usize> for DriveSet {
    fn from_iter<I: IntoIterator<Item = usize>>(drives: I) -> Self {
        drives.into_iter().map(Self::of).fold(Self::default(), Self::union)
    }
}

/// What one drive has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct DriveStats {
    /// The bytes that it delivered, without padding.
    pub bytes: u64,
    /// The reads that it finished.
    pub reads: u64,
    /// The time during which it had a read in flight.
    pub busy: Duration,
    /// The reads that failed, or failed a checksum.
    pub failures: u64,
    /// The jobs that were finished elsewhere because it was late.
    pub reissued: u64,
    /// The number of reads in flight with which it has been fastest.
    pub depth: usize,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Drive {
    pub(super) stats: DriveStats,
    pub(super) depth: Depth,
    pub(super) reads: usize,
    /// Those among them that are sure to be used.
    pub(super) sure_reads: usize,
    /// Those among them of at least [`ENOUGH_BYTES`].
    pub(super) large_reads: usize,
    pub(super) bytes_in_flight: usize,
    /// When the reads in flight should all be done.
    due: f64,
    /// Busy time has been counted up to here.
    counted: f64,
    recent_bytes: f64,
    recent_seconds: f64,
    /// How long other drives have worked since this one last did.
    passed_over: f64,
    rest: f64,
    resting_until: f64,
}

impl Drive {
    /// Seconds a byte, once a read has been timed.
    pub(super) fn cost(&self) -> Option<f64> {
        (self.recent_bytes > 0.0).then(|| self.recent_seconds / self.recent_bytes)
    }

    /// Whether it can start another read. Small reads wait for its latency alone, and side by side they
    /// wait together.
    pub(super) fn has_room(&self) -> bool {
        self.reads < if self.large_reads == 0 { MOST_DEPTH } else { self.depth.limit() }
    }

    /// How many times shorter its reads are than at the least depth. The bytes in flight then stay
    /// the same, and so do the wait behind them and the order in which jobs end.
    pub(super) fn cuts(&self) -> usize {
        self.depth.limit() / LEAST_DEPTH
    }

    /// The seconds that its reads in flight should still take.
    pub(super) fn backlog(&self, now: f64) -> f64 {
        (self.due - now).max(0.0)
    }

    /// When the drive could start on a piece that others hold too.
    pub(super) fn free_at(&self, now: f64) -> f64 {
        let free = match (self.reads, self.cost()) {
            (0, _) => now,
            (_, None) => f64::INFINITY,
            // A drive that is overdue is taken to need as long again.
            _ => now + (self.due - now).abs(),
        };
        free.max(self.resting_until)
    }

    /// Counts a read as started, and returns the time from which it is late.
    pub(super) fn start(&mut self, now: f64, bytes: usize, cost: f64, priority: Priority) -> f64 {
        if self.reads == 0 {
            (self.counted, self.due) = (now, now);
        }
        self.reads += 1;
        self.sure_reads += usize::from(priority != Priority::Prefetch);
        self.large_reads += usize::from(is_large(bytes));
        self.bytes_in_flight += bytes;
        self.due += bytes as f64 * cost;
        self.passed_over = 0.0;
        // The first of several short reads will share the drive with the others.
        let ahead = self.bytes_in_flight.max(bytes * self.cuts());
        now + LATE_FACTOR * ahead as f64 * cost + LATE_SLACK
    }

    /// Counts a read as no longer in flight, and returns the busy time added.
    pub(super) fn end(&mut self, now: f64, bytes: usize, priority: Priority) -> f64 {
        let seconds = (now - self.counted).max(0.0);
        self.counted = now;
        self.reads -= 1;
        self.sure_reads -= usize::from(priority != Priority::Prefetch);
        self.large_reads -= usize::from(is_large(bytes));
        self.bytes_in_flight -= bytes;
        // Neither prefetches nor small reads keep to the depth that is being learned.
        if priority != Priority::Prefetch && is_large(bytes) {
            self.depth.record(bytes, seconds);
        }
        self.stats.busy += Duration::try_from_secs_f64(seconds).unwrap_or_default();
        self.foresee();
        seconds
    }

    /// Learns from a read that ended after `seconds`, with `good` of its `bytes` sound.
    pub(super) fn judge(&mut self, now: f64, bytes: usize, good: usize, seconds: f64) {
        self.stats.bytes += good as u64;
        self.stats.reads += 1;
        if good == bytes {
            self.recent_bytes = self.recent_bytes * MEMORY + bytes as f64;
            self.recent_seconds = self.recent_seconds * MEMORY + seconds;
            self.rest = 0.0;
        } else {
            self.stats.failures += 1;
            self.rest = (2.0 * self.rest).clamp(FIRST_REST, LONGEST_REST);
            self.resting_until = now + self.rest;
        }
        self.foresee();
    }

    fn foresee(&mut self) {
        self.due = self.counted + self.bytes_in_flight as f64 * self.cost().unwrap_or(0.0);
    }

    /// Notes that another drive has worked for `seconds`. A drive that once looked slow would
    /// otherwise never get the chance to show that it is not.
    pub(super) fn pass_over(&mut self, seconds: f64) {
        let Some(cost) = self.cost().filter(|_| self.reads == 0) else { return };
        self.passed_over += seconds;
        let patience = match self.recent_bytes < ENOUGH_BYTES {
            true => PROBE_AFTER_SMALL_READS * self.recent_seconds,
            false => PROBE_AFTER_SECONDS.max(PROBE_AFTER_BYTES * cost),
        };
        if self.passed_over > patience {
            (self.recent_bytes, self.recent_seconds) = (0.0, 0.0);
        }
    }
}
