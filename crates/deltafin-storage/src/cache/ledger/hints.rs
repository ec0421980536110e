//! The ledger's part in lookahead: holding guesses until their layer comes.

use std::collections::VecDeque;

use deltafin_io::{Headway, Priority};

use super::{Key, Ledger, State, Wanted};
use crate::cache::lookahead::Pick;

/// Guesses leave one slot of the ring in this many, for the demand that they failed to foresee.
const RESERVE_ONE_IN: usize = 4;

pub(super) struct Hint {
    layer: usize,
    /// Every pick that was not in memory, followed or not.
    picks: Vec<Pick>,
    held: Vec<Key>,
    unstarted: VecDeque<Key>,
}

impl Ledger {
    pub(crate) fn wants_hints(&self, layer: usize) -> bool {
        self.guess_slots() > 0 && self.cached < self.entries.len() && self.lookahead.wants(layer)
    }

    /// Replaces the layer's hint, keeping what was read for the picks that stay. Ids that are
    /// repeated or out of range do no harm.
    pub(crate) fn hint(&mut self, layer: usize, experts: &[usize]) {
        let earlier = self.hints.iter().position(|hint| hint.layer == layer);
        let earlier = earlier.map(|at| self.hints.remove(at).held).unwrap_or_default();
        earlier.iter().for_each(|&key| self.entries[key].held = false);
        let mut hint =
            Hint { layer, picks: Vec::new(), held: Vec::new(), unstarted: VecDeque::new() };
        for (place, &expert) in experts.iter().enumerate().filter(|(_, e)| **e < self.experts) {
            let key = layer * self.experts + expert;
            let entry = &mut self.entries[key];
            if entry.held {
                continue;
            }
            if entry.guessed {
                hint.picks.push(Pick::new(expert, place, experts.len()));
            } else if entry.state == State::Absent {
                let pick = Pick::new(expert, place, experts.len());
                hint.picks.push(pick);
                if !self.lookahead.follows(layer, pick) {
                    continue;
                }
                hint.unstarted.push_back(key);
            }
            entry.held = true;
            hint.held.push(key);
            self.policy.set_evictable(key, false);
        }
        // What is dropped may yet stay in memory, and counts as a guess until its layer has passed.
        for key in earlier {
            if !self.entries[key].held {
                self.settle(key);
                hint.held.push(key);
            }
        }
        self.hints.push(hint);
        self.pump();
    }

    /// Scores the layer's hint against the request, before the request has changed anything.
    pub(super) fn judge_hint(
        &mut self,
        layer: usize,
        wanted: &[Wanted],
        headway: impl Fn(Key) -> Headway,
    ) {
        let Some(hint) = self.hints.iter().find(|hint| hint.layer == layer) else { return };
        let right = |pick: &Pick| wanted.binary_search_by_key(&pick.expert, |w| w.expert).is_ok();
        let gain = |pick: &Pick| {
            let key = layer * self.experts + pick.expert;
            let entry = self.entries[key];
            match (entry.state, right(pick)) {
                (State::Loading(Priority::Guess), true) => headway(key).read,
                (State::Loading(Priority::Guess), false) => -headway(key).committed,
                (_, right) => f64::from(right && entry.guessed && entry.is_ready()),
            }
        };
        let gain = hint.picks.iter().map(gain).sum::<f64>() as f32;
        self.lookahead.judge(layer, gain, hint.picks.iter().map(|pick| (*pick, right(pick))));
    }

    /// Once `layer` has been requested, only a hint for the layer after it is still of use.
    pub(super) fn drop_passed_hints(&mut self, layer: usize) {
        let next = (layer + 1) % (self.entries.len() / self.experts);
        self.drop_hints(|hinted| hinted == layer || hinted != next);
    }

    fn drop_hints(&mut self, passed: impl Fn(usize) -> bool) {
        while let Some(at) = self.hints.iter().position(|hint| passed(hint.layer)) {
            for key in self.hints.remove(at).held {
                self.entries[key].held = false;
                self.entries[key].guessed = false;
                self.settle(key);
            }
        }
    }

    fn guess_slots(&self) -> usize {
        self.ring_slots - self.ring_slots.div_ceil(RESERVE_ONE_IN)
    }

    pub(super) fn start_guesses(&mut self) {
        while self.ring.len() < self.guess_slots()
            && let Some(key) = self.hints.iter_mut().find_map(|hint| hint.unstarted.pop_front())
        {
            if self.entries[key].state == State::Absent {
                self.entries[key].guessed = true;
                self.counts.guesses += 1;
                self.start(key, Priority::Guess);
            }
        }
    }
}
