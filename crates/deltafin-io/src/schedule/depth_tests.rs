//! The depth that is learned on drives whose rate depends on it, in virtual time.

use super::tests::{PIECE, PIECES, mirrored, scheduler};
use super::*;

/// A drive's bytes a second with so many reads in flight, which share them equally.
type Rate = fn(usize) -> f64;

const APPLE: Rate = |reads| [4e9, 5.5e9, 6.1e9, 6.6e9][reads.min(4) - 1];
const BEST_WITH_TWO: Rate = |reads| [6e9, 7e9, 0.96 * 7e9][reads.min(3) - 1];
const NETWORK: Rate = |reads| reads as f64 * 0.3e9;
const INDIFFERENT: Rate = |_| 7e9;

/// The experts that a layer misses.
const MISSES: usize = 9;
const TOKEN: usize = 92;

struct Drives {
    scheduler: Scheduler<ReadPlan>,
    rates: Vec<Rate>,
    /// What all the rates are multiplied by.
    luck: f64,
    /// Each read, and the bytes that it still lacks.
    in_flight: Vec<(Read, f64)>,
    now: f64,
}

impl Drives {
    fn new(rates: &[Rate]) -> Self {
        let (scheduler, rates) = (scheduler(rates.len()), rates.to_vec());
        Self { scheduler, rates, luck: 1.0, in_flight: Vec::new(), now: 0.0 }
    }

    fn submit(&mut self, id: u64, priority: Priority) {
        assert!(self.scheduler.submit(id, priority, mirrored(self.rates.len())).is_none());
    }

    /// Lets the next read end, and returns its job if that is over.
    fn step(&mut self) -> Option<u64> {
        while let Some(read) = self.scheduler.next(self.now) {
            let bytes = read.bytes as f64;
            self.in_flight.push((read, bytes));
        }
        assert_eq!(self.scheduler.late_job(self.now), None);
        let mut speeds = Vec::new();
        for (read, _) in &self.in_flight {
            let reads = self.scheduler.drives[read.drive].reads;
            speeds.push(self.rates[read.drive](reads) * self.luck / reads as f64);
        }
        let times = self.in_flight.iter().zip(&speeds).map(|((_, left), speed)| left / speed);
        let (first, seconds) = times.enumerate().min_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
        for ((_, left), speed) in self.in_flight.iter_mut().zip(speeds) {
            *left -= speed * seconds;
        }
        self.now += seconds;
        let (read, _) = self.in_flight.remove(first);
        self.scheduler.complete(self.now, &read, Vec::new()).ended.map(|_| read.job)
    }

    /// The bytes a second over `count` layers, each of which waits for the one before.
    fn layers(&mut self, count: usize) -> f64 {
        let start = self.now;
        for _ in 0..count {
            (0..MISSES as u64).for_each(|id| self.submit(id, Priority::Demand));
            while !self.scheduler.is_idle() {
                self.step();
            }
        }
        (count * MISSES * PIECES * PIECE) as f64 / (self.now - start)
    }

    fn depths(&self) -> Vec<usize> {
        self.scheduler.stats().iter().map(|drive| drive.depth).collect()
    }

    /// The longest wait for one expert that is demanded while the drive is busy at `priority`.
    fn wait_behind(&mut self, priority: Priority) -> f64 {
        let mut longest = 0.0;
        for reads_before in 1..6 {
            (1..4).for_each(|id| self.submit(id, priority));
            (0..reads_before).for_each(|_| _ = self.step());
            let start = self.now;
            self.submit(0, Priority::Demand);
            while self.step() != Some(0) {}
            longest = f64::max(longest, self.now - start);
            while !self.scheduler.is_idle() {
                self.step();
            }
        }
        longest
    }
}

