//! How often a drafter is right, by how sure it was.
//!
//! A draft is scored against the tokens that follow it whether or not a pass checked it, so a
//! drafter that is out of favour goes on being measured without a single extra row.

use std::collections::VecDeque;

use crate::DraftToken;

/// Confidences are told apart by their odds, which double from one class to the next.
const CLASSES: usize = 10;
const EVEN_ODDS_CLASS: f64 = 3.0;
/// What the drafter's own word counts for at first, in observations.
const PRIOR_WEIGHT: f64 = 4.0;
/// It counts for half as much after this many.
const PRIOR_PATIENCE: f64 = 16.0;
/// What is left of a class's observations after a right draft token. Telling 97% from 99% takes many.
const KEPT_AFTER_HIT: f64 = 0.992;
const KEPT_AFTER_MISS: f64 = 0.93;
/// The same for the other classes, so that what has not been seen for long is given a new chance.
const KEPT_ELSEWHERE: f64 = 0.996;
/// A class with this many observations no longer rests on the drafter's word.
const PROVEN_TRIES: f64 = 8.0;
const SUREST: f64 = 0.998;

#[derive(Clone, Copy, Default)]
struct Tally {
    tries: f64,
    right: f64,
    /// What `right` would be if the drafter's confidences were true.
    promised: f64,
}

#[derive(Clone, Default)]
pub(crate) struct Acceptance {
    classes: [Tally; CLASSES],
    /// The latest draft's tokens that have yet to meet their tokens.
    open: VecDeque<DraftToken>,
    /// The position of the first of them.
    position: usize,
}

impl Acceptance {
    /// The chance that a draft token of this confidence is right if those before it are.
    pub(crate) fn chance(&self, confidence: f32) -> f64 {
        // A class that has seen little goes by how far the drafter is off in general.
        let (right, promised) = self.classes.iter().fold((0.0, 0.0), |(right, promised), class| {
            (right + class.right, promised + class.promised)
        });
        let honesty = (right + PRIOR_WEIGHT / 2.0) / (promised + PRIOR_WEIGHT / 2.0);
        let claimed = sane(confidence);
        let prior = if honesty > 1.0 { 1.0 - (1.0 - claimed) / honesty } else { claimed * honesty };
        let class = self.classes[class(claimed)];
        let weight = PRIOR_WEIGHT * PRIOR_PATIENCE / (PRIOR_PATIENCE + class.tries);
        ((class.right + weight * prior) / (class.tries + weight)).min(SUREST)
    }

    pub(crate) fn chances(&self, drafted: &[DraftToken]) -> Vec<f64> {
        drafted.iter().map(|proposal| self.chance(proposal.confidence)).collect()
    }

    /// How many of `drafted`, from the first on, have chances that were measured.
    pub(crate) fn proven(&self, drafted: &[DraftToken]) -> usize {
        let tries = |proposal: &DraftToken| self.classes[class(sane(proposal.confidence))].tries;
        drafted.iter().take_while(|proposal| tries(proposal) >= PROVEN_TRIES).count()
    }

    /// Remembers a draft for the tokens from `position` on, in place of the last one.
    pub(crate) fn expect(&mut self, position: usize, drafted: &[DraftToken]) {
        (self.position, self.open) = (position, drafted.iter().copied().collect());
    }

    /// Scores the open draft tokens that `tokens` has reached, up to the first wrong one.
    pub(crate) fn score(&mut self, tokens: &[u32]) {
        while let Some(&token) = tokens.get(self.position)
            && let Some(proposal) = self.open.pop_front()
        {
            let claimed = sane(proposal.confidence);
            let kept = if proposal.id == token { KEPT_AFTER_HIT } else { KEPT_AFTER_MISS };
            for (index, tally) in self.classes.iter_mut().enumerate() {
                let kept = if index == class(claimed) { kept } else { KEPT_ELSEWHERE };
                for count in [&mut tally.tries, &mut tally.right, &mut tally.promised] {
                    *count *= kept;
                }
            }
            let tally = &mut self.classes[class(claimed)];
            tally.tries += 1.0;
            tally.promised += claimed;
            if proposal.id == token {
                tally.right += 1.0;
            } else {
                self.open.clear();
            }
            self.position += 1;
        }
    }
}

fn sane(confidence: f32) -> f64 {
    if confidence.is_nan() { 0.01 } else { f64::from(confidence).clamp(0.01, SUREST) }
}

fn class(chance: f64) -> usize {
    (((chance / (1.0 - chance)).log2() + EVEN_ODDS_CLASS).round() as usize).min(CLASSES - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Scores `count` single draft tokens, of which `right` says whether each is right.
    fn observe(record: &mut Acceptance, confidence: f32, count: u32, right: fn(u32) -> bool) {
        for index in 0..count {
            record.expect(0, &[DraftToken { id: 1, confidence }]);
            record.score(&[right(index).into()]);
        }
    }

    #[test]
    fn a_boast_is_found_out_and_forgiven_once_it_comes_true() {
        let mut record = Acceptance::default();
        assert!((record.chance(0.9) - 0.9).abs() < 1e-6);
        observe(&mut record, 0.9, 60, |index| index % 4 == 0);
        assert!((0.15..0.35).contains(&record.chance(0.9)));
        assert!(record.chance(0.6) < 0.3, "a class that has not been seen is marked down too");
        observe(&mut record, 0.9, 100, |_| true);
        assert!(record.chance(0.9) > 0.9);
    }

    #[test]
    fn draft_tokens_after_a_wrong_one_are_not_scored() {
        let mut record = Acceptance::default();
        record.expect(1, &[1, 2, 3, 4].map(|id| DraftToken { id, confidence: 0.5 }));
        record.score(&[7, 1]);
        record.score(&[7, 1, 9, 3, 4]);
        let Tally { tries, right, .. } = record.classes[class(0.5)];
        assert_eq!((tries, right), (1.0 + KEPT_AFTER_MISS, KEPT_AFTER_MISS));
    }
}
