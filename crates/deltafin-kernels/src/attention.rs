//! Softmax attention over a [`KvCache`], in memory that does not grow with the context.

use std::ops::Range;

use candle_core::{Result, Tensor};

use crate::Backend;
use crate::buffer::{Aligned, Scattered};
use crate::kv_cache::{KvCache, PAGE};
use crate::math::{self, LANES};
use crate::op::{self, Rows, ensure};
use crate::outer;
use crate::simd::{Kernel, Simd, Vector};

/// The most queries that share one reading of the cache.
const MAX_QUERIES: usize = 48;

impl Backend {
    /// `Σₜ softmax(scale · q·keyₜ) · valueₜ` for each head of each row of `q`. The rows are the last
    /// positions of `cache`, and each sees itself and those before it.
    pub fn attention(&self, q: &Tensor, cache: &KvCache, scale: f32) -> Result<Tensor> {
        self.attend(q, cache, scale, true)
    }

    /// The same without the mask: every row sees all of `cache`.
    pub fn unmasked_attention(&self, q: &Tensor, cache: &KvCache, scale: f32) -> Result<Tensor> {
        self.attend(q, cache, scale, false)
    }

    fn attend(&self, q: &Tensor, cache: &KvCache, scale: f32, causal: bool) -> Result<Tensor> {
        let (rows, width) = q.dims2()?;
        ensure!(rows <= cache.positions() && width.is_multiple_of(cache.groups * cache.key_width));
        if let Some(gpu) = &self.gpu {
            return gpu.attend(q, cache, scale, causal);
        }
        ensure!(cache.entries.is_none());
        let heads = width / cache.key_width;
        op::apply("attention", q, heads * cache.value_width, |q, out| {
            let (queries, out) = (rows * heads / cache.groups, Scattered::new(out));
            let even = (rows * heads).div_ceil(self.pool.threads());
            let share = even.next_multiple_of(4).min(MAX_QUERIES);
            let pieces = queries.div_ceil(share);
            self.pool.run(cache.groups * pieces, &|task| {
                // Late rows see the most, so they go first.
                let (group, start) =
                    (task % cache.groups, (pieces - 1 - task / cache.groups) * share);
                let queries = start..queries.min(start + share);
                self.isa.run(Attend { q, cache, scale, causal, group, queries, out });
            });
            Ok(())
        })
    }
}

/// Some of one group's queries, which are numbered row by row and then by head.
struct Attend<'a> {
    q: Rows<'a>,
    cache: &'a KvCache,
    scale: f32,
    causal: bool,
    group: usize,
    queries: Range<usize>,
    out: Scattered<'a>,
}

