//! What `chat` and `run` share: one generation, with its progress bar, Ctrl-C and instruments.

mod report;
mod settings;
mod trace;
mod view;

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::Result;
use deltafin_engine::{Engine, Event, Request};
use deltafin_model::{LayerRoutes, Model, Settings, Stats, Step, StopReason};
use deltafin_spec::{DrafterStats, Generation, Session};
use deltafin_text::{Prompt, Reply, StopStrings};

use self::report::LayerProfile;
pub(crate) use self::{
    report::totals,
    settings::SamplingArgs,
    trace::{RouterTrace, TraceArgs},
    view::ReplyView,
};
use crate::{engine::EngineArgs, interrupt::Catch, terminal::progress::Bar};

/// How soon Ctrl-C is noticed while the engine says nothing.
const POLL: Duration = Duration::from_millis(20);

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
    profile: Option<LayerProfile>,
}

/// Runs generations, one after another, with the same settings.
pub(crate) struct Driver {
    settings: Settings,
    /// Each answer's reader takes a copy.
    pub(crate) stops: StopStrings,
    stop_strings: Vec<String>,
    stats: bool,
    layer_profile: bool,
    trace: Option<RouterTrace>,
}

/// The progress bar and the instruments of one generation.
struct Watch<'a> {
    bar: Option<Bar>,
    layers: usize,
    profile: Option<LayerProfile>,
    trace: Option<&'a mut RouterTrace>,
}

impl Watch<'_> {
    fn progress(&self, done: f64) {
        self.bar.iter().for_each(|bar| bar.set((done * 1e6) as u64, 1_000_000));
    }

    fn wants_layers(&self) -> bool {
        self.profile.is_some() || self.trace.is_some()
    }

    fn layer(&mut self, took: Duration, routes: Vec<LayerRoutes>, stats: &Stats) -> Result<()> {
        self.profile.iter_mut().for_each(|profile| profile.record(took, stats));
        let ends_pass = routes.last().is_some_and(|last| last.layer + 1 == self.layers);
        self.trace.as_mut().map_or(Ok(()), |trace| trace.record(routes, ends_pass))
    }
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
            stop_strings: sampling.stop.clone(),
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
        let mut watch = self.watch(model);
        let ending = loop {
            let began = Instant::now();
            match generation.step()? {
                Step::Working { done } => {
                    watch.progress(done);
                    if watch.wants_layers() {
                        watch.layer(
                            began.elapsed(),
                            generation.take_routes(),
                            &generation.stats(),
                        )?;
                    }
                }
                Step::Token(id) => {
                    watch.bar = None;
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
        Ok(Outcome { ending, stats: generation.stats(), drafters, profile: watch.profile })
    }

    /// Has `engine` answer a chat turn, and shows it, until it ends or Ctrl-C ends it.
    pub(crate) fn converse(
        &mut self,
        engine: &Engine,
        prompt: Prompt,
        stop: &Catch,
        view: &mut ReplyView,
    ) -> Result<(Outcome, Option<Reply>)> {
        let request =
            Request::chat(prompt).settings(self.settings.clone()).stop(self.stop_strings.clone());
        // No other request can suffer, so the engine waits for the screen and the trace.
        let (mut watch, (sender, events)) = (self.watch(engine.model()), mpsc::sync_channel(0));
        let request = request.watch_layers(watch.wants_layers());
        let ticket = engine.submit(request, move |event| _ = sender.send(event))?;
        let outcome = loop {
            if stop.is_requested() {
                ticket.interrupt();
            }
            match events.recv_timeout(POLL) {
                Ok(Event::Prefill { done }) => watch.progress(done.into()),
                Ok(Event::Layer { took, routes, stats }) => watch.layer(took, routes, &stats)?,
                Ok(Event::Token { text, .. }) => {
                    watch.bar = None;
                    view.show(text)?;
                }
                Ok(Event::Finished { text, outcome, .. }) => {
                    watch.bar = None;
                    view.show(text)?;
                    break *outcome;
                }
                Ok(Event::Failed(error)) => return Err(error.into()),
                Ok(_) | Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => Err(deltafin_engine::Error::Stopped)?,
            }
        };
        let deltafin_engine::Outcome { stop: reason, reply, stats, drafters, .. } = outcome;
        let ending = match reason {
            Some(reason) => Ending::Model(reason),
            None if stop.is_requested() => Ending::Interrupted,
            None => Ending::StopString,
        };
        Ok((Outcome { ending, stats, drafters, profile: watch.profile }, reply))
    }

    fn watch(&mut self, model: &Model) -> Watch<'_> {
        self.trace.iter_mut().for_each(RouterTrace::start_generation);
        Watch {
            bar: Some(Bar::percent("Reading the prompt")),
            layers: model.layers(),
            profile: self.layer_profile.then(|| LayerProfile::new(model.layers())),
            trace: self.trace.as_mut(),
        }
    }

    /// Prints what was asked for about a generation that has ended.
    pub(crate) fn report(&self, outcome: &Outcome) {
        if self.stats {
            say!("{}", report::summary(&outcome.stats, &outcome.drafters));
        }
        outcome.profile.iter().flat_map(LayerProfile::lines).for_each(|line| say!("{line}"));
    }
}
