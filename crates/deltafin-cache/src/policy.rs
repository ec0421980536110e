//! Which experts are worth keeping.
//!
//! An expert's score is its share of its layer's recent routes, averaged over a short span and a
//! long one. A layer's scores age only when that layer is visited, so the cycle through the layers
//! favours none of them. Every request hands out one unit of score, so a wide one spreads it too
//! thinly to displace anything but what is rarely used.

use crate::request::{ExpertUse, Key};
use crate::usage::Usage;

/// What one request replaces of the short average. In K3's routes the previous token says more
/// than any longer count, and both this and the weight were chosen on them.
const SHORT_RATE: f32 = 0.5;
/// The same for the long average, which follows the topic.
const LONG_RATE: f32 = 1.0 / 128.0;
/// The short average's weight, beside 1 for the long one.
const SHORT_WEIGHT: f32 = 2.0;
/// A wide request tells more of the topic than one token does, but counts as no more than this many.
const WIDEST: usize = 8;
/// Counts from earlier runs weigh as this many tokens, since they may be of another topic.
const SEED_TOKENS: f32 = 32.0;
/// An expert whose layer is about to come round has been kept for nearly a whole cycle already, so
/// its score counts for up to this much more. In K3's routes that helps the smallest caches.
const DUE_BONUS: f32 = 0.25;
/// What a pass leaves of the usage counts: they halve in 8,192 passes.
const USAGE_DECAY: f32 = 0.999_915_4;
/// Smaller scores are dropped before they become denormal, which is slow.
const NEGLIGIBLE: f32 = 1e-20;

#[derive(Clone, Default)]
struct Layer {
    tokens: f32,
    /// The cached experts that may be evicted.
    evictable: Vec<Key>,
    /// The lowest-scoring of them, unless something has changed since it was found.
    weakest: Option<Key>,
}

pub(crate) struct Policy {
    experts: usize,
    short: Vec<f32>,
    long: Vec<f32>,
    layers: Vec<Layer>,
    /// Each expert's index in its layer's `evictable`.
    places: Vec<Option<u32>>,
    usage: Usage,
    /// The layer that was visited last.
    latest: usize,
}

impl Policy {
    pub(crate) fn new(usage: Usage) -> Self {
        let experts = usage.experts();
        let mut long = usage.counts().to_vec();
        let mut layers = vec![Layer::default(); usage.layers().len()];
        for (layer, shares) in layers.iter_mut().zip(long.chunks_mut(experts)) {
            let total: f32 = shares.iter().sum();
            if total > 0.0 {
                shares.iter_mut().for_each(|share| *share /= total);
                layer.tokens = SEED_TOKENS;
            }
        }
        Self {
            experts,
            short: vec![0.0; long.len()],
            places: vec![None; long.len()],
            latest: 0,
            long,
            layers,
            usage,
        }
    }

    pub(crate) fn usage(&self) -> &Usage {
        &self.usage
    }

    /// Takes in one request of the layer with this index.
    pub(crate) fn record(&mut self, layer: usize, wanted: &[ExpertUse]) {
        let rows = || wanted.iter().map(|wanted| wanted.rows.max(1));
        let Some(widest) = rows().max() else { return };
        let total: f32 = rows().map(|rows| rows as f32).sum();
        let tokens = widest.min(WIDEST) as f32;
        self.latest = layer;
        let state = &mut self.layers[layer];
        state.weakest = None;
        // Until enough has been seen, the long average is the plain mean.
        state.tokens = (state.tokens + tokens).min(1.0 / LONG_RATE);
        let long_rate = tokens / state.tokens;

        let range = layer * self.experts..(layer + 1) * self.experts;
        let short = &mut self.short[range.clone()];
        let long = &mut self.long[range.clone()];
        let usage = &mut self.usage.counts_mut()[range];
        decay(short, 1.0 - SHORT_RATE);
        decay(long, 1.0 - long_rate);
        decay(usage, USAGE_DECAY);
        for (wanted, rows) in wanted.iter().zip(rows()) {
            let share = rows as f32 / total;
            short[wanted.expert] += SHORT_RATE * share;
            long[wanted.expert] += long_rate * share;
            usage[wanted.expert] += 1.0;
        }
    }

    /// The score, weighed by how soon its layer comes.
    pub(crate) fn worth(&self, key: Key) -> f32 {
        let count = self.layers.len();
        let visits_since = (self.latest + count - key / self.experts) % count;
        self.score(key) * (1.0 + DUE_BONUS * visits_since as f32 / count as f32)
    }

    pub(crate) fn score(&self, key: Key) -> f32 {
        self.long[key] + SHORT_WEIGHT * self.short[key]
    }

    #[cfg(test)]
    pub(crate) fn is_evictable(&self, key: Key) -> bool {
        self.places[key].is_some()
    }

    pub(crate) fn set_evictable(&mut self, key: Key, evictable: bool) {
        let layer = &mut self.layers[key / self.experts];
        match (self.places[key], evictable) {
            (None, true) => {
                self.places[key] = Some(layer.evictable.len() as u32);
                layer.evictable.push(key);
            }
            (Some(place), false) => {
                layer.evictable.swap_remove(place as usize);
                self.places[key] = None;
                if let Some(&moved) = layer.evictable.get(place as usize) {
                    self.places[moved] = Some(place);
                }
            }
            _ => return,
        }
        layer.weakest = None;
    }

    /// The evictable expert of least [worth](Self::worth), and that worth.
    pub(crate) fn weakest(&mut self) -> Option<(f32, Key)> {
        let lower = |a: (f32, Key), b: (f32, Key)| if b.0 < a.0 { b } else { a };
        for index in 0..self.layers.len() {
            let layer = &self.layers[index];
            if layer.weakest.is_none() {
                let scores = layer.evictable.iter().map(|&key| (self.score(key), key));
                self.layers[index].weakest = scores.reduce(lower).map(|(_, key)| key);
            }
        }
        let keys = self.layers.iter().filter_map(|layer| layer.weakest);
        keys.map(|key| (self.worth(key), key)).reduce(lower)
    }
}

fn decay(values: &mut [f32], factor: f32) {
    for value in values {
        *value = if *value < NEGLIGIBLE { 0.0 } else { *value * factor };
    }
}
