//! What the prefix cache and batching gain.

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::arm::{Arm, alternate};
use super::drafting::CACHE;
use super::report::{Report, paired};
use super::setup::Setup;

pub(super) fn second_turn(setup: &Setup) -> Result<Report> {
    let mut probe = setup.program("probe");
    probe.arg("second-turn").arg(setup.starter()?).arg(&setup.dir);
    let mut arms = [Arm::new("second turn", probe)];
    alternate(setup, &mut arms)?;
    let stat = |arm: &str, name: &str| arms[0].samples(&format!("/{arm}/stats/{name}"));
    let tokens = stat("cold", "prompt_tokens")?.pop().context("nothing was run")?;
    let mut report = Report::new(
        "Starter in memory: a second turn after a first of 2,000 tokens",
        json!({ "prompt_tokens": tokens }),
    );
    let cold = stat("cold", "first_token_s")?;
    for (name, arm) in [("Cold", "cold"), ("From memory", "memory"), ("From disk", "disk")] {
        let seconds = stat(arm, "first_token_s")?;
        report.add("First token, s", name, &seconds);
        report.add("Times sooner", name, &paired(&cold, &seconds, |cold, own| cold / own));
        let computed = stat(arm, "cached_tokens")?.into_iter().map(|cached| tokens - cached);
        report.add("Tokens computed", name, &computed.collect::<Vec<_>>());
    }
    Ok(report)
}

pub(super) fn agent(setup: &Setup) -> Result<Report> {
    let machines =
        [("2.2 GB in memory, as with 128 GB", "2.2"), ("Next to none, as with 64 GB", "0.05")];
    let mut arms = machines.map(|(name, memory_gb)| {
        let mut probe = setup.program("probe");
        probe.arg("agent").arg(&setup.dir).arg(memory_gb);
        Arm::new(name, probe)
    });
    alternate(setup, &mut arms)?;
    let settings = json!({ "new_tokens": arms[0].stat("new_tokens")?[0], "requests": arms[0].stat("requests")?[0] });
    let mut report =
        Report::new("A small K3 with K3's proportions of state: an agent's session", settings);
    for arm in &arms {
        report.add("Tokens computed ÷ new", &arm.name, &arm.stat("computed_over_new")?);
        report.add("Written at K3's size, GB", &arm.name, &arm.stat("k3_written_gb")?);
    }
    Ok(report)
}

pub(super) fn streams(setup: &Setup) -> Result<Report> {
    const MAX_NEW: usize = 16;
    const DRIVE_GB_S: &str = "1";
    let starter = setup.starter()?;
    let mut report = Report::new(
        "Starter on an emulated drive: eight requests",
        json!({ "drive_gb_s": DRIVE_GB_S, "expert_caches": [0, CACHE], "max_new": MAX_NEW }),
    );
    for (row, cache) in [("No expert cache", 0), ("A quarter cached", CACHE)] {
        let mut arms = [1, 8].map(|at_once| {
            let mut probe = setup.program("probe");
            probe.arg("streams").arg(&starter).args(["--drives", DRIVE_GB_S]);
            probe.args([format!("--at-once={at_once}"), format!("--max-new={MAX_NEW}")]);
            probe.arg(format!("--expert-cache={cache}"));
            Arm::new(format!("{at_once} at once, {row}"), probe)
        });
        alternate(setup, &mut arms)?;
        let [one, eight] = &arms;
        ensure!(eight.has_the_tokens_of(one), "batching changed the tokens");
        let speeds = [one.stat("tok_s")?, eight.stat("tok_s")?];
        report.add("Eight ÷ one", row, &paired(&speeds[1], &speeds[0], |a, b| a / b));
        report.add("One at a time, tokens/s", row, &speeds[0]);
        report.add("Eight at once", row, &speeds[1]);
        let read = [one.stat("mb_per_token")?, eight.stat("mb_per_token")?];
        report.add("Bytes read, eight ÷ one", row, &paired(&read[1], &read[0], |a, b| a / b));
    }
    Ok(report)
}
