//! The full K3 in virtual time. Memory is divided by the real planner, on the real headers, given
//! three quarters of the machine's.

use anyhow::Result;
use deltafin_model::{Device, Model};
use deltafin_storage::projection::{Compute, Drafts, Rig, Routes, project};
use deltafin_storage::{ExpertSpec, OpenOptions};
use deltafin_tests::full_size;
use serde_json::{Value, json};

const TOP_K: usize = 16;
const DSPARK_BYTES: u64 = 2_400_000_000;
/// A sequence with a few hundred tokens.
const STREAM_BYTES: u64 = 1_000_000_000;

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum Workload {
    Plain,
    Drafts,
    Streams,
}

/// A row for each machine, with a figure for each of the workload's measures.
pub(crate) fn run(workload: Workload) -> Result<Value> {
    use full_size::{EXPERTS, INNER, LATENT, LAYERS};

    let checkpoint = tempfile::tempdir()?;
    full_size::write(checkpoint.path())?;
    let spec = ExpertSpec::k3(1..LAYERS, EXPERTS, LATENT, INNER);
    let mut rows = Vec::new();
    for (machine, gib, rates) in [
        ("128 GB, four drives", 128u64, &[13.6e9, 7.1e9, 7.1e9, 5.7e9][..]),
        ("64 GB, one drive", 64, &[7.1e9]),
    ] {
        for (device, bandwidth, flops) in [("GPU-class", 400e9, 8e12), ("CPU-class", 120e9, 1e12)] {
            let rig = |set_aside| -> Result<Rig> {
                let builder = Model::builder(&checkpoint)
                    .storage(OpenOptions::default().allow_zeros())
                    .device(Device::Cpu)
                    .threads(16);
                let plan = builder.set_aside(set_aside).plan_for((gib << 30) * 3 / 4)?;
                let rig = Rig::new(rates).cache_bytes(plan.expert_cache);
                let compute = (Compute::k3_decode(bandwidth), Compute::k3_prefill(flops));
                Ok(rig.streamed_spine(plan.spine_streamed).compute(compute.0, compute.1))
            };
            let figures = match workload {
                Workload::Plain => plain(&spec, &rig(0)?)?,
                Workload::Drafts => drafts(&spec, rig, bandwidth)?,
                Workload::Streams => streams(&spec, rig)?,
            };
            rows.push(json!({
                "name": format!("{machine}, {device}"),
                "drives": rates, "memory_bytes_per_s": bandwidth, "flops": flops, "figures": figures,
            }));
        }
    }
    Ok(rows.into())
}

fn plain(spec: &ExpertSpec, rig: &Rig) -> Result<Value> {
    let figures = project(&Routes::generate(spec, TOP_K, 512, 160)?, rig)?;
    Ok(json!({
        "Decode, tokens/s": figures.decode_tokens_per_second,
        "Cache hits, %": 100.0 * figures.hit_rate,
        "512-token prompt, s": figures.prefill_seconds,
    }))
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
    let perfect = Drafts { length: 63, tokens_per_pass: 64.0, seconds: 0.0 };
    speeds["Copying, 64 rows all right"] = speed(perfect, 0)?.into();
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
