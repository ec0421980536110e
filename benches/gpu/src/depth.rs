//! Whole tokens and prompts of the [synthetic] K3.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};
use deltafin_cache::{CacheOptions, Delivery, ExpertCache, ExpertUse};
use deltafin_engine::{Engine, Event, Request};
use deltafin_kernels::{Backend, Gpu, Target};
use deltafin_model::{Device, Feed, Model, Settings, Spine, Stats};
use deltafin_storage::synthetic::{Pool, Random, Shape};
use serde_json::{Value, json};

use crate::{spread, synthetic};

const LAYERS: usize = Shape::K3.layers;
const GIB: u64 = 1 << 30;
const SHORT_PROMPT: usize = 2;

#[derive(serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Options {
    /// A folder in memory with 4 GB free.
    dir: PathBuf,
    /// The emulated drives, in GB/s. Each holds every expert.
    drives: Vec<f64>,
    /// The different experts, onto which all are mapped. With more than one, the emulation must
    /// copy the bytes of each read, which takes a machine with memory bandwidth to spare.
    pool: u8,
    /// Fewer make a quick trial.
    layers: u8,
    /// GiB of RAM to plan for.
    ram: u16,
    /// GiB of the GPU to leave free, as if it were a smaller one. The rest is filled.
    vram: Option<u16>,
    /// GB/s to which uploads are held, as if the bus were slower.
    bus: Option<f64>,
    /// Computes on the CPU, for comparison.
    cpu: bool,
    /// Times a token whose experts are all on the GPU.
    resident: bool,
    /// Lengths of prompts to time, one after another through the engine.
    prompts: Vec<usize>,
    /// Tokens to generate after a short prompt, with their experts streamed.
    tokens: usize,
}

impl Default for Options {
    fn default() -> Self {
        let (vram, bus, cpu, resident, prompts) = Default::default();
        let (dir, drives) = ("/dev/shm".into(), vec![13.6, 7.1, 7.1, 5.7]);
        Self {
            dir,
            drives,
            layers: LAYERS as u8,
            pool: 1,
            ram: 40,
            vram,
            bus,
            cpu,
            resident,
            prompts,
            tokens: 24,
        }
    }
}

pub(crate) fn run(options: &Options) -> Result<()> {
    anyhow::ensure!((2..=LAYERS).contains(&options.layers.into()), "give 2 to {LAYERS} layers");
    let dir = tempfile::tempdir_in(&options.dir)?;
    let pool = synthetic::pool(options.layers.into(), options.pool.max(1).into(), &options.drives)?;
    let pool = Arc::new(pool);
    println!("{}", drives_alone(pool.clone())?);

    let weights = synthetic::weights(dir.path(), pool)?;
    let _filling = options.vram.map(fill_vram).transpose()?;
    #[cfg(feature = "cuda")]
    options.bus.inspect(|gb_s| deltafin_kernels::pace_uploads(gb_s * 1e9));
    let start = Instant::now();
    let model = Model::builder(&dir)
        .weights(weights)
        .device(if options.cpu { Device::Cpu } else { Device::Auto })
        .spine(Spine::Int8)
        .ram(u64::from(options.ram) * GIB)
        .open()?;
    let opened = json!({
        "name": "open",
        "label": "synthetic weights on emulated drives",
        "layers": options.layers,
        "pool": options.pool,
        "drives_gb_s": options.drives,
        "bus_gb_s": options.bus,
        "plan": model.plan().to_string().lines().collect::<Vec<_>>(),
        "s": start.elapsed().as_secs_f64(),
    });
    println!("{opened}");

    let read_s = expert_bytes() as f64 / (options.drives.iter().sum::<f64>() * 1e9);
    let mut random = Random(7);
    let mut ids = |len| (0..len).map(|_| (random.word() % 160_000) as u32).collect::<Vec<_>>();
    if options.resident {
        println!("{}", resident(&model, &ids(SHORT_PROMPT))?);
    }
    if options.tokens > 0 {
        println!("{}", streaming(&model, &ids(SHORT_PROMPT), options.tokens, read_s)?);
    }
    let engine = Engine::builder(&model).start()?;
    for &len in &options.prompts {
        println!("{}", prompt(&engine, ids(len), read_s)?);
    }
    Ok(())
}

fn expert_bytes() -> usize {
    Shape::K3.expert_spec().expert_bytes()
}

/// Takes all of the GPU's memory but `left` GiB.
fn fill_vram(left: u16) -> Result<Tensor> {
    let gpu = Gpu::open(Target::Cuda(0))?;
    let bytes = gpu.free_memory()?.saturating_sub(u64::from(left) * GIB);
    Ok(Tensor::zeros(bytes as usize, DType::U8, Backend::on(gpu)?.device())?)
}

