//! Routes and predictions with the statistics that are reported of K3.
//!
//! Each pick repeats one of the previous token's, or one of a recent token's, or is drawn by a
//! fixed popularity. The constants are a least-squares fit to published reuse, union and hit-rate
//! figures, which the tests list.

use crate::random::Random;

const REPEATS_PREVIOUS: f64 = 0.361;
const REPEATS_RECENT: f64 = 0.277;
/// A recent token lies between 2 and this many back, evenly on a logarithmic scale.
const FURTHEST_BACK: f64 = 34.5;
/// Popularity at a rank `x` in `0..1` is `(x + HEAD)^-SKEW * (1 - x)^TAIL`.
const HEAD: f64 = 14.2 / 896.0;
const SKEW: f64 = 0.509;
const TAIL: f64 = 1.15;
/// Tokens that are made and thrown away, so that the first one kept has a past.
const RUN_IN: usize = 64;

/// The early router's precision at its ranks 1, 4, 7, 10, 13 and 16.
const PRECISION: [f64; 6] = [0.92, 0.80, 0.64, 0.53, 0.39, 0.28];
/// The layers of K3 where it does badly, and what is left of its precision there.
const WEAK_LAYERS: [(usize, f64); 4] = [(12, 0.3), (13, 0.03), (24, 0.4), (36, 0.5)];

/// One layer's picks, `top_k` for each of `tokens`.
pub(super) fn picks(experts: usize, top_k: usize, tokens: usize, random: &mut Random) -> Vec<u32> {
    let mut total = 0.0;
    let mut add_popularity = |rank: usize| {
        let x = rank as f64 / experts as f64;
        total += (x + HEAD).powf(-SKEW) * (1.0 - x).powf(TAIL);
        total
    };
    let bounds: Vec<f64> = (0..experts).map(&mut add_popularity).collect();
    let mut by_rank: Vec<u32> = (0..experts as u32).collect();
    (1..experts).rev().for_each(|last| by_rank.swap(last, random.below(last + 1)));

    let mut picks: Vec<u32> = Vec::with_capacity((RUN_IN + tokens) * top_k);
    for token in 0..RUN_IN + tokens {
        let start = picks.len();
        while picks.len() < start + top_k {
            let back = match random.fraction() {
                kind if kind < REPEATS_PREVIOUS => 1,
                kind if kind < REPEATS_PREVIOUS + REPEATS_RECENT => {
                    (2.0 * (FURTHEST_BACK / 2.0).powf(random.fraction())) as usize
                }
                _ => usize::MAX,
            };
            let pick = match token.checked_sub(back) {
                Some(earlier) => picks[earlier * top_k + random.below(top_k)],
                None => {
                    let draw = random.fraction() * total;
                    by_rank[bounds.partition_point(|&bound| bound < draw)]
                }
            };
            if !picks[start..].contains(&pick) {
                picks.push(pick);
                // A router's best picks are those that it repeats, and so are mostly cached.
                if back == 1 {
                    picks[start..].rotate_right(1);
                }
            }
        }
    }
    picks.split_off(RUN_IN * top_k)
}

/// What an early router might say of a token whose picks are `right`, the surest first. Its
/// mistakes are drawn from `plausible`.
pub(super) fn predict<'a>(
    layer: usize,
    right: &'a [u32],
    plausible: &'a [u32],
    random: &'a mut Random,
) -> impl Iterator<Item = u32> + 'a {
    let weak = WEAK_LAYERS.iter().find(|(weak, _)| *weak == layer).map_or(1.0, |(_, left)| *left);
    right.iter().enumerate().map(move |(rank, &pick)| {
        let at = (rank * (PRECISION.len() - 1)) as f64 / (right.len() - 1).max(1) as f64;
        let (above, below) = (PRECISION[at as usize], PRECISION[at.ceil() as usize]);
        if random.fraction() < weak * (above + (below - above) * at.fract()) {
            return pick;
        }
        plausible[random.below(plausible.len())]
    })
}
