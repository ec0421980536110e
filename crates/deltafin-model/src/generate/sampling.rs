//! Choosing a token from logits.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use crate::{Error, Result};

/// How often each token occurs in the answer so far.
pub(crate) type Counts = BTreeMap<u32, u32>;

const MAX_PENALTY: f32 = 2.0;
const MAX_BIAS: f32 = 100.0;
const REPETITION_PENALTIES: RangeInclusive<f32> = 0.1..=10.0;

/// How to generate. The default is greedy, until the model stops or the context is full.
#[derive(Clone, Debug)]
pub struct Settings {
    pub(crate) max_new: usize,
    pub(crate) thinking_budget: Option<usize>,
    pub(crate) trace_routes: bool,
    pub(crate) stop: Arc<[String]>,
    temperature: f32,
    top_p: f32,
    top_k: usize,
    min_p: f32,
    seed: u64,
    presence_penalty: f32,
    frequency_penalty: f32,
    repetition_penalty: f32,
    repetition_window: usize,
    logit_bias: Arc<[(u32, f32)]>,
    /// The tokens that the answer begins with, whatever the logits say. Only tests can set them.
    pub(crate) script: Vec<u32>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            max_new: usize::MAX,
            thinking_budget: None,
            trace_routes: false,
            stop: Arc::default(),
            temperature: 0.0,
            top_p: 1.0,
            top_k: 0,
            min_p: 0.0,
            seed: 0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repetition_penalty: 1.0,
            repetition_window: usize::MAX,
            logit_bias: Arc::default(),
            script: Vec::new(),
        }
    }
}

impl Settings {
    /// Stops after this many tokens, thinking included.
    pub fn max_new(self, max_new: usize) -> Self {
        Self { max_new, ..self }
    }

