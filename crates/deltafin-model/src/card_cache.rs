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
/// The cache gives way in steps of this many places, since each change waits for the card.
const STEP: usize = 16;
/// Gaps in the card's memory of up to this many bytes are left to the plan's margin.
const SMALL_GAPS: u64 = 128 << 20;

pub(crate) struct CardCache<T = Arc<Placed>> {
    layers: Range<usize>,
    slot_bytes: u64,
    /// Its places when nothing else needs the memory.
    most: usize,
    state: Mutex<State<T>>,
}

struct State<T> {
    shelves: Vec<Shelf<T>>,
    /// The places that it is allowed, those of them that gaps leave, and those that are lent.
    limit: usize,
    places: usize,
    lent: usize,
    hits: u64,
}

struct Shelf<T> {
    scores: Vec<f32>,
    held: BTreeMap<usize, T>,
    /// Whether the latest request needed anything else.
    missed: bool,
}

impl<T: Clone> CardCache<T> {
    pub(crate) fn new(layers: Range<usize>, experts: usize, slot_bytes: u64, bytes: u64) -> Self {
        let shelf = |_| Shelf { scores: vec![0.0; experts], held: BTreeMap::new(), missed: true };
        let (shelves, most) = (layers.clone().map(shelf).collect(), (bytes / slot_bytes) as usize);
        let state = Mutex::new(State { shelves, limit: most, places: most, lent: 0, hits: 0 });
        Self { layers, slot_bytes, most, state }
    }

    /// Makes room for other things, which are mostly larger than an expert and could not use the gaps
    /// that evicting the weakest would leave. So those at the highest `address` go, and then more of
    /// them for the bytes that are still `stranded`.
    pub(crate) fn set_limit(
        &self,
        bytes: u64,
        address: impl Fn(&T) -> u64,
        stranded: impl Fn() -> u64,
    ) {
        let short = self.most.saturating_sub((bytes / self.slot_bytes) as usize);
        let (limit, mut state) =
            (self.most.saturating_sub(short.next_multiple_of(STEP)), self.state.lock());
        if limit == state.limit {
            return;
        }
        (state.limit, state.places) = (limit, limit);
        let mut held = Vec::new();
        for (index, shelf) in state.shelves.iter().enumerate() {
            held.extend(shelf.held.iter().map(|(&id, placed)| (address(placed), index, id)));
        }
        held.sort_unstable();
        loop {
            for (_, index, id) in held.split_off(state.places.min(held.len())) {
                state.shelves[index].held.remove(&id);
            }
            let gaps = stranded().saturating_sub(SMALL_GAPS).div_ceil(self.slot_bytes) as usize;
            // At rest, experts themselves fill the gaps.
            state.places = if limit == self.most { limit } else { limit.saturating_sub(gaps) };
            if held.len() <= state.places {
                return;
            }
        }
    }

    /// Empties up to `places`, and no more than half of all, until they are [taken
    /// back](Self::take_back). Returns how many.
    pub(crate) fn lend(&self, places: usize) -> usize {
        let mut state = self.state.lock();
        let places = places.min((state.places / 2).saturating_sub(state.lent));
        state.lent += places;
        (0..state.held().saturating_sub(state.room())).for_each(|_| state.evict_from_fullest());
        places
    }

    pub(crate) fn take_back(&self, places: usize) {
        self.state.lock().lent -= places;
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
        let (mut state, index, layers) =
            (self.state.lock(), layer - self.layers.start, self.layers.len());
        let share = state.room() / layers + usize::from(index < state.room() % layers);
        let shelf = &mut state.shelves[index];
        if shelf.held.len() >= share {
            let weaker = shelf.weakest().filter(|&id| shelf.scores[id] < shelf.scores[expert]);
            let Some(weaker) = weaker else { return };
            shelf.held.remove(&weaker);
        } else if state.held() >= state.room() {
            state.evict_from_fullest();
        }
        state.shelves[index].held.insert(expert, placed.clone());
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

impl<T> State<T> {
    fn room(&self) -> usize {
        self.places.saturating_sub(self.lent)
    }

    fn held(&self) -> usize {
        self.shelves.iter().map(|shelf| shelf.held.len()).sum()
    }

    /// Of equals it takes the last, whose share is the smallest.
    fn evict_from_fullest(&mut self) {
        if let Some(shelf) = self.shelves.iter_mut().max_by_key(|shelf| shelf.held.len())
            && let Some(weakest) = shelf.weakest()
        {
            shelf.held.remove(&weakest);
        }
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

    /// Requests experts as a token would, and returns those that were here. An id is its address.
    fn visit(cache: &CardCache<u64>, layer: usize, experts: &[usize]) -> Vec<u32> {
        let mut wanted = experts.iter().map(|&expert| Wanted { expert, rows: 1 }).collect();
        let found = cache.take(layer, &mut wanted, 1);
        wanted.iter().for_each(|wanted| cache.offer(layer, wanted.expert, &(wanted.expert as u64)));
        found.into_iter().map(|(id, _)| id).collect()
    }

    fn held(cache: &CardCache<u64>) -> Vec<Vec<usize>> {
        let state = cache.state.lock();
        state.shelves.iter().map(|shelf| shelf.held.keys().copied().collect()).collect()
    }

    fn ids(range: Range<usize>) -> Vec<usize> {
        range.collect()
    }

    #[test]
    fn the_often_used_stay_through_one_off_requests_and_a_loan() {
        let cache = CardCache::new(1..3, 20, 10, 40);
        assert!(visit(&cache, 1, &[3, 4]).is_empty() && cache.missed(1));
        assert!(visit(&cache, 1, &[3, 4]) == [3, 4] && !cache.missed(1));
        (10..20).for_each(|rare| assert_eq!(visit(&cache, 1, &[4, rare]), [4]));
        visit(&cache, 2, &[7]);
        assert_eq!((cache.lend(9), cache.lend(1)), (2, 0));
        assert_eq!(visit(&cache, 1, &[3, 4]), [4]);
        cache.take_back(2);
        assert_eq!([visit(&cache, 1, &[3, 4]), visit(&cache, 1, &[3, 4])], [&[4][..], &[3, 4]]);
        assert_eq!(cache.hits(), 16);
    }

    #[test]
    fn a_smaller_limit_frees_neighbours_and_pays_for_gaps_and_the_shares_even_out_again() {
        let cache = CardCache::new(0..2, 64, 10, 640);
        visit(&cache, 0, &ids(0..32));
        visit(&cache, 1, &ids(32..64));
        cache.set_limit(630, |&address| address, || SMALL_GAPS + 35);
        assert_eq!(held(&cache), [ids(0..32), ids(32..44)]);
        cache.set_limit(480, |_| unreachable!(), || unreachable!());

        visit(&cache, 1, &ids(32..64));
        assert_eq!(held(&cache).iter().map(Vec::len).collect::<Vec<_>>(), [22, 22]);
        cache.set_limit(0, |&address| address, || 0);
        assert!(visit(&cache, 0, &[4]).is_empty() && visit(&cache, 0, &[4]).is_empty());
    }
}
