use candle_core::Tensor;
use proptest::prelude::*;

use super::{Draw, assert_same_bits, cases, dot, tensor};
use crate::attention::SPAN;
use crate::kv_cache::PAGE;
use crate::math::exp;
use crate::{Backend, KvCache};

const SCALE: f32 = 0.3;

fn attend(q: &[f32], keys: &[&[f32]], values: &[&[f32]]) -> Vec<f32> {
    let spans =
        keys.chunks(SPAN).zip(values.chunks(SPAN)).map(|(keys, values)| span(q, keys, values));
    let merged = spans.reduce(|(top, total, sums), (next_top, next_total, more)| {
        let new_top = top.max(next_top);
        let (fade, gain) = (exp(top - new_top), exp(next_top - new_top));
        let sums = sums.iter().zip(more).map(|(sum, more)| more.mul_add(gain, sum * fade));
        (new_top, next_total.mul_add(gain, total * fade), sums.collect())
    });
    let (_, total, sums) = merged.unwrap();
    sums.iter().map(|sum| sum / total + 0.0).collect()
}

/// The highest score, the total of the weights and the weighted values.
fn span(q: &[f32], keys: &[&[f32]], values: &[&[f32]]) -> (f32, f32, Vec<f32>) {
    let (mut top, mut total, mut sums) = (f32::NEG_INFINITY, 0.0f32, vec![0.0f32; values[0].len()]);
    for (keys, values) in keys.chunks(PAGE).zip(values.chunks(PAGE)) {
        let scores: Vec<_> = keys.iter().map(|key| dot(q, key) * SCALE).collect();
        let new_top = scores.iter().copied().fold(top, f32::max);
        let weights: Vec<_> = scores.iter().map(|score| exp(score - new_top)).collect();
        let fade = exp(top - new_top);
        (top, total) = (new_top, total.mul_add(fade, dot(&weights, &[1.0; PAGE])));
        for (column, sum) in sums.iter_mut().enumerate() {
            let terms = weights.iter().zip(values);
            *sum =
                terms.fold(*sum * fade, |sum, (weight, value)| weight.mul_add(value[column], sum));
        }
    }
    (top, total, sums)
}

/// Attends from the last `q.len()` positions in two steps, with rejected positions between them.
fn in_two_steps(
    backend: &Backend,
    mut cache: KvCache,
    q: &[Vec<f32>],
    [a, b]: [&[Vec<f32>]; 2],
) -> candle_core::Result<Tensor> {
    let later = q.len() / 2;
    let cut = a.len() - later;
    cache.append(backend, &tensor(&a[..cut]), &tensor(&b[..cut]))?;
    let mut outs = vec![backend.attention(&tensor(&q[..q.len() - later]), &cache, SCALE)?];
    cache.append(backend, &tensor(a), &tensor(b))?;
    cache.truncate(cut);
    if later > 0 {
        cache.append(backend, &tensor(&a[cut..]), &tensor(&b[cut..]))?;
        outs.push(backend.attention(&tensor(&q[q.len() - later..]), &cache, SCALE)?);
    }
    Tensor::cat(&outs, 0)
}

fn pasts() -> impl Strategy<Value = usize> {
    prop_oneof![4 => 0..150usize, 1 => SPAN - 12..SPAN + 3, 1 => 2 * SPAN - 12..2 * SPAN + 70]
}

