//! The arms of `cargo xtask bench` that need what the `deltafin` command does not offer: paced
//! drives, lookahead turned off, and generation that ignores stop ids. Each prints one JSON object.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};
use clap::Parser;
use deltafin_model::{Device, Feed, Model, Sequence, Settings, Spine};
use deltafin_storage::cache::{CacheOptions, Emulation};
use deltafin_storage::store::{DriveOptions, Pack, StoreOptions};
use deltafin_storage::{ExpertSpec, OpenOptions, Weights};
use serde_json::{Value, json};

#[derive(Parser)]
enum Probe {
    /// Generates with the cache set up as the flags say
    Run(Request),
    /// Packs a model into the folders 0, 1, ... of OUT, as if they were drives of these rates
    Stripe {
        model: PathBuf,
        out: PathBuf,
        #[arg(value_delimiter = ',')]
        rates: Vec<f64>,
    },
    /// Generates many tokens, then reads as many as a prompt
    Long { model: PathBuf, tokens: usize },
}

#[derive(clap::Args)]
struct Request {
    #[arg(long)]
    model: PathBuf,
    #[arg(long, value_parser = ["int8", "bf16"])]
    spine: String,
    #[arg(long)]
    prompt: Option<String>,
    #[arg(long, value_delimiter = ',')]
    prompt_ids: Vec<u32>,
    #[arg(long)]
    max_new: usize,
    /// Rates in GB/s, with commas between them
    #[arg(long)]
    drives: Option<Emulation>,
    #[arg(long, default_value_t = u64::MAX)]
    expert_cache: u64,
    #[arg(long)]
    no_lookahead: bool,
    /// Runs the prompt once beforehand, in another session, so that its experts are in memory
    #[arg(long)]
    warm: bool,
}

fn main() -> Result<()> {
    match Probe::parse() {
        Probe::Run(args) => println!("{}", run(args)?),
        Probe::Stripe { model, out, rates } => stripe(&model, &out, &rates)?,
        Probe::Long { model, tokens } => println!("{}", long(&model, tokens)?),
    }
    Ok(())
}

fn run(args: Request) -> Result<Value> {
    let config = deltafin_storage::meta_dir(&args.model)?.join("config.json");
    let expert_gb =
        ExpertSpec::from_config(&config, &std::fs::read(&config)?)?.expert_bytes() as f64 / 1e9;
    let model = Model::builder(&args.model)
        .device(Device::Cpu)
        .spine(if args.spine == "int8" { Spine::Int8 } else { Spine::Bf16 })
        .expert_cache(args.expert_cache)
        .tune_cache(|options| {
            args.drives
                .into_iter()
                .fold(options, CacheOptions::emulate)
                .lookahead(!args.no_lookahead)
        })
        .open()?;
    let prompt = args
        .prompt
        .map_or(Ok(args.prompt_ids), |text| anyhow::Ok(model.tokenizer()?.encode(&text)?))?;

    if args.warm {
        model.pass([Feed::ids(model.sequence(), &prompt)]).finish()?;
    }
    let mut session = model.session();
    let mut generation = session.generate(&prompt, &Settings::default().max_new(args.max_new))?;
    let mut ids = vec![generation.next().context("no token was generated")??];
    let first = generation.stats();
    ids.extend(generation.by_ref().collect::<Result<Vec<_>, _>>()?);
    let last = generation.stats();

    let (mut stats, misses) =
        (serde_json::to_value(&last)?, last.cache_misses - first.cache_misses);
    stats["decode_hits"] = json!(last.cache_hits - first.cache_hits);
    stats["decode_misses"] = json!(misses);
    stats["prefill_needed_gb_s"] =
        json!(first.cache_misses as f64 * expert_gb / last.first_token_s);
    stats["decode_needed_gb_s"] =
        json!(misses as f64 * expert_gb / (last.elapsed_s - last.first_token_s));
    Ok(json!({ "output_ids": ids, "stats": stats }))
}

fn stripe(model: &Path, out: &Path, rates: &[f64]) -> Result<()> {
    std::fs::create_dir_all(out)?;
    let mut options = StoreOptions::new(out.join("0"));
    for (index, rate) in rates.iter().enumerate() {
        options = options
            .drive(DriveOptions::new(out.join(index.to_string())).speed((rate * 1e9) as u64));
    }
    Ok(Pack::new(&Weights::open(model, &OpenOptions::default())?, &options)?.run(&|_, _| ())?)
}

/// Greedy decoding by passes, which go on past a stop id.
struct Decoder<'a> {
    model: &'a Model,
    sequence: Option<Sequence>,
    next: u32,
}

impl Decoder<'_> {
    /// Feeds `ids`, and returns the rate in tokens a second.
    fn feed(&mut self, ids: &[u32]) -> Result<f64> {
        let (start, sequence) =
            (Instant::now(), self.sequence.take().unwrap_or_else(|| self.model.sequence()));
        for output in self.model.pass([Feed::ids(sequence, ids)]).finish()? {
            let best = output.logits[0].iter().zip(0..).max_by(|a, b| a.0.total_cmp(b.0));
            (self.next, self.sequence) = (best.map_or(0, |(_, id)| id), Some(output.sequence));
        }
        Ok(ids.len() as f64 / start.elapsed().as_secs_f64())
    }

    fn decode(&mut self, tokens: usize) -> Result<f64> {
        let start = Instant::now();
        (0..tokens).try_for_each(|_| self.feed(&[self.next]).map(drop))?;
        Ok(tokens as f64 / start.elapsed().as_secs_f64())
    }
}

fn long(model: &Path, tokens: usize) -> Result<Value> {
    const WINDOW: usize = 64;
    let model = Model::builder(model).device(Device::Cpu).open()?;
    let prompt: Vec<u32> =
        (0..tokens).map(|index| (index * 7919 % model.vocab_size()) as u32).collect();
    let run = || Decoder { model: &model, sequence: None, next: 1 };
    // Fills the expert cache, so that it neither slows the start nor counts as growth.
    run().feed(&prompt[..tokens / 10])?;
    let short_prefill = run().feed(&prompt[..tokens / 10])?;

    let (before, mut generated) = (resident_mb(), run());
    let early = generated.decode(WINDOW)?;
    generated.decode(tokens.saturating_sub(WINDOW))?;
    let growth = resident_mb().zip(before).map(|(after, before)| after - before);

    let mut prompted = run();
    let long_prefill = prompted.feed(&prompt)?;
    Ok(json!({ "stats": {
        "early_tok_s": early, "late_tok_s": generated.decode(WINDOW)?, "prompted_tok_s": prompted.decode(WINDOW)?,
        "short_prefill_tok_s": short_prefill, "long_prefill_tok_s": long_prefill, "growth_mb": growth,
    }}))
}

fn resident_mb() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib =
        status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?.trim().strip_suffix(" kB")?;
    Some(kib.parse::<f64>().ok()? * 1024.0 / 1e6)
}
