//! Runs an operation on a GPU and on a reference, and compares.

use std::cell::Cell;

use candle_core::{Result, Tensor, bail};

use crate::gpu::catalog::{BF16, INT8};
use crate::gpu::{Contents, Gpu};
use crate::{
    Activation, Backend, Gelu, Isa, KdaInput, KdaState, KdaWeights, KvCache, Matrix, MixWeights,
    Mixture, Mlp, Scoring, Vector,
};

/// Of the largest value. Exact products must give the CPU's very bits, since a pass mixes the two.
const TOLERANCE: f32 = 1e-4;

pub(in crate::gpu) struct Check {
    /// The CPU, or the same GPU with other kernels.
    reference: Backend,
    pub(in crate::gpu) ops: Backend,
    gpu: Gpu,
    random: Cell<u64>,
}

/// A random matrix.
pub(in crate::gpu) struct Sample {
    format: usize,
    cols: usize,
    bytes: Vec<u8>,
    row_scales: Vec<f32>,
    exponents: Vec<u8>,
}

impl Sample {
    pub(in crate::gpu) fn matrix(&self) -> Result<Matrix<'_>> {
        match self.format {
            BF16 => Matrix::bf16(&self.bytes, self.cols),
            INT8 => Matrix::int8(&self.bytes, &self.row_scales, self.cols),
            _ => Matrix::mxfp4(&self.bytes, &self.exponents, self.cols),
        }
    }
}

impl Check {
    pub(in crate::gpu) fn new(gpu: &Gpu, seed: u64) -> Result<Self> {
        let (reference, ops) = (Backend::cpu(Isa::best(), 1)?, Backend::on(gpu.clone())?);
        Ok(Self { reference, ops, gpu: gpu.clone(), random: Cell::new(seed) })
    }

    /// `gpu` must give the very bits of `plain`.
    pub(super) fn bitwise(gpu: &Gpu, plain: &Gpu) -> Result<Self> {
        Ok(Self { reference: Backend::on(plain.clone())?, ..Self::new(gpu, 2)? })
    }

    pub(in crate::gpu) fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    fn byte(&self) -> u8 {
        let next = self.random.get().wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        self.random.set(next);
        (next >> 56) as u8
    }

    /// From −2 to 2, with all of a float's digits in use.
    pub(in crate::gpu) fn values(&self, count: usize) -> Vec<f32> {
        (0..count)
            .map(|_| f32::from(i16::from_le_bytes([self.byte(), self.byte()])) / 16381.0)
            .collect()
    }

    pub(in crate::gpu) fn sample(&self, format: usize, rows: usize, cols: usize) -> Sample {
        let bytes = match format {
            BF16 => {
                let upper = |value: f32| (value / 8.0).to_le_bytes().into_iter().skip(2);
                self.values(rows * cols).into_iter().flat_map(upper).collect()
            }
            INT8 => (0..rows * cols).map(|_| self.byte()).collect(),
            _ => (0..rows * cols / 2).map(|_| self.byte()).collect(),
        };
        // Row scales have the few digits of an `f16`.
        let row_scales = (0..rows).map(|_| (f32::from(self.byte()) + 1.0) / 65536.0).collect();
        // Now and then an exponent lies in another window or band.
        let exponent =
            |_| if self.byte() < 4 { 110 + self.byte() % 10 } else { 120 + self.byte() % 4 };
        let exponents = (0..rows * cols / 32).map(exponent).collect();
        Sample { format, cols, bytes, row_scales, exponents }
    }

