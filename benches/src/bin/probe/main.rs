//! The arms of `cargo xtask bench` that need what the `deltafin` command does not offer: paced
//! drives, prefetch turned off, and generation that ignores stop ids. Each prints one JSON object.

mod agent;
mod drafting;
mod full_k3;
mod long;
mod project;
mod serving;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Parser;
use deltafin_benches::long_context;
use deltafin_io::{EmulatedDrive, Emulation};
use deltafin_model::{Device, Feed, Model, Settings, Spine};
use deltafin_storage::projection::Rig;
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
    /// Projects the speed of the full K3 on several machines
    Project { workload: full_k3::Workload },
    /// Generates through paced drives, with or without drafts
    Paced(drafting::Paced),
    /// Times each width with a drafter that is right as often as it is told to be
    Known(drafting::Known),
    /// Times the first token of a second turn, with snapshots in a new folder inside WORK
    SecondTurn { model: PathBuf, work: PathBuf },
    /// Runs an agent's session inside WORK, with a prefix cache that stands for this many GB of memory
    Agent { work: PathBuf, memory_gb: f64 },
    /// Reports the peak memory of many prompts within RAM bytes
    Prompts { model: PathBuf, work: PathBuf, ram: u64 },
    /// Answers eight questions through paced drives
    Streams(serving::Streams),
    /// Generates many tokens, then reads as many as a prompt
    Long { model: PathBuf, tokens: usize },
    /// Times slices of K3.1 and K3 after 2,000 and 32,000 tokens, with 3.3 GB of scratch files in WORK
    LongDecode { work: PathBuf },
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
    #[arg(long, value_delimiter = ',')]
    drives: Vec<f64>,
    #[arg(long, default_value_t = u64::MAX)]
    expert_cache: u64,
    #[arg(long)]
    no_prefetch: bool,
    /// In bytes
    #[arg(long)]
    ram: Option<u64>,
    /// Runs the prompt once beforehand, in another session, so that its experts are in memory
    #[arg(long)]
    warm: bool,
    /// Also projects this run, from its routes and this many copies on the drives
    #[arg(long, value_name = "COPIES")]
    project: Option<usize>,
}

fn main() -> Result<()> {
    match Probe::parse() {
        Probe::Run(args) => println!("{}", run(args)?),
        Probe::Stripe { model, out, rates } => stripe(&model, &out, &rates)?,
        Probe::Long { model, tokens } => println!("{}", long::run(&model, tokens)?),
        Probe::LongDecode { work } => println!("{}", long_context::decode(&work, Device::Cpu)?),
        Probe::Project { workload } => println!("{}", full_k3::run(workload)?),
        Probe::Paced(args) => println!("{}", drafting::paced(args)?),
        Probe::Known(args) => println!("{}", drafting::known(&args)?),
        Probe::SecondTurn { model, work } => println!("{}", serving::second_turn(&model, &work)?),
        Probe::Agent { work, memory_gb } => println!("{}", agent::run(&work, memory_gb * 1e9)?),
        Probe::Prompts { model, work, ram } => {
            println!("{}", serving::prompts(&model, &work, ram)?)
        }
        Probe::Streams(args) => println!("{}", serving::streams(args)?),
    }
    Ok(())
}

fn run(args: Request) -> Result<Value> {
    let config = deltafin_storage::meta_dir(&args.model)?.join("config.json");
    let spec = ExpertSpec::from_config(&config, &std::fs::read(&config)?)?;
    let expert_gb = spec.expert_bytes() as f64 / 1e9;
    let rates: Vec<_> = args.drives.iter().map(|rate| rate * 1e9).collect();
    let drives = rates.iter().map(|&rate| EmulatedDrive::new().paced(rate));
    let mut builder = Model::builder(&args.model)
        .device(Device::Cpu)
        .spine(if args.spine == "int8" { Spine::Int8 } else { Spine::Bf16 })
        .expert_cache(args.expert_cache)
        .tune_cache(|options| options.prefetch(!args.no_prefetch));
    if !rates.is_empty() {
        builder = builder.storage(OpenOptions::default().emulate(Emulation::new(drives)?));
    }
    if let Some(ram) = args.ram {
        builder = builder.ram(ram);
    }
    let model = builder.open()?;
    let prompt = args
        .prompt
        .map_or(Ok(args.prompt_ids), |text| anyhow::Ok(model.tokenizer()?.encode(&text)?))?;

    if args.warm {
        model.pass([Feed::ids(model.sequence(), &prompt)]).finish()?;
    }
    let mut session = model.session();
    let mut generation =
        session.generate(&prompt, &Settings::default().max_new(args.max_new).trace_routes(true))?;
    let mut ids = vec![generation.next().context("no token was generated")??];
    let first = generation.stats();
    ids.extend(generation.by_ref().collect::<Result<Vec<_>, _>>()?);
    let last = generation.stats();

    let (mut stats, misses) =
        (serde_json::to_value(&last)?, last.cache_misses - first.cache_misses);
    stats["decode_hits"] = json!(last.cache_hits - first.cache_hits);
    stats["decode_misses"] = json!(misses);
    let prefill_gb = first.cache_misses as f64 * expert_gb + last.prefill_spine_bytes as f64 / 1e9;
    let decode_gb = misses as f64 * expert_gb + last.decode_spine_bytes as f64 / 1e9;
    stats["decode_needed_gb"] = json!(decode_gb);
    stats["prefill_needed_gb_s"] = json!(prefill_gb / last.first_token_s);
    stats["decode_needed_gb_s"] = json!(decode_gb / (last.elapsed_s - last.first_token_s));
    if let Some(copies) = args.project {
        let rig = Rig::new(&rates).copies(copies).cache_bytes(model.plan().expert_cache);
        let figures = project::run(&spec, rig, &generation.take_routes(), [&first, &last])?;
        stats["projected_tok_s"] = json!(figures.decode_tokens_per_second);
        stats["projected_first_token_s"] = json!(figures.prefill_seconds);
    }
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
