//! Softmax attention over a [`KvCache`].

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

/// Each span of this many positions, counted from the first, has a softmax of its own, and the spans
/// are then merged in order. That lets all threads share one row's long context.
pub(crate) const SPAN: usize = 8 * PAGE;

/// The positions that each row attends to.
#[derive(Clone, Copy)]
pub(crate) enum Sees<T> {
    /// Itself and those before it.
    Earlier,
    All,
    /// Those in its row of this table.
    Chosen(T),
}

impl Backend {
    /// `Σₜ softmax(scale · q·keyₜ) · valueₜ` for each head of each row of `q`. The rows are the last
    /// positions of `cache`, and each sees itself and those before it.
    pub fn attention(&self, q: &Tensor, cache: &KvCache, scale: f32) -> Result<Tensor> {
        self.attend(q, cache, scale, Sees::Earlier)
    }

    /// The same without the mask: every row sees all of `cache`.
    pub fn unmasked_attention(&self, q: &Tensor, cache: &KvCache, scale: f32) -> Result<Tensor> {
        self.attend(q, cache, scale, Sees::All)
    }

    /// The same over each row's [chosen positions](Self::choose_positions), as if the cache held only
    /// those. A row whose positions are NaN comes out as NaN.
    pub fn sparse_attention(
        &self,
        q: &Tensor,
        cache: &KvCache,
        chosen: &Tensor,
        scale: f32,
    ) -> Result<Tensor> {
        ensure!(cache.groups == 1 && chosen.dim(0)? == q.dim(0)? && chosen.dim(1)? > 0);
        self.attend(q, cache, scale, Sees::Chosen(chosen))
    }

    fn attend(
        &self,
        q: &Tensor,
        cache: &KvCache,
        scale: f32,
        sees: Sees<&Tensor>,
    ) -> Result<Tensor> {
        let (rows, width) = q.dims2()?;
        ensure!(rows <= cache.positions() && width.is_multiple_of(cache.groups * cache.key_width));
        if let Some(gpu) = &self.gpu {
            return gpu.attend(q, cache, scale, sees);
        }
        ensure!(cache.entries.is_none());
        match sees {
            Sees::Earlier => self.attend_on_cpu(q, cache, scale, Sees::Earlier),
            Sees::All => self.attend_on_cpu(q, cache, scale, Sees::All),
            Sees::Chosen(chosen) => op::borrow(&[chosen], |chosen| {
                ensure!(!chosen[0].values.iter().any(|&at| at >= cache.positions() as f32));
                self.attend_on_cpu(q, cache, scale, Sees::Chosen(chosen[0]))
            }),
        }
    }

    fn attend_on_cpu(
        &self,
        q: &Tensor,
        cache: &KvCache,
        scale: f32,
        sees: Sees<Rows<'_>>,
    ) -> Result<Tensor> {
        let (rows, width) = q.dims2()?;
        let heads = width / cache.key_width;
        op::apply("attention", q, heads * cache.value_width, |q, out| {
            let (queries, threads) = (rows * heads / cache.groups, self.pool.threads());
            // Only queries that see the same entries can share a reading of them.
            let (spans, alike) = match sees {
                Sees::Chosen(chosen) => (chosen.width.div_ceil(SPAN), heads),
                _ => (cache.positions().div_ceil(SPAN), queries),
            };
            // Few queries share out the spans, and as many of them as can read each span together.
            let is_split = spans > 1 && cache.groups * queries.div_ceil(MAX_QUERIES) < 2 * threads;
            let even = (rows * heads * if is_split { spans } else { 1 }).div_ceil(threads);
            let share = even.next_multiple_of(4).min(MAX_QUERIES);
            // Late rows see the most, so they go first.
            let starts =
                (0..queries).step_by(alike).flat_map(|at| (at..at + alike).step_by(share)).rev();
            let pieces =
                starts.flat_map(|start| (0..cache.groups).map(move |group| (start, group)));
            let piece = |(start, group)| Piece {
                q,
                cache,
                scale,
                sees,
                group,
                queries: start..(start + 1).next_multiple_of(alike).min(start + share),
            };
            let (pieces, out) = (pieces.map(piece).collect::<Vec<_>>(), Scattered::new(out));
            if is_split {
                self.attend_by_span(&pieces, spans, out);
            } else {
                self.pool.each(pieces.iter(), |piece| {
                    let mut sums = self.isa.run(Attend { piece, span: 0 });
                    for span in 1..piece.visible(piece.queries.end - 1).div_ceil(SPAN) {
                        let next = self.isa.run(Attend { piece, span });
                        self.isa.vectorise(
                            #[inline(always)]
                            || sums.merge(&next),
                        );
                    }
                    piece.write(&sums, out);
                });
            }
            Ok(())
        })
    }

    /// The spans go in rounds, so that memory does not grow with the context.
    fn attend_by_span(&self, pieces: &[Piece<'_>], spans: usize, out: Scattered<'_>) {
        let round = (4 * self.pool.threads()).div_ceil(pieces.len());
        let mut merged: Vec<Option<Sums>> = pieces.iter().map(|_| None).collect();
        for first in (0..spans).step_by(round) {
            let count = round.min(spans - first);
            let mut parts: Vec<_> = (0..pieces.len() * count).map(|_| None).collect();
            self.pool.each(parts.iter_mut().enumerate(), |(index, part)| {
                let (piece, span) = (&pieces[index / count], first + index % count);
                *part = Some(self.isa.run(Attend { piece, span }));
            });
            self.pool.each(merged.iter_mut().zip(parts.chunks_mut(count)), |(merged, parts)| {
                for next in parts.iter_mut().filter_map(Option::take) {
                    match merged {
                        Some(sums) => self.isa.vectorise(
                            #[inline(always)]
                            || sums.merge(&next),
                        ),
                        None => *merged = Some(next),
                    }
                }
            });
        }
        pieces.iter().zip(merged.iter().flatten()).for_each(|(piece, sums)| piece.write(sums, out));
    }
}

/// Some of one group's queries, which are numbered row by row and then by head.
struct Piece<'a> {
    q: Rows<'a>,
    cache: &'a KvCache,
    scale: f32,
    sees: Sees<Rows<'a>>,
    group: usize,
    queries: Range<usize>,
}

