//! Which jobs share the next pass.

use std::mem::take;
use std::time::Duration;

use deltafin_model::internal::{Need, PassSize, Room};

use super::{Running, Scheduler};
use crate::job::{Job, PassSnapshots};

/// A prompt with no more new tokens than this joins the quick pass.
pub(super) const SHORT_PROMPT: usize = 64;
/// A quick pass takes no more prompts, and no more drafts, once it has this many rows.
const QUICK_ROWS: usize = 256;
/// Long prompts share a pass if neither is this many times as long as the oldest.
const LIKE_SIZE: usize = 4;
/// A prompt pass leaves room for up to this many newcomers of this many tokens, if that costs it nothing.
const NEWCOMERS: (u64, usize) = (2, 1024);

/// Jobs, each with how much of it the pass takes.
type Members = Vec<(Job, PassSize)>;

fn is_quick(job: &Job) -> bool {
    job.state.waiting() <= SHORT_PROMPT && !job.state.is_retrying()
}

impl Scheduler {
    pub(super) fn plan_quick_pass(&mut self) -> Option<Running> {
        let (mut members, mut rows, mut claimed) = (Members::new(), 0, 0);
        self.ready.sort_by_key(|job| job.age);
        let mut chosen = Vec::new();
        for index in 0..self.ready.len() {
            let job = &self.ready[index];
            let (age, tokens) = (job.age, job.state.waiting());
            let need = job.state.needs(tokens, 0);
            let has_room = tokens == 1 || rows + tokens <= QUICK_ROWS;
            if is_quick(job) && has_room && self.make_room(claimed + need) {
                (rows, claimed) = (rows + tokens, claimed + need);
                chosen.push(age);
            }
        }
        for job in self.ready.extract_if(.., |job| chosen.contains(&job.age)) {
            let size = PassSize::whole(job.state.waiting());
            members.push((job, size));
        }
        if members.is_empty() {
            return None;
        }
        self.spare_the_spine(claimed);
        for (job, PassSize { tokens, .. }) in &mut members {
            if rows < QUICK_ROWS && job.state.is_decoding() {
                claimed -= job.state.needs(*tokens, 0);
                let room = self.model.free_memory().saturating_sub(claimed);
                let drafts = job.state.draft(&mut job.speculation, room, rows);
                rows += drafts;
                claimed += job.state.needs(*tokens, drafts);
            }
        }
        let left = self.model.room().after(Need { working: claimed, ram: 0 });
        Some(self.launch(members, left.map_or(0, ram_in)))
    }

    /// A pass for the oldest long prompt and those of like size. While others run, only a prompt
    /// of less than half their size starts, if it takes one pass beside them, and the rest wait to share the next.
    pub(super) fn plan_prompt_pass(&mut self) -> Option<Running> {
        let running = self.prompts.iter().flat_map(|running| &running.jobs);
        let shortest = running.map(|job| job.state.waiting()).min().unwrap_or(usize::MAX);
        let may_start = |job: &Job| {
            !is_quick(job) && (job.state.is_retrying() || job.state.waiting() < shortest / 2)
        };
        self.ready.sort_by_key(|job| job.age);
        let first = self.ready.iter().position(may_start)?;
        // A further pass reads nearly every expert again, which costs more than anything kept aside.
        let passes = |this: &Self, more: u64| {
            let room = this.model.room();
            this.ready[first].state.passes(Room { working: room.working + more, ..room })
        };
        let fewest = passes(self, self.releasable());
        if fewest != Some(1) && !self.prompts.is_empty()
            || !self.make_room(self.ready[first].state.least_need())
        {
            return None;
        }
        while passes(self, 0) != fewest && self.release_some() {}

        let job = self.ready.remove(first);
        let (room, for_snapshots) = self.hold_back(&job);
        let (size, tokens) = (job.state.next_pass(room), job.state.waiting());
        let (mut left, mut rows) = (job.state.room_beside(size, room), size.tokens);
        let is_alone = job.state.is_retrying() || size.chunks > 1;
        let mut members = vec![(job, size)];
        for job in take(&mut self.ready) {
            let size = PassSize::whole(job.state.waiting());
            let is_alike = (tokens / LIKE_SIZE..tokens * LIKE_SIZE).contains(&size.tokens);
            let joins = may_start(&job) && is_alike && !is_alone && !job.state.is_retrying();
            match left.and_then(|left| job.state.room_beside(size, left)) {
                Some(rest) if joins && rows + size.tokens <= self.model.plan().chunk_rows() => {
                    (left, rows) = (Some(rest), rows + size.tokens);
                    members.push((job, size));
                }
                _ => self.ready.push(job),
            }
        }
        Some(self.launch(members, for_snapshots + left.map_or(0, ram_in)))
    }

    /// Sets memory aside for the snapshots of `job` and then for newcomers, as far as that adds neither
    /// a pass nor a chunk to its prompt. Returns the room that is left, and the bytes for snapshots.
    fn hold_back(&self, job: &Job) -> (Room, u64) {
        let cost = |room| Some((job.state.passes(room)?, job.state.next_pass(room).chunks));
        let least = cost(self.model.room());
        let most = |room: Room, limit: u64, each: Need| {
            let after = |count: u64| {
                room.after(Need { working: count * each.working, ram: count * each.ram })
            };
            let is_free =
                |left: &Room| cost(*left).zip(least).is_some_and(|(cost, least)| cost <= least);
            (1..=limit)
                .rev()
                .find_map(|count| Some((after(count).filter(is_free)?, count)))
                .unwrap_or((room, 0))
        };
        let wanted = job.snapshot_positions().take(self.cache.most_in_a_pass()).count() as u64;
        let snapshot = Need { working: 0, ram: self.cache.bytes_per_snapshot() };
        let (room, snapshots) = most(self.model.room(), wanted, snapshot);
        let newcomer = Need { working: self.model.memory_for(NEWCOMERS.1, SHORT_PROMPT), ram: 0 };
        let (room, _) = most(room, if self.has_queue { NEWCOMERS.0 } else { 0 }, newcomer);
        (room, snapshots * snapshot.ram)
    }

    /// Makes the pass, whose snapshots may take `ram`. It must advance before another is planned: only
    /// then does it claim the memory that has been counted for it.
    pub(super) fn launch(&mut self, members: Members, mut ram: u64) -> Running {
        let (mut jobs, mut feeds, each) = (Vec::new(), Vec::new(), self.cache.bytes_per_snapshot());
        for (mut job, size) in members {
            let affordable = ram.checked_div(each).map_or(usize::MAX, |count| count as usize);
            let count = if job.state.is_retrying() {
                0
            } else {
                self.cache.most_in_a_pass().min(affordable)
            };
            let end = job.state.computed() + size.tokens;
            let mut positions: Vec<_> =
                job.snapshot_positions().filter(|at| at.len < end).take(count).collect();
            positions.sort_by_key(|at| at.len);
            let mut memory = self.model.lease_ram();
            if memory.resize(each * positions.len() as u64).is_err() {
                positions.clear();
            }
            ram -= each * positions.len() as u64;
            let lengths: Vec<_> = positions.iter().map(|at| at.len).collect();
            feeds.push(job.state.feed(size).snapshot_at(&lengths));
            job.pass_snapshots = PassSnapshots { positions, memory: Some(memory) };
            jobs.push(job);
        }
        Running { pass: self.model.pass(feeds), jobs, took: Duration::ZERO }
    }
}

fn ram_in(room: Room) -> u64 {
    room.ram.unwrap_or(room.working)
}
