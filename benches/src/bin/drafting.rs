//! The arms of the drafting benchmarks of `cargo xtask bench`. Each prints one JSON object.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Parser;
use deltafin_model::text::{ChatRequest, Message};
use deltafin_model::{Device, Model, Settings, Spine};
use deltafin_spec::{
    ContextDrafter, Drafter, Drafters, Guess, Request, Session, TextDrafter, Width,
};
use deltafin_storage::ExpertSpec;
use deltafin_storage::cache::Emulation;
use deltafin_storage::projection::{Compute, Drafts, Rig, Routes, project};
use deltafin_tests::full_size;
use serde_json::{Value, json};

#[derive(Parser)]
enum Probe {
    /// Generates through paced drives
    Paced(Paced),
    /// Times each width with a drafter that is right as often as it is told to be
    Known(Known),
    /// Projects the full K3 with DSpark
    Project,
}

#[derive(clap::Args)]
struct Paced {
    model: PathBuf,
    #[arg(long)]
    prompt: String,
    #[arg(long)]
    chat: bool,
    #[arg(long)]
    max_new: usize,
    #[arg(long, default_value_t = 0.0)]
    temperature: f32,
    /// Rates in GB/s, with commas between them
    #[arg(long)]
    drives: Emulation,
    #[arg(long)]
    expert_cache: u64,
    /// Draft as `--draft auto` does: from the context, and with this text drafter
    #[arg(long)]
    auto: Option<PathBuf>,
}

#[derive(clap::Args)]
struct Known {
    model: PathBuf,
    #[arg(long)]
    max_new: usize,
    #[arg(long, value_delimiter = ',')]
    acceptances: Vec<f64>,
    #[arg(long, value_delimiter = ',')]
    widths: Vec<usize>,
}

fn main() -> Result<()> {
    let output = match Probe::parse() {
        Probe::Paced(args) => paced(args)?,
        Probe::Known(args) => known(&args.model, args.max_new, &args.acceptances, &args.widths)?,
        Probe::Project => full_k3()?,
    };
    println!("{output}");
    Ok(())
}

fn paced(args: Paced) -> Result<Value> {
    let model = Model::builder(&args.model)
        .device(Device::Cpu)
        .expert_cache(args.expert_cache)
        .tune_cache(|options| options.emulate(args.drives))
        .open()?;
    let prompt = if args.chat {
        // The template's own system message has today's date in it.
        let system = Message::system("You are a helpful assistant.");
        let request = ChatRequest::new(vec![system, Message::user(args.prompt)]);
        model.tokenizer()?.encode_chat(&request)?.ids
    } else {
        model.tokenizer()?.encode(&args.prompt)?
    };
    let mut drafters = Drafters::default();
    if let Some(dir) = &args.auto {
        drafters = drafters.with(ContextDrafter::default()).with(TextDrafter::open(&model, dir)?);
    }
    let settings = Settings::default().max_new(args.max_new).temperature(args.temperature).seed(1);
    let mut session = Session::new(&model, drafters);
    let mut generation = session.generate(&prompt, &settings)?;
    let ids = generation.by_ref().collect::<Result<Vec<_>, _>>()?;
    let text = model.tokenizer()?.decode(&ids)?;
    Ok(json!({ "output_ids": ids, "text": text, "stats": generation.stats() }))
}

/// Knows the answer, and spoils a share of its positions, the same ones at every width.
struct Rigged {
    tokens: Vec<u32>,
    acceptance: f64,
}

impl Drafter for Rigged {
    fn name(&self) -> &str {
        "rigged"
    }

    fn propose(&mut self, request: Request<'_>) -> deltafin_model::Result<Vec<Guess>> {
        let guess = |(position, &id): (usize, &u32)| {
            // Multiples of the golden ratio spread the misses, so that a short run has its share.
            let is_right = (position as f64 * 0.618_033_988_75).fract() < self.acceptance;
            Guess { id: id ^ u32::from(!is_right), confidence: self.acceptance as f32 }
        };
        Ok(self.tokens.iter().enumerate().skip(request.tokens.len()).map(guess).collect())
    }
}

