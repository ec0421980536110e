//! The experts that each position uses in each layer.

use std::ops::Range;
use std::path::Path;

use deltafin_cache::ExpertUse;
use serde::Deserialize;

use super::generate;
use crate::random::Random;
use crate::trace::Trace;
use crate::{Error, ExpertSpec, Result};

/// Enough for 11,000 positions of K3.
const MOST_PICKS: usize = 1 << 24;
const LARGEST_TOP_K: usize = 64;

/// A prompt and the tokens that follow it, as the router sees them.
#[derive(Clone, Debug)]
pub struct Routes {
    pub(super) spec: ExpertSpec,
    pub(super) top_k: usize,
    pub(super) prompt: usize,
    pub(super) positions: usize,
    /// For each layer, `top_k` ids for each position.
    pub(super) layers: Vec<Vec<u32>>,
}

#[derive(Deserialize)]
struct Record {
    step: u64,
    layer: usize,
    ids: Vec<u32>,
}

impl Routes {
    /// Routes that repeat and spread as K3's are reported to. They are the same on every call.
    ///
    /// The cache needs a hundred or so generated tokens to reach its steady hit rate.
    pub fn generate(
        spec: &ExpertSpec,
        top_k: usize,
        prompt: usize,
        generated: usize,
    ) -> Result<Self> {
        let positions = prompt.saturating_add(generated);
        if !(1..=most_positions(spec, top_k)?).contains(&positions) {
            return Err(Error::Invalid(format!(
                "a projection needs 1 to {MOST_PICKS} picks in all"
            )));
        }
        let mut random = Random(0);
        let layer = |_| generate::picks(spec.experts(), top_k, positions, &mut random);
        let layers = spec.layers().map(layer).collect();
        Ok(Self { spec: spec.clone(), top_k, prompt, positions, layers })
    }

    /// Routes of `generated` tokens, of whose picks every token repeats this `share`, while the others
    /// come round as rarely as they can. A cache that is just large enough for the repeated ones has
    /// that hit rate. Its size in bytes is returned too.
    pub fn repeating(
        spec: &ExpertSpec,
        top_k: usize,
        share: f64,
        generated: usize,
    ) -> Result<(Self, u64)> {
        let mut routes = Self::generate(spec, top_k, 0, generated)?;
        let repeated_before =
            |layer: usize| (share.clamp(0.0, 1.0) * (layer * top_k) as f64) as usize;
        for (layer, picks) in routes.layers.iter_mut().enumerate() {
            let repeated = (repeated_before(layer + 1) - repeated_before(layer)).min(top_k) as u32;
            let mut others = (repeated..spec.experts() as u32).cycle();
            picks.clear();
            for _ in 0..generated {
                picks.extend((0..repeated).chain(&mut others).take(top_k));
            }
        }
        let slot = spec.expert_bytes().next_multiple_of(deltafin_io::BLOCK);
        let cache_bytes = (repeated_before(routes.layers.len()) * slot) as u64;
        Ok((routes, cache_bytes))
    }

    /// Reads the file that `--router-trace` writes, up to 16 million picks. Its first pass is taken
    /// for the prompt, and every later position for a generated token.
    pub fn from_trace(path: impl AsRef<Path>, spec: &ExpertSpec, top_k: usize) -> Result<Self> {
        let most = most_positions(spec, top_k)? * top_k;
        let mut trace = Trace::open(path.as_ref())?;
        let mut layers = vec![Vec::new(); spec.layers().len()];
        let (mut first_step, mut in_prompt, mut prompt) = (None, true, 0);
        while let Some(record) = trace.read::<Record>()? {
            let known = |id: &u32| (*id as usize) < spec.experts();
            let sound = record.ids.len().is_multiple_of(top_k) && record.ids.iter().all(known);
            let index = record.layer.checked_sub(spec.layers().start).filter(|_| sound);
            let Some(picks) = index.and_then(|index| layers.get_mut(index)) else {
                return Err(trace.misfit());
            };
            picks.extend(record.ids.iter().take(most - picks.len()));
            in_prompt &= *first_step.get_or_insert(record.step) == record.step;
            if in_prompt {
                prompt = prompt.max(picks.len() / top_k);
            }
            if layers.iter().all(|picks| picks.len() == most) {
                break;
            }
        }
        match layers.iter().map(|picks| picks.len() / top_k).min() {
            Some(positions @ 1..) => Ok(Self {
                spec: spec.clone(),
                top_k,
                prompt: prompt.min(positions),
                positions,
                layers,
            }),
            _ => Err(trace.refuse("has no position that passed every layer")),
        }
    }

    /// Cuts the generated tokens into this many answers, and takes a token of each in turn, as a
    /// batch does. The answers then have only the experts' popularity in common.
    #[must_use]
    pub fn interleaved(mut self, streams: usize) -> Self {
        let (prompt, streams) = (self.prompt, streams.max(1));
        let each = (self.positions - prompt) / streams;
        let turns = (0..each * streams).map(|at| prompt + at % streams * each + at / streams);
        let order: Vec<_> = (0..prompt).chain(turns).collect();
        for layer in 0..self.layers.len() {
            let picks = order.iter().flat_map(|&at| self.picks(layer, at..at + 1));
            self.layers[layer] = picks.copied().collect();
        }
        Self { positions: order.len(), ..self }
    }

    /// The picks of some positions, in the layer with this index.
    pub(super) fn picks(&self, layer: usize, positions: Range<usize>) -> &[u32] {
        &self.layers[layer][positions.start * self.top_k..positions.end * self.top_k]
    }

    pub(super) fn wanted(&self, layer: usize, positions: Range<usize>) -> Vec<ExpertUse> {
        tally(self.picks(layer, positions).to_vec())
    }

    /// A prediction for one position in order of confidence, or for several with the most used first.
    pub(super) fn prefetch(
        &self,
        layer: usize,
        positions: Range<usize>,
        random: &mut Random,
    ) -> Vec<usize> {
        let mut picks = Vec::new();
        for right in self.picks(layer, positions.clone()).chunks(self.top_k) {
            let number = self.spec.layers().start + layer;
            picks.extend(generate::predict(number, right, &self.layers[layer], random));
        }
        if positions.len() == 1 {
            return picks.into_iter().map(|pick| pick as usize).collect();
        }
        let mut wanted = tally(picks);
        wanted.sort_by_key(|wanted| std::cmp::Reverse(wanted.rows));
        wanted.into_iter().map(|wanted| wanted.expert).collect()
    }
}

fn tally(mut picks: Vec<u32>) -> Vec<ExpertUse> {
    picks.sort_unstable();
    let wanted = |same: &[u32]| ExpertUse { expert: same[0] as usize, rows: same.len() };
    picks.chunk_by(|a, b| a == b).map(wanted).collect()
}

fn most_positions(spec: &ExpertSpec, top_k: usize) -> Result<usize> {
    spec.check()?;
    let largest = spec.experts().min(LARGEST_TOP_K);
    if !(1..=largest).contains(&top_k) {
        return Err(Error::Invalid(format!("a projection needs 1 to {largest} experts a token")));
    }
    Ok(MOST_PICKS / (spec.layers().len() * top_k))
}
