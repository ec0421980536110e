//! Kernels at K3's sizes. Weights are used in turn, so that none is still in a cache.

use std::time::Instant;

use anyhow::Result;
use candle_core::Tensor;
use deltafin_kernels::{
    Activation, Backend, DeviceWeights, Gpu, KdaInput, KdaState, KdaWeights, KvCache, Matrix,
    MixWeights, Mixture, Mlp, Routes, Scoring, Target, Vector,
};
use deltafin_storage::synthetic::{Random, Shape};
use serde_json::json;

use crate::spread;

const HIDDEN: usize = Shape::K3.hidden;
const INNER: usize = Shape::K3.inner;
const LATENT: usize = Shape::K3.latent;
/// The least that the copies of a matrix take together: ten times an H100's L2 cache.
const IN_TURN_BYTES: usize = 500 << 20;
const WIDE: usize = 96 * 128;

struct Bench {
    gpu: Gpu,
    ops: Backend,
    random: Random,
}

pub(crate) fn run() -> Result<()> {
    let Some(&target) = Target::built().first() else {
        anyhow::bail!("this build has no GPU; add `--features cuda`");
    };
    let start = Instant::now();
    let gpu = Gpu::open(target)?;
    println!(
        "{}",
        json!({ "name": "open and check", "gpu": gpu.name(), "s": start.elapsed().as_secs_f64() })
    );
    let mut bench = Bench { ops: Backend::on(gpu.clone())?, gpu, random: Random(1) };
    for (format, rows, cols) in [
        ("int8", 4 * WIDE, HIDDEN),
        ("int8", WIDE, HIDDEN),
        ("int8", HIDDEN, WIDE),
        ("int8", LATENT, HIDDEN),
        ("int8", HIDDEN, LATENT),
        ("bf16", WIDE, HIDDEN),
        ("mxfp4", 32 * INNER, LATENT),
        ("mxfp4", 16 * LATENT, INNER),
    ] {
        bench.matmul(format, rows, cols)?;
    }
    [1, 9, 32, 357].into_iter().try_for_each(|rows| bench.experts(rows))?;
    [1, 1024].into_iter().try_for_each(|rows| bench.others(rows))
}

impl Bench {
    fn values(&mut self, len: usize) -> Vec<f32> {
        (0..len).map(|_| self.random.unit()).collect()
    }

    fn tensor(&mut self, rows: usize, width: usize) -> Result<Tensor> {
        let values = self.values(rows * width);
        Ok(self.ops.upload(values, width)?)
    }

    /// Copies of one random matrix, and the bytes of each.
    fn copies(
        &mut self,
        format: &str,
        rows: usize,
        cols: usize,
        least: usize,
    ) -> Result<(Vec<DeviceWeights>, usize)> {
        let (floats, exponents) = (vec![1e-3; rows], vec![120; rows * cols / 32]);
        let (bits, scale_bytes) = match format {
            "int8" => (8, 4 * rows),
            "bf16" => (16, 0),
            _ => (4, exponents.len()),
        };
        let mut bytes = self.random.bytes(rows * cols * bits / 8);
        let matrix = match format {
            "int8" => Matrix::int8(&bytes, &floats, cols)?,
            "bf16" => {
                bytes.iter_mut().skip(1).step_by(2).for_each(|high| *high = *high & 0x81 | 0x3c);
                Matrix::bf16(&bytes, cols)?
            }
            _ => Matrix::mxfp4(&bytes, &exponents, cols)?,
        };
        let size = bytes.len() + scale_bytes;
        let copies = (0..IN_TURN_BYTES.div_ceil(size).max(least)).map(|_| self.gpu.copy(&[matrix]));
        Ok((copies.collect::<Result<_, _>>()?, size))
    }

    /// Prints the time of `run`, and its rates if it moves `bytes` or does `flops`.
    fn time<T>(
        &self,
        name: String,
        (bytes, flops): (usize, usize),
        mut run: impl FnMut(usize) -> candle_core::Result<T>,
    ) -> Result<()> {
        let mut timed = |calls: usize| -> Result<f64> {
            let start = Instant::now();
            (0..calls).try_for_each(|call| run(call).map(drop))?;
            self.gpu.fence()?.wait()?;
            Ok(start.elapsed().as_secs_f64() / calls as f64)
        };
        timed(2)?;
        let calls = (0.01 / timed(2)?).ceil() as usize + 2;
        let times = (0..7).map(|_| Ok(timed(calls)? * 1e6)).collect::<Result<_>>()?;
        let mut line = json!({ "name": name, "us": spread(times) });
        let median = line["us"]["median"].as_f64().unwrap_or(f64::NAN);
        for (key, amount, unit) in [("gb_s", bytes, 1e3), ("tflop_s", flops, 1e6)] {
            if amount > 0 {
                line[key] = json!((amount as f64 / median / unit * 10.0).round() / 10.0);
            }
        }
        println!("{line}");
        Ok(())
    }

