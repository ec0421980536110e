use std::path::Path;

use super::*;
use crate::Simulation;

pub(super) const PIECE: usize = 1 << 20;
pub(super) const PIECES: usize = 17;
const RATES: [f64; 4] = [13.6e9, 7.1e9, 7.1e9, 5.7e9];

/// A job of checksummed pieces, which lie in order on each drive that `holders` names for them.
fn job(holders: impl Fn(usize) -> Vec<usize>) -> ReadPlan {
    let mut plan = ReadPlan::new();
    for piece in 0..PIECES {
        let offset = (piece * PIECE) as u64;
        let copy = |volume| Location { volume, path: Path::new("experts").into(), offset };
        plan.push(PIECE, Check::Whole(0), holders(piece).into_iter().map(copy).collect());
    }
    plan
}

pub(super) fn mirrored(drives: usize) -> ReadPlan {
    job(|_| (0..drives).collect())
}

pub(super) fn scheduler(drives: usize) -> Scheduler<ReadPlan> {
    Scheduler::new((0..drives).map(DriveSet::of).collect(), drives)
}

/// Bytes a second over `rounds` of 16 jobs, each round starting when the one before has ended.
fn rate(drives: &mut Simulation<ReadPlan>, rounds: usize, plan: impl Fn(u64) -> ReadPlan) -> f64 {
    let start = drives.now();
    for _ in 0..rounds {
        (0..16).for_each(|id| assert!(drives.submit(id, Priority::Demand, plan(id)).is_none()));
        assert_eq!(std::iter::from_fn(|| drives.advance(f64::INFINITY)).count(), 16);
    }
    (rounds * 16 * PIECES * PIECE) as f64 / (drives.now() - start)
}

#[test]
fn unequal_drives_with_full_copies_give_their_summed_rate_untold() {
    for count in 1..=4 {
        let rates = &RATES[..count];
        let share =
            rate(&mut Simulation::new(rates), 4, |_| mirrored(count)) / rates.iter().sum::<f64>();
        assert!(share > 0.98, "{count} drives: {share}");
    }
}

#[test]
fn a_drive_that_was_slow_over_a_few_bytes_soon_gets_its_share() {
    let mut scheduler = scheduler(2);
    let mut norm = ReadPlan::new();
    let copy = Location { volume: 1, path: Path::new("spine").into(), offset: 0 };
    norm.push(4096, Check::None, vec![copy]);
    assert!(scheduler.submit(0, Priority::Demand, norm).is_none());
    let (read, mut now) = (scheduler.next(0.0).unwrap(), 0.1);
    scheduler.complete(now, &read, Vec::new());
    while scheduler.stats()[1].bytes < PIECE as u64 {
        assert!(scheduler.submit(1, Priority::Demand, mirrored(2)).is_none() && now < 3.0);
        let mut in_flight = std::collections::VecDeque::new();
        loop {
            in_flight.extend(std::iter::from_fn(|| scheduler.next(now)));
            let Some(read) = in_flight.pop_front() else { break };
            now += read.bytes as f64 / RATES[0];
            scheduler.complete(now, &read, Vec::new());
        }
    }
}

#[test]
fn shared_jobs_go_to_the_drive_with_least_work_of_its_own() {
    let plan = |id| job(|_| if id < 8 { vec![0, 1] } else { vec![0] });
    assert!(rate(&mut Simulation::new(&[1e9, 1e9]), 20, plan) > 0.97 * 2e9);
}

#[test]
fn a_slow_extra_drive_never_makes_things_slower() {
    for slow in [3e9, 1e9, 2e8, 4e7, 1e7] {
        let mut drives = Simulation::new(&[7e9, slow]);
        rate(&mut drives, 1, |_| mirrored(2));
        let rate = rate(&mut drives, 20, |_| mirrored(2));
        assert!(rate > 0.9999 * 7e9, "with {slow}: {rate}");
    }
}

#[test]
fn jobs_end_in_the_order_of_their_submission() {
    let mut drives = Simulation::new(&RATES);
    rate(&mut drives, 1, |_| mirrored(4));
    (0..16).for_each(|id| assert!(drives.submit(id, Priority::Demand, mirrored(4)).is_none()));
    let order = std::iter::from_fn(|| drives.advance(f64::INFINITY)).map(|(id, _)| id);
    assert!(order.enumerate().all(|(place, id)| id.abs_diff(place as u64) <= 1));
}

#[test]
fn a_drive_reads_on_while_what_has_arrived_is_checked_and_is_not_timed_for_that() {
    let mut scheduler = scheduler(1);
    (0..4).for_each(|id| assert!(scheduler.submit(id, Priority::Demand, mirrored(1)).is_none()));
    let reads: Vec<_> = std::iter::from_fn(|| scheduler.next(0.0)).collect();
    assert_eq!(reads.len(), LEAST_DEPTH);
    scheduler.arrive(1.0, &reads[0]);
    assert!(scheduler.next(1.0).is_some() && scheduler.next(1.0).is_none());
    assert!(scheduler.complete(5.0, &reads[0], Vec::new()).ended.is_some());
    assert!(scheduler.next(5.0).is_none());
    assert_eq!(scheduler.stats()[0].busy.as_secs(), 1);
}

