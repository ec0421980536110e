//! Kimi Delta Attention between its projections: convolution, gates and the delta rule.

use std::sync::OnceLock;

use candle_core::{Result, Tensor};

use crate::buffer::{Aligned, Scattered};
use crate::math::{self, sigmoid};
use crate::op::{self, Rows, ensure};
use crate::simd::{Kernel, Simd, Vector};
use crate::vector::copy_once;
use crate::{Backend, Gpu};

/// Added to the sum of squares, not the mean, when q and k are normalised.
pub(crate) const L2_EPS: f32 = 1e-6;

/// The small weights of one KDA layer.
pub struct KdaWeights {
    pub(crate) heads: usize,
    pub(crate) dim: usize,
    pub(crate) taps: usize,
    /// `[head][q, k, v][tap][channel]`
    conv: Vec<f32>,
    pub(crate) dt_bias: Vec<f32>,
    /// `exp(A_log)` of each head.
    pub(crate) rates: Vec<f32>,
    pub(crate) lower_bound: f32,
    copy: OnceLock<Tensor>,
}

impl KdaWeights {
    /// `conv` holds `[channel, tap]` for each of q, k and v, and `a_log` one value for each head.
    pub fn new(
        conv: [&[f32]; 3],
        dt_bias: Vec<f32>,
        a_log: &[f32],
        lower_bound: f32,
    ) -> Result<Self> {
        let (heads, channels) = (a_log.len(), dt_bias.len());
        ensure!(channels > 0 && channels.is_multiple_of(heads));
        let (dim, taps) = (channels / heads, conv[0].len() / channels);
        ensure!(taps > 0 && conv.iter().all(|conv| conv.len() == channels * taps));
        let mut by_head = Vec::with_capacity(3 * channels * taps);
        for head in 0..heads {
            for (conv, tap) in conv.iter().flat_map(|conv| (0..taps).map(move |tap| (conv, tap))) {
                by_head.extend((0..dim).map(|channel| conv[(head * dim + channel) * taps + tap]));
            }
        }
        let rates = a_log.iter().map(|&log| math::exp(log)).collect();
        Ok(Self {
            heads,
            dim,
            taps,
            conv: by_head,
            dt_bias,
            rates,
            lower_bound,
            copy: OnceLock::new(),
        })
    }

    /// The memory that a sequence's state takes in this layer.
    pub fn state_bytes(&self) -> usize {
        self.heads * self.head_state() * size_of::<f32>()
    }

    /// The memory that one row of a [`KdaInput`] takes.
    pub fn input_bytes(&self) -> usize {
        self.heads * (4 * self.dim + 1) * size_of::<f32>()
    }

    /// The taps, the bias and the rates as one row.
    pub(crate) fn on(&self, gpu: &Gpu) -> Result<&Tensor> {
        copy_once(&self.copy, gpu, || [&self.conv[..], &self.dt_bias, &self.rates].concat())
    }

    fn head_state(&self) -> usize {
        (self.dim + 3 * (self.taps - 1)) * self.dim
    }
}

/// What one layer remembers of one sequence. The default is the state before the first token, and
/// takes no memory.
#[derive(Clone, Default)]
pub struct KdaState {
    /// For each head: `S[key][value]`, then the last raw q, k and v, oldest first.
    pub(crate) values: Aligned,
    /// In their place on a GPU.
    pub(crate) tensor: Option<Tensor>,
}

/// The projections of consecutive tokens of one sequence.
#[derive(Clone)]
pub struct KdaInput {
    /// Raw q, k and v, each `[rows, heads · dim]`.
    pub qkv: [Tensor; 3],
    /// The decay's logits without their bias, `[rows, heads · dim]`.
    pub decay: Tensor,
    /// The write beta's logits, `[rows, heads]`.
    pub beta: Tensor,
}

impl KdaInput {
    /// Applies `change` to each tensor.
    pub fn map(&self, change: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        let [q, k, v] = &self.qkv;
        let qkv = [change(q)?, change(k)?, change(v)?];
        Ok(Self { qkv, decay: change(&self.decay)?, beta: change(&self.beta)? })
    }
}

impl Backend {
    /// Advances `state` token by token, and returns each head's output before its norm.
    pub fn kda(
        &self,
        input: &KdaInput,
        weights: &KdaWeights,
        state: &mut KdaState,
    ) -> Result<Tensor> {
        if let Some(gpu) = &self.gpu {
            return gpu.kda(input, weights, &mut state.tensor);
        }
        let ([q, k, v], channels) = (&input.qkv, weights.heads * weights.dim);
        op::apply("kda", q, channels, |q, out| {
            op::borrow(&[k, v, &input.decay, &input.beta], |rest| {
                let (qkv, decay, beta) = ([q, rest[0], rest[1]], rest[2], rest[3]);
                ensure!(
                    rest.iter().all(|rows| rows.count == q.count) && beta.width == weights.heads
                );
                ensure!(qkv.iter().all(|rows| rows.width == channels) && decay.width == channels);
                let (out, each) = (Scattered::new(out), weights.head_state());
                let states = state.values.first(weights.heads * each).chunks_mut(each);
                self.pool.each(states.enumerate(), |(head, state)| {
                    self.isa.run(Head { weights, head, qkv, decay, beta, state, out });
                });
                Ok(())
            })
        })
    }
}