    fn matmul(&mut self, format: &str, rows: usize, cols: usize) -> Result<()> {
        let (copies, bytes) = self.copies(format, rows, cols, 2)?;
        for count in if rows == WIDE { &[1, 8, 16, 64, 1024][..] } else { &[1] } {
            let x = self.tensor(*count, cols)?;
            let name = format!("{format} {rows}x{cols}, {count} rows");
            self.time(name, (bytes, 2 * count * rows * cols), |call| {
                self.ops.linear(&x, copies[call % copies.len()].matrix(0))
            })?;
        }
        Ok(())
    }

    /// Sixteen experts that all of the rows chose.
    fn experts(&mut self, rows: usize) -> Result<()> {
        let (wide, narrow) =
            (self.random.bytes(INNER * LATENT / 2), vec![120; INNER * LATENT / 32]);
        let (into, out) =
            (Matrix::mxfp4(&wide, &narrow, LATENT)?, Matrix::mxfp4(&wide, &narrow, INNER)?);
        let experts = (0..32).map(|_| self.gpu.copy(&[into, into, out]));
        let experts = experts.collect::<Result<Vec<_>, _>>()?;
        let mlps = experts.iter().zip((0..16).cycle()).map(|(placed, id)| {
            (id, Mlp { gate: placed.matrix(0), up: placed.matrix(1), down: placed.matrix(2) })
        });
        let (mlps, x) = (mlps.collect::<Vec<_>>(), self.tensor(rows, LATENT)?);
        let ids = (0..16).cycle().take(16 * rows).collect();
        let routes = Routes { top_k: 16, ids, weights: vec![0.1; 16 * rows] };
        let work = (48 * (wide.len() + narrow.len()), 96 * rows * INNER * LATENT);
        self.time(format!("16 experts, {rows} rows"), work, |call| {
            let activation = Activation::Situ { gate_cap: 4.0, up_cap: 25.0 };
            let mut mixture = Mixture::new(&self.ops, x.clone(), &routes, activation)?;
            mixture.add(&mlps[call % 2 * 16..][..16])?;
            mixture.finish()
        })
    }

    fn others(&mut self, rows: usize) -> Result<()> {
        let name = |what: &str| format!("{what}, {rows} rows");
        let (x, weight) = (self.tensor(rows, HIDDEN)?, Vector::from(self.values(HIDDEN)));
        self.time(name("norm"), (0, 0), |_| self.ops.rms_norm(&x, &weight, 1e-5))?;
        self.time(name("sum"), (0, 0), |_| self.ops.add(&x, &x))?;
        let blocks = vec![x.clone(); 4];
        let mix = MixWeights { query: weight.clone(), norm: weight, eps: 1e-5 };
        let mixed = |_| self.ops.mix_and_norm(&blocks, &mut x.clone(), None, &mix);
        self.time(name("AttnRes and its norm"), (0, 0), mixed)?;
        let logits = self.tensor(rows, 896)?;
        self.time(name("routing"), (0, 0), |_| self.ops.route(&logits, Scoring::Softmax, 16))?;

        let (conv, wide) = (self.values(4 * WIDE), self.tensor(rows, WIDE)?);
        let weights = KdaWeights::new([&conv; 3], self.values(WIDE), &self.values(96), -5.0)?;
        let (qkv, beta) = ([(); 3].map(|()| wide.clone()), self.tensor(rows, 96)?);
        let (input, mut state) = (KdaInput { qkv, decay: wide, beta }, KdaState::default());
        self.time(name("KDA"), (0, 0), |_| self.ops.kda(&input, &weights, &mut state))?;

        let (mut cache, q) = (KvCache::latent(512, 64), self.tensor(rows, 96 * 576)?);
        for more in [1024, 18_976] {
            let (latents, extras) = (self.tensor(more, 512)?, self.tensor(more, 64)?);
            cache.append(&self.ops, &latents, &extras)?;
            let flops = 2 * rows * 96 * (cache.positions() - rows / 2) * (576 + 512);
            let name = name(&format!("attention over {}", cache.positions()));
            self.time(name, (0, flops), |_| self.ops.attention(&q, &cache, 0.07))?;
        }
        Ok(())
    }
}
