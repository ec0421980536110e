//! Finding memory for jobs. The rows of recent images give way first, then snapshots, then live sequences
//! and parked prefills, then younger jobs, then drafters.

use std::mem::take;

use deltafin_model::internal::Speculator;

use super::Scheduler;
use super::planning::SHORT_PROMPT;
use crate::job::{FinishedJob, Job, text_of};
use crate::prefix::{Reuse, Snapshot};

/// A job starts only if there is room for this many tokens of its answer.
const FIRST_TOKENS: usize = 64;

impl Scheduler {
    /// Whether `job`, which brings `held` bytes with it, can start without crowding those that have.
    pub(super) fn make_room_to_admit(&mut self, job: &Job, held: u64) -> bool {
        let need = |job: &Job| {
            let tokens = (job.state.tokens().len() + FIRST_TOKENS).min(self.model.max_context());
            self.model.memory_for(tokens, job.state.waiting().min(SHORT_PROMPT))
        };
        let (own, others) = (need(job), self.active().map(need).sum::<u64>());
        if others == 0 {
            self.model.recover_lost_memory();
            while self.model.free_memory() + held < own && self.release_some() {}
            // The drafters too, if the snapshot could not even be restored beside them.
            let least = self.model.memory_for(job.state.tokens().len(), 1);
            while self.model.free_memory() + held < least && self.speculation.release_memory() {}
            return true;
        }
        !self.is_crowded
            && own + others <= self.capacity
            && self.make_room(own.saturating_sub(held))
    }

    /// Sends back an answer of a request that has at least two more under way than that of `job`.
    /// Returns whether there was one between passes.
    pub(super) fn make_way_for(&mut self, job: &Job) -> bool {
        let ready =
            self.ready.iter().enumerate().map(|(index, job)| (self.siblings(job), job.age, index));
        let Some((.., index)) = ready.max().filter(|&(most, ..)| most >= self.siblings(job) + 2)
        else {
            return false;
        };
        let other = self.ready.remove(index);
        self.preempt(other);
        self.is_crowded = false;
        true
    }

    /// Whether `bytes` are free, or could be freed.
    pub(super) fn make_room(&mut self, bytes: u64) -> bool {
        let is_short = |this: &Self| this.model.free_memory() < bytes;
        if is_short(self) && self.model.free_memory() + self.releasable() >= bytes {
            while is_short(self) && self.release_some() {}
        }
        !is_short(self)
    }

    /// About the most that [`release_some`](Self::release_some) can free.
    pub(super) fn releasable(&self) -> u64 {
        let in_ram = self.model.plan().vram.is_none();
        let snapshots = |held: &[Snapshot]| -> u64 {
            held.iter().filter(|_| in_ram).map(Snapshot::bytes).sum()
        };
        let holds = |finished: &FinishedJob, rows: usize| {
            let in_pass = finished.pass_snapshots.positions.len() as u64 * u64::from(in_ram);
            self.model.memory_for(finished.state.computed() + rows, rows)
                + snapshots(&finished.snapshots)
                + in_pass * self.cache.bytes_per_snapshot()
        };
        let live = self.live.iter().map(|live| holds(&live.finished, 0));
        let parked = self.parked.iter().map(|parked| {
            holds(&parked.finished, parked.pass.as_ref().map_or(0, |pass| pass.rows()))
        });
        let ready = self.ready.iter().map(|job| snapshots(&job.snapshots));
        self.model.image_bytes()
            + self.cache.yields()
            + live.chain(parked).chain(ready).sum::<u64>()
    }

    /// Frees something that only saves later work. Returns whether there was anything.
    pub(super) fn release_some(&mut self) -> bool {
        if self.model.forget_an_image() || self.cache.yields() > 0 && self.cache.release() {
            return true;
        }
        if !self.live.is_empty() {
            self.put_away(0);
            return true;
        }
        self.give_up_parked(0)
            || self.model.plan().vram.is_none()
                && self.ready.iter_mut().any(|job| !take(&mut job.snapshots).is_empty())
    }

    /// Takes a step towards a pass, where jobs are ready and there is memory for none.
    pub(super) fn break_deadlock(&mut self) {
        if self.ready.is_empty() || self.restoring.is_some() || self.release_some() {
            return;
        }
        self.ready.sort_by_key(|job| job.age);
        let Some(mut job) = self.ready.pop() else { return };
        if !self.ready.is_empty() {
            self.is_crowded = true;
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
        let size = job.state.next_pass(self.model.room());
        let running = self.launch(vec![(job, size)], 0);
        let unfinished = self.run_layer(running);
        self.prompts.extend(unfinished);
    }

    /// Returns a job to the queue. It goes on from its snapshot, if that lasts.
    fn preempt(&mut self, mut job: Job) {
        let mut speculation = take(&mut job.speculation);
        job.snapshots.clear();
        job.state.clear_rollback_point();
        if let Some(text) = text_of(&job.state, &mut speculation) {
            self.cache.set_aside(text, &Snapshot::here(text.sequence.len(), Reuse::Answer));
        }
        job.state.take_back(None);
        self.speculation.take_back(&mut speculation);
        self.waiting.push(job);
    }
}
