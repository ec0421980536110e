//! How many of a draft's tokens to check.

use crate::{MAX_DRAFT, PassCosts};

/// A draft must promise this much more than a plain step, since the estimates that look best tend
/// to be the ones that are too good.
const MARGIN: f64 = 1.05;
/// What it must promise if its chances are unproven and its failure could not be afforded.
const BOLD_MARGIN: f64 = 1.3;
/// Rejected rows cost their pass, and about as much again by what they push out of the cache.
const FAILURE_FACTOR: f64 = 2.0;
/// With this much credit, a draft token is checked just to learn what a row costs.
const CURIOSITY_CREDIT: f64 = 2.0;
/// The chance that is hoped of draft tokens that have yet to be made.
const HOPE: f64 = 0.85;

/// How the length of each round is chosen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DraftLength {
    /// For the most tokens a second. That may be no draft at all.
    #[default]
    Auto,
    /// The same, but even where it loses time there is one draft token, and all that are likelier than not.
    Eager,
    /// This many draft tokens, if there are as many.
    Fixed(usize),
}

/// The terms of one round. Time is counted in plain passes, and speed in multiples of theirs.
pub(crate) struct CostModel {
    length: DraftLength,
    /// The time of the pass, for each length.
    times: Vec<f64>,
    /// The tokens that it gives without any draft.
    sure: f64,
    /// The time that may be lost.
    credit: f64,
    is_in_doubt: bool,
}

/// The best use of one draft.
#[derive(Clone, Copy)]
pub(crate) struct Candidate {
    pub(crate) length: usize,
    pub(crate) time: f64,
    pub(crate) speed: f64,
    /// The time that it saves over plain passes.
    pub(crate) saving: f64,
}

impl Candidate {
    pub(crate) const PLAIN: Self = Self { length: 0, time: 1.0, speed: 1.0, saving: 0.0 };
}

impl CostModel {
    /// For a pass that has `rows` without the draft, each of which gives a token.
    pub(crate) fn new(length: DraftLength, costs: &PassCosts, rows: usize, limit: usize) -> Self {
        let plain = costs.relative(rows);
        let times = (0..=limit.min(MAX_DRAFT)).map(|extra| costs.relative(rows + extra) / plain);
        Self {
            length,
            times: times.collect(),
            sure: rows as f64,
            credit: 0.0,
            is_in_doubt: costs.is_in_doubt(),
        }
    }

    pub(crate) fn credit(self, credit: f64) -> Self {
        Self { credit, ..self }
    }

    fn is_worthwhile(&self, candidate: &Candidate, proven: usize) -> bool {
        let is_covered = FAILURE_FACTOR * (candidate.time - 1.0) <= self.credit;
        let margin = if is_covered || candidate.length <= proven { MARGIN } else { BOLD_MARGIN };
        let teaches = self.is_in_doubt && candidate.length == 1 && self.credit >= CURIOSITY_CREDIT;
        self.length != DraftLength::Auto
            || teaches
            || candidate.speed >= 1.0 + (margin - 1.0) / self.sure
    }

    /// A candidate for each length from 1 on, where each draft token has its chance if those before it hold,
    /// and `delay` says how long a length takes to draft.
    fn candidates(
        &self,
        chances: impl Iterator<Item = f64>,
        delay: impl Fn(usize) -> f64,
    ) -> impl Iterator<Item = (Candidate, f64)> {
        let (mut survival, mut tokens) = (1.0, 1.0);
        chances.zip(&self.times[1..]).zip(1..).map(move |((chance, time), length)| {
            survival *= chance;
            tokens += survival / self.sure;
            let time = time + delay(length);
            (Candidate { length, time, speed: tokens / time, saving: tokens - time }, survival)
        })
    }

