//! Starting jobs, from as far into their prompts as possible.

use deltafin_spec::Speculation;

use super::Scheduler;
use crate::job::Job;
use crate::prefix::{Found, Restore};

/// The most answers that are under way at once.
pub(super) const MOST_ACTIVE: usize = 32;

impl Scheduler {
    /// Starts jobs while there is memory: those of the requests with the fewest answers under way
    /// first, and among them the one that has waited longest for a start.
    pub(super) fn admit(&mut self) {
        if let Some((job, restore)) = self.restoring.take_if(|(_, restore)| !restore.is_reading()) {
            let job = self.start(job, restore);
            self.waiting.extend(job);
        }
        let mut passed = Vec::new();
        while let Some(index) = self.next_in_turn(&passed) {
            let mut job = self.waiting.swap_remove(index);
            let is_led = |leader| self.active().any(|j| j.age == leader && j.state.is_prefilling());
            if job.leader.is_some_and(is_led) {
                passed.push(job.age);
                self.waiting.push(job);
                continue;
            }
            while self.active().count() >= MOST_ACTIVE && self.make_way_for(&job) {}
            if self.active().count() >= MOST_ACTIVE {
                return self.waiting.push(job);
            }
            if let Some(parked) = self.parked_for(&mut job) {
                self.unpark(job, parked);
                continue;
            }

            for live in &self.live {
                job.output.shares(job.state.input().shared_len(live.finished.state.input()));
            }
            // Out of the list, a live sequence is safe while room is made.
            let live = self.live_for(job.state.input()).filter(|_| job.output.choice == 0);
            let live = live.map(|(index, len)| (index, self.live.remove(index), len));
            let held = live.as_ref().map_or(0, |(_, live, _)| self.model.memory_for(live.len(), 0));
            let mut has_room = self.make_room_to_admit(&job, held);
            while !has_room && self.make_way_for(&job) {
                has_room = self.make_room_to_admit(&job, held);
            }
            if !has_room {
                if let Some((index, live, _)) = live {
                    self.live.insert(index.min(self.live.len()), live);
                }
                return self.waiting.push(job);
            }
            if let Some((_, live, len)) = live {
                self.revive(job, live, len);
            } else if job.leader.is_none()
                && let Some(leader) = self.leader_for(&job)
            {
                job.leader = Some(leader);
                self.waiting.push(job);
            } else if let Some(job) = self.start(job, Restore::default()) {
                passed.push(job.age);
                self.waiting.push(job);
            }
        }
    }

    /// How many answers to the request of `job` are under way.
    pub(super) fn siblings(&self, job: &Job) -> usize {
        self.active().filter(|other| other.age.0 == job.age.0).count()
    }

    /// Puts the waiting answers to a request at the end of the queue.
    pub(super) fn line_up(&mut self, request: u64) {
        self.turns += 1;
        for job in self.waiting.iter_mut().filter(|job| job.age.0 == request) {
            job.turn = self.turns;
        }
    }

    fn next_in_turn(&self, passed: &[(u64, usize)]) -> Option<usize> {
        let left = self.waiting.iter().enumerate().filter(|(_, job)| !passed.contains(&job.age));
        left.min_by_key(|(_, job)| (self.siblings(job), job.turn, job.age)).map(|(index, _)| index)
    }

    /// Starts a job from the prefix cache, or starts reading for it. One job reads at a time, so this
    /// one is returned if it must wait for that.
    fn start(&mut self, mut job: Job, mut restore: Restore) -> Option<Job> {
        let (mut speculation, may_read) = (self.speculation.lend(), self.restoring.is_none());
        let found = self.cache.find(job.state.input(), speculation.state(), &mut restore, may_read);
        let Some(Found { sequence, logits, shared }) = found else {
            self.speculation.take_back(&mut speculation);
            if !may_read {
                return Some(job);
            }
            self.restoring = Some((job, restore));
            return None;
        };
        drop(restore);
        job.state.resume(sequence, logits);
        self.begin(job, speculation, shared);
        None
    }

    /// For a job that has its sequence, and whose prompt parts from an earlier one at `parting`.
    pub(super) fn begin(&mut self, mut job: Job, speculation: Speculation, parting: usize) {
        self.line_up(job.age.0);
        job.output.shares(parting);
        job.plan_snapshots(job.state.computed(), parting);
        job.begin(speculation);
        if job.state.generated() == 0 && job.state.waiting() == 0 {
            self.save_prompt(&mut job, Vec::new());
        }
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
            let positions = leader.snapshot_positions().map(|at| at.len);
            let reach = self.cache.reach(own, positions, shared, len);
            let cached = *cached.get_or_insert_with(|| self.cache.longest(input));
            2 * reach.saturating_sub(cached) >= leader.state.waiting()
        });
        leader.map(|leader| leader.age)
    }
}