    /// Compares `run` on random inputs of these widths, which it is given in consecutive parts. On
    /// the GPU one part and two must give the same bits.
    fn compare(
        &self,
        (name, tolerance): (&str, f32),
        rows: usize,
        widths: &[usize],
        run: impl Fn(&Backend, &[Vec<Tensor>]) -> Result<Vec<Tensor>>,
    ) -> Result<()> {
        let inputs: Vec<_> = widths.iter().map(|width| self.values(rows * width)).collect();
        let results = |ops: &Backend, cuts: &[usize]| -> Result<Vec<f32>> {
            let part = |ends: &[usize]| {
                let rows = |(values, &width): (&Vec<f32>, &usize)| {
                    ops.upload(values[ends[0] * width..ends[1] * width].to_vec(), width)
                };
                inputs.iter().zip(widths).map(rows).collect()
            };
            let parts = cuts.windows(2).map(part).collect::<Result<Vec<_>>>()?;
            let outs = run(ops, &parts)?.into_iter().map(|out| ops.download(&out));
            Ok(outs.collect::<Result<Vec<_>>>()?.concat())
        };
        let (expected, found) =
            (results(&self.reference, &[0, rows])?, results(&self.ops, &[0, rows])?);
        let (tolerance, whose) = match self.reference.gpu() {
            Some(_) => (0.0, "plain kernels'"),
            None => (tolerance, "CPU's"),
        };
        let margin = tolerance * expected.iter().fold(0.0, |most, x| x.abs().max(most));
        let near = |(a, b): (&f32, &f32)| (a - b).abs() <= margin;
        if found.len() != expected.len() || !found.iter().zip(&expected).all(near) {
            bail!("its {name} kernels do not give the {whose} results");
        }
        if rows > 1 {
            let cut = results(&self.ops, &[0, rows - 1, rows])?;
            if !cut.iter().zip(&found).all(|(a, b)| a.to_bits() == b.to_bits()) {
                bail!("its {name} kernels give other bits when the rows are cut in two");
            }
        }
        Ok(())
    }

    /// The same for an operation that keeps nothing from one row to the next.
    fn each(
        &self,
        name: &str,
        rows: usize,
        widths: &[usize],
        run: impl Fn(&Backend, &[Tensor]) -> Result<Tensor>,
    ) -> Result<()> {
        self.product((name, BF16), rows, widths, run)
    }

    /// The same for products with weights of a format.
    fn product(
        &self,
        (name, format): (&str, usize),
        rows: usize,
        widths: &[usize],
        run: impl Fn(&Backend, &[Tensor]) -> Result<Tensor>,
    ) -> Result<()> {
        let is_exact = self.gpu.is_exact(format);
        let each =
            |ops: &Backend, parts: &[Vec<Tensor>]| parts.iter().map(|x| run(ops, x)).collect();
        self.compare((name, if is_exact { 0.0 } else { TOLERANCE }), rows, widths, each)
    }

    pub(in crate::gpu) fn linear(
        &self,
        format: usize,
        outputs: usize,
        cols: usize,
        rows: usize,
    ) -> Result<()> {
        let w = [3, outputs].map(|outputs| self.sample(format, outputs, cols));
        self.product(("matmul", format), rows, &[cols], |ops, x| {
            ops.join_columns(&ops.linears(&x[0], [w[0].matrix()?, w[1].matrix()?])?)
        })
    }

    /// Weights that are read where they lie: again after the host has put others there, and in pages
    /// that have been given back in between, as those of a cache that shrinks and grows are.
    pub(super) fn in_place(&self) -> Result<()> {
        let mut slot = memmap2::MmapMut::map_anon(64 << 10)?;
        self.refilled(&mut slot[100..])?;
        // SAFETY: the range lies within the mapping, which nothing is using.
        unsafe { deltafin_sys::memory::release(slot[16 << 10..].as_mut_ptr(), 16 << 10) }?;
        self.refilled(&mut slot[100..])
    }

