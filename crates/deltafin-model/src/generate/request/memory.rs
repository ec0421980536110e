//! The memory that a request's next pass needs.

use std::ops::Range;

use super::RequestState;
use crate::Sequence;
use crate::generate::speculator::Speculator;
use crate::memory::prompt::{Need, PassSize, Prefill, Room};

/// A prompt is slow in passes of fewer rows, since each pass reads the experts again.
const LEAST_PROMPT_ROWS: usize = 64;

impl RequestState {
    /// The bytes, beyond what it holds, that a pass over this many more tokens and draft tokens needs
    /// in one chunk.
    pub fn needs(&self, tokens: usize, drafts: usize) -> u64 {
        let (costs, rows) = (&self.model.0.plan.costs, tokens + drafts);
        let tower = self.tower_need(self.computed()..self.computed() + tokens);
        let needed = costs.sequence(self.computed() + rows, drafts)
            + costs.pass(rows, 1 + drafts).max(tower.working)
            + (rows * self.hidden_layers.len()) as u64 * costs.hidden_row;
        needed.saturating_sub(self.leased())
    }

    /// The bytes that the smallest pass worth running needs.
    pub fn least_need(&self) -> u64 {
        self.needs(self.waiting().min(LEAST_PROMPT_ROWS), 0)
    }

    /// The longest pass over the waiting tokens that fits in `room`, or else one over a single token.
    pub fn next_pass(&self, room: Room) -> PassSize {
        let size = self.plan(|prefill| prefill.next_pass(self.with_own(room)));
        if size.tokens > 0 { size } else { PassSize::whole(1) }
    }

    /// What is left of `room` beside a pass of this size, if that fits.
    pub fn room_beside(&self, size: PassSize, room: Room) -> Option<Room> {
        let need = self.plan(|prefill| prefill.need(size))?;
        room.after(Need { working: need.working.saturating_sub(self.leased()), ..need })
    }

    /// How many passes the waiting tokens take in `room`, if they fit at all.
    pub fn passes(&self, room: Room) -> Option<usize> {
        self.plan(|prefill| prefill.passes(self.with_own(room))).map(|passes| passes.len())
    }

    /// Frees the copy of the recurrence that an interruption falls back to, so that a snapshot can
    /// have its room. Until a token has been computed, the next pass makes a new one.
    pub fn clear_rollback_point(&mut self) {
        if let Some(sequence) = &mut self.sequence {
            sequence.clear_rollback_point();
        }
    }

    /// Captures, in the passes that start from now on, the hidden states that `speculator` needs.
    pub fn capture_for(&mut self, speculator: &dyn Speculator) {
        speculator.hidden_layers().clone_into(&mut self.hidden_layers);
    }

    fn leased(&self) -> u64 {
        self.sequence.as_ref().map_or(0, Sequence::leased)
    }

    fn with_own(&self, room: Room) -> Room {
        Room { working: room.working + self.leased(), ..room }
    }

    fn tower_need(&self, positions: Range<usize>) -> Need {
        self.model.0.tower_need(self.input.images_in(positions))
    }

    fn plan<T>(&self, ask: impl FnOnce(Prefill<'_>) -> T) -> T {
        ask(Prefill {
            costs: &self.model.0.plan.costs,
            computed: self.computed(),
            waiting: self.waiting(),
            hidden_layers: self.hidden_layers.len(),
            tower: &|positions| self.tower_need(positions),
        })
    }
}
