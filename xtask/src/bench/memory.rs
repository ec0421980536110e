//! Peak memory against `--ram`.

use anyhow::Result;
use serde_json::json;

use super::arm::{Arm, Request, alternate};
use super::report::Report;
use super::setup::Setup;

/// The control group only watches. Its peak counts the page cache too, so it is an upper bound.
pub(super) fn peaks(setup: &Setup) -> Result<Report> {
    const WATCHED_GIB: u64 = 16;
    let request = Request::random(setup.slice()?, "int8", 48, 3);
    let plain = request.plain_ids(setup)?;
    let mut arms = ["2.5G", "4G", "8G"].map(|ram| {
        let mut deltafin = request.deltafin(setup);
        deltafin.args(["--ram", ram]);
        Arm::new(format!("--ram {ram}"), deltafin)
            .limited(WATCHED_GIB, &request.model)
            .expecting(&plain)
    });
    alternate(setup, &mut arms)?;

    let settings =
        json!({ "prompt_tokens": 48, "max_new": request.max_new, "spine": request.spine });
    let mut report = Report::new("K3 slice: peak memory under --ram", settings);
    for arm in &arms {
        let gib: Vec<_> =
            arm.samples("/peak_bytes")?.iter().map(|bytes| bytes / f64::from(1 << 30)).collect();
        report.add("Peak, GiB", &arm.name, &gib);
    }
    Ok(report)
}

/// The peak is the process's own, as the system counts it.
pub(super) fn many_prompts(setup: &Setup) -> Result<Report> {
    const RAM_MIB: u64 = 400;
    let mut probe = setup.program("probe");
    probe.arg("prompts").arg(setup.starter()?).arg(&setup.dir).arg((RAM_MIB << 20).to_string());
    let mut arms = [Arm::new("--ram 400M", probe)];
    alternate(setup, &mut arms)?;

    let mut report =
        Report::new("Starter: peak memory of an engine under --ram", json!({ "ram_mib": RAM_MIB }));
    for (measure, stat) in [
        ("Four prompts of 1,600 tokens, MiB", "prompts_mib"),
        ("And a restore from disk, MiB", "restore_mib"),
    ] {
        report.add(measure, &arms[0].name, &arms[0].stat(stat)?);
    }
    Ok(report)
}
