//! The projection of a run that was also measured.

use std::io::Write;

use anyhow::{Context, Result};
use deltafin_model::{LayerRoutes, Stats};
use deltafin_storage::ExpertSpec;
use deltafin_storage::projection::{Compute, Figures, Rig, Routes, project};
use serde_json::json;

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
        context: 0.0,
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
