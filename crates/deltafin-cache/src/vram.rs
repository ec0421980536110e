//! The first tier of the expert cache, in a GPU's own memory.
//!
//! Each layer has an equal share, and keeps the experts that the eviction policy scores highest.

use std::collections::BTreeMap;
use std::ops::Range;

use parking_lot::Mutex;

use crate::policy::Policy;
use crate::{ExpertUse, Usage};

/// Experts in VRAM. A `T` is one expert's weights there, which stay for as long as any clone does.
pub struct VramCache<T> {
    layers: Range<usize>,
    state: Mutex<State<T>>,
}

struct State<T> {
    layers: Vec<Layer<T>>,
    policy: Policy,
    experts: usize,
    /// The most experts that it holds, however much room there is.
    most: usize,
    /// The slots that there is room for, and those of them that are lent.
    slots: usize,
    lent: usize,
    hits: u64,
}

struct Layer<T> {
    held: BTreeMap<usize, T>,
    /// Whether the latest request needed anything else.
    missed: bool,
}

impl<T: Clone> VramCache<T> {
    /// A cache for up to `most` of the `experts` in each of `layers`. It has no slots yet.
    pub fn new(layers: Range<usize>, experts: usize, most: usize) -> Self {
        let state = State {
            layers: layers.clone().map(|_| Layer { held: BTreeMap::new(), missed: true }).collect(),
            policy: Policy::new(Usage::new(layers.clone(), experts)),
            experts,
            most,
            slots: 0,
            lent: 0,
            hits: 0,
        };
        Self { layers, state: Mutex::new(state) }
    }

    /// Gives it room for `slots` experts. Those that lie in memory which `is_needed` go first, and then
    /// the weakest.
    pub fn set_slots(&self, slots: usize, is_needed: impl Fn(&T) -> bool) {
        let mut state = self.state.lock();
        state.slots = slots;
        for layer in &mut state.layers {
            layer.held.retain(|_, weights| !is_needed(weights));
        }
        state.trim();
    }

    /// Sets up to `slots` aside until they are [taken back](Self::take_back), and returns how many.
    /// Experts go only where too few slots are empty.
    pub fn lend(&self, slots: usize) -> usize {
        let mut state = self.state.lock();
        let slots = slots.min(state.slots.saturating_sub(state.lent));
        state.lent += slots;
        state.trim();
        slots
    }

    /// Ends a [loan](Self::lend).
    pub fn take_back(&self, slots: usize) {
        self.state.lock().lent -= slots;
    }

    /// Notes a request, and moves the experts that are here out of `wanted`.
    pub fn take(&self, layer: usize, wanted: &mut Vec<ExpertUse>) -> Vec<(u32, T)> {
        let (mut state, index) = (self.state.lock(), layer - self.layers.start);
        state.policy.record(index, wanted);
        let (layer, mut found) = (&mut state.layers[index], Vec::new());
        wanted.retain(|wanted| match layer.held.get(&wanted.expert) {
            Some(weights) => {
                found.push((wanted.expert as u32, weights.clone()));
                false
            }
            None => true,
        });
        layer.missed = !wanted.is_empty();
        state.hits += found.len() as u64;
        found
    }

    /// Keeps an expert that has been uploaded anyway, if it beats one that is here.
    pub fn offer(&self, layer: usize, expert: usize, weights: &T) {
        let (mut state, index) = (self.state.lock(), layer - self.layers.start);
        if state.layers[index].held.len() >= state.share(index) {
            let Some(weakest) = state.weakest(index) else { return };
            if state.score(index, weakest) >= state.score(index, expert) {
                return;
            }
            state.layers[index].held.remove(&weakest);
        } else if state.held() >= state.room() {
            state.evict_from_fullest();
        }
        state.layers[index].held.insert(expert, weights.clone());
    }

    /// How many more of the layer's experts it would keep without dropping another of them.
    pub fn room_in(&self, layer: usize) -> usize {
        let (state, index) = (self.state.lock(), layer - self.layers.start);
        state.share(index).saturating_sub(state.layers[index].held.len())
    }

    /// Whether the layer's latest request had to go beyond this tier.
    pub fn missed(&self, layer: usize) -> bool {
        self.layers.contains(&layer) && self.state.lock().layers[layer - self.layers.start].missed
    }

    /// Removes the experts that are here from a list.
    pub fn remove_cached(&self, layer: usize, experts: &mut Vec<usize>) {
        let layer = &self.state.lock().layers[layer - self.layers.start];
        experts.retain(|expert| !layer.held.contains_key(expert));
    }

