//! `deltafin benchmark`: times `run` on the user's own model, by upstream's protocol.
//!
//! Every run is a fresh process. The arms take turns, so that heat and other programs affect them
//! alike, and a run counts only if it gives the expected tokens.

mod arm;
mod trial;

use std::{
    fs,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Result, anyhow, bail};
use serde::Serialize;
use serde_json::json;

use self::{
    arm::{Arm, ArmArgs},
    trial::Trial,
};
use super::run::{DEFAULT_PROMPT, parse_ids};
use crate::{engine::EngineArgs, terminal};

const SCHEMA: &str = "deltafin.benchmark.v1";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The text to continue
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, default_value = DEFAULT_PROMPT)]
    prompt: String,

    /// Send the prompt in the model's chat format
    #[arg(long)]
    chat: bool,

    /// Tokens to generate in each run
    #[arg(long, visible_alias = "tokens", value_name = "N", default_value_t = 4)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    max_new: u32,

    /// Runs of each arm
    #[arg(long, visible_alias = "repetitions", value_name = "N", default_value_t = 3)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    reps: u32,

    /// Decode steps that the steady rate leaves out
    #[arg(long, value_name = "N", default_value_t = 0)]
    warmup_steps: usize,

    /// The longest that one run may take
    #[arg(
        long,
        visible_alias = "timeout-seconds",
        value_name = "SECONDS",
        default_value_t = 3600.0
    )]
    #[arg(value_parser = seconds)]
    timeout: f64,

    #[command(flatten)]
    arms: ArmArgs,

    /// The ids that every run must give [default: those of the first run]
    #[arg(long, value_name = "IDS", value_parser = |text: &str| parse_ids(text).map(Box::<[u32]>::from))]
    expect_token_ids: Option<Box<[u32]>>,

    /// The text that every run must give
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    expect_text: Option<String>,

    /// A new folder for the results [default: a new one under bench-results]
    #[arg(long, visible_alias = "output", value_name = "DIR")]
    output_dir: Option<PathBuf>,

    /// Go on after a run that fails or gives other tokens
    #[arg(long)]
    keep_going: bool,

    #[command(flatten)]
    pub(crate) engine: EngineArgs,
}

#[derive(Serialize)]
struct Record {
    arm: String,
    repetition: u32,
    /// Why the run does not count.
    error: Option<String>,
    #[serde(flatten)]
    trial: Option<Trial>,
}

#[derive(Clone, Copy, Serialize)]
struct Spread {
    median: f64,
    min: f64,
    max: f64,
}

impl Spread {
    fn of(mut values: Vec<f64>) -> Option<Self> {
        values.sort_by(f64::total_cmp);
        let (min, max, count) = (*values.first()?, *values.last()?, values.len());
        Some(Self { median: values[(count - 1) / 2].midpoint(values[count / 2]), min, max })
    }
}

#[derive(Serialize)]
struct Summary<'a> {
    #[serde(flatten)]
    arm: &'a Arm,
    valid_runs: usize,
    steady_tok_s: Option<Spread>,
    inclusive_tok_s: Option<Spread>,
    first_token_s: Option<Spread>,
}

impl<'a> Summary<'a> {
    fn of(arm: &'a Arm, records: &[Record]) -> Self {
        let valid =
            records.iter().filter(|record| record.arm == arm.name && record.error.is_none());
        let trials: Vec<_> = valid.filter_map(|record| record.trial.as_ref()).collect();
        let spread = |figure: fn(&Trial) -> Option<f64>| {
            Spread::of(trials.iter().filter_map(|t| figure(t)).collect())
        };
        Self {
            arm,
            valid_runs: trials.len(),
            steady_tok_s: spread(|trial| trial.steady_tok_s),
            inclusive_tok_s: spread(|trial| Some(trial.inclusive_tok_s)),
            first_token_s: spread(|trial| Some(trial.first_token_s)),
        }
    }
}

