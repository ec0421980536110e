//! The sequences of the latest answers, which stay where they are until something needs their room.
//! A next turn goes on from one without reading or writing anything.

use std::time::{Duration, Instant};

use deltafin_model::Input;
use deltafin_model::internal::PAGE;

use super::Scheduler;
use crate::job::{FinishedJob, Job, text_of};
use crate::prefix::{Reuse, SHORT, Snapshot};

/// A conversation, and a second or a side request.
pub(super) const MOST_LIVE: usize = 2;
/// One that has not been used for this long is written, in case the process is killed.
const IDLE_TIME: Duration = Duration::from_secs(300);
/// One that displaces the spine has cost about as many reads as a pass over a prompt after this many passes.
const PATIENCE: u32 = 256;
/// An answer is written as well as its prompt if it has this many tokens.
const LONG_ANSWER: usize = 2 * SHORT;

pub(super) struct Live {
    pub(super) finished: FinishedJob,
    since: Instant,
    is_written: bool,
    /// The passes of others during which it has displaced the spine.
    displacing: u32,
}

impl Live {
    pub(super) fn len(&self) -> usize {
        self.finished.state.computed()
    }

    /// How much of its prompt it holds.
    fn prompt_len(&self) -> usize {
        let state = &self.finished.state;
        self.len().min(state.tokens().len() - state.generated())
    }

    fn snapshot(&self, len: usize) -> Option<&Snapshot> {
        self.finished.snapshots.iter().find(|snapshot| snapshot.at.len == len)
    }

    /// The most positions of `input` that it can go back to.
    fn reach(&self, input: &Input, is_recurrent: bool) -> usize {
        let (whole, shared) = (input.ids().len(), input.shared_len(self.finished.state.input()));
        let has_logits = self.snapshot(whole).is_some_and(|snapshot| snapshot.logits.is_some());
        let most = shared.min(self.len()).min(whole - usize::from(!has_logits));
        if most == self.len() || !is_recurrent {
            return most;
        }
        self.finished
            .snapshots
            .iter()
            .map(|snapshot| snapshot.at.len)
            .rfind(|&len| len <= most)
            .unwrap_or(0)
    }
}

impl Scheduler {
    /// Saves where a job has ended, and keeps its sequence if it `may_stay`.
    pub(super) fn retire(&mut self, mut finished: FinishedJob, may_stay: bool) {
        finished.state.clear_rollback_point();
        finished.pass_snapshots = Default::default();
        let (len, has_answered) = (finished.state.computed(), finished.state.generated() > 1);
        finished.snapshots.retain(|snapshot| snapshot.at.len <= len);
        let text = text_of(&finished.state, &mut finished.speculation);
        let Some(text) = text.filter(|_| self.cache.is_on()) else { return };
        if has_answered {
            self.cache.keep(text, &Snapshot::here(len, Reuse::Answer));
        }
        if !may_stay {
            return;
        }
        // Of those that are in use, the shortest is the quickest to compute again.
        let order = |&index: &usize| (!self.live[index].is_written, self.live[index].len());
        if self.live.len() >= MOST_LIVE
            && let Some(index) = (0..self.live.len()).min_by_key(order)
        {
            self.put_away(index);
        }
        self.live.push(Live { finished, since: Instant::now(), is_written: false, displacing: 0 });
    }

    /// The live sequence that `input` should go on from, and how many of its positions.
    pub(super) fn live_for(&self, input: &Input) -> Option<(usize, usize)> {
        let is_recurrent = self.cache.bytes_per_snapshot() > 0;
        let reaches = self.live.iter().map(|live| live.reach(input, is_recurrent)).enumerate();
        let (index, len) = reaches.max_by_key(|&(_, len)| len).filter(|&(_, len)| len > 0)?;
        let (live, cached) = (&self.live[index], self.cache.longest(input));
        // To go further back than its prompt is to take it from the conversation that it belongs to.
        let is_edit = 2 * len >= live.len() && len > cached + PAGE;
        (len >= cached && len >= live.prompt_len() || is_edit).then_some((index, len))
    }

