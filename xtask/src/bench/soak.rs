//! The server's memory and answers over many mixed requests.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::report::Report;
use super::setup::Setup;
use crate::shell;

/// `soak` fails at the first reply that is wrong or hangs, so a report means that there was none.
pub(super) fn mixed_requests(setup: &Setup) -> Result<Report> {
    let deltafin = setup.program("deltafin");
    let run = |_| -> Result<Value> {
        let printed = shell::read(setup.program("soak").arg(deltafin.get_program()))?;
        Ok(serde_json::from_str(&printed)?)
    };
    let runs = (0..setup.runs).map(run).collect::<Result<Vec<_>>>()?;

    let settings = json!({ "clients": runs[0]["clients"], "flags": runs[0]["flags"] });
    let mut report = Report::new("Tiny K3: the server under mixed requests", settings);
    let mut sent = 0;
    for (index, phase) in runs[0]["phases"].as_array().into_iter().flatten().enumerate() {
        let first = sent + 1;
        sent += phase["requests"].as_u64().context("soak gave no count of requests")?;
        for (measure, key) in [
            ("Resident afterwards, MiB", "resident_mib"),
            ("Same reply as alone", "compared"),
            ("Abandoned", "abandoned"),
            ("Bad bodies", "bad"),
            ("429s, retried", "refusals"),
        ] {
            let samples: Option<Vec<_>> =
                runs.iter().map(|run| run["phases"][index][key].as_f64()).collect();
            report.add(measure, &format!("Requests {first} to {sent}"), &samples.context(key)?);
        }
    }
    Ok(report)
}