/// For each query of a piece, the softmax and the weighted values of some positions.
struct Sums {
    softmax: Vec<Softmax>,
    values: Aligned,
    width: usize,
}

impl Piece<'_> {
    /// The heads of a group.
    fn sharing(&self) -> usize {
        self.q.width / self.cache.key_width / self.cache.groups
    }

    /// A query's number among those of all groups.
    fn flat(&self, query: usize) -> usize {
        let sharing = self.sharing();
        (query / sharing * self.cache.groups + self.group) * sharing + query % sharing
    }

    fn visible(&self, query: usize) -> usize {
        match self.sees {
            Sees::Earlier => self.cache.positions() - (self.q.count - 1 - query / self.sharing()),
            Sees::All => self.cache.positions(),
            Sees::Chosen(chosen) => chosen.width,
        }
    }

    /// The page of entries from `start` on of those that it sees. Chosen ones are copied into `room`.
    #[inline(always)]
    fn page<'a>(&'a self, start: usize, room: &'a mut Aligned) -> &'a [f32] {
        let (KvCache { pages, stride, .. }, len) = (self.cache, PAGE * self.cache.stride);
        let Sees::Chosen(chosen) = self.sees else {
            return &pages[start / PAGE][self.group * len..][..len];
        };
        let (page, chosen) = (room.first(len), chosen.row(self.queries.start / self.sharing()));
        for (entry, &at) in page.chunks_mut(*stride).zip(&chosen[start..]) {
            if at.is_nan() {
                entry.fill(at);
            } else {
                let at = at as usize;
                entry.copy_from_slice(&pages[at / PAGE][at % PAGE * stride..][..*stride]);
            }
        }
        page
    }

    fn write(&self, sums: &Sums, out: Scattered<'_>) {
        let each = sums.values.chunks(sums.width).zip(&sums.softmax);
        for (query, (values, softmax)) in self.queries.clone().zip(each) {
            // SAFETY: only this piece has this query.
            let out = unsafe { out.part(self.flat(query) * sums.width, sums.width) };
            for (out, sum) in out.iter_mut().zip(values) {
                // Hidden positions add zeros, which can only change the sign of a zero. Undo that.
                *out = sum / softmax.total + 0.0;
            }
        }
    }
}

impl Sums {
    /// Takes in the next span. One that a query cannot see changes nothing.
    #[inline(always)]
    fn merge(&mut self, next: &Self) {
        let values = self.values.chunks_mut(self.width).zip(next.values.chunks(self.width));
        for ((ours, theirs), (sums, more)) in self.softmax.iter_mut().zip(&next.softmax).zip(values)
        {
            let top = if theirs.top > ours.top { theirs.top } else { ours.top };
            let (fade, gain) = (math::exp(ours.top - top), math::exp(theirs.top - top));
            *ours = Softmax { top, total: theirs.total.mul_add(gain, ours.total * fade) };
            for (sum, more) in sums.iter_mut().zip(more) {
                *sum = more.mul_add(gain, *sum * fade);
            }
        }
    }
}

/// One piece over one span.
struct Attend<'a> {
    piece: &'a Piece<'a>,
    span: usize,
}

impl Kernel for Attend<'_> {
    type Output = Sums;

    #[inline(always)]
    unsafe fn run<S: Simd>(self) -> Sums {
        let (piece @ &Piece { q, cache, scale, ref queries, .. }, span) = (self.piece, self.span);
        let (count, width) = (queries.len(), cache.value_width);
        let padded = cache.key_width.next_multiple_of(LANES);
        let mut gathered = Aligned::zeros(count * padded);
        for (query, to) in queries.clone().zip(gathered.chunks_mut(padded)) {
            let from = &q.values[piece.flat(query) * cache.key_width..][..cache.key_width];
            to[..cache.key_width].copy_from_slice(from);
        }

        let (mut values, mut scores) =
            (Aligned::zeros(count * width), Aligned::zeros(count * PAGE));
        let sums = &mut values[..count * width];
        let mut running = vec![Softmax { top: f32::MIN, total: 0.0 }; count];
        let end = piece.visible(queries.end - 1).min((span + 1) * SPAN);
        let mut room = Aligned::default();
        for start in (span * SPAN..end).step_by(PAGE) {
            let entries = Rows::new(piece.page(start, &mut room), cache.stride);
            let (used, gathered) = (PAGE.min(end - start), Rows::new(&gathered, padded));
            // SAFETY: the caller has checked `S`. Keys are padded like the queries.
            unsafe { score::<S>(gathered, entries, used, &mut scores) };
            for (index, scores) in scores.as_chunks_mut().0.iter_mut().enumerate() {
                let seen = piece.visible(queries.start + index).saturating_sub(start);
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
        Sums { softmax: running, values, width }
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