    /// The first `proven` of `chances` have been measured.
    pub(crate) fn best(&self, chances: &[f64], proven: usize) -> Candidate {
        let candidates: Vec<_> = self.candidates(chances.iter().copied(), |_| 0.0).collect();
        let least = match self.length {
            DraftLength::Auto => 1,
            DraftLength::Eager => {
                candidates.iter().take_while(|(_, survival)| *survival >= 0.5).count()
            }
            DraftLength::Fixed(length) => {
                return candidates
                    .iter()
                    .take(length)
                    .next_back()
                    .map_or(Candidate::PLAIN, |last| last.0);
            }
        };
        let candidates =
            candidates.into_iter().map(|(candidate, _)| candidate).skip(least.saturating_sub(1));
        let worthwhile = candidates.filter(|candidate| self.is_worthwhile(candidate, proven));
        worthwhile.max_by(|a, b| a.speed.total_cmp(&b.speed)).unwrap_or(Candidate::PLAIN)
    }

    /// Whether a longer draft, at a `price` for each further draft token, might beat every length that
    /// leaves out the last of `chances`.
    pub(crate) fn wants_more(&self, chances: &[f64], price: f64) -> bool {
        let usable = chances.len().saturating_sub(1);
        let floor = match self.length {
            DraftLength::Auto => 1.0,
            DraftLength::Eager if usable == 0 || chances.iter().product::<f64>() >= 0.5 => {
                return true;
            }
            DraftLength::Eager => 0.0,
            DraftLength::Fixed(length) => return usable < length,
        };
        let hoped = chances.iter().copied().chain(std::iter::repeat(HOPE));
        let candidates =
            self.candidates(hoped, |length| length.saturating_sub(usable) as f64 * price);
        let (mut now, mut later) = (floor, 0.0);
        for (candidate, _) in candidates {
            let best: &mut f64 = if candidate.length <= usable { &mut now } else { &mut later };
            *best = best.max(candidate.speed);
        }
        later > now
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Passes whose time is all expert reads, with K3's real routes.
    fn k3(length: DraftLength) -> CostModel {
        let mut costs = PassCosts::default();
        let experts = [(1, 16), (2, 26), (4, 44), (8, 75), (32, 190), (64, 241)];
        for (rows, experts) in experts.into_iter().cycle().take(120) {
            costs.record(rows, Duration::from_millis(60 * experts));
        }
        CostModel::new(length, &costs, 1, 63).credit(100.0)
    }

    #[test]
    fn a_drafter_that_is_right_half_the_time_is_not_used_and_a_sure_one_goes_wide() {
        let auto = k3(DraftLength::Auto);
        assert_eq!(auto.best(&[0.5; 63], 0).length, 0);
        assert!((2..=8).contains(&auto.best(&[0.9; 63], 0).length));
        assert_eq!(auto.best(&[0.995; 63], 0).length, 63);
        assert_eq!(auto.best(&[0.99, 0.99, 0.99, 0.1, 0.99], 0).length, 3);
    }

    #[test]
    fn without_credit_only_a_strong_or_proven_draft_is_risked() {
        assert!(k3(DraftLength::Auto).best(&[0.85; 9], 0).length > 0);
        assert_eq!(k3(DraftLength::Auto).credit(0.0).best(&[0.85; 9], 0).length, 0);
        assert_eq!(k3(DraftLength::Auto).credit(-5.0).best(&[0.85; 9], 1).length, 1);
        assert_eq!(k3(DraftLength::Auto).credit(0.0).best(&[0.99; 9], 0).length, 9);
    }

    #[test]
    fn a_forced_length_is_used_where_it_loses() {
        assert_eq!(k3(DraftLength::Eager).best(&[0.1; 9], 0).length, 1);
        assert_eq!(k3(DraftLength::Fixed(5)).best(&[0.1; 9], 0).length, 5);
        assert_eq!(k3(DraftLength::Fixed(5)).best(&[0.1; 2], 0).length, 2);
        assert_eq!(k3(DraftLength::Fixed(0)).best(&[0.9; 2], 0).length, 0);
    }

    #[test]
    fn drafting_goes_on_only_while_it_is_sure_and_cheap() {
        let auto = k3(DraftLength::Auto);
        assert!(auto.wants_more(&[0.98, 0.98], 0.02));
        assert!(!auto.wants_more(&[0.98, 0.2], 0.02));
        assert!(!auto.wants_more(&[0.98, 0.98], 1.0));
    }
}
