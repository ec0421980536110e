//! How jobs end: finished, given up or failed.

use std::mem::take;
use std::sync::Arc;

use deltafin_model::Pass;

use super::{Running, Scheduler};
use crate::Error;
use crate::job::{Job, PassSnapshots};
use crate::prefix::Restore;

impl Scheduler {
    /// Takes out the jobs that are no longer wanted.
    pub(super) fn sweep(&mut self) {
        self.expire_parked();
        self.write_live(false);
        let others = || self.waiting.iter().chain(self.restoring.as_ref().map(|(job, _)| job));
        self.cache.retain_secured(|leader| others().any(|job| job.follows(leader)));
        let is_unwanted = |job: &Job| !job.output.is_wanted();
        while let Some(index) = self.waiting.iter().position(is_unwanted) {
            let job = self.waiting.remove(index);
            self.finish(job, None);
        }
        // What is being read keeps its lease until it has come.
        let is_over =
            |(job, restore): &mut (Job, Restore)| is_unwanted(job) && !restore.is_reading();
        if let Some((job, _)) = self.restoring.take_if(is_over) {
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
        let is_first = job.output.choice == 0;
        let mut finished = job.finish(&mut self.speculation);
        if is_worth_parking {
            return self.park(finished, pass);
        }
        if let Some(pass) = pass {
            finished.state.take_back(pass.abandon().pop());
        }
        self.retire(finished, is_first);
    }

    /// What a job had computed before its pass is kept even so.
    pub(super) fn fail(&mut self, job: Job, error: Error) {
        self.is_crowded = false;
        let is_first = job.output.choice == 0;
        let finished = job.fail(error, &mut self.speculation);
        self.retire(finished, is_first);
    }

    /// Fails every job, and writes what the next process should find.
    pub(super) fn stop(&mut self) {
        while self.give_up_parked(0) {}
        let mut jobs = take(&mut self.ready);
        for Running { pass, jobs: members, .. } in
            self.quick.take().into_iter().chain(take(&mut self.prompts))
        {
            for (mut job, sequence) in members.into_iter().zip(pass.abandon()) {
                job.state.take_back(Some(sequence));
                jobs.push(job);
            }
        }
        jobs.extend(self.restoring.take().map(|(job, _)| job));
        jobs.append(&mut self.waiting);
        jobs.sort_by_key(|job| job.age);
        for job in jobs {
            self.fail(job, Error::Stopped);
        }
        self.write_live(true);
    }

    /// After a failed pass, each job tries again alone and without a draft: the expert that could not
    /// be read may be one that only another's row asked for.
    pub(super) fn recover(&mut self, running: Running, error: deltafin_model::Error) {
        let Running { pass, jobs, .. } = running;
        let is_lost = matches!(error, deltafin_model::Error::GpuLost(_));
        let may_help = jobs.len() > 1 || error.is_out_of_memory() || is_lost;
        let error = Arc::new(error);
        for (mut job, sequence) in jobs.into_iter().zip(pass.abandon()) {
            job.pass_snapshots = PassSnapshots::default();
            if job.state.retry(Some(sequence), may_help) {
                self.ready.push(job);
            } else {
                self.fail(job, Error::Model(error.clone()));
            }
        }
    }
}
