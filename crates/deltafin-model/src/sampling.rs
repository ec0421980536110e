//! Choosing a token from logits.

use crate::{Error, Result};

/// How to generate. The default is greedy, until the model stops or the context is full.
#[derive(Clone, Debug)]
pub struct Settings {
    pub(crate) max_new: usize,
    pub(crate) thinking_budget: Option<usize>,
    pub(crate) trace_routes: bool,
    temperature: f32,
    top_p: f32,
    top_k: usize,
    seed: u64,
}

impl Default for Settings {
    fn default() -> Self {
        let (thinking_budget, trace_routes) = (None, false);
        Self {
            max_new: usize::MAX,
            thinking_budget,
            trace_routes,
            temperature: 0.0,
            top_p: 1.0,
            top_k: 0,
            seed: 0,
        }
    }
}

impl Settings {
    /// Stops after this many tokens, thinking included.
    pub fn max_new(self, max_new: usize) -> Self {
        Self { max_new, ..self }
    }

    /// Samples from `softmax(logits / temperature)`. Zero is greedy.
    pub fn temperature(self, temperature: f32) -> Self {
        Self { temperature, ..self }
    }

    /// Samples from the fewest likeliest tokens whose probabilities add up to `top_p`.
    pub fn top_p(self, top_p: f32) -> Self {
        Self { top_p, ..self }
    }

    /// Samples from the `top_k` likeliest tokens, before `top_p` applies. Zero means all.
    pub fn top_k(self, top_k: usize) -> Self {
        Self { top_k, ..self }
    }

    /// Picks one of the possible sampled texts. The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Closes the model's thinking after this many tokens, so that it answers.
    pub fn thinking_budget(self, tokens: usize) -> Self {
        Self { thinking_budget: Some(tokens), ..self }
    }

    /// Keeps each layer's routes for [`Generation::take_routes`](crate::Generation::take_routes).
    pub fn trace_routes(self, trace_routes: bool) -> Self {
        Self { trace_routes, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Self { temperature, top_p, .. } = self;
        if !(0.0..f32::INFINITY).contains(temperature) {
            return Err(Error::Invalid(format!("the temperature is {temperature}; use 0 or more")));
        }
        if !(0.0..=1.0).contains(top_p) {
            return Err(Error::Invalid(format!("top-p is {top_p}; use a number from 0 to 1")));
        }
        Ok(())
    }

    /// The token at `position`. It depends on nothing but the settings, the finite `logits` and the
    /// position, so no other choice, made or skipped, can change it. The lower id wins a tie.
    pub(crate) fn choose(&self, logits: &[f32], position: usize) -> u32 {
        let candidates = logits.iter().map(|logit| logit + 0.0).zip(0..);
        let better = |a: &(f32, u32), b: &(f32, u32)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
        let (top, best) = candidates.clone().min_by(better).unwrap_or_default();
        if self.temperature == 0.0 {
            return best;
        }
        // What is e⁻⁴⁰ times less likely than the best is below the resolution of the draw.
        let exponent =
            |logit: f32| (f64::from(logit) - f64::from(top)) / f64::from(self.temperature);
        let mut ranked: Vec<_> = candidates.filter(|&(logit, _)| exponent(logit) > -40.0).collect();
        if (1..ranked.len()).contains(&self.top_k) {
            ranked.select_nth_unstable_by(self.top_k, better);
            ranked.truncate(self.top_k);
        }
        ranked.sort_unstable_by(better);

        let mut total = 0.0;
        let add = |&(logit, _): &(f32, u32)| {
            total += libm::exp(exponent(logit));
            total
        };
        let sums: Vec<f64> = ranked.iter().map(add).collect();
        let last = sums.partition_point(|&sum| sum < total * f64::from(self.top_p));
        let target = uniform(self.seed, position) * sums[last];
        ranked[sums[..last].partition_point(|&sum| sum <= target)].1
    }
}

/// A number in `[0, 1)`: output `position` of the SplitMix64 stream that the mixed seed starts.
fn uniform(seed: u64, position: usize) -> f64 {
    let mix = |mut z: u64| {
        z = (z ^ z >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ z >> 31
    };
    let counter = (position as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mix(mix(seed).wrapping_add(counter)) >> 11) as f64 / (1u64 << 53) as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How often each of four tokens with probabilities 0.1, 0.4, 0.2 and 0.3 is drawn.
    #[track_caller]
    fn assert_shares(settings: Settings, expected: [f64; 4]) {
        let (logits, mut counts) = ([0.1f32, 0.4, 0.2, 0.3].map(f32::ln), [0; 4]);
        (0..20_000).for_each(|position| counts[settings.choose(&logits, position) as usize] += 1);
        for (count, share) in counts.into_iter().zip(expected) {
            let close = (f64::from(count) / 20_000.0 - share).abs() < 0.012;
            assert!(close && (share > 0.0 || count == 0), "{counts:?}");
        }
    }

    #[test]
    fn draws_follow_the_distribution_that_the_settings_describe() {
        let warm = || Settings::default().temperature(1.0);
        assert_shares(warm(), [0.1, 0.4, 0.2, 0.3]);
        assert_shares(warm().temperature(0.5), [1.0, 16.0, 4.0, 9.0].map(|n| n / 30.0));
        assert_shares(warm().top_k(3), [0.0, 4.0, 2.0, 3.0].map(|n| n / 9.0));
        assert_shares(warm().top_p(0.6), [0.0, 4.0, 0.0, 3.0].map(|n| n / 7.0));
        assert_shares(warm().top_k(2).top_p(0.5), [0.0, 1.0, 0.0, 0.0]);
        assert_shares(warm().top_p(0.0), [0.0, 1.0, 0.0, 0.0]);
        assert_shares(warm().temperature(f32::MIN_POSITIVE), [0.0, 1.0, 0.0, 0.0]);
    }

    #[test]
    fn the_lower_id_wins_a_greedy_tie() {
        assert_eq!(Settings::default().choose(&[-1.0, -0.0, 0.0], 0), 1);
    }

    #[test]
    fn seeds_give_different_texts_and_the_generator_is_splitmix64() {
        let text = |seed| {
            [0, 1, 2, 3]
                .map(|at| Settings::default().temperature(1.0).seed(seed).choose(&[0.0; 999], at))
        };
        assert_ne!(text(1), text(2));
        assert_eq!(uniform(0, 0), (0xe220_a839_7b1d_cdaf_u64 >> 11) as f64 / 2f64.powi(53));
    }
}
