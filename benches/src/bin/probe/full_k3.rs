//! The full K3 in virtual time. Memory is divided by the real planner, on the real headers, given
//! three quarters of the machine's.

use anyhow::{Context, Result};
use deltafin_model::internal::Vram;
use deltafin_model::{Device, Model, Plan};
use deltafin_storage::projection::{Compute, Drafts, Rig, Routes, project, project_prompt};
use deltafin_storage::synthetic::Shape;
use deltafin_storage::{ExpertSpec, OpenOptions};
use deltafin_tests::full_size;
use serde_json::{Value, json};

const TOP_K: usize = Shape::K3.top_k;
const DSPARK_BYTES: u64 = 2_400_000_000;
/// A sequence with a few hundred tokens.
const STREAM_BYTES: u64 = 1_000_000_000;
const POSITION_BYTES: u64 = 55_296;
const STAGED_ROW_BYTES: u64 = 13_600_000;

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum Workload {
    Plain,
    Prompts,
    Drafts,
    Streams,
}

/// What computes: its memory's bytes a second, its operations a second, and what a further row of a
/// few adds. The last is measured, on two cores with AVX2, and on an H100 with Metal's kernels and with its own.
#[derive(Clone, Copy, PartialEq)]
struct Processor {
    name: &'static str,
    bandwidth: f64,
    flops: f64,
    further_row: f64,
}

const CPU: Processor =
    Processor { name: "CPU-class", bandwidth: 120e9, flops: 1e12, further_row: 0.5 };
const GPU: Processor =
    Processor { name: "GPU-class", bandwidth: 400e9, flops: 8e12, further_row: 0.5 };
const CARD: Processor =
    Processor { name: "24 GB card", bandwidth: 900e9, flops: 30e12, further_row: 0.01 };
const CARD_VRAM: Vram = Vram { bytes: 23 << 30, granule: 2 << 20, margin: 512 << 20 };
const PCIE_4: f64 = 24e9;
/// What the CPU beside the card reads, while the drives and the bus use its memory too.
const BESIDE: f64 = 45e9;

const FOUR_DRIVES: &[f64] = &[13.6e9, 7.1e9, 7.1e9, 5.7e9];
const MACHINES: [(&str, u64, &[f64], Processor); 5] = [
    ("128 GB, four drives", 128, FOUR_DRIVES, GPU),
    ("128 GB, four drives", 128, FOUR_DRIVES, CPU),
    ("64 GB, one drive", 64, &[7.1e9], GPU),
    ("64 GB, one drive", 64, &[7.1e9], CPU),
    ("128 GB, two drives", 128, &[7.1e9, 7.1e9], CARD),
];

/// A row for each machine, with a figure for each of the workload's measures.
pub(crate) fn run(workload: Workload) -> Result<Value> {
    let checkpoint = tempfile::tempdir()?;
    full_size::write(checkpoint.path())?;
    let spec = Shape::K3.expert_spec();
    let mut rows = Vec::new();
    for (machine, gib, rates, processor) in MACHINES {
        let Processor { name, bandwidth, flops, further_row } = processor;
        let plan = |set_aside| {
            let builder = Model::builder(&checkpoint).storage(OpenOptions::default().allow_zeros());
            let (builder, ram) = (builder.threads(16).set_aside(set_aside), (gib << 30) * 3 / 4);
            match processor == CPU {
                true => builder.device(Device::Cpu).plan_for(ram),
                false => builder.plan_for_gpu(ram, (processor == CARD).then_some(CARD_VRAM)),
            }
        };
        let rig = |set_aside| -> Result<Rig> {
            let plan = plan(set_aside)?;
            let rig = Rig::new(rates)
                .cache_bytes(plan.expert_cache)
                .streamed_spine(plan.spine_streamed)
                .compute(Compute::k3_decode(bandwidth), Compute::k3_prefill(flops))
                .further_row(further_row);
            let uploaded = plan.spine_resident + plan.spine_streamed;
            Ok(if plan.vram.is_some() {
                rig.uploads(PCIE_4, uploaded).beside(BESIDE, CPU.flops)
            } else {
                rig
            })
        };
        let figures = match workload {
            Workload::Plain => plain(&spec, rig)?,
            Workload::Prompts => prompts(&spec, &plan(0)?, &rig(0)?)?,
            Workload::Drafts => drafts(&spec, rig, bandwidth)?,
            Workload::Streams => streams(&spec, rig)?,
        };
        rows.push(json!({
            "name": format!("{machine}, {name}"),
            "drives": rates, "memory_bytes_per_s": bandwidth, "flops": flops, "figures": figures,
        }));
    }
    Ok(rows.into())
}

