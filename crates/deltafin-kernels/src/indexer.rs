//! K3.1's indexer, which chooses the positions that a row attends to.

use candle_core::{Result, Tensor};

use crate::attention::SPAN;
use crate::buffer::{Aligned, Scattered};
use crate::kv_cache::{KvCache, PAGE};
use crate::op::{self, Rows, ensure};
use crate::simd::{Kernel, Simd};
use crate::{Backend, Vector, math, outer};

/// The most scores that exist at once, unless one row has more.
const MOST_SCORES: usize = 1 << 20;

/// Positions are given as floats, which count exactly up to here.
const MOST_POSITIONS: usize = 1 << 24;

impl Backend {
    /// `weight ⊙ u / sqrt(mean(u²) + eps) + bias` for each row, where `u = x − mean(x)`.
    pub fn centred_norm(
        &self,
        x: &Tensor,
        weight: &Vector,
        bias: &Vector,
        eps: f32,
    ) -> Result<Tensor> {
        ensure!(x.dim(1)? == weight.len() && weight.len() == bias.len());
        if let Some(gpu) = &self.gpu {
            return gpu.centred_norm(x, weight, bias, eps);
        }
        op::apply("centred_norm", x, weight.len(), |x, out| {
            self.each_row(
                out,
                x.width,
                #[inline(always)]
                |row, out| {
                    let mean = x.row(row).iter().sum::<f32>() / x.width as f32;
                    for (out, x) in out.iter_mut().zip(x.row(row)) {
                        *out = x - mean;
                    }
                    let factor = math::inverse_rms(out, eps);
                    for ((out, weight), bias) in out.iter_mut().zip(&**weight).zip(&**bias) {
                        *out = weight.mul_add(*out * factor, *bias);
                    }
                },
            );
            Ok(())
        })
    }

    /// For each row, the `top_k` positions with the largest `Σₕ weightsₕ · max(0, qₕ·key)`, ascending.
    /// The lower position wins a tie. A row with a score that is NaN gets NaN for every position.
    ///
    /// The rows are the last positions of `keys`. Each sees itself and those before it, which must be
    /// at least `top_k`.
    pub fn choose_positions(
        &self,
        q: &Tensor,
        weights: &Tensor,
        keys: &KvCache,
        top_k: usize,
    ) -> Result<Tensor> {
        let (rows, heads) = weights.dims2()?;
        ensure!(keys.groups == 1 && q.dims() == [rows, heads * keys.key_width]);
        ensure!(top_k > 0 && top_k + rows <= keys.len + 1 && keys.len <= MOST_POSITIONS);
        if let Some(gpu) = &self.gpu {
            return gpu.choose_positions(q, weights, keys, top_k);
        }
        ensure!(keys.entries.is_none());
        op::apply("choose_positions", q, top_k, |q, out| {
            op::borrow(&[weights], |weights| {
                let step = (MOST_SCORES / keys.len).clamp(1, rows);
                let mut scores = vec![0.0; step * keys.len];
                for (first, out) in (0..rows).step_by(step).zip(out.chunks_mut(step * top_k)) {
                    let (count, first_sees) = (out.len() / top_k, keys.len - rows + first + 1);
                    let query = |row| Query::new(q.row(row), weights[0].row(row));
                    let queries: Vec<_> = (first..first + count).map(query).collect();
                    let (seen, all) = (first_sees + count - 1, Scattered::new(&mut scores));
                    self.pool.each((0..seen).step_by(SPAN), |start| {
                        let len = SPAN.min(seen - start);
                        for (row, query) in queries.iter().enumerate() {
                            // SAFETY: only this task has these positions.
                            let out = unsafe { all.part(row * keys.len + start, len) };
                            self.isa.run(Score { query, keys, start, out });
                        }
                    });
                    self.pool.each(out.chunks_mut(top_k).enumerate(), |(row, out)| {
                        choose(&scores[row * keys.len..][..first_sees + row], out);
                    });
                }
                Ok(())
            })
        })
    }
}

/// One row's heads.
struct Query<'a> {
    /// `[column][head]`, so that a register holds several heads and no sum has to be folded.
    columns: Aligned,
    weights: &'a [f32],
}

impl<'a> Query<'a> {
    fn new(q: &[f32], weights: &'a [f32]) -> Self {
        let (mut columns, heads) = (Aligned::zeros(q.len()), weights.len());
        for (head, q) in q.chunks(q.len() / heads).enumerate() {
            for (column, &value) in q.iter().enumerate() {
                columns[column * heads + head] = value;
            }
        }
        Self { columns, weights }
    }
}

/// One row's scores for the positions from `start` on, which begins a page.
struct Score<'a> {
    query: &'a Query<'a>,
    keys: &'a KvCache,
    start: usize,
    out: &'a mut [f32],
}

impl Kernel for Score<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        let Self { query: Query { columns, weights }, keys, start, out } = self;
        let heads = weights.len();
        let terms = outer::Terms { values: columns, stride: heads, count: keys.key_width };
        let mut products = Aligned::zeros(PAGE * heads);
        for (page, out) in keys.pages[start / PAGE..].iter().zip(out.chunks_mut(PAGE)) {
            let products = &mut products[..out.len() * heads];
            products.fill(0.0);
            let page = Rows::new(&page[..out.len() * keys.stride], keys.stride);
            // SAFETY: the caller has checked `S`.
            unsafe { outer::add::<S>(products, heads, page, terms) };
            // Unlike `max`, this lets NaN through.
            for product in products.iter_mut() {
                *product = if *product < 0.0 { 0.0 } else { *product };
            }
            for (out, products) in out.iter_mut().zip(products.chunks(heads)) {
                *out = math::dot(products, weights);
            }
        }
    }
}

/// Fills `out` with the positions of the largest `scores`.
fn choose(scores: &[f32], out: &mut [f32]) {
    if scores.iter().any(|score| score.is_nan()) {
        return out.fill(f32::NAN);
    }
    let mut sorted = scores.to_vec();
    let (_, &mut cut, above) =
        sorted.select_nth_unstable_by(scores.len() - out.len(), f32::total_cmp);
    // From here on, the two zeros are equal.
    let mut ties = out.len() - above.iter().filter(|&&score| score > cut).count();
    let mut taken = 0;
    for (position, &score) in scores.iter().enumerate() {
        if score > cut || score == cut && ties > 0 {
            ties -= usize::from(score == cut);
            out[taken] = position as f32;
            taken += 1;
        }
    }
}
