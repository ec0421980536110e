//! Copying from a prediction, or from earlier in the prompt and the answer.

use deltafin_model::Result;

use crate::{DraftRequest, DraftToken, Drafter};

/// A longer match than this is no better a sign.
const LONGEST_MATCH: usize = 96;
/// A match of this length starts a trail.
const TRAIL_MATCH: usize = 3;
/// How far beyond the end of a broken trail a match counts as picking it up.
const PICK_UP_RANGE: usize = 32;
/// The most that picking up a trail adds to a match.
const PICK_UP_CREDIT: usize = 8;
/// Tokens after which a broken trail through the context is forgotten.
const PICK_UP_PATIENCE: usize = 16;
/// The start of a prediction is trusted like a match of this length.
const PREDICTION_CREDIT: usize = 16;

/// Drafts what followed the same tokens elsewhere. It needs no model and next to no time.
#[derive(Default)]
pub struct ContextDrafter {
    prediction: Vec<u32>,
    /// Through the prediction, and through the context.
    trails: [Option<Trail>; 2],
}

/// A stretch of a source that the answer is copying, or was.
#[derive(Clone, Copy)]
struct Trail {
    /// Where the source goes on.
    source: usize,
    /// The position of the token that should equal the one there.
    position: usize,
    /// The length of the match, with any credit.
    strength: usize,
}

impl Drafter for ContextDrafter {
    fn name(&self) -> &str {
        "context"
    }

    fn fork(&self) -> Option<Box<dyn Drafter>> {
        Some(Box::new(Self::default()))
    }

    fn begin(&mut self, prompt: &[u32], prediction: &[u32]) {
        self.prediction = prediction.to_vec();
        let start = Trail { source: 0, position: prompt.len(), strength: PREDICTION_CREDIT };
        self.trails = [Some(start), None];
    }

    fn propose(&mut self, request: DraftRequest<'_>) -> Result<Vec<DraftToken>> {
        let tokens = request.tokens;
        let [through_prediction, through_context] = &mut self.trails;
        through_context.take_if(|trail| {
            trail.advance(tokens, tokens);
            tokens.len() > trail.position + PICK_UP_PATIENCE
        });
        through_prediction.iter_mut().for_each(|trail| trail.advance(&self.prediction, tokens));

        let predicted = search(&self.prediction, tokens, through_prediction);
        let repeated = search(tokens, tokens, through_context);
        let (ids, strength): (Vec<_>, _) = match (predicted, repeated) {
            (Some(found), other) if other.is_none_or(|other| other.strength <= found.strength) => {
                let ids = self.prediction[found.source..].iter().take(request.limit);
                (ids.copied().collect(), found.strength)
            }
            // A copy that reaches the end of the tokens goes on copying itself.
            (_, Some(found)) => {
                let ids = tokens[found.source..].iter().cycle().take(request.limit);
                (ids.copied().collect(), found.strength)
            }
            _ => return Ok(Vec::new()),
        };
        // The longer a copy has held, the likelier it is to hold for one more token.
        let proposal = |(id, run): (u32, usize)| DraftToken {
            id,
            confidence: run as f32 / (run as f32 + 2.0),
        };
        Ok(ids.into_iter().zip(strength..).map(proposal).collect())
    }
}

impl Trail {
    /// Moves on for as long as `tokens` agree with `source`.
    fn advance(&mut self, source: &[u32], tokens: &[u32]) {
        let pairs = source.iter().skip(self.source).zip(tokens.iter().skip(self.position));
        let agreed = pairs.take_while(|(a, b)| a == b).count();
        self.source += agreed;
        self.position += agreed;
        self.strength += agreed;
    }
}

