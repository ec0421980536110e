//! The first tier of the expert cache, in a graphics card's own memory.
//!
//! A pass visits the layers in a cycle, which would defeat evicting the least recent. So each layer
//! has an equal share, and keeps the experts that most of its recent rows chose.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use deltafin_kernels::Placed;
use deltafin_storage::cache::Wanted;
use parking_lot::Mutex;

/// What one request replaces of an expert's score.
const RATE: f32 = 1.0 / 32.0;
/// Smaller scores are dropped before they become denormal, which is slow.
const NEGLIGIBLE: f32 = 1e-20;

pub(crate) struct CardCache<T = Arc<Placed>> {
    layers: Range<usize>,
    slot_bytes: u64,
    state: Mutex<State<T>>,
}

struct State<T> {
    shelves: Vec<Shelf<T>>,
    hits: u64,
}

struct Shelf<T> {
    room: usize,
    scores: Vec<f32>,
    held: BTreeMap<usize, T>,
    /// Whether the latest request needed anything else.
    missed: bool,
}

impl<T: Clone> CardCache<T> {
    pub(crate) fn new(layers: Range<usize>, experts: usize, slot_bytes: u64, bytes: u64) -> Self {
        let shelf =
            |_| Shelf { room: 0, scores: vec![0.0; experts], held: BTreeMap::new(), missed: true };
        let state = Mutex::new(State { shelves: layers.clone().map(shelf).collect(), hits: 0 });
        let cache = Self { layers, slot_bytes, state };
        cache.set_limit(bytes);
        cache
    }

    pub(crate) fn set_limit(&self, bytes: u64) {
        let (slots, layers) = ((bytes / self.slot_bytes) as usize, self.layers.len());
        for (index, shelf) in self.state.lock().shelves.iter_mut().enumerate() {
            shelf.room = slots / layers + usize::from(index < slots % layers);
            while let Some(weakest) = shelf.weakest().filter(|_| shelf.held.len() > shelf.room) {
                shelf.held.remove(&weakest);
            }
        }
    }

    /// Notes a request of a pass of `rows`, and moves the experts that are here out of `wanted`.
    pub(crate) fn take(
        &self,
        layer: usize,
        wanted: &mut Vec<Wanted>,
        rows: usize,
    ) -> Vec<(u32, T)> {
        let (mut state, mut found) = (self.state.lock(), Vec::new());
        let shelf = &mut state.shelves[layer - self.layers.start];
        for score in &mut shelf.scores {
            *score = if *score < NEGLIGIBLE { 0.0 } else { *score * (1.0 - RATE) };
        }
        wanted.retain(|wanted| {
            shelf.scores[wanted.expert] += RATE * wanted.rows as f32 / rows as f32;
            let held = shelf.held.get(&wanted.expert);
            found.extend(held.map(|held| (wanted.expert as u32, held.clone())));
            held.is_none()
        });
        shelf.missed = !wanted.is_empty();
        state.hits += found.len() as u64;
        found
    }

    /// Keeps an expert that has been uploaded anyway, if it beats one that is here.
    pub(crate) fn offer(&self, layer: usize, expert: usize, placed: &T) {
        let shelf = &mut self.state.lock().shelves[layer - self.layers.start];
        if shelf.held.len() >= shelf.room {
            let weaker = shelf.weakest().filter(|&id| shelf.scores[id] < shelf.scores[expert]);
            let Some(weaker) = weaker else { return };
            shelf.held.remove(&weaker);
        }
        shelf.held.insert(expert, placed.clone());
    }

    /// Whether the layer's latest request had to go beyond this tier.
    pub(crate) fn missed(&self, layer: usize) -> bool {
        self.layers.contains(&layer) && self.state.lock().shelves[layer - self.layers.start].missed
    }

    /// Removes the experts that are here from a list.
    pub(crate) fn strike(&self, layer: usize, experts: &mut Vec<usize>) {
        let shelf = &self.state.lock().shelves[layer - self.layers.start];
        experts.retain(|expert| !shelf.held.contains_key(expert));
    }

    pub(crate) fn hits(&self) -> u64 {
        self.state.lock().hits
    }
}

impl<T> Shelf<T> {
    fn weakest(&self) -> Option<usize> {
        self.held.keys().copied().min_by(|&a, &b| self.scores[a].total_cmp(&self.scores[b]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Requests experts of layer 1 as a token would, and returns those that were here.
    fn visit(cache: &CardCache<()>, experts: &[usize]) -> Vec<u32> {
        let mut wanted = experts.iter().map(|&expert| Wanted { expert, rows: 1 }).collect();
        let found = cache.take(1, &mut wanted, 1);
        wanted.iter().for_each(|wanted| cache.offer(1, wanted.expert, &()));
        found.into_iter().map(|(id, ())| id).collect()
    }

    #[test]
    fn the_often_used_stay_through_one_off_requests_and_a_smaller_limit() {
        let cache = CardCache::new(1..3, 20, 10, 40);
        assert!(visit(&cache, &[3, 4]).is_empty() && cache.missed(1));
        assert!(visit(&cache, &[3, 4]) == [3, 4] && !cache.missed(1));
        (10..20).for_each(|rare| assert_eq!(visit(&cache, &[4, rare]), [4]));
        assert_eq!(visit(&cache, &[3, 4]), [3, 4]);
        cache.set_limit(20);
        assert_eq!(visit(&cache, &[3, 4]), [4]);
        cache.set_limit(0);
        assert!(visit(&cache, &[4]).is_empty() && visit(&cache, &[4]).is_empty());
        assert_eq!(cache.hits(), 15);
    }
}
