//! Prefetch: reading the experts that a layer is predicted to want, and holding them until it comes.

use std::collections::VecDeque;

use deltafin_io::{JobProgress, Priority};

use super::accuracy::Pick;
use super::{ExpertUse, Key, Planner, State};

/// Prefetches leave one slot of the ring in this many, for the demand that they failed to foresee.
const RESERVE_ONE_IN: usize = 4;

pub(crate) struct Prediction {
    layer: usize,
    /// Every pick that was not in memory, followed or not.
    picks: Vec<Pick>,
    held: Vec<Key>,
    unstarted: VecDeque<Key>,
}

impl Planner {
    pub fn wants_prediction(&self, layer: usize) -> bool {
        self.prefetch_slots() > 0 && self.cached < self.entries.len() && self.accuracy.wants(layer)
    }

    /// Replaces the layer's prediction, keeping what was read for the picks that stay. Ids that are
    /// repeated or out of range do no harm.
    pub fn prefetch(&mut self, layer: usize, experts: &[usize]) {
        let earlier = self.predictions.iter().position(|prediction| prediction.layer == layer);
        let earlier = earlier.map(|at| self.predictions.remove(at).held).unwrap_or_default();
        earlier.iter().for_each(|&key| self.entries[key].held = false);
        let mut prediction =
            Prediction { layer, picks: Vec::new(), held: Vec::new(), unstarted: VecDeque::new() };
        for (place, &expert) in experts.iter().enumerate().filter(|(_, e)| **e < self.experts) {
            let key = layer * self.experts + expert;
            let entry = &mut self.entries[key];
            if entry.held {
                continue;
            }
            if entry.prefetched {
                prediction.picks.push(Pick::new(expert, place, experts.len()));
            } else if entry.state == State::Absent {
                let pick = Pick::new(expert, place, experts.len());
                prediction.picks.push(pick);
                if !self.accuracy.follows(layer, pick) {
                    continue;
                }
                prediction.unstarted.push_back(key);
            }
            entry.held = true;
            prediction.held.push(key);
            self.policy.set_evictable(key, false);
        }
        // What is dropped may yet stay in memory, and counts as a prefetch until its layer has passed.
        for key in earlier {
            if !self.entries[key].held {
                self.settle(key);
                prediction.held.push(key);
            }
        }
        self.predictions.push(prediction);
        self.pump();
    }

    /// Scores the layer's prediction against the request, before the request has changed anything.
    pub(crate) fn judge_prediction(
        &mut self,
        layer: usize,
        wanted: &[ExpertUse],
        progress: impl Fn(Key) -> JobProgress,
    ) {
        let Some(prediction) = self.predictions.iter().find(|prediction| prediction.layer == layer)
        else {
            return;
        };
        let right = |pick: &Pick| wanted.binary_search_by_key(&pick.expert, |w| w.expert).is_ok();
        let gain = |pick: &Pick| {
            let key = layer * self.experts + pick.expert;
            let entry = self.entries[key];
            match (entry.state, right(pick)) {
                (State::Loading(Priority::Prefetch), true) => progress(key).read,
                (State::Loading(Priority::Prefetch), false) => -progress(key).committed,
                (_, right) => f64::from(right && entry.prefetched && entry.is_ready()),
            }
        };
        let gain = prediction.picks.iter().map(gain).sum::<f64>() as f32;
        self.accuracy.judge(layer, gain, prediction.picks.iter().map(|pick| (*pick, right(pick))));
    }

    /// Once `layer` has been requested, only a prediction for the layer after it is still of use.
    pub(crate) fn drop_passed_predictions(&mut self, layer: usize) {
        let next = (layer + 1) % (self.entries.len() / self.experts);
        self.drop_predictions(|predicted| predicted == layer || predicted != next);
    }

    pub(super) fn drop_predictions(&mut self, passed: impl Fn(usize) -> bool) {
        while let Some(at) = self.predictions.iter().position(|prediction| passed(prediction.layer))
        {
            for key in self.predictions.remove(at).held {
                self.entries[key].held = false;
                self.entries[key].prefetched = false;
                self.settle(key);
            }
        }
    }

    fn prefetch_slots(&self) -> usize {
        self.ring_slots - self.ring_slots.div_ceil(RESERVE_ONE_IN)
    }

    pub(crate) fn start_prefetches(&mut self) {
        while self.ring.len() < self.prefetch_slots()
            && let Some(key) =
                self.predictions.iter_mut().find_map(|prediction| prediction.unstarted.pop_front())
        {
            if self.entries[key].state == State::Absent {
                self.entries[key].prefetched = true;
                self.counts.prefetches += 1;
                self.start(key, Priority::Prefetch);
            }
        }
    }
}