impl Kernel for Attend<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        let Self { q, cache, scale, causal, group, queries, out } = self;
        let (count, heads) = (queries.len(), q.width / cache.key_width);
        let (sharing, width) = (heads / cache.groups, cache.value_width);
        let flat = |query: usize| query / sharing * heads + group * sharing + query % sharing;
        let hidden = |query: usize| if causal { q.count - 1 - query / sharing } else { 0 };
        let visible = |query: usize| cache.positions() - hidden(query);

        let padded = cache.key_width.next_multiple_of(LANES);
        let mut gathered = Aligned::zeros(count * padded);
        for (query, to) in queries.clone().zip(gathered.chunks_mut(padded)) {
            let from = &q.values[flat(query) * cache.key_width..][..cache.key_width];
            to[..cache.key_width].copy_from_slice(from);
        }

        let (mut sums, mut scores) = (Aligned::zeros(count * width), Aligned::zeros(count * PAGE));
        let sums = &mut sums[..count * width];
        let mut running = vec![Softmax { top: f32::NEG_INFINITY, total: 0.0 }; count];
        let end = visible(queries.end - 1);
        for (start, page) in (0..end).step_by(PAGE).zip(&cache.pages) {
            let entries = Rows::new(
                &page[group * PAGE * cache.stride..][..PAGE * cache.stride],
                cache.stride,
            );
            let (used, gathered) = (PAGE.min(end - start), Rows::new(&gathered, padded));
            // SAFETY: the caller has checked `S`. Keys are padded like the queries.
            unsafe { score::<S>(gathered, entries, used, &mut scores) };
            for (index, scores) in scores.as_chunks_mut().0.iter_mut().enumerate() {
                let seen = visible(queries.start + index).saturating_sub(start);
                let fade = running[index].take_in(scores, scale, seen);
                for sum in &mut sums[index * width..][..width] {
                    *sum *= fade;
                }
            }
            let values = &entries.values[cache.value_start..];
            let terms = outer::Terms { values, stride: cache.stride, count: used };
            // SAFETY: the caller has checked `S`.
            unsafe { outer::add::<S>(sums, width, Rows::new(&scores, PAGE), terms) };
        }

        for ((query, sums), softmax) in queries.zip(sums.chunks(width)).zip(running) {
            // SAFETY: only this task has this query.
            let out = unsafe { out.part(flat(query) * width, width) };
            for (out, sum) in out.iter_mut().zip(sums) {
                // Hidden positions add zeros, which can only change the sign of a zero. Undo that.
                *out = sum / softmax.total + 0.0;
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Softmax {
    top: f32,
    total: f32,
}

impl Softmax {
    /// Turns a page of scores, of which the first `seen` count, into weights. Returns the factor
    /// for everything that was summed before.
    #[inline(always)]
    fn take_in(&mut self, scores: &mut [f32; PAGE], scale: f32, seen: usize) -> f32 {
        let (seen, mut tops) = (seen.min(PAGE) as u32, [self.top; LANES]);
        for (position, score) in (0u32..).zip(scores.iter_mut()) {
            *score = if position < seen { *score * scale } else { f32::NEG_INFINITY };
        }
        for scores in scores.as_chunks::<LANES>().0 {
            for (top, &score) in tops.iter_mut().zip(scores) {
                *top = if score > *top { score } else { *top };
            }
        }
        let top = tops.into_iter().fold(self.top, |a, b| if b > a { b } else { a });
        for score in scores.iter_mut() {
            *score = math::exp(*score - top);
        }
        let fade = math::exp(self.top - top);
        *self = Self { top, total: self.total.mul_add(fade, math::dot(scores, &[1.0; PAGE])) };
        fade
    }
}

/// `scores[query][key]` for at least the first `used` keys of a page.
#[inline(always)]
unsafe fn score<S: Simd>(queries: Rows<'_>, keys: Rows<'_>, used: usize, scores: &mut [f32]) {
    let mut query = 0;
    while query < queries.count {
        // SAFETY: the caller's promise, and each tile has the queries that it takes.
        query += unsafe {
            match (queries.count - query, S::WIDE) {
                (1, _) => score_tiles::<S, 1, 4>(queries, query, keys, used, scores),
                (4.., true) => score_tiles::<S, 4, 4>(queries, query, keys, used, scores),
                (_, true) => score_tiles::<S, 2, 4>(queries, query, keys, used, scores),
                (_, false) => score_tiles::<S, 2, 2>(queries, query, keys, used, scores),
            }
        };
    }
}

#[inline(always)]
unsafe fn score_tiles<S: Simd, const Q: usize, const K: usize>(
    queries: Rows<'_>,
    first: usize,
    keys: Rows<'_>,
    used: usize,
    scores: &mut [f32],
) -> usize {
    let q = queries.values[first * queries.width..].as_ptr();
    for key in (0..used).step_by(K) {
        let k = keys.values[key * keys.width..].as_ptr();
        // SAFETY: `K` divides a page, there are `Q` queries from `first` on, and an entry is at
        // least as wide as a padded query.
        unsafe {
            let mut sums = [[S::Lanes::splat(0.0); K]; Q];
            for column in (0..queries.width).step_by(LANES) {
                for (query, sums) in sums.iter_mut().enumerate() {
                    let q = S::Lanes::load(q.add(query * queries.width + column));
                    for (key, sum) in sums.iter_mut().enumerate() {
                        *sum = q.fma(S::Lanes::load(k.add(key * keys.width + column)), *sum);
                    }
                }
            }
            for (query, sums) in sums.iter().enumerate() {
                for (score, &lanes) in
                    scores[(first + query) * PAGE + key..][..K].iter_mut().zip(sums)
                {
                    *score = S::fold(lanes);
                }
            }
        }
    }
    Q
}
