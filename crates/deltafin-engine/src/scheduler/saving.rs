//! Taking snapshots of jobs as they go, for the prefix cache and for their own next turn.

use std::mem::take;

use deltafin_model::Saved;

use super::Scheduler;
use crate::job::{Job, PassSnapshots, text_of};
use crate::prefix::{Part, Reuse, SHORT, Snapshot};

/// A job holds on to this many snapshots of its new tokens, which are at least `APART` tokens apart. The
/// last ends the prompt, and the one before serves an edit of the last message. It also holds the one
/// that it started from, since a request for a title or a summary is not how the conversation goes on.
const HELD: usize = 2;
const APART: usize = 32;

impl Scheduler {
    /// After a pass over a prompt, which has left these `recurrences` at its snapshot positions.
    pub(super) fn save_prefill(&mut self, job: &mut Job, recurrences: Vec<Vec<Saved>>) {
        let PassSnapshots { positions, mut memory } = take(&mut job.pass_snapshots);
        let (mut recurrences, each) = (recurrences.into_iter(), self.cache.bytes_per_snapshot());
        let taken = positions.into_iter().map(|at| {
            let memory = memory.as_mut().map(|memory| memory.split_off(each));
            let recurrence = recurrences.next().map(|arrays| Part::new(arrays, memory));
            Snapshot { at, recurrence, logits: None }
        });
        let taken = taken.collect();
        drop(memory);
        self.save_prompt(job, taken);
    }

    /// Saves the snapshots that were `taken` on the way, and one of where the job's prompt has got to.
    pub(super) fn save_prompt(&mut self, job: &mut Job, mut taken: Vec<Snapshot>) {
        if !self.cache.is_on() {
            return;
        }
        job.state.clear_rollback_point();
        let (len, is_whole) = (job.state.computed(), job.state.waiting() == 0);
        let mut latest = Snapshot::here(len, if is_whole { Reuse::Prompt } else { Reuse::Inside });
        if is_whole {
            latest.logits = Some(Part::new(vec![Saved::copy_of(job.state.logits())], None));
        }
        let is_held = is_whole && self.make_lasting(job, &mut latest);
        taken.push(latest);

        let Some(text) = text_of(&job.state, &mut job.speculation) else { return };
        for snapshot in &taken {
            self.cache.keep(text, snapshot);
        }
        for other in self.waiting.iter().filter(|other| other.follows(job.age)) {
            let (input, shared) = (other.state.input(), other.state.input().shared_len(text.input));
            let serves = |snapshot: &&Snapshot| {
                snapshot.at.len <= shared
                    && (snapshot.at.len < input.ids().len() || snapshot.logits.is_some())
            };
            if let Some(awaited) = taken.iter().rfind(serves) {
                self.cache.secure(text, awaited, job.age);
            }
        }
        if !is_held && let Some(latest) = taken.pop() {
            self.cache.persist(text, &latest, SHORT);
        }
        if job.output.choice == 0 {
            hold(&mut job.snapshots, job.start, taken);
        }
    }

    /// Clients rewrite tool calls, so the next prompt is likely to part from the answer where they begin.
    pub(super) fn save_before_calls(&mut self, job: &mut Job) {
        let mut snapshot = Snapshot::here(job.state.computed(), Reuse::Answer);
        let is_held = self.make_lasting(job, &mut snapshot);
        if let Some(text) = text_of(&job.state, &mut job.speculation) {
            self.cache.keep(text, &snapshot);
        }
        if is_held {
            job.snapshots.push(snapshot);
        }
    }

    /// Gives a snapshot of where `job` is now all that it needs once the job has moved on. Returns
    /// whether it could. Only a request's first answer holds snapshots.
    fn make_lasting(&self, job: &mut Job, snapshot: &mut Snapshot) -> bool {
        let is_wanted = job.output.choice == 0 && self.cache.is_on();
        let Some(text) = text_of(&job.state, &mut job.speculation).filter(|_| is_wanted) else {
            return false;
        };
        if self.cache.bytes_per_snapshot() == 0 {
            return true;
        }
        let held = job.snapshots.last().filter(|held| held.at.len == snapshot.at.len);
        snapshot.recurrence = held
            .and_then(|held| held.recurrence.clone())
            .or_else(|| self.cache.copy_recurrence(text));
        snapshot.recurrence.is_some()
    }
}

fn hold(held: &mut Vec<Snapshot>, start: usize, new: Vec<Snapshot>) {
    for snapshot in new {
        let len = snapshot.at.len;
        held.retain(|Snapshot { at, .. }| at.len + if at.len <= start { 1 } else { APART } <= len);
        held.push(snapshot);
    }
    let first_new = held.partition_point(|snapshot| snapshot.at.len <= start);
    held.drain(first_new..held.len().saturating_sub(HELD).max(first_new));
}