    /// How many requested experts were here.
    pub fn hits(&self) -> u64 {
        self.state.lock().hits
    }
}

impl<T> State<T> {
    fn room(&self) -> usize {
        self.slots.saturating_sub(self.lent).min(self.most)
    }

    fn share(&self, layer: usize) -> usize {
        self.room() / self.layers.len() + usize::from(layer < self.room() % self.layers.len())
    }

    fn trim(&mut self) {
        for _ in self.room()..self.held() {
            self.evict_from_fullest();
        }
    }

    fn held(&self) -> usize {
        self.layers.iter().map(|layer| layer.held.len()).sum()
    }

    fn score(&self, layer: usize, expert: usize) -> f32 {
        self.policy.score(layer * self.experts + expert)
    }

    fn weakest(&self, layer: usize) -> Option<usize> {
        let held = self.layers[layer].held.keys().copied();
        held.min_by(|&a, &b| self.score(layer, a).total_cmp(&self.score(layer, b)))
    }

    /// Of equals it takes the last, whose share is the smallest.
    fn evict_from_fullest(&mut self) {
        if let Some(layer) = (0..self.layers.len()).max_by_key(|&l| self.layers[l].held.len())
            && let Some(weakest) = self.weakest(layer)
        {
            self.layers[layer].held.remove(&weakest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Requests experts as a token would, and returns those that were here. An id stands for its weights.
    fn visit(cache: &VramCache<u64>, layer: usize, experts: &[usize]) -> Vec<u32> {
        let mut wanted = experts.iter().map(|&expert| ExpertUse { expert, rows: 1 }).collect();
        let found = cache.take(layer, &mut wanted);
        wanted.iter().for_each(|wanted| cache.offer(layer, wanted.expert, &(wanted.expert as u64)));
        found.into_iter().map(|(id, _)| id).collect()
    }

    fn held(cache: &VramCache<u64>) -> Vec<Vec<usize>> {
        let state = cache.state.lock();
        state.layers.iter().map(|layer| layer.held.keys().copied().collect()).collect()
    }

    fn ids(range: Range<usize>) -> Vec<usize> {
        range.collect()
    }

    #[test]
    fn the_often_used_stay_through_one_off_requests_and_a_loan() {
        let cache = VramCache::new(1..3, 20, 40);
        cache.set_slots(4, |_| false);
        assert!(visit(&cache, 1, &[3, 4]).is_empty() && cache.missed(1));
        assert!(visit(&cache, 1, &[3, 4]) == [3, 4] && !cache.missed(1));
        (10..20).for_each(|rare| assert_eq!(visit(&cache, 1, &[4, rare]), [4]));
        visit(&cache, 2, &[7]);
        assert_eq!(cache.lend(2), 2);
        assert_eq!(visit(&cache, 1, &[3, 4]), [4]);
        cache.take_back(2);
        assert_eq!([visit(&cache, 1, &[3, 4]), visit(&cache, 1, &[3, 4])], [&[4][..], &[3, 4]]);
        assert_eq!(cache.hits(), 16);
    }

    #[test]
    fn a_loan_takes_empty_slots_before_any_expert() {
        let cache = VramCache::new(0..1, 20, 20);
        cache.set_slots(100, |_| false);
        visit(&cache, 0, &ids(0..20));
        assert_eq!((cache.lend(80), held(&cache)), (80, vec![ids(0..20)]));
        assert_eq!((cache.lend(50), cache.lend(1), held(&cache)), (20, 0, vec![vec![]]));
    }

    #[test]
    fn fewer_slots_free_the_memory_that_is_needed_and_the_shares_even_out_again() {
        let cache = VramCache::new(0..2, 64, 64);
        cache.set_slots(64, |_| false);
        visit(&cache, 0, &ids(0..32));
        visit(&cache, 1, &ids(32..64));
        cache.set_slots(44, |&slot| slot >= 44);
        assert_eq!(held(&cache), [ids(0..32), ids(32..44)]);

        visit(&cache, 1, &ids(32..64));
        assert_eq!(held(&cache).iter().map(Vec::len).collect::<Vec<_>>(), [22, 22]);
        cache.set_slots(0, |_| false);
        assert!(visit(&cache, 0, &[4]).is_empty() && visit(&cache, 0, &[4]).is_empty());
    }
}