    /// Has `job` go on from the first `len` positions of `live`.
    pub(super) fn revive(&mut self, mut job: Job, mut live: Live, len: usize) {
        if len < live.prompt_len() {
            self.write(&mut live, SHORT);
        }
        let parting = job.state.input().shared_len(live.finished.state.input()) / PAGE * PAGE;
        let snapshot = live.snapshot(len).cloned();
        let FinishedJob { mut state, speculation: earlier, snapshots, .. } = live.finished;
        let mut sequence = state.take_sequence().unwrap_or_else(|| self.model.sequence());
        if len < sequence.len() {
            let recurrence = snapshot.as_ref().and_then(|snapshot| snapshot.recurrence.as_ref());
            // After an error it is empty, and the text is computed again.
            _ = sequence.return_to(len, recurrence.map_or(&[], |part| &part.arrays));
        }
        job.snapshots.extend(snapshots.into_iter().rfind(|held| held.at.len <= sequence.len()));
        let logits = snapshot.and_then(|snapshot| snapshot.logits).map(|part| part.floats());
        let mut speculation = self.speculation.lend();
        speculation.take_over(earlier);
        job.state.resume(sequence, logits);
        self.begin(job, speculation, parting);
    }

    /// Writes what is worth it of a live sequence, and frees its memory.
    pub(super) fn put_away(&mut self, index: usize) {
        let mut live = self.live.remove(index);
        self.write(&mut live, SHORT);
    }

    /// Frees the live sequences that have long made the spine give way to passes like one that needs
    /// `bytes`, which slows every token. A long one that the prefix cache cannot hold stays.
    pub(super) fn spare_the_spine(&mut self, bytes: u64) {
        for index in (0..self.live.len()).rev() {
            self.live[index].displacing += u32::from(self.model.free_beside_spine() < bytes);
            if self.live[index].displacing >= PATIENCE {
                let mut live = self.live.remove(index);
                self.write(&mut live, SHORT);
                let cached = self.cache.longest(live.finished.state.input());
                if cached + SHORT + LONG_ANSWER < live.len() {
                    self.live.insert(index, Live { displacing: 0, ..live });
                }
            }
        }
    }

    /// Writes the live sequences that have been idle for long, or else `all`. The latest is written
    /// however short it is.
    pub(super) fn write_live(&mut self, all: bool) {
        let mut live = std::mem::take(&mut self.live);
        let latest = live.len().saturating_sub(1);
        for (index, live) in live.iter_mut().enumerate() {
            if all || !live.is_written && live.since.elapsed() > IDLE_TIME {
                self.write(live, if index == latest { 1 } else { SHORT });
                live.is_written = true;
            }
        }
        self.live = live;
    }

    /// Writes the end of its prompt, from which any next turn can go on, if that saves `tokens`, and
    /// the snapshots around that which save much.
    fn write(&mut self, live: &mut Live, tokens: usize) {
        let (prompt, end) =
            (live.snapshot(live.prompt_len()).cloned(), Snapshot::here(live.len(), Reuse::Answer));
        let FinishedJob { state, speculation, snapshots, .. } = &mut live.finished;
        let Some(text) = text_of(state, speculation) else { return };
        let Some(prompt) = prompt else { return self.cache.persist(text, &end, tokens) };
        for earlier in snapshots.iter().filter(|snapshot| snapshot.at.len < prompt.at.len) {
            self.cache.persist(text, earlier, LONG_ANSWER);
        }
        self.cache.persist(text, &prompt, tokens);
        let before_calls = snapshots.last().filter(|snapshot| snapshot.at.len > prompt.at.len);
        self.cache.persist(text, before_calls.unwrap_or(&end), LONG_ANSWER);
    }
}