struct Head<'a> {
    weights: &'a KdaWeights,
    head: usize,
    qkv: [Rows<'a>; 3],
    decay: Rows<'a>,
    beta: Rows<'a>,
    state: &'a mut [f32],
    out: Scattered<'a>,
}

impl Kernel for Head<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        let Self { weights, head, qkv, decay, beta, state, out } = self;
        let (dim, taps) = (weights.dim, weights.taps);
        let channels = head * dim..(head + 1) * dim;
        let (memory, history) = state.split_at_mut(dim * dim);
        let mut scratch = vec![0.0; 4 * dim];
        for row in 0..decay.count {
            let (mixed, alpha) = scratch.split_at_mut(3 * dim);
            for (part, mixed) in mixed.chunks_mut(dim).enumerate() {
                let conv = &weights.conv[(head * 3 + part) * taps * dim..][..taps * dim];
                let history = &mut history[part * (taps - 1) * dim..][..(taps - 1) * dim];
                convolve(&qkv[part].row(row)[channels.clone()], conv, history, mixed);
            }
            normalise(&mut mixed[..dim], 1.0 / (dim as f32).sqrt());
            normalise(&mut mixed[dim..2 * dim], 1.0);
            let logits =
                decay.row(row)[channels.clone()].iter().zip(&weights.dt_bias[channels.clone()]);
            let (rate, bound) = (weights.rates[head], weights.lower_bound);
            for (alpha, (z, bias)) in alpha.iter_mut().zip(logits) {
                *alpha = math::exp(bound * sigmoid(rate * (z + bias)));
            }
            let (q, k, v) = (&mixed[..dim], &mixed[dim..2 * dim], &mixed[2 * dim..]);
            let token = Token { q, k, v, alpha, beta: sigmoid(beta.row(row)[head]) };
            // SAFETY: the caller has checked `S`, and only this task has this head.
            unsafe {
                let out = out.part(row * decay.width + channels.start, dim);
                let done = token.update::<[S::Register; 4]>(memory, out, 0);
                let done = token.update::<S::Register>(memory, out, done);
                token.update::<f32>(memory, out, done);
            }
        }
    }
}

/// `out = silu(Σ tap · input)` over the history and `raw`, which then joins the history.
#[inline(always)]
fn convolve(raw: &[f32], conv: &[f32], history: &mut [f32], out: &mut [f32]) {
    let dim = raw.len();
    out.fill(0.0);
    for (tap, input) in conv.chunks(dim).zip(history.chunks(dim).chain([raw])) {
        for ((sum, tap), input) in out.iter_mut().zip(tap).zip(input) {
            *sum = tap.mul_add(*input, *sum);
        }
    }
    for sum in out {
        *sum = math::silu(*sum);
    }
    if let Some(newest) = history.len().checked_sub(dim) {
        history.copy_within(dim.., 0);
        history[newest..].copy_from_slice(raw);
    }
}

#[inline(always)]
fn normalise(x: &mut [f32], length: f32) {
    let factor = length / (math::dot(x, x) + L2_EPS).sqrt();
    for value in x {
        *value *= factor;
    }
}

/// One token's vectors for one head, all of one length.
struct Token<'a> {
    q: &'a [f32],
    k: &'a [f32],
    v: &'a [f32],
    alpha: &'a [f32],
    beta: f32,
}

impl Token<'_> {
    /// `S ← α·S;  δ = β·(v − Sᵀk);  S ← S + k·δᵀ;  o = Sᵀq`, for as many value columns from `start`
    /// on as fill a `V`. Returns the first that is left.
    #[inline(always)]
    unsafe fn update<V: Vector>(
        &self,
        memory: &mut [f32],
        out: &mut [f32],
        mut start: usize,
    ) -> usize {
        let dim = self.v.len();
        assert!(memory.len() == dim * dim && out.len() == dim);
        while start + V::WIDTH <= dim {
            // SAFETY: the columns exist in each of the `dim` rows, and the caller has checked `V`.
            unsafe {
                let column = memory.as_mut_ptr().add(start);
                let mut recalled = V::splat(0.0);
                for (key, (&alpha, &k)) in self.alpha.iter().zip(self.k).enumerate() {
                    let faded = V::splat(alpha).mul(V::load(column.add(key * dim)));
                    recalled = V::splat(k).fma(faded, recalled);
                }
                let missing = V::splat(-1.0).fma(recalled, V::load(self.v.as_ptr().add(start)));
                let (delta, mut read) = (V::splat(self.beta).mul(missing), V::splat(0.0));
                for (key, ((&alpha, &k), &q)) in
                    self.alpha.iter().zip(self.k).zip(self.q).enumerate()
                {
                    let faded = V::splat(alpha).mul(V::load(column.add(key * dim)));
                    let written = V::splat(k).fma(delta, faded);
                    written.store(column.add(key * dim));
                    read = V::splat(q).fma(written, read);
                }
                read.store(out.as_mut_ptr().add(start));
            }
            start += V::WIDTH;
        }
        start
    }
}
