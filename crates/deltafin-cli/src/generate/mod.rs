//! What `chat` and `run` share: one generation, with its progress bar, Ctrl-C and instruments.

mod report;
mod settings;
mod trace;
mod view;

use std::time::Duration;

use anyhow::Result;
use crossbeam_channel::RecvTimeoutError;
use deltafin_engine::{Engine, Event, Request, TokenDetail};
use deltafin_model::{DrafterStats, LayerRoutes, Model, Settings, Stats, StopReason};
use deltafin_text::{Reply, StopStrings};

use self::report::LayerProfile;
use crate::engine::EngineArgs;
use crate::interrupt::Catch;
use crate::terminal::progress::Bar;

pub(crate) use self::{
    report::totals,
    settings::SamplingArgs,
    trace::{RouterTrace, TraceArgs},
    view::ReplyView,
};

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
pub(crate) enum EndReason {
    Model(StopReason),
    Interrupted,
}

impl EndReason {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Model(StopReason::MaxNew) => "max_new",
            Self::Model(StopReason::ContextFull) => "context_full",
            Self::Model(StopReason::StopString) => "stop",
            Self::Model(_) => "eos",
            Self::Interrupted => "interrupted",
        }
    }
}

pub(crate) struct Generated {
    pub(crate) ending: EndReason,
    pub(crate) stats: Stats,
    /// The whole turn, if it was a chat.
    pub(crate) reply: Option<Reply>,
    drafters: Vec<DrafterStats>,
    profile: Option<LayerProfile>,
}

/// More of an answer.
pub(crate) enum Update<'a> {
    /// A token, for a request that watches them. Its text follows.
    Token(&'a TokenDetail),
    Text(Vec<deltafin_text::Event>),
}

/// Runs generations, one after another, with the same settings.
pub(crate) struct Driver {
    settings: Settings,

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
        if let Some(bar) = &self.bar {
            bar.set((done * 1e6) as u64, 1_000_000);
        }
    }

    fn wants_layers(&self) -> bool {
        self.profile.is_some() || self.trace.is_some()
    }

    fn layer(&mut self, took: Duration, routes: Vec<LayerRoutes>, stats: &Stats) -> Result<()> {
        if let Some(profile) = &mut self.profile {
            profile.record(took, stats);
        }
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
        StopStrings::new(&sampling.stop)?;
        let trace = RouterTrace::open(&instruments.trace, &engine.model)?;
        Ok(Self {
            settings: sampling.settle().trace_routes(trace.is_some()),
            stats: instruments.stats,
            layer_profile: instruments.layer_profile,

            trace,
        })
    }

    /// Whether it records every layer, which a prompt from the prefix cache would skip.
    pub(crate) fn watches_layers(&self) -> bool {
        self.trace.is_some() || self.layer_profile
    }

    /// Has `engine` answer `request`, until the answer ends or Ctrl-C ends it.
    pub(crate) fn generate(
        &mut self,
        engine: &Engine,
        request: Request,
        stop: &Catch,
        mut show: impl FnMut(Update) -> Result<()>,
    ) -> Result<Generated> {
        let request = request.settings(self.settings.clone());
        // No other request can suffer, so the engine waits for the screen and the trace.
        let (mut watch, (sender, events)) =
            (self.watch(engine.model()), crossbeam_channel::bounded(0));
        let request = request.watch_layers(watch.wants_layers());
        let ticket = engine.submit(request, move |event| _ = sender.send(event))?;
        let outcome = loop {
            if stop.is_requested() {
                ticket.interrupt();
            }
            match events.recv_timeout(POLL) {
                Ok(Event::Prefill { done }) => watch.progress(done.into()),
                Ok(Event::Layer { took, routes, stats }) => watch.layer(took, routes, &stats)?,
                Ok(Event::TokenDetail(detail)) => {
                    watch.bar = None;
                    show(Update::Token(&detail))?;
                }
                Ok(Event::Token { text, .. }) => {
                    watch.bar = None;
                    show(Update::Text(text))?;
                }
                Ok(Event::Finished { text, outcome, .. }) => {
                    watch.bar = None;
                    show(Update::Text(text))?;
                    break *outcome;
                }
                Ok(Event::Failed(error)) => return Err(error.into()),
                Ok(_) | Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => Err(deltafin_engine::Error::Stopped)?,
            }
        };
        let deltafin_engine::Outcome { stop, reply, stats, drafters, .. } = outcome;
        let ending = stop.map_or(EndReason::Interrupted, EndReason::Model);
        Ok(Generated { ending, stats, reply, drafters, profile: watch.profile })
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
    pub(crate) fn report(&self, outcome: &Generated) {
        if self.stats {
            say!("{}", report::summary(&outcome.stats, &outcome.drafters));
        }
        outcome.profile.iter().flat_map(LayerProfile::lines).for_each(|line| say!("{line}"));
    }
}