    fn refilled(&self, slot: &mut [u8]) -> Result<()> {
        // SAFETY: the slot outlives the result.
        let (gpu, registered) = (&self.gpu, unsafe { self.gpu.register(slot, Contents::Experts) }?);
        for sample in [(); 2].map(|()| self.sample(BF16, 8, 64)) {
            let bytes = &mut slot[20_000..][..sample.bytes.len()];
            bytes.copy_from_slice(&sample.bytes);
            let matrix = Matrix::bf16(bytes, 64)?;
            // SAFETY: the bytes stay as they are until this is dropped.
            let placed = unsafe { gpu.place(&[matrix], Some(&registered)) }?;
            self.each("no-copy", 1, &[64], |ops, x| {
                ops.linear(&x[0], if ops.gpu().is_some() { placed.matrix(0) } else { matrix })
            })?;
        }
        Ok(())
    }

    pub(super) fn carriers(&self) -> Result<()> {
        self.each("copying", 3, &[8], |ops, x| {
            let (rows, part) = (x[0].dim(0)? as u32, ops.columns(&ops.scale(&x[0], 0.3)?, 2, 4)?);
            let twice = ops.join(&[part.clone(), ops.copy(&part)?])?;
            ops.select(&twice, &(rows..2 * rows).collect::<Vec<_>>())
        })
    }

    pub(in crate::gpu) fn heads(
        &self,
        format: usize,
        heads: usize,
        (keys, values, extra): (usize, usize, usize),
        cols: usize,
        rows: usize,
    ) -> Result<()> {
        let w = self.sample(format, heads * (keys + values), cols);
        self.product(("head matmul", format), rows, &[heads * cols], |ops, x| {
            ops.head_linear(&x[0], w.matrix()?, heads, keys..keys + values)
        })?;
        self.each("transposed matmul", rows, &[heads * (keys + extra)], |ops, x| {
            ops.head_absorb(&x[0], w.matrix()?, heads, keys)
        })
    }

    pub(in crate::gpu) fn mixture(
        &self,
        format: usize,
        (width, inner): (usize, usize),
        (experts, top_k): (usize, usize),
        rows: usize,
    ) -> Result<()> {
        let shapes = [(inner, width), (inner, width), (width, inner)];
        let sample = |_| shapes.map(|(rows, cols)| self.sample(format, rows, cols));
        let (samples, mut mlps) = ((0..experts).map(sample).collect::<Vec<_>>(), Vec::new());
        for (id, [gate, up, down]) in samples.iter().enumerate().rev() {
            let (gate, up, down) = (gate.matrix()?, up.matrix()?, down.matrix()?);
            mlps.push((id as u32, Mlp { gate, up, down }));
        }
        self.product(("MLP", format), rows, &[width], |ops, x| {
            ops.mlp(&x[0], mlps[0].1, Activation::Silu)
        })?;
        let activation = Activation::Situ { gate_cap: 4.0, up_cap: 25.0 };
        self.product(("MLP", format), 1, &[width], |ops, x| ops.mlp(&x[0], mlps[0].1, activation))?;
        self.each("mixture", rows, &[width, experts], |ops, x| {
            let routes = ops.route(&x[1], Scoring::Softmax, top_k)?;
            let mut mixture = Mixture::new(ops, x[0].clone(), &routes, activation)?;
            let (early, late) = mlps.split_at(x[0].dim(0)? % experts);
            mixture.add(late).and_then(|()| mixture.add(early))?;
            mixture.finish()
        })
    }