proptest! {
    #![proptest_config(cases(24))]

    #[test]
    fn latent_attention_equals_the_reference(
        seed: u64, heads in 1..8usize, latent in 1..90usize, extra in 1..20usize, past in pasts(), rows in 1..20usize,
    ) {
        let mut draw = Draw::new(seed);
        let keys = draw.rows(past + rows, latent + extra);
        let q = draw.rows(rows, heads * (latent + extra));
        let expected: Vec<_> = q.iter().enumerate().map(|(row, q)| {
            let (keys, values): (Vec<_>, Vec<_>) = keys[..=past + row].iter().map(|key| (&key[..], &key[..latent])).unzip();
            q.chunks(latent + extra).flat_map(|q| attend(q, &keys, &values)).collect()
        }).collect();
        let (a, b): (Vec<_>, Vec<_>) = keys.iter().map(|key| (key[..latent].to_vec(), key[latent..].to_vec())).unzip();
        assert_same_bits(&expected, |backend| in_two_steps(backend, KvCache::latent(latent, extra), &q, [&a, &b]));
    }

    #[test]
    fn unmasked_attention_equals_the_reference(
        seed: u64, heads in 1..8usize, latent in 1..90usize, extra in 1..20usize, past in pasts(), rows in 1..9usize,
    ) {
        let mut draw = Draw::new(seed);
        let entries = draw.rows(past + rows, latent + extra);
        let q = draw.rows(rows, heads * (latent + extra));
        let (keys, values): (Vec<_>, Vec<_>) = entries.iter().map(|key| (&key[..], &key[..latent])).unzip();
        let expected: Vec<_> = q.iter().map(|q| q.chunks(latent + extra).flat_map(|q| attend(q, &keys, &values)).collect()).collect();
        let (a, b): (Vec<_>, Vec<_>) = keys.iter().map(|key| (key[..latent].to_vec(), key[latent..].to_vec())).unzip();
        let mut cache = KvCache::latent(latent, extra);
        cache.append(&super::BACKENDS[0], &tensor(&a), &tensor(&b)).unwrap();
        assert_same_bits(&expected, |backend| backend.unmasked_attention(&tensor(&q), &cache, SCALE));
    }

    #[test]
    fn sparse_attention_equals_the_reference_over_the_chosen_entries(
        seed: u64, heads in prop_oneof![1..8usize, 45..55usize], latent in 1..50usize, extra in 1..20usize,
        top_k in pasts(), rows in 1..9usize,
    ) {
        let (mut draw, top_k) = (Draw::new(seed), top_k + 1);
        let entries = draw.rows(2 * top_k + rows, latent + extra);
        let q = draw.rows(rows, heads * (latent + extra));
        let chosen: Vec<Vec<_>> = draw.rows(rows, top_k).iter().map(|coins| {
            coins.iter().enumerate().map(|(index, &coin)| (2 * index + usize::from(coin > 0.0)) as f32).collect()
        }).collect();
        let expected: Vec<_> = q.iter().zip(&chosen).map(|(q, chosen)| {
            let (keys, values): (Vec<_>, Vec<_>) = chosen.iter().map(|&at| &entries[at as usize]).map(|key| (&key[..], &key[..latent])).unzip();
            q.chunks(latent + extra).flat_map(|q| attend(q, &keys, &values)).collect()
        }).collect();
        let (a, b): (Vec<_>, Vec<_>) = entries.iter().map(|key| (key[..latent].to_vec(), key[latent..].to_vec())).unzip();
        let mut cache = KvCache::latent(latent, extra);
        cache.append(&super::BACKENDS[0], &tensor(&a), &tensor(&b)).unwrap();
        assert_same_bits(&expected, |backend| backend.sparse_attention(&tensor(&q), &cache, &tensor(&chosen), SCALE));
    }

    #[test]
    fn grouped_attention_equals_the_reference(
        seed: u64, groups in 1..4usize, sharing in 1..4usize, dim in 1..80usize, past in pasts(), rows in 1..40usize,
    ) {
        let mut draw = Draw::new(seed);
        let [keys, values] = [(); 2].map(|()| draw.rows(past + rows, groups * dim));
        let q = draw.rows(rows, groups * sharing * dim);
        let expected: Vec<_> = q.iter().enumerate().map(|(row, q)| {
            q.chunks(dim).enumerate().flat_map(|(head, q)| {
                let [keys, values] = [&keys, &values].map(|all| {
                    all[..=past + row].iter().map(|entry| &entry[head / sharing * dim..][..dim]).collect::<Vec<_>>()
                });
                attend(q, &keys, &values)
            }).collect()
        }).collect();
        assert_same_bits(&expected, |backend| in_two_steps(backend, KvCache::grouped(groups, dim), &q, [&keys, &values]));
    }
}

#[test]
fn one_row_over_many_rounds_of_spans_equals_the_reference() {
    let mut draw = Draw::new(1);
    let (entries, q) = (draw.rows(14 * SPAN + 5, 12), draw.rows(1, 3 * 12));
    let (keys, values): (Vec<_>, Vec<_>) = entries.iter().map(|key| (&key[..], &key[..8])).unzip();
    let expected = [q[0].chunks(12).flat_map(|q| attend(q, &keys, &values)).collect()];
    let (a, b): (Vec<_>, Vec<_>) =
        keys.iter().map(|key| (key[..8].to_vec(), key[8..].to_vec())).unzip();
    assert_same_bits(&expected, |backend| {
        in_two_steps(backend, KvCache::latent(8, 4), &q, [&a, &b])
    });
}
