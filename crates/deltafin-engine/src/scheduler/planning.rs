//! Which jobs share the next pass.

use std::mem::take;
use std::time::Duration;

use super::{Running, Scheduler};
use crate::job::{Job, PassSnapshots};

/// A prompt with no more new tokens than this joins the quick pass.
pub(super) const SHORT_PROMPT: usize = 64;
/// A quick pass takes no more prompts, and no more drafts, once it has this many rows.
const QUICK_ROWS: usize = 256;
/// Long prompts share a pass if neither is this many times as long as the oldest.
const LIKE_SIZE: usize = 4;
/// A prompt pass leaves room for up to this many newcomers of this many tokens, in a third of the
/// free memory, and for up to this many snapshots, in a quarter of it.
const NEWCOMERS: (u64, usize) = (2, 1024);
const SNAPSHOTS: u64 = 3;

/// Jobs, each with the number of its tokens that the pass takes.
type Members = Vec<(Job, usize)>;

fn is_quick(job: &Job) -> bool {
    job.state.waiting() <= SHORT_PROMPT && !job.state.is_retrying()
}

impl Scheduler {
    pub(super) fn plan_quick_pass(&mut self) -> Option<Running> {
        let (mut members, mut rows, mut claimed) = (Members::new(), 0, 0);
        self.ready.sort_by_key(|job| job.age);
        for job in take(&mut self.ready) {
            let tokens = job.state.waiting();
            let need = job.state.needs(tokens, 0);
            let has_room = tokens == 1 || rows + tokens <= QUICK_ROWS;
            if is_quick(&job) && has_room && self.make_room(claimed + need) {
                (rows, claimed) = (rows + tokens, claimed + need);
                members.push((job, tokens));
            } else {
                self.ready.push(job);
            }
        }
        for (job, tokens) in &mut members {
            if rows < QUICK_ROWS && job.state.is_decoding() {
                claimed -= job.state.needs(*tokens, 0);
                let room = self.model.free_memory() - claimed;
                let drafts = job.state.draft(&mut job.speculation, room, rows);
                rows += drafts;
                claimed += job.state.needs(*tokens, drafts);
            }
        }
        if members.is_empty() { None } else { Some(self.launch(members, claimed)) }
    }

    /// A pass for the oldest long prompt and those of like size. While others run, only a prompt
    /// of less than half their size starts, and the rest wait to share the next.
    pub(super) fn plan_prompt_pass(&mut self) -> Option<Running> {
        let running = self.prompts.iter().flat_map(|running| &running.jobs);
        let shortest = running.map(|job| job.state.waiting()).min().unwrap_or(usize::MAX);
        let may_start = |job: &Job| {
            !is_quick(job) && (job.state.is_retrying() || job.state.waiting() < shortest / 2)
        };
        self.ready.sort_by_key(|job| job.age);
        let first = self.ready.iter().find(|job| may_start(job))?;
        let (size, is_alone) = (first.state.waiting(), first.state.is_retrying());
        let (age, least, whole) = (first.age, first.state.least_need(), first.state.needs(size, 0));
        if !self.make_room(least) {
            return None;
        }
        // A further pass reads nearly every expert again, which costs more than anything kept aside.
        while self.model.free_memory() < whole && self.release_some() {}

        let free = self.model.free_memory();
        let share = |each: u64, most: u64, room: u64| each * (room / each.max(1)).min(most);
        let newcomer = self.model.memory_for(NEWCOMERS.1, SHORT_PROMPT);
        let for_others = share(newcomer, if self.has_queue { NEWCOMERS.0 } else { 0 }, free / 3);
        let snapshots = if self.model.plan().vram.is_some() { 0 } else { SNAPSHOTS };
        let for_snapshots = share(self.cache.bytes_per_snapshot(), snapshots, free / 4);
        let room = (free - for_others - for_snapshots).max(least);
        let (mut members, mut claimed) = (Members::new(), 0);
        for job in take(&mut self.ready) {
            let is_alike = (size / LIKE_SIZE..size * LIKE_SIZE).contains(&job.state.waiting());
            let joins = may_start(&job) && is_alike && !is_alone && !job.state.is_retrying();
            if job.age == age || joins && claimed + job.state.least_need() <= room {
                let tokens = job.state.tokens_that_fit(room - claimed);
                claimed += job.state.needs(tokens, 0);
                members.push((job, tokens));
            } else {
                self.ready.push(job);
            }
        }
        Some(self.launch(members, claimed + for_others))
    }

    /// Makes the pass, which must advance before another is planned: only then does it claim the
    /// memory that has been counted for it.
    pub(super) fn launch(&mut self, members: Members, claimed: u64) -> Running {
        let (mut jobs, mut feeds) = (Vec::new(), Vec::new());
        let (each, has_vram) = (self.cache.bytes_per_snapshot(), self.model.plan().vram.is_some());
        for (mut job, tokens) in members {
            let room = self.model.free_ram().saturating_sub(if has_vram { 0 } else { claimed });
            let count = if job.state.is_retrying() { 0 } else { self.cache.snapshots_within(room) };
            let end = job.state.computed() + tokens;
            let mut lengths: Vec<_> =
                job.snapshot_positions().take(count).filter(|&at| at < end).collect();
            lengths.sort_unstable();
            lengths.dedup();
            let mut memory = self.model.lease_ram();
            if memory.resize(each * lengths.len() as u64).is_err() {
                lengths.clear();
            }
            feeds.push(job.state.feed(tokens).snapshot_at(if each > 0 { &lengths } else { &[] }));
            job.snapshots = PassSnapshots { lengths, _memory: Some(memory) };
            jobs.push(job);
        }
        Running { pass: self.model.pass(feeds), jobs, took: Duration::ZERO }
    }
}