    /// Ends the answer just before the first of these strings in its content. There may be up to 64,
    /// of 1 to 1,024 bytes each.
    pub fn stop(self, strings: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { stop: strings.into_iter().map(Into::into).collect(), ..self }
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

    /// Samples from the tokens that are at least `min_p` times as likely as the likeliest, at the
    /// temperature and before `top_k` and `top_p` apply.
    pub fn min_p(self, min_p: f32) -> Self {
        Self { min_p, ..self }
    }

    /// Picks one of the possible sampled texts. The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Lowers the logit of each token that the answer already has by this much, from -2 to 2.
    pub fn presence_penalty(self, presence_penalty: f32) -> Self {
        Self { presence_penalty, ..self }
    }

    /// The same, once for each time that the answer has the token.
    pub fn frequency_penalty(self, frequency_penalty: f32) -> Self {
        Self { frequency_penalty, ..self }
    }

    /// Divides the logit of each token that the prompt or the answer has by this number, or multiplies
    /// it if it is negative. The default of 1 changes nothing.
    pub fn repetition_penalty(self, repetition_penalty: f32) -> Self {
        Self { repetition_penalty, ..self }
    }

    /// Applies that penalty to the latest so many tokens only.
    pub fn repetition_window(self, tokens: usize) -> Self {
        Self { repetition_window: tokens, ..self }
    }

    /// Adds a number from -100 to 100 to the logit of each of these tokens.
    pub fn logit_bias(self, biases: Vec<(u32, f32)>) -> Self {
        Self { logit_bias: biases.into(), ..self }
    }

    /// The settings for one of several answers to a prompt, each of which has the next seed.
    #[doc(hidden)]
    pub fn for_choice(&self, choice: usize) -> Self {
        self.clone().seed(self.seed.wrapping_add(choice as u64))
    }

    /// Closes the model's thinking after this many tokens, so that it answers.
    pub fn thinking_budget(self, tokens: usize) -> Self {
        Self { thinking_budget: Some(tokens), ..self }
    }

    /// Keeps each layer's routes for [`Generation::take_routes`](crate::Generation::take_routes).
    pub fn trace_routes(self, trace_routes: bool) -> Self {
        Self { trace_routes, ..self }
    }

    /// Makes the answer begin with these tokens. Each is still computed.
    #[cfg(feature = "scripting")]
    #[doc(hidden)]
    pub fn script(self, script: Vec<u32>) -> Self {
        Self { script, ..self }
    }

    pub(crate) fn check(&self, vocab: usize) -> Result<()> {
        let Self { temperature, top_p, min_p, repetition_penalty, .. } = self;
        if !(0.0..f32::INFINITY).contains(temperature) {
            return Err(Error::Invalid(format!("the temperature is {temperature}; use 0 or more")));
        }
        for (name, value) in [("top-p", top_p), ("min-p", min_p)] {
            if !(0.0..=1.0).contains(value) {
                return Err(Error::Invalid(format!("{name} is {value}; use a number from 0 to 1")));
            }
        }
        if !REPETITION_PENALTIES.contains(repetition_penalty) {
            return Err(Error::Invalid(format!(
                "the repetition penalty is {repetition_penalty}; use a number from 0.1 to 10"
            )));
        }
        let penalties = [self.presence_penalty, self.frequency_penalty];
        let numbers = penalties.map(|penalty| ("a penalty", penalty, MAX_PENALTY)).into_iter();
        let biases = self.logit_bias.iter().map(|&(_, bias)| ("a logit bias", bias, MAX_BIAS));
        for (name, value, most) in numbers.chain(biases) {
            if !(-most..=most).contains(&value) {
                return Err(Error::Invalid(format!(
                    "{name} is {value}; use a number from -{most} to {most}"
                )));
            }
        }
        let unknown = self.logit_bias.iter().find(|(id, _)| *id as usize >= vocab);
        unknown.map_or(Ok(()), |&(id, _)| Err(Error::UnknownId { id, vocab }))
    }

    /// The logits after `tokens`, with the biases and the penalties.
    pub(crate) fn adjusted(&self, raw: &[f32], tokens: &[u32], counts: &Counts) -> Vec<f32> {
        let (mut logits, penalty) = (raw.to_vec(), self.repetition_penalty);
        if penalty != 1.0 {
            for &id in tokens.iter().rev().take(self.repetition_window) {
                let logit = raw[id as usize];
                logits[id as usize] = if logit > 0.0 { logit / penalty } else { logit * penalty };
            }
        }
        self.logit_bias.iter().for_each(|&(id, bias)| logits[id as usize] += bias);
        for (&id, &count) in counts {
            logits[id as usize] -= self.presence_penalty + count as f32 * self.frequency_penalty;
        }
        logits
    }

    /// The token at `position`. It depends on nothing but the settings, the `logits` and the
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
        let least = libm::log(f64::from(self.min_p));
        let is_likely = |exponent: f64| exponent > -40.0 && exponent >= least;
        let mut ranked: Vec<_> =
            candidates.filter(|&(logit, _)| is_likely(exponent(logit))).collect();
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

/// A number in `[0, 1)`: output `position` of the SplitMix64 residual that the mixed seed starts.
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
        assert_shares(warm().min_p(0.4), [0.0, 4.0, 2.0, 3.0].map(|n| n / 9.0));
        assert_shares(warm().min_p(0.4).temperature(0.5), [0.0, 16.0, 0.0, 9.0].map(|n| n / 25.0));
        assert_shares(warm().min_p(1.0), [0.0, 1.0, 0.0, 0.0]);
        assert_shares(warm().top_p(0.0), [0.0, 1.0, 0.0, 0.0]);
        assert_shares(warm().temperature(f32::MIN_POSITIVE), [0.0, 1.0, 0.0, 0.0]);
    }

    #[test]
    fn penalties_and_biases_are_openais() {
        let settings = Settings::default().presence_penalty(0.5).frequency_penalty(0.25);
        let settings = settings.logit_bias(vec![(0, 3.0), (2, -100.0)]);
        let adjusted = settings.adjusted(&[1.0; 4], &[], &[(0, 1), (1, 3)].into());
        assert_eq!(adjusted, [3.25, -0.25, -99.0, 1.0]);
        assert!(settings.check(3).is_ok() && settings.check(2).is_err());
        assert!(Settings::default().presence_penalty(f32::NAN).check(3).is_err());
    }

    #[test]
    fn a_repeated_token_is_penalised_once_and_only_within_the_window() {
        let settings = Settings::default().repetition_penalty(2.0);
        let adjusted = |settings: &Settings| {
            settings.adjusted(&[4.0, -4.0, 4.0, 4.0], &[2, 0, 1, 0], &Counts::default())
        };
        assert_eq!(adjusted(&settings), [2.0, -8.0, 2.0, 4.0]);
        assert_eq!(adjusted(&settings.clone().repetition_window(3)), [2.0, -8.0, 4.0, 4.0]);
        assert!(settings.repetition_penalty(0.0).check(4).is_err());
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