/// Plain decoding runs before and after each acceptance's arms, and is their yardstick.
fn known(dir: &Path, max_new: usize, acceptances: &[f64], widths: &[usize]) -> Result<Value> {
    const PROMPT: [u32; 2] = [17, 4242];
    let model = Model::builder(dir).device(Device::Cpu).spine(Spine::Int8).open()?;
    let run = |prompt: &[u32], drafters, max_new| -> Result<(Vec<u32>, f64)> {
        let mut session = Session::new(&model, drafters);
        let mut generation = session.generate(prompt, &Settings::default().max_new(max_new))?;
        let ids = generation.by_ref().collect::<Result<Vec<_>, _>>()?;
        Ok(([prompt, &ids].concat(), generation.stats().decode_tok_s))
    };
    // This run also fills the cache, so it is not timed.
    let tokens = run(&PROMPT, Drafters::default(), max_new)?.0;
    let speed = |drafters| {
        let (found, speed) = run(&PROMPT, drafters, max_new)?;
        ensure!(found == tokens, "a drafted run gave other tokens than the plain run");
        Ok(speed)
    };
    let (mut plain, mut rows) = (vec![speed(Drafters::default())?], Vec::new());
    for &acceptance in acceptances {
        let rigged = |width| {
            speed(
                Drafters::default()
                    .with(Rigged { tokens: tokens.clone(), acceptance })
                    .width(width),
            )
        };
        let auto = rigged(Width::Auto)?;
        let fixed = widths.iter().map(|&width| rigged(Width::Fixed(width)));
        rows.push(json!({ "auto": auto, "fixed": fixed.collect::<Result<Vec<_>>>()? }));
        plain.push(speed(Drafters::default())?);
    }
    Ok(json!({ "stats": { "plain": plain, "drafted": rows } }))
}

/// Memory is divided by the real planner, on the real headers, given three quarters of the machine's.
fn full_k3() -> Result<Value> {
    const DSPARK_BYTES: u64 = 2_400_000_000;
    let checkpoint = tempfile::tempdir()?;
    full_size::write(checkpoint.path())?;
    let spec = ExpertSpec::k3(
        1..full_size::LAYERS,
        full_size::EXPERTS,
        full_size::LATENT,
        full_size::INNER,
    );
    let routes = Routes::generate(&spec, 16, 16, 384)?;
    let mut rows = Vec::new();
    for (machine, gib, rates) in [
        ("128 GB, four drives", 128u64, &[13.6e9, 7.1e9, 7.1e9, 5.7e9][..]),
        ("64 GB, one drive", 64, &[7.1e9]),
    ] {
        for (device, bandwidth, flops) in [("GPU-class", 400e9, 8e12), ("CPU-class", 120e9, 1e12)] {
            let speed = |drafts, set_aside| -> Result<f64> {
                let builder = Model::builder(&checkpoint).device(Device::Cpu).threads(16);
                let plan = builder.set_aside(set_aside).plan_for((gib << 30) * 3 / 4)?;
                let rig = Rig::new(rates)
                    .cache_bytes(plan.expert_cache)
                    .streamed_spine(plan.spine_streamed)
                    .compute(Compute::k3_decode(bandwidth), Compute::k3_prefill(flops));
                Ok(project(&routes, &rig.drafts(drafts))?.decode_tokens_per_second)
            };
            let dspark = Drafts::dspark(bandwidth);
            let mut speeds = json!({ "Plain, tokens/s": speed(Drafts::default(), 0)? });
            for width in [1, 2, 3, 7] {
                speeds[format!("DSpark, width {width}")] =
                    speed(dspark[width - 1], DSPARK_BYTES)?.into();
            }
            let perfect = Drafts { guesses: 63, tokens_per_pass: 64.0, seconds: 0.0 };
            speeds["Copying, 64 rows all right"] = speed(perfect, 0)?.into();
            rows.push(json!({
                "name": format!("{machine}, {device}"),
                "drives": rates, "memory_bytes_per_s": bandwidth, "flops": flops, "speeds": speeds,
            }));
        }
    }
    Ok(rows.into())
}
