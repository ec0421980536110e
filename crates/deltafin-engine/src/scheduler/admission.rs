//! Starting jobs, from as far into their prompts as possible.

use std::time::Duration;

use deltafin_model::Input;

use super::{Running, Scheduler};
use crate::job::Job;

/// The most answers that are under way at once.
pub(super) const MOST_ACTIVE: usize = 32;

impl Scheduler {
    /// Starts jobs in the order of their arrival, while there is memory.
    pub(super) fn admit(&mut self) {
        let mut next = 0;
        while self.active().count() < MOST_ACTIVE
            && let Some(mut job) = self.waiting.remove(next)
        {
            let is_led = |leader| self.active().any(|j| j.age == leader && j.state.is_prefilling());
            if job.leader.is_some_and(is_led) {
                self.waiting.insert(next, job);
                next += 1;
            } else if let Some(index) = self.parked_for(&job) {
                self.unpark(job, index);
            } else if !self.make_room_to_admit(&job) {
                return self.waiting.insert(next, job);
            } else if job.leader.is_none()
                && let Some(leader) = self.leader_for(&job)
            {
                job.leader = Some(leader);
                self.waiting.insert(next, job);
            } else {
                self.start(job);
            }
        }
    }

    fn start(&mut self, mut job: Job) {
        let mut speculation = self.speculation.lend();
        let found = self.cache.find(job.state.input(), speculation.state());

        job.state.resume(found.sequence, found.logits);
        // Where this prompt parts from an earlier one, a third may well part too.
        job.add_snapshot_position(found.shared);
        job.begin(speculation);
        self.emit(job);
    }

    /// A job that is about to leave a snapshot which is worth waiting for: one that saves at least
    /// half as many tokens as that job has yet to compute.
    fn leader_for(&self, job: &Job) -> Option<(u64, usize)> {
        let (input, mut cached) = (job.state.input(), None);
        let mut leaders = self.active().filter(|other| other.state.is_prefilling());
        let leader = leaders.find(|leader| {
            let (own, len) = (leader.state.tokens().len(), input.ids().len());
            let shared = input.shared_len(leader.state.input());
            let reach = self.cache.reach(own, leader.snapshot_positions(), shared, len);
            let cached = *cached.get_or_insert_with(|| self.cache.longest(input));
            2 * reach.saturating_sub(cached) >= leader.state.waiting()
        });
        leader.map(|leader| leader.age)
    }

    fn parked_for(&self, job: &Job) -> Option<usize> {
        let (input, len) = (job.state.input(), job.state.tokens().len());
        let is_same = |other: &Input| other.ids().len() == len && other.shared_len(input) == len;
        let index = self.parked.iter().position(|parked| is_same(parked.finished.state.input()))?;
        (job.state.generated() == 0 && self.cache.longest(input) < len).then_some(index)
    }

    /// Has `job` go on with the prefill of a request that was given up, at the layer where it stopped.
    fn unpark(&mut self, mut job: Job, index: usize) {
        let Some(parked) = self.parked.remove(index) else { return self.start(job) };
        job.state.take_over(parked.finished.state);
        job.snapshots = parked.finished.snapshots;
        let mut speculation = self.speculation.lend();
        speculation.take_over(parked.finished.speculation);
        job.begin(speculation);
        match parked.pass {
            Some(pass) => {
                self.prompts.push(Running { pass, jobs: vec![job], took: Duration::ZERO })
            }
            None => self.emit(job),
        }
    }
}
