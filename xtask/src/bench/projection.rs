//! The full K3 in virtual time. Nothing here is a measurement.

use anyhow::{Context, Result};
use serde_json::Value;

use super::report::Report;
use super::workshop::Workshop;
use crate::shell;

pub(super) fn full_k3(workshop: &Workshop) -> Result<Report> {
    let rigs: Vec<Value> =
        serde_json::from_str(&shell::read(workshop.program("probe").arg("project"))?)?;
    let mut report =
        Report::new("Projection, not a measurement: the full Kimi K3", rigs.clone().into());
    for rig in &rigs {
        for (measure, key) in [
            ("Decode, tokens/s", "decode_tok_s"),
            ("Cache hits, %", "hit_percent"),
            ("512-token prompt, s", "first_token_s"),
        ] {
            let (name, value) =
                rig["name"].as_str().zip(rig[key].as_f64()).context("an incomplete projection")?;
            report.add(measure, name, &[value]);
        }
    }
    Ok(report)
}
