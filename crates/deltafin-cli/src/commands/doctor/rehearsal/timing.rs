//! Running a model for a limited time, and scaling what it got through to a whole token or prompt.

use std::time::{Duration, Instant};

use anyhow::Result;
use deltafin_model::{Model, Settings, Stats, Step};

use super::checks::Trace;
use crate::terminal::progress::Bar;

/// The phases of `--stats`, in the order of [`Timed::phases`].
pub(super) const PHASES: [&str; 4] =
    ["spine", "experts", "waiting_for_experts", "waiting_for_spine"];

/// One generation, as far as it got.
pub(super) struct Run {
    /// The prompt, and then the tokens that it gave.
    pub(super) ids: Vec<u32>,
    pub(super) trace: Trace,
    /// The start, and the end of each layer until the first token.
    layers: Vec<Mark>,
    tokens: Vec<Mark>,
}

/// A moment of a run.
#[derive(Clone, Default)]
struct Mark {
    seconds: f64,
    /// How much of the prompt was computed, from 0 to 1.
    done: f64,
    stats: Stats,
}

/// What a time rests on.
#[derive(Debug, PartialEq)]
pub(super) enum Basis {
    /// Tokens after the first, and the seconds of the fastest and the slowest.
    Tokens { count: usize, least: f64, most: f64 },
    /// The prompt, up to the first token.
    Whole,
    /// So many layers, which were this share of the prompt's work.
    Scaled { layers: u64, share: f64 },
}

/// The time of a token or, in a run that gave at most one, of the prompt.
pub(super) struct Timed {
    pub(super) seconds: f64,
    pub(super) basis: Basis,
    /// Each phase's share of the time.
    pub(super) phases: [f64; 4],
    pub(super) hit_rate: f64,
    /// The share of the prefetched experts that were then chosen.
    pub(super) prefetches_used: f64,
    /// The different experts that a layer asked for, on average.
    pub(super) experts_per_layer: f64,
    /// The bytes a second that all drives delivered.
    pub(super) read_rate: f64,
}

impl Run {
    /// Generates up to `max_new` tokens, and stops where a further layer or token would not end within
    /// `time`. Two layers always run, since the first has no experts and cannot stand for the others.
    pub(super) fn of(
        model: &Model,
        prompt: &[u32],
        max_new: usize,
        time: Duration,
    ) -> Result<Self> {
        // A random model soon repeats itself when it is greedy, and would then find its experts cached.
        let settings = Settings::default().temperature(1.0).seed(1).max_new(max_new);
        let (mut session, began, bar) = (model.session(), Instant::now(), Bar::percent("Running"));
        let mut generation = session.generate(prompt, &settings.trace_routes(true))?;
        let (ids, layers) = (prompt.to_vec(), vec![Mark::default()]);
        let mut run = Self { ids, trace: Trace::default(), layers, tokens: Vec::new() };
        loop {
            let step = generation.step()?;
            let seconds = began.elapsed().as_secs_f64();
            generation.take_routes().into_iter().for_each(|routes| run.trace.add_routes(routes));
            bar.set(began.elapsed().as_secs(), time.as_secs());
            let (marks, done) = match step {
                // A GPU that was full has given up the pass.
                Step::Working { done: 0.0 } => {
                    run.trace.pass_restarted();
                    continue;
                }
                Step::Working { done } if run.tokens.is_empty() => (&mut run.layers, done),
                Step::Token(id) => {
                    run.trace.add_logits(run.ids.len() - 1, generation.logits());
                    run.ids.push(id);
                    (&mut run.tokens, 1.0)
                }
                Step::Done(_) => return Ok(run),
                _ if began.elapsed() > time => return Ok(run),
                _ => continue,
            };
            let took = seconds - marks.last().map_or(0.0, |last| last.seconds);
            marks.push(Mark { seconds, done, stats: generation.stats() });
            let can_scale = done > run.first_layer().done;
            if can_scale && seconds + took > time.as_secs_f64() {
                return Ok(run);
            }
        }
    }

