//! The drives' measured rates, and the speed that follows from them.

use std::hint::black_box;
use std::path::Path;
use std::sync::Barrier;
use std::thread;
use std::time::Instant;

use anyhow::Result;
use deltafin_model::{Plan, Spine};
use deltafin_storage::projection::{
    Compute, Figures, PromptPass, Rig, Routes, project, project_prompt,
};
use deltafin_storage::{ExpertSpec, Weights};
use deltafin_sys::size;

/// Enough tokens for the cache to have learnt which experts recur.
const TOKENS: usize = 96;
/// A question, and the first request of a coding agent.
pub(super) const PROMPTS: [(usize, &str); 2] = [(500, "500"), (20_000, "20,000")];
/// Enough where every token repeats the same experts, and too few for the others to come round.
const REPEATING_TOKENS: usize = 40;

/// What this machine does in a second.
#[derive(Clone)]
pub(super) struct Rates {
    /// The bytes that each drive reads.
    drives: Vec<f64>,
    memory: f64,
    flops: f64,
}

impl Rates {
    /// Adds the rates of the plan's memory and device to those of the `drives`.
    pub(super) fn measure(drives: Vec<f64>, plan: &Plan) -> Result<Self> {
        Ok(Self { drives, memory: memory_rate(plan.threads), flops: plan.measure_flops()? })
    }
}

/// A model on this machine, in virtual time.
#[derive(Clone)]
pub(super) struct Projection<'a> {
    pub(super) spec: &'a ExpertSpec,
    pub(super) top_k: usize,
    pub(super) plan: &'a Plan,
    pub(super) rates: Rates,
    pub(super) copies: usize,
    /// Whether the streamed spine is read as BF16, and quantised for every pass.
    pub(super) quantises: bool,
}

impl Projection<'_> {
    /// With routes like Kimi K3's.
    pub(super) fn decode(&self) -> Result<Figures> {
        Ok(project(&Routes::generate(self.spec, self.top_k, 1, TOKENS)?, &self.rig())?)
    }

    /// The tokens a second if this share of their experts is cached.
    pub(super) fn decode_hitting(&self, hit_rate: f64) -> Result<f64> {
        let (routes, cache) = Routes::repeating(self.spec, self.top_k, hit_rate, REPEATING_TOKENS)?;
        Ok(project(&routes, &self.rig().cache_bytes(cache))?.decode_tokens_per_second)
    }

    /// The seconds and the passes that a prompt takes, if it fits.
    pub(super) fn prompt(&self, tokens: usize) -> Result<Option<(f64, usize)>> {
        let Some(passes) = self.plan.passes(tokens) else { return Ok(None) };
        let pass = |&pass: &PromptPass| PromptPass {
            streamed_spine: self.streamed(pass.streamed_spine),
            ..pass
        };
        // With very little memory there are thousands of passes, of which the longest stand for all.
        let sample: Vec<_> = passes.iter().take(4).map(pass).collect();
        let seconds = project_prompt(self.spec, self.top_k, &self.rig(), &sample)?;
        Ok(Some((seconds * passes.len() as f64 / sample.len() as f64, passes.len())))
    }

    /// The same with one more drive like the fastest.
    pub(super) fn with_another_drive(&self) -> Self {
        let mut more = self.clone();
        more.rates.drives.push(self.rates.drives.iter().copied().fold(0.0, f64::max));
        more
    }

    fn streamed(&self, bytes: u64) -> u64 {
        bytes * if self.quantises { 2 } else { 1 }
    }

    fn rig(&self) -> Rig {
        let Self { spec, plan, rates: Rates { drives, memory, flops }, .. } = self;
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
        Rig::new(drives)
            .copies(self.copies.min(drives.len()))
            .cache_bytes(plan.expert_cache)
            .streamed_spine(self.streamed(plan.spine_streamed))
            .compute(decode, prefill)
    }
}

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
    let rates = Rates::measure(rates, plan)?;
    let quantises = plan.spine == Spine::Int8 && !weights.has_int8();
    let projection = Projection { spec, top_k, plan, rates, copies, quantises };
    let speed = pace(projection.decode()?.decode_tokens_per_second);
    outln!(
        "speed:   at best {speed}{}",
        if streams { ", once its experts are on disk" } else { "" }
    )?;
    for (tokens, name) in PROMPTS {
        let Some((seconds, passes)) = projection.prompt(tokens)? else {
            outln!("prompt:  {name} tokens do not fit")?;
            continue;
        };
        let passes = match passes {
            1 => "one pass".into(),
            count => format!("{count} passes"),
        };
        outln!("prompt:  {name} tokens in {} at best, in {passes}", wait(seconds))?;
    }
    outln!(
        "         each a projection from these drives, {}/s of memory and {:.0} GFLOP/s; \
         `deltafin benchmark` measures",
        size::decimal(projection.rates.memory as u64),
        projection.rates.flops / 1e9
    )
}

pub(super) fn pace(tokens_per_second: f64) -> String {
    match tokens_per_second {
        1.0.. => format!("{tokens_per_second:.1} tokens a second"),
        _ => format!("a token in {:.1} seconds", 1.0 / tokens_per_second),
    }
}

pub(super) fn wait(seconds: f64) -> String {
    match seconds {
        ..10.0 => format!("{seconds:.1} seconds"),
        ..120.0 => format!("{seconds:.0} seconds"),
        ..7200.0 => format!("{:.0} minutes", seconds / 60.0),
        _ => format!("{:.1} hours", seconds / 3600.0),
    }
}

/// `None` for a model without routed experts.
pub(super) fn experts_per_token(meta_dir: &Path) -> Option<usize> {
    let config = deltafin_storage::model_config(meta_dir)?;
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
