//! The wait for a prompt of any length, in the passes that memory allows.

use super::machine::{Machine, Virtual};
use super::rig::Bus;
use super::run::{Rows, pass};
use super::{Rig, Routes};
use crate::random::Random;
use crate::{ExpertSpec, Result};

/// So many layers and positions stand for all. That many positions use nearly every expert of K3.
const SAMPLED_LAYERS: usize = 10;
const SAMPLED_POSITIONS: usize = 4096;

/// One pass over a prompt.
#[derive(Clone, Copy, Debug)]
pub struct PromptPass {
    /// Its rows.
    pub tokens: usize,
    /// The chunks in which they go through a layer. A GPU uploads the experts for each.
    pub chunks: usize,
    /// In place of [`Rig::streamed_spine`].
    pub streamed_spine: u64,
    /// In place of [`Rig::cache_bytes`].
    pub cache_bytes: u64,
}

/// Projects the seconds that these passes take one after another, each from a cold cache.
pub fn project_prompt(
    spec: &ExpertSpec,
    top_k: usize,
    rig: &Rig,
    passes: &[PromptPass],
) -> Result<f64> {
    rig.check()?;
    let mut sample = spec.clone();
    sample.layers.end = sample.layers.end.min(sample.layers.start + SAMPLED_LAYERS);
    let share = sample.layers.len() as f64 / spec.layers.len() as f64;
    let part = |bytes: u64| (bytes as f64 * share) as u64;

    let (mut seconds, mut context) = (0.0, rig.context);
    for &PromptPass { tokens, chunks, streamed_spine, cache_bytes } in passes {
        let positions = tokens.min(SAMPLED_POSITIONS);
        let routes = Routes::generate(&sample, top_k, positions, 0)?;
        let mut rig = rig
            .clone()
            .streamed_spine(part(streamed_spine))
            .cache_bytes(cache_bytes)
            .context(context);
        rig.bus = rig.bus.map(|bus| Bus { spine: part(bus.spine), ..bus });
        let rows =
            Rows { positions: 0..positions, scale: tokens as f64 / positions as f64, chunks };
        let mut machine = Virtual::new(&sample, &rig)?;
        pass(&mut machine, &routes, &rig, &rows, Some(&mut Random(1)))?;
        seconds += machine.reading().seconds / share;
        context += tokens;
    }
    Ok(seconds)
}
