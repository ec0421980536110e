//! The prefills of requests that were given up, which wait a while for the same prompt or a reworded one.

use std::time::{Duration, Instant};

use deltafin_model::Pass;

use super::{Running, Scheduler};
use crate::job::{FinishedJob, Job};

/// How many unfinished prefills wait, and for how long.
pub(super) const MOST_PARKED: usize = 4;
const PARKING_TIME: Duration = Duration::from_secs(600);

pub(super) struct Parked {
    pub(super) finished: FinishedJob,
    pub(super) pass: Option<Pass>,
    since: Instant,
}

impl Scheduler {
    pub(super) fn park(&mut self, finished: FinishedJob, mut pass: Option<Pass>) {
        pass.iter_mut().for_each(Pass::rest);
        if self.parked.len() == MOST_PARKED {
            self.give_up_parked(0);
        }
        self.parked.push_back(Parked { finished, pass, since: Instant::now() });
    }

    pub(super) fn expire_parked(&mut self) {
        while self.parked.front().is_some_and(|parked| parked.since.elapsed() > PARKING_TIME) {
            self.give_up_parked(0);
        }
    }

    /// Drops the pass of a parked prefill. What was computed before that pass becomes a live sequence.
    /// Returns whether there was such a prefill.
    pub(super) fn give_up_parked(&mut self, index: usize) -> bool {
        let Some(Parked { mut finished, pass, .. }) = self.parked.remove(index) else {
            return false;
        };
        if let Some(pass) = pass {
            finished.state.take_back(pass.abandon().pop());
        }
        self.retire(finished, true);
        true
    }

    /// The parked prefill that `job` can go on with, made ready for it.
    pub(super) fn parked_for(&mut self, job: &mut Job) -> Option<Parked> {
        if self.parked.is_empty() || job.state.generated() > 0 {
            return None;
        }
        let (len, cached) = (job.state.tokens().len(), self.cache.longest(job.state.input()));
        let shared = |parked: &Parked| job.state.input().shared_len(parked.finished.state.input());
        let index = (0..self.parked.len()).max_by_key(|&index| shared(&self.parked[index]))?;
        let (shared, parked) = (shared(&self.parked[index]), &mut self.parked[index]);
        let start = parked.finished.state.computed();
        job.plan_snapshots(start, 0);
        let is_same = shared == len && parked.finished.state.tokens().len() == len;
        if is_same && cached < len
            || parked.reword(job, [shared.min(len - 1), cached], self.model.layers())
        {
            return self.parked.remove(index);
        }
        if (cached + 1..=shared).contains(&start) {
            self.give_up_parked(index);
        }
        None
    }

    /// Has `job` go on at the layer where the prefill stopped.
    pub(super) fn unpark(&mut self, mut job: Job, parked: Parked) {
        let FinishedJob { state, speculation: earlier, snapshots, pass_snapshots } =
            parked.finished;
        job.state.take_over(state);
        (job.snapshots, job.pass_snapshots) = (snapshots, pass_snapshots);
        let mut speculation = self.speculation.lend();
        speculation.take_over(earlier);
        job.begin(speculation);
        match parked.pass {
            Some(pass) => {
                self.prompts.push(Running { pass, jobs: vec![job], took: Duration::ZERO })
            }
            None => self.emit(job),
        }
    }
}

impl Parked {
    /// Turns its pass into one over the prompt of `job`, with which it has `shared` tokens in common.
    /// Returns whether it did. It does so only if at least half of the rows stay, and if that leaves less
    /// to compute than starting after the `cached` tokens.
    fn reword(&mut self, job: &Job, [shared, cached]: [usize; 2], layers: usize) -> bool {
        let (FinishedJob { state, pass_snapshots, .. }, Some(pass)) =
            (&mut self.finished, &mut self.pass)
        else {
            return false;
        };
        let (start, len) = (state.computed(), job.state.tokens().len());
        let saves_enough = |cut: &usize| {
            let left = (cut - start) * (layers - pass.layers_done());
            2 * (cut - start) >= pass.rows() && left < cut.saturating_sub(cached) * layers
        };
        let Some(cut) = pass.last_cut(shared).filter(saves_enough) else {
            return false;
        };
        let mut positions = pass_snapshots.positions.clone();
        let freed = positions.extract_if(.., |at| at.len > cut).count();
        // If the whole new end does not fit, as many rows as have left do.
        for end in [len, len.min(start + pass.rows())] {
            let new = job.snapshot_positions().filter(|at| (cut + 1..end).contains(&at.len));
            let mut new: Vec<_> = new.take(freed).collect();
            new.sort_by_key(|at| at.len);
            let lengths: Vec<_> = new.iter().map(|at| at.len).collect();
            if job.state.reword(state, pass, [cut, end], &lengths).is_ok() {
                pass_snapshots.positions = [positions, new].concat();
                return true;
            }
        }
        false
    }
}
