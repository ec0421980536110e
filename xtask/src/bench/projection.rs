//! The full K3 in virtual time. Nothing here is a measurement.

use anyhow::{Context, Result};
use serde_json::Value;

use super::report::Report;
use super::setup::Setup;
use crate::shell;

pub(super) fn plain(setup: &Setup) -> Result<Report> {
    project(setup, "plain", "")
}

pub(super) fn prompts(setup: &Setup) -> Result<Report> {
    project(setup, "prompts", " on long prompts")
}

pub(super) fn drafts(setup: &Setup) -> Result<Report> {
    project(setup, "drafts", " with drafts")
}

pub(super) fn streams(setup: &Setup) -> Result<Report> {
    project(setup, "streams", " with eight requests at once")
}

fn project(setup: &Setup, workload: &str, what: &str) -> Result<Report> {
    let output = shell::read(setup.program("probe").args(["project", workload]))?;
    let rigs: Vec<Value> = serde_json::from_str(&output)?;
    let title = format!("Projection, not a measurement: the full Kimi K3{what}");
    let mut report = Report::new(title, rigs.clone().into());
    for rig in &rigs {
        let row = rig["name"].as_str().zip(rig["figures"].as_object());
        let (name, figures) = row.context("an incomplete projection")?;
        for (measure, figure) in figures {
            report.add(measure, name, &[figure.as_f64().context("an incomplete projection")?]);
        }
    }
    Ok(report)
}
