//! How many of a draft's guesses to check.

use crate::{MAX_DRAFT, PassCosts};

/// A draft must promise this much more than a plain step, since the estimates that look best tend
/// to be the ones that are too good.
const MARGIN: f64 = 1.05;
/// What it must promise if its chances are unproven and its failure could not be afforded.
const BOLD_MARGIN: f64 = 1.3;
/// Rejected rows cost their pass, and about as much again by what they push out of the cache.
const FAILURE_FACTOR: f64 = 2.0;
/// With this much credit, a guess is checked just to learn what a row costs.
const CURIOSITY_CREDIT: f64 = 2.0;
/// The chance that is hoped of guesses that have yet to be made.
const HOPE: f64 = 0.85;

/// How the width of each round is chosen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Width {
    /// For the most tokens a second. That may be no draft at all.
    #[default]
    Auto,
    /// The same, but even where it loses time there is one guess, and all that are likelier than not.
    Eager,
    /// This many guesses, if there are as many.
    Fixed(usize),
}

/// The terms of one round. Time is counted in plain passes, and speed in multiples of theirs.
pub(crate) struct Market {
    width: Width,
    /// The time of the pass, for each width.
    times: Vec<f64>,
    /// The tokens that it gives without any draft.
    sure: f64,
    /// The time that may be lost.
    credit: f64,
    is_in_doubt: bool,
}

/// The best use of one draft.
#[derive(Clone, Copy)]
pub(crate) struct Offer {
    pub(crate) width: usize,
    pub(crate) time: f64,
    pub(crate) speed: f64,
    /// The time that it saves over plain passes.
    pub(crate) saving: f64,
}

impl Offer {
    pub(crate) const PLAIN: Self = Self { width: 0, time: 1.0, speed: 1.0, saving: 0.0 };
}

impl Market {
    /// For a pass that has `rows` without the draft, each of which gives a token.
    pub(crate) fn new(width: Width, costs: &PassCosts, rows: usize, limit: usize) -> Self {
        let plain = costs.relative(rows);
        let times = (0..=limit.min(MAX_DRAFT)).map(|extra| costs.relative(rows + extra) / plain);
        Self {
            width,
            times: times.collect(),
            sure: rows as f64,
            credit: 0.0,
            is_in_doubt: costs.is_in_doubt(),
        }
    }

    pub(crate) fn credit(self, credit: f64) -> Self {
        Self { credit, ..self }
    }

    fn is_worthwhile(&self, offer: &Offer, proven: usize) -> bool {
        let is_covered = FAILURE_FACTOR * (offer.time - 1.0) <= self.credit;
        let margin = if is_covered || offer.width <= proven { MARGIN } else { BOLD_MARGIN };
        let teaches = self.is_in_doubt && offer.width == 1 && self.credit >= CURIOSITY_CREDIT;
        self.width != Width::Auto || teaches || offer.speed >= 1.0 + (margin - 1.0) / self.sure
    }

    /// An offer for each width from 1 on, where each guess has its chance if those before it hold,
    /// and `delay` says how long a width takes to draft.
    fn offers(
        &self,
        chances: impl Iterator<Item = f64>,
        delay: impl Fn(usize) -> f64,
    ) -> impl Iterator<Item = (Offer, f64)> {
        let (mut survival, mut tokens) = (1.0, 1.0);
        chances.zip(&self.times[1..]).zip(1..).map(move |((chance, time), width)| {
            survival *= chance;
            tokens += survival / self.sure;
            let time = time + delay(width);
            (Offer { width, time, speed: tokens / time, saving: tokens - time }, survival)
        })
    }

