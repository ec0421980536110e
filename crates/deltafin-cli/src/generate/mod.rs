//! What `chat` and `run` share: one generation, with its progress bar, Ctrl-C and instruments.

mod answer;
mod report;
mod settings;
mod trace;
mod view;

use std::time::Instant;

use anyhow::Result;
use deltafin_model::{Model, Settings, Stats, Step, StopReason};
use deltafin_spec::{DrafterStats, Generation, Session};
use deltafin_text::StopStrings;

pub(crate) use self::{
    answer::AnswerParser, report::totals, settings::SamplingArgs, trace::TraceArgs, view::ReplyView,
};
use self::{report::LayerProfile, trace::RouterTrace};
use crate::{engine::EngineArgs, interrupt::Catch, terminal::progress::Bar};

#[derive(clap::Args)]
#[command(next_help_heading = "Measuring")]
pub(crate) struct InstrumentArgs {
    /// Report the speed, where the time went and how busy each drive was
    #[arg(long)]
    pub(crate) stats: bool,

    /// Report the time that each layer took
    #[arg(long)]
    layer_profile: bool,

    #[command(flatten)]
    pub(crate) trace: TraceArgs,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ending {
    Model(StopReason),
    StopString,
    Interrupted,
}

impl Ending {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Model(StopReason::MaxNew) => "max_new",
            Self::Model(StopReason::ContextFull) => "context_full",
            Self::Model(_) => "eos",
            Self::StopString => "stop",
            Self::Interrupted => "interrupted",
        }
    }
}

pub(crate) struct Outcome {
    pub(crate) ending: Ending,
    pub(crate) stats: Stats,
    drafters: Vec<DrafterStats>,
    profile: LayerProfile,
}

/// Runs generations, one after another, with the same settings.
pub(crate) struct Driver {
    settings: Settings,
    /// Each answer's reader takes a copy.
    pub(crate) stops: StopStrings,
    stats: bool,
    layer_profile: bool,
    trace: Option<RouterTrace>,
}

impl Driver {
    /// Opens the trace, so that a bad path is found before the model is loaded.
    pub(crate) fn new(
        engine: &EngineArgs,
        sampling: &mut SamplingArgs,
        instruments: &InstrumentArgs,
    ) -> Result<Self> {
        let stops = StopStrings::new(&sampling.stop)?;
        let trace = RouterTrace::open(&instruments.trace, &engine.model)?;
        Ok(Self {
            settings: sampling.settle().trace_routes(trace.is_some()),
            stats: instruments.stats,
            layer_profile: instruments.layer_profile,
            stops,
            trace,
        })
    }

    /// Continues `prompt` until the model, a limit or Ctrl-C ends it, or `on_token` says that it has
    /// met a stop string.
    pub(crate) fn generate(
        &mut self,
        model: &Model,
        session: &mut Session,
        (prompt, prediction): (&[u32], &[u32]),
        stop: &Catch,
        mut on_token: impl FnMut(u32, &Generation) -> Result<bool>,
    ) -> Result<Outcome> {
        let mut generation = session.generate_like(prompt, &self.settings, prediction)?;
        let mut bar = Some(Bar::percent("Reading the prompt"));
        let mut profile = LayerProfile::new(if self.layer_profile { model.layers() } else { 0 });
        if let Some(trace) = &mut self.trace {
            trace.start_generation();
        }
        let ending = loop {
            let began = Instant::now();
            match generation.step()? {
                Step::Working { done } => {
                    bar.iter().for_each(|bar| bar.set((done * 1e6) as u64, 1_000_000));
                    if self.layer_profile {
                        profile.record(began.elapsed(), &generation.stats());
                    }
                    if let Some(trace) = &mut self.trace {
                        trace.record(&mut generation)?;
                    }
                }
                Step::Token(id) => {
                    bar = None;
                    if on_token(id, &generation)? {
                        break Ending::StopString;
                    }
                }
                Step::Done(reason) => break Ending::Model(reason),
                _ => {}
            }
            if stop.is_requested() {
                break Ending::Interrupted;
            }
        };
        let drafters = generation.drafters().to_vec();
        Ok(Outcome { ending, stats: generation.stats(), drafters, profile })
    }

    /// Prints what was asked for about a generation that has ended.
    pub(crate) fn report(&self, outcome: &Outcome) {
        if self.stats {
            say!("{}", report::summary(&outcome.stats, &outcome.drafters));
        }
        outcome.profile.lines().for_each(|line| say!("{line}"));
    }
}
