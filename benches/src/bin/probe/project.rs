//! Projections: of a run that was also measured, and of the full K3.

use std::io::Write;

use anyhow::{Context, Result};
use deltafin_model::{Device, LayerRoutes, Model, Stats};
use deltafin_storage::ExpertSpec;
use deltafin_storage::projection::{Compute, Figures, Rig, Routes, project};
use deltafin_tests::full_size;
use serde_json::{Value, json};

const GIB: u64 = 1 << 30;
const SEED_RIG: &[f64] = &[13.6e9, 7.1e9, 7.1e9, 5.7e9];

/// The share of a K3 layer's spine that is computed before its experts can be asked for.
const BEFORE_ROUTING: f64 = 0.75;

/// Projects a measured run from its own routes and its own compute times. `stats` are those at the
/// first token and at the last.
pub(crate) fn run(
    spec: &ExpertSpec,
    rig: Rig,
    routes: &[LayerRoutes],
    [first, last]: [&Stats; 2],
) -> Result<Figures> {
    let mut trace = tempfile::NamedTempFile::new()?;
    for layer in routes {
        writeln!(
            trace,
            "{}",
            json!({ "step": layer.pass, "layer": layer.layer, "ids": layer.ids })
        )?;
    }
    let top_k = routes.first().context("the model has no routed experts")?.top_k;
    let compute = |spine: f64, experts: f64, rows: u64| Compute {
        attention: BEFORE_ROUTING * spine / rows as f64,
        shared: (1.0 - BEFORE_ROUTING) * spine / rows as f64,
        expert: experts / rows as f64 / top_k as f64,
    };
    let (early, all) = (&first.time, &last.time);
    let prefill = compute(early.spine_s, early.experts_s, first.expert_rows);
    let decode = compute(
        all.spine_s - early.spine_s,
        all.experts_s - early.experts_s,
        last.expert_rows - first.expert_rows,
    );
    Ok(project(&Routes::from_trace(trace.path(), spec, top_k)?, &rig.compute(decode, prefill))?)
}

/// Memory is divided by the real planner, on the real headers, given three quarters of the machine's.
pub(crate) fn full_k3() -> Result<Value> {
    let checkpoint = tempfile::tempdir()?;
    full_size::write(checkpoint.path())?;
    let spec = ExpertSpec::k3(
        1..full_size::LAYERS,
        full_size::EXPERTS,
        full_size::LATENT,
        full_size::INNER,
    );
    let routes = Routes::generate(&spec, 16, 512, 160)?;

    let mut rows = Vec::new();
    for (machine, gib, rates) in
        [("128 GB, four drives", 128, SEED_RIG), ("64 GB, one drive", 64, &[7.1e9])]
    {
        let plan = Model::builder(&checkpoint)
            .device(Device::Cpu)
            .threads(16)
            .plan_for(gib * GIB * 3 / 4)?;
        for (device, bandwidth, flops) in [("GPU-class", 400e9, 8e12), ("CPU-class", 120e9, 1e12)] {
            let rig =
                Rig::new(rates).cache_bytes(plan.expert_cache).streamed_spine(plan.spine_streamed);
            let figures = project(
                &routes,
                &rig.compute(Compute::k3_decode(bandwidth), Compute::k3_prefill(flops)),
            )?;
            rows.push(json!({
                "name": format!("{machine}, {device}"),
                "drives": rates, "memory_bytes_per_s": bandwidth, "flops": flops,
                "expert_cache": plan.expert_cache, "spine_streamed": plan.spine_streamed,
                "decode_tok_s": figures.decode_tokens_per_second,
                "hit_percent": 100.0 * figures.hit_rate,
                "first_token_s": figures.prefill_seconds,
            }));
        }
    }
    Ok(rows.into())
}