#[test]
fn each_kind_of_drive_reaches_its_depth_within_a_token_and_trials_then_cost_little() {
    for (rate, depth) in [(APPLE, 4), (BEST_WITH_TWO, 2), (NETWORK, 8), (INDIFFERENT, 2)] {
        let mut drive = Drives::new(&[rate]);
        drive.layers(TOKEN);
        assert_eq!(drive.depths(), [depth]);
        drive.layers(10 * TOKEN);
        let learned = drive.layers(20 * TOKEN);
        assert_eq!(drive.depths(), [depth]);

        let mut fixed = Drives::new(&[rate]);
        while fixed.depths() != [depth] {
            fixed.layers(1);
        }
        let best = fixed.layers(2);
        assert!(learned > 0.98 * best, "{learned} of {best} at depth {depth}");
    }
}

#[test]
fn drives_that_share_the_work_learn_a_depth_each() {
    let mut drives = Drives::new(&[APPLE, BEST_WITH_TWO]);
    drives.layers(2 * TOKEN);
    let rate = drives.layers(10 * TOKEN);
    assert_eq!(drives.depths(), [4, 2]);
    assert!(rate > 0.95 * (6.6e9 + 7e9), "{rate}");
}

#[test]
fn a_drive_that_changes_is_followed_in_both_directions() {
    let mut drive = Drives::new(&[APPLE]);
    for (rate, depth) in [(NETWORK, 8), (BEST_WITH_TWO, 2), (APPLE, 4)] {
        drive.layers(30 * TOKEN);
        drive.rates = vec![rate];
        drive.layers(10 * TOKEN);
        assert_eq!(drive.depths(), [depth]);
    }
}

#[test]
fn a_rate_that_jumps_by_a_fifth_seldom_leads_to_a_worse_depth() {
    for (rate, is_shallow) in [(APPLE, false), (BEST_WITH_TWO, true)] {
        let (mut drive, mut random, mut wrong) = (Drives::new(&[rate]), 1u64, 0);
        for _ in 0..2000 {
            random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            drive.luck = 0.8 + 0.4 * (random >> 40) as f64 / f64::from(1 << 24);
            drive.layers(3);
            wrong += usize::from((drive.depths() == [LEAST_DEPTH]) != is_shallow);
        }
        assert!(wrong < 200, "{wrong} of 2000");
    }
}

#[test]
fn demand_waits_no_longer_behind_other_reads_on_a_drive_that_has_gone_deep() {
    for priority in [Priority::Prefetch, Priority::ReadAhead] {
        for teacher in [APPLE, NETWORK] {
            let [mut shallow, mut deep] = [INDIFFERENT, teacher].map(|rate| Drives::new(&[rate]));
            for drive in [&mut shallow, &mut deep] {
                drive.layers(TOKEN);
                drive.rates = vec![INDIFFERENT];
                drive.layers(6);
            }
            assert!(shallow.depths() == [LEAST_DEPTH] && deep.depths()[0] > LEAST_DEPTH);
            let [before, after] = [shallow, deep].map(|mut drive| drive.wait_behind(priority));
            assert!(after <= before * 1.001, "behind {priority:?}: {after} after {before}");
        }
    }
}

#[test]
fn scattered_rows_are_read_at_the_greatest_depth_and_an_expert_after_them_is_not() {
    const ROW: usize = 14_336;
    let (mut scheduler, mut rows) = (scheduler(1), ReadPlan::new());
    for row in 0..MOST_DEPTH as u64 + 1 {
        let path = std::path::Path::new("embedding").into();
        rows.push(ROW, Check::None, vec![Location { volume: 0, path, offset: row << 20 }]);
    }
    assert!(scheduler.submit(0, Priority::Demand, rows).is_none());
    (1..5).for_each(|id| assert!(scheduler.submit(id, Priority::Demand, mirrored(1)).is_none()));

    let small: Vec<_> = std::iter::from_fn(|| scheduler.next(0.0)).collect();
    assert_eq!(small.iter().map(|read| read.bytes).collect::<Vec<_>>(), [ROW; MOST_DEPTH]);
    small.iter().for_each(|read| _ = scheduler.complete(1e-4, read, Vec::new()));
    let jobs: Vec<_> = std::iter::from_fn(|| scheduler.next(1e-4)).map(|read| read.job).collect();
    assert_eq!(jobs, [0, 1]);
}
