//! How jobs end: finished, given up or failed.

use std::mem::take;
use std::sync::Arc;
use std::time::{Duration, Instant};

use deltafin_model::Pass;

use super::{Running, Scheduler};
use crate::Error;
use crate::job::{FinishedJob, Job, PassSnapshots};

/// How many unfinished prefills wait for a retry, and for how long.
pub(super) const MOST_PARKED: usize = 4;
const PARKING_TIME: Duration = Duration::from_secs(600);

/// The prefill of a request that was given up.
pub(super) struct Parked {
    pub(super) finished: FinishedJob,
    pub(super) pass: Option<Pass>,
    since: Instant,
}

impl Scheduler {
    /// Takes out the jobs that are no longer wanted.
    pub(super) fn sweep(&mut self) {
        self.parked.retain(|parked| parked.since.elapsed() < PARKING_TIME);
        let is_unwanted = |job: &Job| !job.output.is_wanted();
        while let Some(job) =
            self.waiting.iter().position(is_unwanted).and_then(|index| self.waiting.remove(index))
        {
            self.finish(job, None);
        }
        while let Some(index) = self.ready.iter().position(is_unwanted) {
            let job = self.ready.remove(index);
            self.finish(job, None);
        }
        self.quick = self.quick.take().and_then(|running| self.sweep_pass(running));
        let prompts = take(&mut self.prompts).into_iter();
        self.prompts = prompts.filter_map(|running| self.sweep_pass(running)).collect();
    }

    fn sweep_pass(&mut self, mut running: Running) -> Option<Running> {
        while let Some(feed) = running.jobs.iter().position(|job| !job.output.is_wanted()) {
            if running.jobs.len() == 1 {
                self.finish(running.jobs.remove(feed), Some(running.pass));
                return None;
            }
            // Without the memory to take its rows out, they ride along.
            let Ok(pass) = running.pass.split_off(feed) else { break };
            self.finish(running.jobs.remove(feed), Some(pass));
        }
        Some(running)
    }

    /// Ends a job where it is, and keeps what it has computed. `pass` has its rows alone.
    pub(super) fn finish(&mut self, job: Job, pass: Option<Pass>) {
        self.is_crowded = false;
        let has_begun = pass.is_some() || job.state.computed() > 0;
        let is_worth_parking = job.state.is_prefilling() && has_begun;
        let mut finished = job.finish(&mut self.speculation);
        if is_worth_parking {
            if self.parked.len() == MOST_PARKED {
                self.parked.pop_front();
            }
            return self.parked.push_back(Parked { finished, pass, since: Instant::now() });
        }
        if let Some(pass) = pass {
            finished.state.take_back(pass.abandon().pop());
        }
        self.cache.save(&mut finished.state, finished.speculation.state(), &[], Vec::new());
    }

    pub(super) fn fail(&mut self, mut job: Job, error: &Arc<deltafin_model::Error>) {
        self.is_crowded = false;
        job.output.fail(Error::Model(error.clone()));
        self.speculation.take_back(&mut job.speculation);
    }

    /// After a failed pass, each job tries again alone and without a draft: the expert that could not
    /// be read may be one that only another's row asked for.
    pub(super) fn recover(&mut self, running: Running, error: deltafin_model::Error) {
        use deltafin_model::Error::{Memory, Vram};
        let Running { pass, jobs, .. } = running;
        let may_help = jobs.len() > 1 || matches!(error, Memory { .. } | Vram { .. });
        let error = Arc::new(error);
        for (mut job, sequence) in jobs.into_iter().zip(pass.abandon()) {
            job.snapshots = PassSnapshots::default();
            if job.state.retry(Some(sequence), may_help) {
                self.ready.push(job);
            } else {
                self.fail(job, &error);
            }
        }
    }
}
