//! `deltafin doctor --rehearse`: Kimi K3 at full size with synthetic weights, on this machine's GPU,
//! memory and drives. Progress goes to stderr, and a report without private paths to stdout.

mod checks;
mod config_folder;
mod report;
mod timing;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use deltafin_model::{Builder, Device, Model, Plan};
use deltafin_storage::store::DriveOptions;
use deltafin_storage::synthetic::{self, Random, Scratch, ScratchDrive, Shape};
use deltafin_sys::memory;

use self::config_folder::ConfigFolder;
use self::report::Report;
use self::timing::Run;
use super::speed::{PROMPTS, Projection, Rates};
use crate::commands::pack::parse_drive;
use crate::engine::EngineArgs;
use crate::terminal::progress::Bar;

const WHOLE_TIME: Duration = Duration::from_secs(285);
/// The passes get this much however long writing and loading have taken.
const LEAST_TIME: Duration = Duration::from_secs(60);
/// The shares of the time left that generating gets, and then the short prompt if the long one may follow.
const DECODE_SHARE: f64 = 0.45;
const SHORT_PROMPT_SHARE: f64 = 0.6;
/// A drive may still be busy with what was just written, so its best of these counts.
const DRIVE_TRIALS: usize = 4;
const MOST_TOKENS: usize = 24;
/// The long prompt is tried if the time left should cover this many layers: every kind, and one more.
const LEAST_LONG_LAYERS: f64 = 5.0;

/// The CPU repeats a GPU's first token, and this many rows of its prompt, each for so long.
const REPEATED_ROWS: usize = 48;
const REPEAT_TIME: Duration = Duration::from_secs(20);
/// Enough to stream either spine, and quick to load.
const REPEAT_RAM: u64 = 12 << 30;

#[derive(clap::Args)]
#[group(id = "rehearsal")]
pub(super) struct Args {
    /// With --rehearse: a folder on another drive that Kimi K3 would use, as for setup. May be repeated
    #[arg(long = "drive", value_name = "DIR[=SIZE]", value_parser = parse_drive)]
    #[arg(requires = "rehearse")]
    drives: Vec<DriveOptions>,

    /// With --rehearse: the same as --model DIR
    #[arg(long, value_name = "DIR", conflicts_with = "model", requires = "rehearse")]
    out: Option<PathBuf>,

    /// For tests: a tiny model in the place of Kimi K3
    #[arg(long, hide = true, requires = "rehearse")]
    small: bool,
}

/// In the place of [`PROMPTS`], for the small model.
const SMALL_PROMPTS: [(usize, &str); 2] = [(64, "64"), (300, "300")];

struct Rehearsal<'a> {
    engine: &'a EngineArgs,
    shape: Shape,
    scratch: &'a Scratch,
    began: Instant,
    report: Report,
}

/// What a model has computed. Each prompt begins with the tokens of the run before.
struct Runs {
    decode: Run,
    prompts: Vec<Run>,
}

pub(super) fn run(args: Args, engine: &EngineArgs) -> Result<()> {
    let (began, shape) = (Instant::now(), if args.small { Shape::SMALL } else { Shape::K3 });
    let drives = find_drives(args, engine, &shape)?;
    let config = ConfigFolder::create(&shape)?;
    config.removed_on_ctrl_c(|| {
        // Too little memory shows before gigabytes are written.
        let plan = builder(engine, &Scratch::for_planning(&shape, config.path(), &drives)?)
            .plan_for(memory::usable())?;
        crate::long_jobs::keep_awake();
        say!("Rehearsing Kimi K3 with synthetic weights, which takes about five minutes.");
        for (number, drive) in (1..).zip(&drives) {
            say!("Drive {number} is that of {}.", drive.folder.display());
        }
        let bar = Bar::bytes("Writing");
        let scratch =
            Scratch::write(&shape, config.path(), &drives, &|done, all| bar.set(done, all))?;
        drop(bar);

        let report = Report::new(&shape, &scratch, drives.len());
        let mut rehearsal = Rehearsal { engine, shape, scratch: &scratch, began, report };
        if let Err(error) = rehearsal.run(&drives, &plan) {
            rehearsal.report.stopped_by(&error);
        }
        rehearsal.report.print(began.elapsed())
    })
}

/// The drives that `setup` would use, given the same flags.
fn find_drives(args: Args, engine: &EngineArgs, shape: &Shape) -> Result<Vec<ScratchDrive>> {
    ensure!(
        !engine.model.names_starter() && !engine.model.names_k31(),
        "a rehearsal is of Kimi K3; leave --model out, or name the folder where it would go"
    );
    let home = match args.out.or_else(|| engine.model.named_folder()) {
        Some(dir) => dir,
        None => engine.model.k3_root()?,
    };
    let named: Vec<_> = [DriveOptions::new(home)].into_iter().chain(args.drives).collect();
    Ok(synthetic::survey(&named, Scratch::store_bytes(shape))?)
}

fn builder<'a>(engine: &EngineArgs, scratch: &Scratch) -> Builder<'a> {
    engine.builder(scratch.weights().meta_dir()).weights(scratch.weights().clone())
}

