//! Arms: commands that print one JSON object, and their alternation.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::limit::{Limit, evict};
use super::setup::{self, Setup};
use crate::shell;

pub(super) struct Arm {
    pub(super) name: String,
    command: Command,
    /// A limit in GiB, and the weights that must not be cached when a run starts.
    limit: Option<(u64, PathBuf)>,
    /// The tokens that a run must give.
    expected: Option<Value>,
    runs: Vec<Value>,
}

impl Arm {
    pub(super) fn new(name: impl Into<String>, command: Command) -> Self {
        Self { name: name.into(), command, limit: None, expected: None, runs: Vec::new() }
    }

    pub(super) fn limited(self, gib: u64, weights: &Path) -> Self {
        Self { limit: Some((gib, weights.to_owned())), ..self }
    }

    pub(super) fn expecting(self, output_ids: &Value) -> Self {
        Self { expected: Some(output_ids.clone()), ..self }
    }

    /// The number at a JSON pointer, for each run.
    pub(super) fn samples(&self, pointer: &str) -> Result<Vec<f64>> {
        let number = |run: &Value| run.pointer(pointer)?.as_f64();
        self.runs
            .iter()
            .map(number)
            .collect::<Option<_>>()
            .with_context(|| format!("{} gave no {pointer}", self.name))
    }

    /// The same for `stats`.
    pub(super) fn stat(&self, name: &str) -> Result<Vec<f64>> {
        self.samples(&format!("/stats/{name}"))
    }

    /// Whether every run of both arms gave the same tokens.
    pub(super) fn has_the_tokens_of(&self, other: &Self) -> bool {
        let mut ids = self.runs.iter().chain(&other.runs).map(|run| &run["output_ids"]);
        ids.next().is_some_and(|first| first.is_array() && ids.all(|ids| ids == first))
    }

    fn run(&mut self) -> Result<()> {
        let mut output: Value;
        if let Some((gib, weights)) = &self.limit {
            evict(weights)?;
            let limit = Limit::new(*gib)?;
            output = serde_json::from_str(&shell::read(&mut limit.around(&self.command))?)?;
            output["peak_bytes"] = limit.peak_bytes().into();
            evict(weights)?;
        } else {
            output = serde_json::from_str(&shell::read(&mut self.command)?)?;
        }
        if let Some(expected) = &self.expected {
            ensure!(
                output["output_ids"] == *expected,
                "{} gave other tokens than the plain run",
                self.name
            );
        }
        eprintln!("{}: {}", self.name, output["stats"]);
        self.runs.push(output);
        Ok(())
    }
}

/// Runs the arms in turn, in reverse every other round, so that drift hits them alike.
pub(super) fn alternate(setup: &Setup, arms: &mut [Arm]) -> Result<()> {
    for round in 0..setup.runs {
        for turn in 0..arms.len() {
            // Usage counts from an earlier run would tell the cache what is coming.
            setup::remove(&setup.dir.join("state"))?;
            arms[if round % 2 == 0 { turn } else { arms.len() - 1 - turn }].run()?;
        }
    }
    Ok(())
}

/// A model, a prompt and a length.
pub(super) struct Request {
    pub(super) model: PathBuf,
    pub(super) spine: &'static str,
    /// `--prompt-ids IDS` or `--prompt TEXT`.
    pub(super) prompt: [String; 2],
    pub(super) max_new: usize,
}

impl Request {
    /// A seeded random prompt that both the slice and the starter can read.
    pub(super) fn random(
        model: PathBuf,
        spine: &'static str,
        tokens: usize,
        max_new: usize,
    ) -> Self {
        let states = std::iter::successors(Some(1u64), |state| Some(state * 48_271 % 0x7fff_ffff));
        let ids: Vec<_> =
            states.skip(2).take(tokens).map(|state| (1 + state % 8000).to_string()).collect();
        Self { model, spine, prompt: ["--prompt-ids".into(), ids.join(",")], max_new }
    }

    /// Adds this request's flags to one of our programs.
    pub(super) fn on(&self, mut command: Command, subcommand: &str) -> Command {
        command.args([subcommand, "--spine", self.spine, "--model"]).arg(&self.model);
        command.args(&self.prompt).args(["--max-new", &self.max_new.to_string()]);
        command
    }

    /// `deltafin run` on the CPU, without drafts or snapshots.
    pub(super) fn deltafin(&self, setup: &Setup) -> Command {
        let mut command = self.on(setup.program("deltafin"), "run");
        command.args(["--json", "--device", "cpu", "--draft", "off"]);
        command.args(["--prefix-cache", "0", "--prefix-cache-disk", "0"]);
        command
    }

    /// The tokens of a run with no limit, cache or emulation, which every arm of ours must repeat.
    pub(super) fn plain_ids(&self, setup: &Setup) -> Result<Value> {
        let output = shell::read(self.deltafin(setup).args(["--expert-cache", "0"]))?;
        Ok(serde_json::from_str::<Value>(&output)?["output_ids"].take())
    }
}