    /// The first `proven` of `chances` have been measured.
    pub(crate) fn best(&self, chances: &[f64], proven: usize) -> Offer {
        let offers: Vec<_> = self.offers(chances.iter().copied(), |_| 0.0).collect();
        let least = match self.width {
            Width::Auto => 1,
            Width::Eager => offers.iter().take_while(|(_, survival)| *survival >= 0.5).count(),
            Width::Fixed(width) => {
                return offers.iter().take(width).next_back().map_or(Offer::PLAIN, |last| last.0);
            }
        };
        let offers = offers.into_iter().map(|(offer, _)| offer).skip(least.saturating_sub(1));
        let worthwhile = offers.filter(|offer| self.is_worthwhile(offer, proven));
        worthwhile.max_by(|a, b| a.speed.total_cmp(&b.speed)).unwrap_or(Offer::PLAIN)
    }

    /// Whether a longer draft, at a `price` for each further guess, might beat every width that
    /// leaves out the last of `chances`.
    pub(crate) fn wants_more(&self, chances: &[f64], price: f64) -> bool {
        let usable = chances.len().saturating_sub(1);
        let floor = match self.width {
            Width::Auto => 1.0,
            Width::Eager if usable == 0 || chances.iter().product::<f64>() >= 0.5 => return true,
            Width::Eager => 0.0,
            Width::Fixed(width) => return usable < width,
        };
        let hoped = chances.iter().copied().chain(std::iter::repeat(HOPE));
        let offers = self.offers(hoped, |width| width.saturating_sub(usable) as f64 * price);
        let (mut now, mut later) = (floor, 0.0);
        for (offer, _) in offers {
            let best: &mut f64 = if offer.width <= usable { &mut now } else { &mut later };
            *best = best.max(offer.speed);
        }
        later > now
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Passes whose time is all expert reads, with K3's real routes.
    fn k3(width: Width) -> Market {
        let mut costs = PassCosts::default();
        let experts = [(1, 16), (2, 26), (4, 44), (8, 75), (32, 190), (64, 241)];
        for (rows, experts) in experts.into_iter().cycle().take(120) {
            costs.record(rows, Duration::from_millis(60 * experts));
        }
        Market::new(width, &costs, 1, 63).credit(100.0)
    }

    #[test]
    fn a_drafter_that_is_right_half_the_time_is_not_used_and_a_sure_one_goes_wide() {
        let auto = k3(Width::Auto);
        assert_eq!(auto.best(&[0.5; 63], 0).width, 0);
        assert!((2..=8).contains(&auto.best(&[0.9; 63], 0).width));
        assert_eq!(auto.best(&[0.995; 63], 0).width, 63);
        assert_eq!(auto.best(&[0.99, 0.99, 0.99, 0.1, 0.99], 0).width, 3);
    }

    #[test]
    fn without_credit_only_a_strong_or_proven_draft_is_risked() {
        assert!(k3(Width::Auto).best(&[0.85; 9], 0).width > 0);
        assert_eq!(k3(Width::Auto).credit(0.0).best(&[0.85; 9], 0).width, 0);
        assert_eq!(k3(Width::Auto).credit(-5.0).best(&[0.85; 9], 1).width, 1);
        assert_eq!(k3(Width::Auto).credit(0.0).best(&[0.99; 9], 0).width, 9);
    }

    #[test]
    fn a_forced_width_is_used_where_it_loses() {
        assert_eq!(k3(Width::Eager).best(&[0.1; 9], 0).width, 1);
        assert_eq!(k3(Width::Fixed(5)).best(&[0.1; 9], 0).width, 5);
        assert_eq!(k3(Width::Fixed(5)).best(&[0.1; 2], 0).width, 2);
        assert_eq!(k3(Width::Fixed(0)).best(&[0.9; 2], 0).width, 0);
    }

    #[test]
    fn drafting_goes_on_only_while_it_is_sure_and_cheap() {
        let auto = k3(Width::Auto);
        assert!(auto.wants_more(&[0.98, 0.98], 0.02));
        assert!(!auto.wants_more(&[0.98, 0.2], 0.02));
        assert!(!auto.wants_more(&[0.98, 0.98], 1.0));
    }
}
