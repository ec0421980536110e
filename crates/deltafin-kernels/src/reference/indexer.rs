use proptest::prelude::*;

use super::{BACKENDS, Draw, assert_same_bits, cases, dot, tensor};
use crate::KvCache;
use crate::attention::SPAN;

fn choose(q: &[f32], weights: &[f32], keys: &[Vec<f32>], top_k: usize) -> Vec<f32> {
    let score = |key: &Vec<f32>| {
        let product = |q: &[f32]| q.iter().zip(key).fold(0.0, |sum, (q, k)| k.mul_add(*q, sum));
        dot(&q.chunks(key.len()).map(|q| product(q).max(0.0)).collect::<Vec<_>>(), weights)
    };
    let scores: Vec<_> = keys.iter().map(score).collect();
    let mut best: Vec<_> = (0..keys.len()).collect();
    best.sort_by(|&a, &b| scores[b].partial_cmp(&scores[a]).unwrap());
    best.truncate(top_k);
    best.sort_unstable();
    best.into_iter().map(|position| position as f32).collect()
}

fn assert_reference(
    seed: u64,
    (heads, dim): (usize, usize),
    past: usize,
    rows: usize,
    top_k: usize,
) {
    let mut draw = Draw::new(seed);
    let (keys, q) = (draw.rows(past + rows, dim), draw.rows(rows, heads * dim));
    let weights = draw.rows(rows, heads);
    let row = |row: usize| choose(&q[row], &weights[row], &keys[..=past + row], top_k);
    let mut cache = KvCache::keys(dim);
    cache.append_keys(&BACKENDS[0], &tensor(&keys)).unwrap();
    assert_same_bits(&(0..rows).map(row).collect::<Vec<_>>(), |backend| {
        backend.choose_positions(&tensor(&q), &tensor(&weights), &cache, top_k)
    });
}

proptest! {
    #![proptest_config(cases(24))]

    /// With few heads, many positions are cut by all of them, and tie.
    #[test]
    fn the_chosen_positions_equal_the_reference(
        seed: u64, heads in prop_oneof![1..3usize, 3..70usize], dim in 1..70usize,
        past in prop_oneof![0..150usize, SPAN - 12..SPAN + 70], rows in 1..12usize, top_k: prop::sample::Index,
    ) {
        assert_reference(seed, (heads, dim), past, rows, 1 + top_k.index(past + 1));
    }

    #[test]
    fn the_centred_norm_equals_its_reference(seed: u64, rows in 1..9usize, width in 1..150usize) {
        let mut draw = Draw::new(seed);
        let (x, weight, bias) = (draw.rows(rows, width), draw.values(width), draw.values(width));
        let expected: Vec<_> = x.iter().map(|x| {
            let mean = x.iter().sum::<f32>() / width as f32;
            let u: Vec<_> = x.iter().map(|x| x - mean).collect();
            let factor = 1.0 / (dot(&u, &u) / width as f32 + 0.01).sqrt();
            (0..width).map(|i| weight[i].mul_add(u[i] * factor, bias[i])).collect()
        }).collect();
        let [weight, bias] = [weight, bias].map(Into::into);
        assert_same_bits(&expected, |backend| backend.centred_norm(&tensor(&x), &weight, &bias, 0.01));
    }
}

#[test]
fn more_rows_than_are_scored_at_once_equal_the_reference() {
    assert_reference(1, (3, 4), 30_000, 40, 50);
}