pub(crate) fn run(args: Args) -> Result<()> {
    let arms = args.arms.resolve()?;
    if !arms.iter().all(Arm::names_a_model) {
        // Fetches the starter if need be, where the user can watch and no run is timed.
        deltafin_storage::meta_dir(args.engine.model.locate()?.dir)?;
    }
    let dir = results_dir(args.output_dir.as_deref())?;

    let mut records = Vec::new();
    let mut expected = args.expect_token_ids.as_deref().map(<[u32]>::to_vec);
    'runs: for repetition in 1..=args.reps {
        for (index, arm) in (1..).zip(&arms) {
            let files = dir.join(format!("arm{index}-run{repetition}"));
            let (error, trial) = match trial::run(&args, arm, &files) {
                Ok(trial) => (mismatch(&args, &trial, &mut expected), Some(trial)),
                Err(error) => (Some(terminal::describe(&error)), None),
            };
            let result = error.clone().or(trial.as_ref().map(Trial::to_string)).unwrap_or_default();
            say!("{}, run {repetition} of {}: {result}", arm.name, args.reps);
            let give_up = error.is_some() && !args.keep_going;
            records.push(Record { arm: arm.name.clone(), repetition, error, trial });
            // After every run, so that Ctrl-C loses only the one under way.
            save(&dir, &args, &arms, &records)?;
            if give_up {
                break 'runs;
            }
        }
    }

    print_table(&arms, &records)?;
    say!("The results are in {}.", dir.display());
    match records.iter().find_map(|record| Some((record, record.error.as_ref()?))) {
        Some((record, error)) => {
            bail!("run {} of {} does not count: {error}", record.repetition, record.arm)
        }
        None => Ok(()),
    }
}

fn mismatch(args: &Args, trial: &Trial, expected: &mut Option<Vec<u32>>) -> Option<String> {
    if let Some(text) = args.expect_text.as_ref().filter(|text| trial.text.as_ref() != Some(text)) {
        let found = trial.text.as_deref().unwrap_or_default();
        return Some(format!(
            "it gave the text {found:?}, not {text:?}; check --expect-text and the model"
        ));
    }
    let expected = expected.get_or_insert_with(|| trial.token_ids.clone());
    (*expected != trial.token_ids).then(|| {
        format!(
            "it gave the ids {:?}, not {expected:?}; compare only runs with the same model and spine",
            trial.token_ids
        )
    })
}

fn results_dir(named: Option<&Path>) -> Result<PathBuf> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
    let dir = named.map_or_else(|| format!("bench-results/run-{now}").into(), Path::to_owned);
    if dir.join("summary.json").exists() {
        bail!("{} already holds results; name another --output-dir", dir.display());
    }
    fs::create_dir_all(&dir).map_err(|error| unwritable(&dir, error))?;
    Ok(dir)
}

fn save(dir: &Path, args: &Args, arms: &[Arm], records: &[Record]) -> Result<()> {
    let summary = json!({
        "schema": SCHEMA,
        "version": env!("CARGO_PKG_VERSION"),
        "prompt": args.prompt,
        "chat": args.chat,
        "max_new": args.max_new,
        "warmup_steps": args.warmup_steps,
        "arms": arms.iter().map(|arm| Summary::of(arm, records)).collect::<Vec<_>>(),
        "runs": records,
    });
    let path = dir.join("summary.json");
    let written = deltafin_sys::file::replace(&path, format!("{summary:#}\n").as_bytes());
    written.map_err(|error| unwritable(&path, error))
}

fn print_table(arms: &[Arm], records: &[Record]) -> Result<()> {
    let width = arms.iter().map(|arm| arm.name.chars().count()).fold(3, usize::max);
    let row = |arm: &str, runs: &str, [steady, inclusive, first]: [String; 3]| {
        outln!("{arm:width$}  {runs:>4}  {steady:28}  {inclusive:28}  {first}")
    };
    row(
        "arm",
        "runs",
        ["steady token/s", "inclusive token/s", "first token, s"].map(String::from),
    )?;
    for summary in arms.iter().map(|arm| Summary::of(arm, records)) {
        let cells =
            [summary.steady_tok_s, summary.inclusive_tok_s, summary.first_token_s].map(|cell| {
                cell.map_or("-".into(), |Spread { median, min, max }| {
                    format!("{median:.3} ({min:.3} to {max:.3})")
                })
            });
        row(&summary.arm.name, &summary.valid_runs.to_string(), cells)?;
    }
    Ok(())
}

fn unwritable(path: &Path, error: std::io::Error) -> anyhow::Error {
    anyhow!("cannot write {}: {error}; name another --output-dir", path.display())
}

fn seconds(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|seconds| *seconds > 0.0).ok_or("use a number above 0")
}