    pub(in crate::gpu) fn attention(
        &self,
        empty: KvCache,
        heads: usize,
        past: usize,
        rows: usize,
    ) -> Result<()> {
        let [a, b] = empty.parts().map(|(width, _)| width * empty.groups);
        let earlier = [a, b].map(|width| self.values(past * width));
        let filled = |ops: &Backend| -> Result<KvCache> {
            let [a, b] = earlier.each_ref().map(|x| ops.upload(x.clone(), x.len() / past));
            let mut cache = empty.clone();
            cache.append(ops, &a?, &b?).map(|()| cache)
        };
        let width = heads * empty.key_width;
        self.compare(("attention", TOLERANCE), rows, &[width, a, b], |ops, parts| {
            let mut cache = filled(ops)?;
            let attend = |x: &Vec<Tensor>| {
                let mut fork = cache.clone();
                cache.append(ops, &x[1], &x[2])?;
                fork.append(ops, &x[1].narrow(0, x[1].dim(0)? - 1, 1)?, &x[2].narrow(0, 0, 1)?)?;
                ops.attention(&x[0], &cache, 0.2)
            };
            parts.iter().map(attend).collect()
        })?;
        self.each("unmasked attention", rows.min(past), &[width], |ops, x| {
            ops.unmasked_attention(&x[0], &filled(ops)?, 0.2)
        })
    }

    /// The indexer for `rows` after `past` positions. Its inputs are multiples of `grain`. With a coarse
    /// one the scores are exact in any order, and often tie.
    pub(in crate::gpu) fn indexer(
        &self,
        (heads, dim): (usize, usize),
        (past, rows): (usize, usize),
        top_k: usize,
        grain: f32,
    ) -> Result<()> {
        let [weight, bias] = [(); 2].map(|()| Vector::from(self.values(dim)));
        self.each("centred norm", rows, &[dim], |ops, x| {
            ops.centred_norm(&x[0], &weight, &bias, 0.01)
        })?;
        let [q, weights, keys] = [rows * heads * dim, rows * heads, (past + rows) * dim]
            .map(|len| self.values(len).iter().map(|x| (x / grain).round() * grain).collect());
        // The inputs that it is given only tell how the rows are cut.
        self.compare(("indexer", 0.0), rows, &[1], |ops, parts| {
            let rows_of = |all: &Vec<f32>, width: usize, start: usize, len: usize| {
                ops.upload(all[start * width..][..len * width].to_vec(), width)
            };
            let mut cache = KvCache::keys(dim);
            cache.append_keys(ops, &rows_of(&keys, dim, 0, past)?)?;
            let choose = |x: &Vec<Tensor>| {
                let (start, len) = (cache.positions() - past, x[0].dim(0)?);
                cache.append_keys(ops, &rows_of(&keys, dim, past + start, len)?)?;
                let q = rows_of(&q, heads * dim, start, len)?;
                ops.choose_positions(&q, &rows_of(&weights, heads, start, len)?, &cache, top_k)
            };
            parts.iter().map(choose).collect()
        })
    }

    /// Each row has other positions, from among twice as many.
    pub(in crate::gpu) fn sparse_attention(
        &self,
        (latent, extra): (usize, usize),
        heads: usize,
        top_k: usize,
        rows: usize,
    ) -> Result<()> {
        let [a, b] = [latent, extra].map(|width| self.values((2 * top_k + rows) * width));
        let position = |at: usize| (at % top_k * 2 + usize::from(self.byte() / 128)) as f32;
        let chosen: Vec<_> = (0..rows * top_k).map(position).collect();
        let width = heads * (latent + extra);
        self.compare(("sparse attention", TOLERANCE), rows, &[width], |ops, parts| {
            let (mut cache, mut done) = (KvCache::latent(latent, extra), 0);
            cache.append(ops, &ops.upload(a.clone(), latent)?, &ops.upload(b.clone(), extra)?)?;
            let chosen = ops.upload(chosen.clone(), top_k)?;
            let attend = |x: &Vec<Tensor>| {
                let chosen = chosen.narrow(0, done, x[0].dim(0)?)?;
                done += chosen.dim(0)?;
                ops.sparse_attention(&x[0], &cache, &chosen, 0.2)
            };
            parts.iter().map(attend).collect()
        })
    }

