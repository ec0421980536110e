//! Long answers and long prompts cost what attention needs, and no more.

use anyhow::Result;
use serde_json::json;

use super::arm::{Arm, alternate};
use super::report::Report;
use super::setup::Setup;
use crate::shell::root;

const TOKENS: usize = 4000;

/// The yardstick for the end of a long answer is a sequence that reached the same length by one
/// prefill: it has the same attention to do, and no history.
pub(super) fn long_runs(setup: &Setup) -> Result<Report> {
    let models =
        [("Starter", setup.starter()?), ("Tiny K3", root().join("tests/fixtures/tiny-k3"))];
    let mut arms = models.map(|(name, model)| {
        let mut probe = setup.program("probe");
        probe.arg("long").arg(model).arg(TOKENS.to_string());
        Arm::new(name, probe)
    });
    alternate(setup, &mut arms)?;

    let mut report = Report::new(
        "4,000 generated tokens, and prompts of 400 and 4,000",
        json!({ "tokens": TOKENS }),
    );
    for (row, stat) in [
        ("Decode at the start, tokens/s", "early_tok_s"),
        ("Decode after 4,000 generated, tokens/s", "late_tok_s"),
        ("Decode after a prompt as long, tokens/s", "prompted_tok_s"),
        ("Prefill of 400, tokens/s", "short_prefill_tok_s"),
        ("Prefill of 4,000, tokens/s", "long_prefill_tok_s"),
        ("Growth in memory over 4,000 generated, MB", "growth_mb"),
    ] {
        for arm in &arms {
            report.add(&arm.name, row, &arm.stat(stat)?);
        }
    }
    Ok(report)
}
