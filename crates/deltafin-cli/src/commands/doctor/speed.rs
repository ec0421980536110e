//! The drives' measured rates, and the speed that follows from them.

use std::hint::black_box;
use std::path::Path;
use std::sync::Barrier;
use std::thread;
use std::time::Instant;

use anyhow::Result;
use deltafin_model::{Plan, Spine};
use deltafin_storage::projection::{Compute, PromptPass, Rig, Routes, project, project_prompt};
use deltafin_storage::{ExpertSpec, Weights};
use deltafin_sys::size;

/// Enough tokens for the cache to have learnt which experts recur.
const TOKENS: usize = 96;
/// A question, and the first request of a coding agent.
const PROMPTS: [(usize, &str); 2] = [(500, "500"), (20_000, "20,000")];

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
    let (memory, flops) = (memory_rate(plan.threads), plan.measure_flops()?);
    let layers = spec.layers().len() as f64;
    let in_ram = (plan.spine_resident + plan.spine_streamed) as f64 / layers;
    let expert = spec.expert_bytes() as f64 / memory;
    let decode = Compute { attention: in_ram / memory, expert, ..Compute::default() };
    let spine = in_ram + plan.vram.as_ref().map_or(0, |vram| vram.spine) as f64 / layers;
    let prefill = Compute {
        attention: spine * if plan.spine == Spine::Int8 { 2.0 } else { 1.0 } / flops,
        shared: 0.0,
        expert: 2.0 * spec.expert_weights() as f64 / flops,
        context: plan.attention_flops as f64 / layers / flops,
    };
    let quantises = plan.spine == Spine::Int8 && !weights.has_int8();
    let streamed = |bytes: u64| bytes * if quantises { 2 } else { 1 };
    let rig = Rig::new(&rates)
        .copies(copies.min(rates.len()))
        .cache_bytes(plan.expert_cache)
        .streamed_spine(streamed(plan.spine_streamed))
        .compute(decode, prefill);
    let figures = project(&Routes::generate(spec, top_k, 1, TOKENS)?, &rig)?;
    let speed = match figures.decode_tokens_per_second {
        rate if rate >= 1.0 => format!("{rate:.1} tokens a second"),
        rate => format!("a token in {:.1} seconds", 1.0 / rate),
    };
    outln!(
        "speed:   at best {speed}{}",
        if streams { ", once its experts are on disk" } else { "" }
    )?;
    for (tokens, name) in PROMPTS {
        let Some(passes) = plan.passes(tokens) else {
            outln!("prompt:  {name} tokens do not fit")?;
            continue;
        };
        let pass = |&pass: &PromptPass| PromptPass {
            streamed_spine: streamed(pass.streamed_spine),
            ..pass
        };
        // With very little memory there are thousands of passes, of which the longest stand for all.
        let sample: Vec<_> = passes.iter().take(4).map(pass).collect();
        let seconds =
            project_prompt(spec, top_k, &rig, &sample)? * passes.len() as f64 / sample.len() as f64;
        let passes = match passes.len() {
            1 => "one pass".into(),
            count => format!("{count} passes"),
        };
        outln!("prompt:  {name} tokens in {} at best, in {passes}", wait(seconds))?;
    }
    outln!(
        "         each a projection from these drives, {}/s of memory and {:.0} GFLOP/s; \
         `deltafin benchmark` measures",
        size::decimal(memory as u64),
        flops / 1e9
    )
}

fn wait(seconds: f64) -> String {
    match seconds {
        ..10.0 => format!("{seconds:.1} seconds"),
        ..120.0 => format!("{seconds:.0} seconds"),
        ..7200.0 => format!("{:.0} minutes", seconds / 60.0),
        _ => format!("{:.1} hours", seconds / 3600.0),
    }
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