    pub(in crate::gpu) fn kda(
        &self,
        heads: usize,
        dim: usize,
        taps: usize,
        rows: usize,
    ) -> Result<()> {
        let wide = heads * dim;
        let conv = [(); 3].map(|()| self.values(wide * taps));
        let conv = conv.each_ref().map(Vec::as_slice);
        let weights = KdaWeights::new(conv, self.values(wide), &self.values(heads), -5.0)?;
        self.compare(("KDA", TOLERANCE), rows, &[wide, wide, wide, wide, heads], |ops, parts| {
            let mut state = KdaState::default();
            let advance = |x: &Vec<Tensor>| {
                let [q, k, v, decay, beta] = std::array::from_fn(|index| x[index].clone());
                ops.kda(&KdaInput { qkv: [q, k, v], decay, beta }, &weights, &mut state)
            };
            parts.iter().map(advance).collect()
        })
    }

    /// `width` is even.
    pub(in crate::gpu) fn rowwise(&self, rows: usize, width: usize, blocks: usize) -> Result<()> {
        let small = || self.values(width).into_iter().map(|value| value / (width as f32).sqrt());
        let [query, norm] = [(); 2].map(|()| Vector::from(small().collect::<Vec<_>>()));
        let weights = MixWeights { query, norm, eps: 0.01 };
        self.each("norm", rows, &[2 * width], |ops, x| ops.rms_norm(&x[0], &weights.norm, 0.01))?;
        self.each("gated norm", rows, &[2 * width; 2], |ops, x| {
            ops.gated_norm(&x[0], &weights.norm, 0.01, &x[1])
        })?;
        self.each("sum", rows, &[width; 3], |ops, x| {
            ops.add_sum(&x[0], &[ops.add(&x[0], &x[1])?, x[2].clone()])
        })?;
        // Some of these gates are beyond the range of the exponential.
        self.each("gate", rows, &[width; 2], |ops, x| {
            ops.sigmoid_gate(&x[0], &ops.scale(&x[1], 50.0)?)
        })?;
        for form in [Gelu::Tanh, Gelu::Erf] {
            // The forms differ too little for the usual tolerance to tell them apart.
            self.compare(("GELU", TOLERANCE / 50.0), rows, &[width], |ops, parts| {
                parts.iter().map(|x| ops.gelu(&ops.scale(&x[0], 3.0)?, form)).collect()
            })?;
        }
        self.each("AttnRes", rows, &vec![width; blocks + 1], |ops, x| {
            let mut last = x[0].clone();
            let first = ops.mix_and_norm(&x[1..], &mut last, None, &weights)?;
            let second = ops.mix_and_norm(&x[1..], &mut last, Some(first), &weights)?;
            ops.mix_and_norm(&[second], &mut last, None, &weights)
        })?;
        self.each("rotation", rows, &[2 * width, width], |ops, x| ops.rotate(&x[0], &x[1]))?;
        self.each("rotation", rows, &[2 * (width + 3), width], |ops, x| {
            ops.rotate_pairs(&x[0], &x[1], width + 3)
        })
    }

    pub(in crate::gpu) fn routes(&self, rows: usize, experts: usize, top_k: usize) -> Result<()> {
        // Rounding makes ties.
        let rounded = |count| self.values(count).into_iter().map(|x| (x * 8.0).round() / 8.0);
        let (logits, bias) = (rounded(rows * experts).collect::<Vec<_>>(), rounded(experts));
        let bias = Vector::from(bias.map(f32::round).collect::<Vec<_>>());
        for scoring in [Scoring::Sigmoid { bias: &bias, total: 2.0 }, Scoring::Softmax] {
            let [expected, found] = [&self.reference, &self.ops]
                .map(|ops| ops.route(&ops.upload(logits.clone(), experts)?, scoring, top_k));
            let (expected, found) = (expected?, found?);
            let near = |(a, b): (&f32, &f32)| (a - b).abs() <= TOLERANCE;
            if found.ids != expected.ids || !found.weights.iter().zip(&expected.weights).all(near) {
                bail!("its routing kernel does not give the CPU's results");
            }
        }
        Ok(())
    }
}
