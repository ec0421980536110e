//! Starting jobs, from as far into their prompts as possible.

use std::time::Duration;

use super::{Running, Scheduler};
use crate::job::Job;

/// The most answers that are under way at once.
const MOST_ACTIVE: usize = 32;

impl Scheduler {
    /// Starts jobs in the order of their arrival, while there is memory.
    pub(super) fn admit(&mut self) {
        let mut next = 0;
        while self.active().count() < MOST_ACTIVE
            && let Some(mut job) = self.waiting.remove(next)
        {
            let is_led = |leader| self.active().any(|j| j.age == leader && j.is_prefilling());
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
        let mut drafters = self.drafters.lend();
        let dspark = drafters.dspark().map(|drafter| &drafter.dspark);
        let found = self.cache.find(job.answer.tokens(), dspark);
        job.answer.resume(found.sequence, found.logits);
        // Where this prompt parts from an earlier one, a third may well part too.
        job.add_landmark(found.shared);
        job.begin(drafters, found.dspark);
        self.speak(job);
    }

    /// A job that is about to leave a snapshot which is worth waiting for: one that saves at least
    /// half as many tokens as that job has yet to compute.
    fn leader_for(&self, job: &Job) -> Option<(u64, usize)> {
        let (ids, mut cached) = (job.answer.tokens(), None);
        let mut leaders = self.active().filter(|other| other.is_prefilling());
        let leader = leaders.find(|leader| {
            let own = leader.answer.tokens();
            let shared = ids.iter().zip(own).take_while(|(a, b)| a == b).count();
            let reach = self.cache.reach(own.len(), leader.landmarks(), shared, ids.len());
            let cached = *cached.get_or_insert_with(|| self.cache.longest(ids));
            2 * reach.saturating_sub(cached) >= leader.answer.waiting()
        });
        leader.map(|leader| leader.age)
    }

    fn parked_for(&self, job: &Job) -> Option<usize> {
        let ids = job.answer.tokens();
        let index = self.parked.iter().position(|parked| parked.remains.answer.tokens() == ids)?;
        (job.answer.generated() == 0 && self.cache.longest(ids) < ids.len()).then_some(index)
    }

    /// Has `job` go on with the prefill of a request that was given up, at the layer where it stopped.
    fn unpark(&mut self, mut job: Job, index: usize) {
        let Some(parked) = self.parked.remove(index) else { return self.start(job) };
        job.answer.take_over(parked.remains.answer);
        job.keeping = parked.remains.keeping;
        job.begin(self.drafters.lend(), parked.remains.dspark);
        match parked.pass {
            Some(pass) => {
                self.prompts.push(Running { pass, jobs: vec![job], took: Duration::ZERO })
            }
            None => self.speak(job),
        }
    }
}