#[test]
fn neighbours_on_one_drive_go_in_one_read() {
    let mut drives = Simulation::new(&RATES[..2]);
    rate(&mut drives, 1, |_| job(|piece| vec![usize::from(piece >= 11)]));
    assert!(drives.stats().iter().all(|drive| drive.reads == 16));
}

#[test]
fn demand_overtakes_prefetches_and_a_promoted_prefetch_keeps_what_it_read() {
    let mut drives = Simulation::new(&[PIECE as f64]);
    (0..3).for_each(|id| assert!(drives.submit(id, Priority::Prefetch, mirrored(1)).is_none()));
    assert!(drives.advance(5.0).is_none());
    assert!(drives.submit(9, Priority::Demand, mirrored(1)).is_none());
    drives.promote(0);
    assert!(matches!(drives.cancel(1), Some(Outcome::Cancelled)));
    assert_eq!(drives.advance(f64::INFINITY).unwrap().0, 9);
    assert!(drives.now() <= (5 + 4 + PIECES) as f64, "it waited only for the reads in flight");
    assert_eq!(drives.advance(f64::INFINITY).unwrap().0, 0);
    assert_eq!(drives.now(), 2.0 * PIECES as f64);
}

/// Runs one job in which drive 0 takes a millisecond a read, and returns the reads of drive 1.
fn run_on_drive_zero(scheduler: &mut Scheduler<ReadPlan>, now: &mut f64) -> Vec<Read> {
    assert!(scheduler.submit(1, Priority::Demand, mirrored(2)).is_none());
    let mut held = Vec::new();
    loop {
        let (own, other): (Vec<_>, Vec<_>) =
            std::iter::from_fn(|| scheduler.next(*now)).partition(|read| read.drive == 0);
        held.extend(other);
        if own.is_empty() {
            return held;
        }
        for read in own {
            *now += 1e-3;
            scheduler.complete(*now, &read, Vec::new());
        }
    }
}

#[test]
fn a_late_read_is_reissued_elsewhere_and_its_own_end_is_ignored() {
    let (mut scheduler, mut now) = (scheduler(2), 0.0);
    let late = run_on_drive_zero(&mut scheduler, &mut now).remove(0);
    assert!(scheduler.late_job(now).is_none());
    let id = scheduler.late_job(1.0).unwrap();
    let done = scheduler.reissue(id);
    assert_eq!((id, done.len()), (1, PIECES - 1));
    let again = scheduler.next(1.0).unwrap();
    assert_eq!((again.drive, again.spans[0].at), (0, late.spans[0].at));
    assert!(scheduler.complete(1.1, &late, Vec::new()).ended.is_none());
    assert!(matches!(scheduler.complete(1.2, &again, Vec::new()).ended, Some((_, Outcome::Read))));
}

#[test]
fn a_drive_that_was_slow_once_is_tried_again() {
    let (mut scheduler, mut now) = (scheduler(2), 0.0);
    let probe = run_on_drive_zero(&mut scheduler, &mut now).remove(0);
    now = 0.1;
    scheduler.complete(now, &probe, Vec::new());
    let passed_over =
        (0..100_000).position(|_| !run_on_drive_zero(&mut scheduler, &mut now).is_empty());
    assert!(passed_over.is_some_and(|jobs| jobs > 100), "{passed_over:?}");
}

#[test]
fn a_job_fails_only_when_every_copy_of_a_piece_has() {
    let mut scheduler = scheduler(3);
    let mut plan = ReadPlan::new();
    let copy = |(volume, path)| Location { volume, path: Path::new(path).into(), offset: 0 };
    plan.push(100, Check::Whole(0), [(0, "a"), (0, "b"), (2, "c")].map(copy).into());
    assert!(scheduler.submit(1, Priority::Demand, plan).is_none());
    let mut fail = || {
        let read = scheduler.next(0.0).unwrap();
        scheduler.complete(0.0, &read, vec![(0, Cause::Checksum)])
    };
    assert!(fail().bypassed.is_some() && fail().bypassed.is_some());
    let Completion { ended: Some((_, Outcome::Failed(error))), bypassed: None, .. } = fail() else {
        panic!("the job should have failed");
    };
    let paths: Vec<_> = error.failures.iter().map(|f| f.path.to_str().unwrap()).collect();
    assert_eq!(paths, ["a", "c", "b"]);
}

#[test]
fn read_ahead_yields_to_demand_and_goes_before_prefetches() {
    let mut drives = Simulation::new(&[PIECE as f64]);
    assert!(drives.submit(0, Priority::Prefetch, mirrored(1)).is_none());
    assert!(drives.submit(1, Priority::ReadAhead, mirrored(1)).is_none());
    assert!(drives.advance(1.0).is_none());
    assert!(drives.submit(2, Priority::Demand, mirrored(1)).is_none());
    let order = std::iter::from_fn(|| drives.advance(f64::INFINITY)).map(|(id, _)| id);
    assert_eq!(order.collect::<Vec<_>>(), [2, 1, 0]);
}
