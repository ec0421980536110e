//! What the CPU's and the GPU's benchmarks share.

pub mod long_context;

use serde_json::{Value, json};

/// The median, least and most of some measurements.
pub fn spread(mut values: Vec<f64>) -> Value {
    values.sort_by(f64::total_cmp);
    let [min, median, max] =
        [0, values.len() / 2, values.len() - 1].map(|at| (values[at] * 1e3).round() / 1e3);
    json!({ "median": median, "min": min, "max": max, "runs": values.len() })
}

/// One of the sizes that Linux reports of this process.
pub fn status_bytes(field: &str) -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib =
        status.lines().find_map(|line| line.strip_prefix(field))?.trim().strip_suffix(" kB")?;
    Some(kib.parse::<f64>().ok()? * 1024.0)
}