/// The place in `source` that is likeliest to go on as `tokens` will. A good one becomes the trail.
fn search(source: &[u32], tokens: &[u32], trail: &mut Option<Trail>) -> Option<Trail> {
    let (&last, position) = (tokens.last()?, tokens.len());
    let mut best = trail.filter(|trail| trail.position == position && trail.source < source.len());
    let (broken, mut best_length) = (trail.filter(|trail| trail.position < position), 0);
    for next in (1..source.len()).rev().filter(|&next| source[next - 1] == last) {
        if best.is_some_and(|best| best.strength >= LONGEST_MATCH) {
            break;
        }
        let pairs = source[..next].iter().rev().zip(tokens.iter().rev());
        let length = pairs.take(LONGEST_MATCH).take_while(|(a, b)| a == b).count();
        // After an edit, the copy usually goes on just beyond where it broke off.
        let near = broken.filter(|old| (old.source..=old.source + PICK_UP_RANGE).contains(&next));
        let credit = near.map_or(0, |old| (old.strength / 2).min(PICK_UP_CREDIT).min(3 * length));
        let strength = length + credit;
        // Of equals, the latest is best, except that the nearest to a broken trail is.
        if best.is_none_or(|best| strength + usize::from(credit > 0) > best.strength) {
            (best, best_length) = (Some(Trail { source: next, position, strength }), length);
        }
    }
    if best_length >= TRAIL_MATCH {
        *trail = best;
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draft(drafter: &mut ContextDrafter, tokens: &[u32], limit: usize) -> Vec<u32> {
        let drafted =
            drafter.propose(DraftRequest { tokens, limit, appetite: &|_, _| true }).unwrap();
        drafted.iter().map(|proposal| proposal.id).collect()
    }

    fn begun(prompt: &[u32], prediction: &[u32]) -> ContextDrafter {
        let mut drafter = ContextDrafter::default();
        drafter.begin(prompt, prediction);
        drafter
    }

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        let after = |tokens: &[u32]| draft(&mut begun(&tokens[..1], &[]), tokens, 2);
        assert_eq!(after(&[1, 2, 3, 4, 9, 2, 5, 6, 1, 2]), [3, 4]);
        assert_eq!(after(&[1, 2, 3, 4, 9, 2, 5, 6, 7, 2]), [5, 6]);
        assert!(after(&[1, 2, 3]).is_empty());
    }

    #[test]
    fn a_repetition_is_continued_beyond_its_last_period() {
        assert_eq!(draft(&mut begun(&[1], &[]), &[1, 2, 3, 1, 2], 7), [3, 1, 2, 3, 1, 2, 3]);
    }

    #[test]
    fn a_prediction_is_followed_from_its_start_to_its_end() {
        let mut drafter = begun(&[7, 1, 9], &[1, 2, 3, 4]);
        assert_eq!(draft(&mut drafter, &[7, 1, 9, 1], 9), [2, 3, 4]);
        assert_eq!(draft(&mut drafter, &[7, 1, 9, 1, 2, 3], 9), [4]);
        assert!(draft(&mut drafter, &[7, 1, 9, 1, 2, 3, 4], 9).is_empty());
    }

    #[test]
    fn a_prediction_is_picked_up_after_a_change_an_insertion_or_a_deletion() {
        // 5 comes again later, and the nearer one is meant.
        let prediction = [1, 2, 3, 4, 5, 6, 7, 8, 5, 9];
        for answer in [&[1, 2, 3, 40, 5][..], &[1, 2, 3, 4, 40, 41, 5], &[1, 2, 5], &[40, 41, 5]] {
            let mut drafter = begun(&[0], &prediction);
            assert_eq!(draft(&mut drafter, &[&[0], answer].concat(), 3), [6, 7, 8], "{answer:?}");
        }
    }

    #[test]
    fn a_quotation_is_picked_up_after_an_edit_although_a_later_token_matches_as_well() {
        let prompt = [1, 2, 3, 4, 5, 6, 7, 8].into_iter().chain(100..140).chain([6, 9]);
        let mut tokens: Vec<_> = prompt.collect();
        let mut drafter = begun(&tokens, &[]);
        tokens.extend([1, 2, 3]);
        assert_eq!(draft(&mut drafter, &tokens, 2), [4, 5]);
        tokens.extend([4, 50, 6]);
        assert_eq!(draft(&mut drafter, &tokens, 2), [7, 8]);
    }
}
