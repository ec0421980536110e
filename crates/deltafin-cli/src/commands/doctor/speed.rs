//! The drives' measured rates, and the speed that follows from them.

use std::hint::black_box;
use std::path::Path;
use std::sync::Barrier;
use std::thread;
use std::time::Instant;

use anyhow::Result;
use deltafin_model::Plan;
use deltafin_storage::projection::{Compute, Rig, Routes, project};
use deltafin_storage::{ExpertSpec, Weights};
use deltafin_sys::size;

/// Enough tokens for the cache to have learnt which experts recur.
const TOKENS: usize = 96;

pub(super) fn report(
    weights: &Weights,
    spec: &ExpertSpec,
    plan: &Plan,
    copies: usize,
    streams: bool,
) -> Result<()> {
    let mut rates = Vec::new();
    for (dir, rate) in weights.measure_drives(spec)? {
        outln!("drive:   {}/s measured in {}", size::decimal(rate), dir.display())?;
        rates.extend((rate > 0).then_some(rate as f64));
    }
    let Some(top_k) = experts_per_token(weights.meta_dir()).filter(|_| !rates.is_empty()) else {
        return outln!("speed:   that of the network, while no expert is on disk");
    };
    let memory = memory_rate(plan.threads);
    let spine = (plan.spine_resident + plan.spine_streamed) as f64 / spec.layers().len() as f64;
    let expert = spec.expert_bytes() as f64 / memory;
    let compute = Compute { attention: spine / memory, shared: 0.0, expert };
    let quantises = plan.spine == deltafin_model::Spine::Int8 && !weights.has_int8();
    let rig = Rig::new(&rates)
        .copies(copies.min(rates.len()))
        .cache_bytes(plan.expert_cache)
        .streamed_spine(plan.spine_streamed * if quantises { 2 } else { 1 })
        .compute(compute, Compute::default());
    let figures = project(&Routes::generate(spec, top_k, 1, TOKENS)?, &rig)?;
    let speed = match figures.decode_tokens_per_second {
        rate if rate >= 1.0 => format!("{rate:.1} tokens a second"),
        rate => format!("a token in {:.1} seconds", 1.0 / rate),
    };
    outln!(
        "speed:   at best {speed}{}\n         a projection from these drives and {}/s of memory; \
         `deltafin benchmark` measures",
        if streams { ", once its experts are on disk" } else { "" },
        size::decimal(memory as u64)
    )
}

/// `None` for a model without routed experts.
pub(super) fn experts_per_token(meta_dir: &Path) -> Option<usize> {
    let config = crate::input::model_config(meta_dir)?;
    let k3 = config["text_config"]["num_experts_per_token"].as_u64();
    k3.or(config["num_experts_per_tok"].as_u64())?.try_into().ok()
}

/// The bytes a second that `threads` threads read from memory, which no kernel can beat.
fn memory_rate(threads: usize) -> f64 {
    const BYTES: usize = 256 << 20;
    let (threads, barrier) = (threads.min(64), Barrier::new(threads.min(64)));
    let read = || {
        let words = vec![1u64; BYTES / 8 / threads];
        let pass = |_| {
            barrier.wait();
            let start = Instant::now();
            black_box(sum(black_box(&words)));
            barrier.wait();
            BYTES as f64 / start.elapsed().as_secs_f64()
        };
        (0..4).map(pass).fold(0.0, f64::max)
    };
    thread::scope(|scope| {
        let readers: Vec<_> = (0..threads).map(|_| scope.spawn(read)).collect();
        readers.into_iter().flat_map(|reader| reader.join()).fold(f64::MAX, f64::min)
    })
}

/// One word of each cache line, so that an unoptimised build is bound by memory too.
fn sum(words: &[u64]) -> u64 {
    words.as_chunks::<8>().0.iter().fold(0, |sum, line| sum ^ line[0])
}