/// Whether this machine can emulate the drives: their rate when nothing else is going on.
fn drives_alone(pool: Arc<Pool>) -> Result<Value> {
    let cache = ExpertCache::new(pool, CacheOptions::new(0, 64).prefault())?;
    let wanted: Vec<_> =
        (0..Shape::K3.experts).map(|expert| ExpertUse { expert, rows: 1 }).collect();
    let mut gb_s = 0.0;
    // The first round fills the slots and times the drives.
    for wanted in [&wanted[..128], &wanted] {
        let (start, mut fetch) = (Instant::now(), cache.request(1, wanted)?);
        while !fetch.next(Delivery::AsReady)?.is_empty() {}
        gb_s = (wanted.len() * expert_bytes()) as f64 / 1e9 / start.elapsed().as_secs_f64();
    }
    Ok(json!({ "name": "one layer's experts from the drives alone", "gb_s": gb_s }))
}

/// Computes the same token again and again, until the cache holds its experts, and then times it.
fn resident(model: &Model, prompt: &[u32]) -> Result<Value> {
    let mut sequence =
        model.pass([Feed::ids(model.sequence(), prompt)]).finish()?.remove(0).sequence;
    sequence.set_rollback_point();
    let mut times = Vec::new();
    for _ in 0..40 {
        let start = Instant::now();
        sequence = model.pass([Feed::ids(sequence, &[5])]).finish()?.remove(0).sequence;
        times.push(start.elapsed().as_secs_f64() * 1e3);
        sequence.rewind(prompt.len());
    }
    Ok(json!({ "name": "token with its experts resident", "ms": spread(times.split_off(10)) }))
}

/// `read_s` is the time that the drives together need for one expert.
/// A few tokens follow the prompt, since the spine and the cache come back for them.
fn prompt(engine: &Engine, ids: Vec<u32>, read_s: f64) -> Result<Value> {
    let (len, settings) = (ids.len(), Settings::default().temperature(1.0).seed(1).max_new(5));
    let (_ticket, events) =
        engine.stream(Request::raw(ids).settings(settings).watch_tokens(false))?;
    let mut after = Vec::new();
    for event in events {
        match event {
            Event::TokenDetail(detail) => after.push(detail.stats),
            Event::Failed(error) => return Err(error.into()),
            _ => {}
        }
    }
    let stats = after.first().context("no token was generated")?;
    let [needed_s, missed_s] =
        [stats.cache_hits + stats.cache_misses, stats.cache_misses].map(|n| n as f64 * read_s);
    Ok(json!({
        "name": format!("prompt of {len}"),
        "first_token_s": stats.first_token_s,
        "tok_s": stats.prefill_tok_s,
        "one_read_of_needed_s": needed_s,
        "one_read_of_missed_s": missed_s,
        "passes": stats.passes,
        "spine_read_gb": stats.prefill_spine_bytes as f64 / 1e9,
        "next_tokens_s": after.windows(2).map(|pair| pair[1].elapsed_s - pair[0].elapsed_s).collect::<Vec<_>>(),
        "gpu_shortages": engine.model().counters().gpu_shortages,
        "read_gb": stats.prefill_expert_bytes as f64 / 1e9,
        "guesses": [stats.prefetches_used, stats.prefetches],
        "time": stats.time,
        "drives_busy_s": stats.drives.iter().map(|drive| drive.busy_s).collect::<Vec<_>>(),
    }))
}

/// Samples, since a random model soon repeats itself when it is greedy. The first quarter of the
/// tokens are not counted.
fn streaming(model: &Model, prompt: &[u32], tokens: usize, read_s: f64) -> Result<Value> {
    let (mut session, settings) = (model.session(), Settings::default().temperature(1.0).seed(1));
    let mut generation = session.generate(prompt, &settings.max_new(tokens + 1))?;
    let mut after: Vec<Stats> = Vec::new();
    while generation.next().transpose()?.is_some() {
        after.push(generation.stats());
    }
    let after = &after[(after.len() - 1) / 4..];
    let each = |of: fn(&Stats) -> f64| -> Vec<f64> {
        after.windows(2).map(|pair| of(&pair[1]) - of(&pair[0])).collect()
    };
    let total = |of| each(of).iter().sum::<f64>();
    let (seconds, misses) = (total(|s| s.elapsed_s), total(|s| s.cache_misses as f64));
    Ok(json!({
        "name": "streaming tokens",
        "s": spread(each(|s| s.elapsed_s)),
        "tok_s": (after.len() - 1) as f64 / seconds,
        "share_of_drive_limit": misses * read_s / seconds,
        "hit_rate": 1.0 - misses / total(|s| (s.cache_hits + s.cache_misses) as f64),
        "read_over_missed": total(|s| s.decode_expert_bytes as f64) / (misses * expert_bytes() as f64),
        "guesses": [total(|s| s.prefetches_used as f64), total(|s| s.prefetches as f64)],
        "share_waiting_for_drives": total(|s| s.time.expert_wait_s) / seconds,
        "share_with_first_drive_busy": total(|s| s.drives[0].busy_s) / seconds,
        "gpu_shortages": model.counters().gpu_shortages,
        "cpu_beside_gpu_gb": model.counters().split_bytes as f64 / 1e9,
        "share_in_experts": total(|s| s.time.experts_s) / seconds,
    }))
}
