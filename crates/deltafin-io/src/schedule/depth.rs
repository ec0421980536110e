//! Learning how many reads a drive should have in flight.
//!
//! No depth suits all drives. An Apple SSD is reported to give 5.5 GB/s with two reads and 6.6 with
//! four to eight, and another drive to lose 4% to a third. So a drive is now and then run at twice
//! or half its depth, and keeps that depth if it wins several times in a row.

/// One read keeps the drive busy while the other is replaced.
pub(super) const LEAST_DEPTH: usize = 2;
pub(crate) const MOST_DEPTH: usize = 8;
/// A rate is taken over this many bytes, beside which the reads in flight at either end are few.
const WINDOW_BYTES: f64 = 1e9;
/// Each win is over the window just before, so a drive that warms up or is shared misleads little.
const WINS_NEEDED: u32 = 3;
/// More reads cost more processor time, so a greater depth must be this much faster to be taken,
/// and half as much to be kept.
const LEAST_GAIN: f64 = 0.03;
/// The windows between trials double with each one that is lost, up to this many.
const LONGEST_PAUSE: u32 = 64;

#[derive(Clone, Debug)]
pub(super) struct Depth {
    best: usize,
    /// The depth that is tried next, or now.
    rival: usize,
    /// During a trial, the rate of the window before it.
    to_beat: Option<f64>,
    wins: u32,
    pause: u32,
    windows_until_trial: u32,
    bytes: f64,
    seconds: f64,
}

impl Default for Depth {
    fn default() -> Self {
        Self {
            best: LEAST_DEPTH,
            rival: 2 * LEAST_DEPTH,
            to_beat: None,
            wins: 0,
            pause: 1,
            windows_until_trial: 1,
            bytes: 0.0,
            seconds: 0.0,
        }
    }
}

impl Depth {
    /// The depth that has proved best so far.
    pub(super) fn best(&self) -> usize {
        self.best
    }

    /// The reads that may be in flight now.
    pub(super) fn limit(&self) -> usize {
        if self.to_beat.is_some() { self.rival } else { self.best }
    }

    /// Learns that the drive was busy for `seconds` with a read of `bytes`.
    pub(super) fn record(&mut self, bytes: usize, seconds: f64) {
        self.bytes += bytes as f64;
        self.seconds += seconds;
        if self.bytes < WINDOW_BYTES {
            return;
        }
        let rate = self.bytes / self.seconds;
        (self.bytes, self.seconds) = (0.0, 0.0);
        if let Some(to_beat) = self.to_beat.take() {
            self.end_trial(rate / to_beat - 1.0);
        } else if self.windows_until_trial > 1 {
            self.windows_until_trial -= 1;
        } else {
            self.to_beat = Some(rate);
        }
    }

    /// `gain` is the share by which the rival was faster.
    fn end_trial(&mut self, gain: f64) {
        let is_deeper = self.rival > self.best;
        let needed = if is_deeper { LEAST_GAIN } else { -LEAST_GAIN / 2.0 };
        if gain > needed {
            self.wins += 1;
            if self.wins == WINS_NEEDED {
                (self.best, self.pause) = (self.rival, 1);
                self.choose_rival(is_deeper);
            }
        } else {
            self.pause = LONGEST_PAUSE.min(2 * self.pause);
            self.windows_until_trial = self.pause;
            self.choose_rival(!is_deeper);
        }
    }

    fn choose_rival(&mut self, prefers_deeper: bool) {
        let is_deeper = self.best == LEAST_DEPTH || prefers_deeper && self.best < MOST_DEPTH;
        self.rival = if is_deeper { 2 * self.best } else { self.best / 2 };
        self.wins = 0;
    }
}