fn plain(spec: &ExpertSpec, rig: impl Fn(u64) -> Result<Rig>) -> Result<Value> {
    let routes = Routes::generate(spec, TOP_K, 16, 160)?;
    let late = |context: usize| -> Result<f64> {
        let rig = rig(context as u64 * POSITION_BYTES)?.context(context);
        Ok(project(&routes, &rig)?.decode_tokens_per_second)
    };
    let figures = project(&routes, &rig(0)?)?;
    Ok(json!({
        "Decode, tokens/s": figures.decode_tokens_per_second,
        "Cache hits, %": 100.0 * figures.hit_rate,
        "After 20,000 tokens": late(20_000)?,
        "After 100,000 tokens": late(100_000)?,
    }))
}

fn prompts(spec: &ExpertSpec, plan: &Plan, rig: &Rig) -> Result<Value> {
    let mut figures = json!({});
    for (tokens, name) in [(500, "500"), (20_000, "20,000"), (100_000, "100,000")] {
        let passes = plan.passes(tokens).context("a prompt does not fit")?;
        figures[format!("{name} tokens, minutes")] =
            (project_prompt(spec, TOP_K, rig, &passes)? / 60.0).into();
        if tokens > 500 {
            figures[format!("{name} tokens, passes")] = passes.len().into();
        }
    }
    figures["Longest context"] = plan.max_context.into();
    Ok(figures)
}

fn drafts(spec: &ExpertSpec, rig: impl Fn(u64) -> Result<Rig>, bandwidth: f64) -> Result<Value> {
    let routes = Routes::generate(spec, TOP_K, 16, 384)?;
    let speed = |drafts, set_aside| -> Result<f64> {
        Ok(project(&routes, &rig(set_aside)?.drafts(drafts))?.decode_tokens_per_second)
    };
    let mut speeds = json!({ "Plain, tokens/s": speed(Drafts::default(), 0)? });
    for width in [1, 2, 3, 7] {
        let dspark = Drafts::dspark(bandwidth)[width - 1];
        speeds[format!("DSpark, width {width}")] = speed(dspark, DSPARK_BYTES)?.into();
    }
    let routes = Routes::generate(spec, TOP_K, 16, 960)?;
    for rows in [64, 192] {
        let perfect = Drafts { length: rows - 1, tokens_per_pass: rows as f64, seconds: 0.0 };
        let rig = rig(rows as u64 * STAGED_ROW_BYTES)?.drafts(perfect);
        speeds[format!("Copying, {rows} rows")] =
            project(&routes, &rig)?.decode_tokens_per_second.into();
    }
    Ok(speeds)
}

/// A pass over several streams is one over a block of guesses that are all right, on other routes.
fn streams(spec: &ExpertSpec, rig: impl Fn(u64) -> Result<Rig>) -> Result<Value> {
    let speed = |streams: usize| -> Result<f64> {
        let routes = Routes::generate(spec, TOP_K, 0, 160 * streams)?.interleaved(streams);
        let rows = Drafts { length: streams - 1, tokens_per_pass: streams as f64, seconds: 0.0 };
        let rig = rig((streams as u64 - 1) * STREAM_BYTES)?.drafts(rows);
        Ok(project(&routes, &rig)?.decode_tokens_per_second)
    };
    let (one, eight) = (speed(1)?, speed(8)?);
    Ok(json!({ "Eight ÷ one": eight / one, "One stream, tokens/s": one, "Eight in all": eight }))
}