impl Rehearsal<'_> {
    /// Adds to the report as it goes, so that an error leaves what was found before it.
    fn run(&mut self, drives: &[ScratchDrive], expected: &Plan) -> Result<()> {
        let spec = self.shape.expert_spec();
        let mut rates = self.scratch.weights().measure_drives(&spec)?;
        for _ in 1..DRIVE_TRIALS {
            let again = self.scratch.weights().measure_drives(&spec)?;
            for ((_, best), (_, rate)) in rates.iter_mut().zip(again) {
                *best = rate.max(*best);
            }
        }
        self.report.drives(drives, &rates, self.scratch);
        if rates.iter().any(|(_, rate)| *rate == 0) {
            bail!("a drive does not give back what was written; check it and its cable");
        }
        let rates = Rates::measure(rates.iter().map(|(_, rate)| *rate as f64).collect(), expected)?;

        let model = self.load()?;
        let (plan, top_k) = (model.plan().clone(), self.shape.top_k);
        let projection =
            Projection { spec: &spec, top_k, plan: &plan, rates, copies: 1, quantises: false };
        let runs = self.time(&model, &projection)?;
        self.report.gpu_shortages(model.counters().gpu_shortages);
        drop(model);
        self.report.advise(&runs.decode.timed(), &runs.prompts[0].timed(), &projection)?;
        self.check(&runs, &plan)
    }

    fn load(&mut self) -> Result<Model> {
        say!("Loading.");
        let (began, bar) = (Instant::now(), Bar::bytes("Loading"));
        let model = builder(self.engine, self.scratch)
            .on_plan(|plan| self.report.plan(plan))
            .on_progress(|done, all| bar.set(done, all))
            .open()?;
        self.report.loaded(model.counters().spine_bytes, began.elapsed());
        Ok(model)
    }

    fn time(&mut self, model: &Model, projection: &Projection<'_>) -> Result<Runs> {
        let repeats = if model.plan().device == Device::Cpu { 0 } else { 2 };
        let end =
            (self.began + WHOLE_TIME - repeats * REPEAT_TIME).max(Instant::now() + LEAST_TIME);
        let left = || end.saturating_duration_since(Instant::now());
        let (mut random, vocab) = (Random(1), self.shape.vocab);
        let mut random_id = || random.below(vocab) as u32;

        say!("Generating.");
        let decode = Run::of(model, &[random_id()], MOST_TOKENS, left().mul_f64(DECODE_SHARE))?;
        self.report.decode(&decode.timed(), projection)?;

        let [(short, short_name), (long, long_name)] =
            if self.shape == Shape::K3 { PROMPTS } else { SMALL_PROMPTS };
        // With very little memory, even the short prompt does not fit.
        let (short, short_name) = match model.max_context() {
            most if most < short => (most, most.to_string()),
            _ => (short, short_name.to_owned()),
        };
        let mut ids = decode.ids.clone();
        ids.resize_with(long, random_id);
        let (short_projected, long_projected) =
            (projection.prompt(short)?, projection.prompt(long)?);
        let has_time_for_long = |slowdown: f64| {
            long_projected.is_some_and(|(seconds, passes)| {
                let layer = slowdown * seconds / (passes * model.layers()) as f64;
                LEAST_LONG_LAYERS * layer < left().as_secs_f64()
            })
        };

        say!("Reading a prompt of {short_name} tokens.");
        let share = if has_time_for_long(1.0) { SHORT_PROMPT_SHARE } else { 1.0 };
        let mut prompts = vec![Run::of(model, &ids[..short], 1, left().mul_f64(share))?];
        let timed = prompts[0].timed();
        self.report.prompt(&short_name, Some(&timed), short_projected);

        // The long prompt should fall as far behind its projection as the short one has.
        if has_time_for_long(short_projected.map_or(1.0, |(seconds, _)| timed.seconds / seconds)) {
            say!("Reading a prompt of {long_name} tokens.");
            prompts.push(Run::of(model, &ids, 1, left())?);
        }
        self.report.prompt(long_name, prompts.get(1).map(Run::timed).as_ref(), long_projected);
        Ok(Runs { decode, prompts })
    }

    fn check(&mut self, Runs { decode, prompts }: &Runs, plan: &Plan) -> Result<()> {
        let (report, shape) = (&mut self.report, &self.shape);
        let runs: Vec<_> = [decode].into_iter().chain(prompts).map(|run| &run.trace).collect();
        report.check("finite values", checks::finite(&runs));
        let names = ["same bits in a prompt as token by token", "same bits in a longer prompt"];
        for (name, pair) in names.into_iter().zip(runs.windows(2)) {
            report.check(name, checks::same_bits(pair[0], pair[1]));
        }
        if plan.device == Device::Cpu {
            report.check("known answer", checks::known_answer(&decode.trace, shape, plan.spine));
            return Ok(());
        }

        say!("Repeating part of that on the CPU.");
        let cpu = builder(self.engine, self.scratch).device(Device::Cpu).spine(plan.spine);
        let cpu = match cpu.ram(REPEAT_RAM.min(plan.budget)).expert_cache(0).open() {
            Err(deltafin_model::Error::Memory { .. }) => {
                let verdict = checks::Verdict::NotMade("the CPU has too little memory".into());
                report.check("the GPU against the CPU", verdict);
                return Ok(());
            }
            opened => opened?,
        };
        let token = Run::of(&cpu, &decode.ids[..1], 1, REPEAT_TIME)?.trace;
        report.check("the CPU's known answer", checks::known_answer(&token, shape, plan.spine));
        report.check("the GPU's token against the CPU's", checks::close(&decode.trace, &token));
        let rows = Run::of(&cpu, &prompts[0].ids[..REPEATED_ROWS], 1, REPEAT_TIME)?.trace;
        report.check("the GPU's prompt against the CPU's", checks::close(&prompts[0].trace, &rows));
        Ok(())
    }
}
