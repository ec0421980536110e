//! A suite's figures, and where they go: JSON and a chart in `bench-results`, and a table in the docs.

use std::fmt::Write;
use std::fs;
use std::process::Command;

use anyhow::Result;
use serde::Serialize;
use serde_json::{Value, json};

use super::{chart, setup};
use crate::shell::{self, root};

pub(super) struct Report {
    /// Says what was measured, and what was emulated.
    pub(super) title: String,
    settings: Value,
    pub(super) figures: Vec<Figure>,
}

#[derive(Serialize)]
pub(super) struct Figure {
    /// With its unit. The first measure of a report is the one that is charted.
    pub(super) measure: String,
    pub(super) arm: String,
    pub(super) median: f64,
    pub(super) min: f64,
    pub(super) max: f64,
    samples: Vec<f64>,
}

impl Report {
    pub(super) fn new(title: impl Into<String>, settings: Value) -> Self {
        Self { title: title.into(), settings, figures: Vec::new() }
    }

    /// Adds one sample for each round, at least one.
    pub(super) fn add(&mut self, measure: &str, arm: &str, samples: &[f64]) {
        let mut sorted = samples.to_vec();
        sorted.sort_by(f64::total_cmp);
        let last = sorted.len() - 1;
        let (min, median, max) =
            (sorted[0], sorted[last / 2].midpoint(sorted[last.div_ceil(2)]), sorted[last]);
        self.figures.push(Figure {
            measure: measure.into(),
            arm: arm.into(),
            median,
            min,
            max,
            samples: samples.into(),
        });
    }

    pub(super) fn publish(&self, suite: &str, programs: &str) -> Result<()> {
        let results = root().join("bench-results");
        fs::create_dir_all(&results)?;
        let git =
            |args: &[&str]| shell::read(Command::new("git").current_dir(root()).args(args)).ok();
        let json = json!({
            "format": 1,
            "title": self.title,
            "commit": git(&["rev-parse", "HEAD"]),
            "uncommitted_code": git(&["status", "--porcelain", "crates"]).map(|changes| !changes.is_empty()),
            "date": shell::read(Command::new("date").args(["-u", "+%F"])).ok(),
            "hardware": hardware(),
            "programs": programs,
            "settings": self.settings,
            "figures": self.figures,
        });
        fs::write(results.join(format!("{suite}.json")), format!("{json:#}\n"))?;
        fs::write(results.join(format!("{suite}.svg")), chart::bars(self))?;

        let table = self.table();
        println!("{}\n{table}", self.title);
        let page = root().join("docs/benchmarks.md");
        if let Some(text) = splice(&fs::read_to_string(&page)?, suite, &table) {
            fs::write(page, text)?;
        }
        Ok(())
    }

    /// A row for each arm and a column for each measure: the median, and the range in brackets.
    fn table(&self) -> String {
        let distinct = |name: fn(&Figure) -> &str| {
            self.figures.iter().map(name).fold(Vec::new(), |mut seen, name| {
                seen.extend((!seen.contains(&name)).then_some(name));
                seen
            })
        };
        let measures = distinct(|figure| &figure.measure);
        let mut table =
            format!("| | {} |\n|---|{}\n", measures.join(" | "), "--:|".repeat(measures.len()));
        for arm in distinct(|figure| &figure.arm) {
            let cell = |measure: &&str| {
                let figure = self
                    .figures
                    .iter()
                    .find(|figure| figure.arm == arm && figure.measure == *measure);
                figure.map(Figure::cell).unwrap_or_default()
            };
            let _ = writeln!(
                table,
                "| {arm} | {} |",
                measures.iter().map(cell).collect::<Vec<_>>().join(" | ")
            );
        }
        table
    }
}

impl Figure {
    pub(super) fn cell(&self) -> String {
        let decimals = [100.0, 10.0].iter().filter(|&&bound| self.median < bound).count();
        let [median, min, max] =
            [self.median, self.min, self.max].map(|value| format!("{value:.decimals$}"));
        if min == max { median } else { format!("{median} ({min}–{max})") }
    }
}

/// Joins two series round by round, as for the ratio of two arms.
pub(super) fn paired(a: &[f64], b: &[f64], join: impl Fn(f64, f64) -> f64) -> Vec<f64> {
    a.iter().zip(b).map(|(&a, &b)| join(a, b)).collect()
}

/// Replaces what stands between a page's `<!-- SUITE -->` and the next `<!-- end -->`.
fn splice(page: &str, suite: &str, table: &str) -> Option<String> {
    let start = format!("<!-- {suite} -->\n");
    let (before, rest) = page.split_once(&start)?;
    Some(format!("{before}{start}{table}{}", &rest[rest.find("<!-- end -->")?..]))
}

fn hardware() -> Value {
    let field = |file: &str, key: &str| {
        let text = fs::read_to_string(file).ok()?;
        Some(text.lines().find(|line| line.starts_with(key))?.split_once(':')?.1.trim().to_owned())
    };
    let flags = field("/proc/cpuinfo", "flags").unwrap_or_default();
    json!({
        "system": format!("{} {}", std::env::consts::OS, std::env::consts::ARCH),
        "processor": field("/proc/cpuinfo", "model name"),
        "threads": setup::threads(),
        "avx512": flags.contains("avx512f"),
        "virtual": flags.contains("hypervisor"),
        "memory": field("/proc/meminfo", "MemTotal"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_with_medians_and_ranges_replaces_the_old_one() {
        let mut report = Report::new("", Value::Null);
        report.add("Rate", "ours", &[12.0, 10.0, 11.0, 30.0]);
        report.add("Rate", "peer", &[2.0]);
        report.add("Ratio", "peer", &[5.5]);
        let page = splice("a\n<!-- s -->\nold\n<!-- end -->\nb", "s", &report.table()).unwrap();
        let table = "| | Rate | Ratio |\n|---|--:|--:|\n| ours | 11.5 (10.0–30.0) |  |\n| peer | 2.00 | 5.50 |\n";
        assert_eq!(page, format!("a\n<!-- s -->\n{table}<!-- end -->\nb"));
        assert_eq!(splice(&page, "other", ""), None);
    }
}
