//! Finding memory for jobs. Snapshots and parked prefills give way first, then younger jobs, then
//! drafters.

use std::mem::take;

use deltafin_model::internal::Speculator;

use super::Scheduler;
use super::planning::SHORT_PROMPT;
use crate::job::Job;

/// A job starts only if there is room for this many tokens of its answer.
const FIRST_TOKENS: usize = 64;

impl Scheduler {
    /// Whether `job` can start without crowding those that have.
    pub(super) fn make_room_to_admit(&mut self, job: &Job) -> bool {
        let need = |job: &Job| {
            let tokens = (job.state.tokens().len() + FIRST_TOKENS).min(self.model.max_context());
            self.model.memory_for(tokens, job.state.waiting().min(SHORT_PROMPT))
        };
        let (own, others) = (need(job), self.active().map(need).sum::<u64>());
        if others == 0 {
            while self.model.free_memory() < own && self.release_some() {}
            // The drafters too, if the snapshot could not even be restored beside them.
            let least = self.model.memory_for(job.state.tokens().len(), 1);
            while self.model.free_memory() < least && self.speculation.release_memory() {}
            return true;
        }
        !self.is_crowded && own + others <= self.capacity && self.make_room(own)
    }

    /// Whether `bytes` are free, or could be freed.
    pub(super) fn make_room(&mut self, bytes: u64) -> bool {
        let is_within_reach = |this: &Self| this.model.free_memory() + this.cache.yields() >= bytes;
        while !is_within_reach(self) && self.parked.pop_front().is_some() {}
        while is_within_reach(self) && self.model.free_memory() < bytes && self.cache.release() {}
        self.model.free_memory() >= bytes
    }

    pub(super) fn release_some(&mut self) -> bool {
        self.cache.yields() > 0 && self.cache.release() || self.parked.pop_front().is_some()
    }

    /// Takes a step towards a pass, where jobs are ready and there is memory for none.
    pub(super) fn break_deadlock(&mut self) {
        if self.ready.is_empty() || self.release_some() {
            return;
        }
        self.ready.sort_by_key(|job| job.age);
        let Some(mut job) = self.ready.pop() else { return };
        if !self.ready.is_empty() {
            return self.preempt(job);
        }
        if job.speculation.release_memory() {
            job.state.capture_for(&job.speculation);
            return self.ready.push(job);
        }
        if self.speculation.release_memory() {
            return self.ready.push(job);
        }
        // If this pass fails too, the job has failed.
        job.state.make_last_try();
        let tokens = job.state.tokens_that_fit(self.model.free_memory()).max(1);
        let running = self.launch(vec![(job, tokens)], 0);
        let unfinished = self.run_layer(running);
        self.prompts.extend(unfinished);
    }

    /// Returns a job to the head of the queue. It goes on from its snapshot, if that lasts.
    fn preempt(&mut self, mut job: Job) {
        let mut speculation = take(&mut job.speculation);
        self.cache.save(&mut job.state, speculation.state(), &[], Vec::new());
        job.state.take_back(None);
        self.speculation.take_back(&mut speculation);
        self.waiting.push_front(job);
        self.is_crowded = true;
    }
}