    fn first_layer(&self) -> &Mark {
        self.layers.get(1).unwrap_or(&self.layers[0])
    }

    pub(super) fn timed(&self) -> Timed {
        match &self.tokens[..] {
            // The first token meets an empty cache, and a GPU that has yet to warm up.
            [first, .., last] => {
                let each = self.tokens.windows(2).map(|pair| pair[1].seconds - pair[0].seconds);
                let least = each.clone().fold(f64::MAX, f64::min);
                let (count, most) = (each.len(), each.fold(0.0, f64::max));
                let seconds = (last.seconds - first.seconds) / count as f64;
                Timed::between(first, last, seconds, Basis::Tokens { count, least, most })
            }
            [only] => Timed::between(self.first_layer(), only, only.seconds, Basis::Whole),
            [] => {
                let (first, last) = (self.first_layer(), &self.layers[self.layers.len() - 1]);
                let scale = (1.0 - first.done) / (last.done - first.done);
                let seconds = first.seconds + (last.seconds - first.seconds) * scale;
                let basis = Basis::Scaled { layers: last.stats.layer_passes, share: last.done };
                Timed::between(first, last, seconds, basis)
            }
        }
    }
}

impl Timed {
    fn between(from: &Mark, to: &Mark, seconds: f64, basis: Basis) -> Self {
        let gain = |of: fn(&Stats) -> f64| of(&to.stats) - of(&from.stats);
        let ratio = |part: f64, whole: f64| if whole > 0.0 { part / whole } else { 0.0 };
        let phases = [
            gain(|stats| stats.time.spine_s),
            gain(|stats| stats.time.experts_s),
            gain(|stats| stats.time.expert_wait_s),
            gain(|stats| stats.time.spine_wait_s),
        ];
        let asked = gain(|stats| (stats.cache_hits + stats.cache_misses) as f64);
        let read = gain(|stats| stats.drives.iter().map(|drive| drive.bytes as f64).sum());
        Self {
            seconds,
            basis,
            phases: phases.map(|phase| ratio(phase, phases.iter().sum())),
            hit_rate: ratio(gain(|stats| stats.cache_hits as f64), asked),
            prefetches_used: ratio(to.stats.prefetches_used as f64, to.stats.prefetches as f64),
            experts_per_layer: ratio(asked, gain(|stats| stats.layer_passes as f64)),
            read_rate: ratio(read, to.seconds - from.seconds),
        }
    }

    /// The share of the time that went to waiting for the drives.
    pub(super) fn waiting(&self) -> f64 {
        let [_, _, for_experts, for_spine] = self.phases;
        for_experts + for_spine
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_time_two_layers_run_and_the_second_stands_for_the_rest() {
        let model = Model::open(deltafin_tests::fixture("tiny-k3")).unwrap();
        let mut run = Run::of(&model, &[3, 4, 5], 4, Duration::ZERO).unwrap();
        assert!(matches!(run.timed().basis, Basis::Scaled { layers: 2, .. }));
        (run.layers[1].seconds, run.layers[2].seconds) = (5.0, 7.0);
        assert_eq!(run.timed().seconds.round(), 5.0 + 9.0 * 2.0);
    }

    #[test]
    fn the_first_token_counts_only_if_it_is_alone() {
        let model = Model::open(deltafin_tests::fixture("tiny-k3")).unwrap();
        let mut run = Run::of(&model, &[3, 4, 5], 3, Duration::from_secs(3600)).unwrap();
        run.tokens.iter_mut().zip([9.0, 10.0, 13.0]).for_each(|(mark, at)| mark.seconds = at);
        let Timed { seconds, basis, .. } = run.timed();
        assert_eq!((seconds, basis), (2.0, Basis::Tokens { count: 2, least: 1.0, most: 3.0 }));
        run.tokens.truncate(1);
        assert_eq!((run.timed().seconds, run.timed().basis), (9.0, Basis::Whole));
    }
}
