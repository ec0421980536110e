//! What `chat` and `run` share: one generation, with its progress bar, Ctrl-C and instruments.

mod args;
mod local;
mod remote;
mod report;
mod responder;
mod settings;
mod trace;
mod view;

use std::time::Duration;

use anyhow::Result;
use deltafin_engine::TokenDetail;
use deltafin_model::{DrafterStats, LayerRoutes, Stats, StopReason};
use deltafin_text::{Event, Prompt, StopStrings};

use self::local::Local;
use self::remote::{Refusal, Remote};
use self::report::LayerProfile;
use crate::conversation::Transcript;
use crate::engine::EngineArgs;
use crate::interrupt::Catch;
use crate::terminal::progress::Bar;

pub(crate) use self::{
    args::GenerateArgs,
    report::totals,
    responder::Responder,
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
    /// Whether the model has said all that it had to say.
    pub(crate) fn is_whole(self) -> bool {
        matches!(self, Self::Model(StopReason::Eos | StopReason::StopString))
    }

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

/// What is to be generated.
pub(crate) struct Task<'a> {
    pub(crate) input: Input<'a>,
    pub(crate) sampling: &'a SamplingArgs,
    pub(crate) prediction: Vec<u32>,
    /// Present if the tokens are watched, and true if their logits are too.
    pub(crate) watches_logits: Option<bool>,
}

pub(crate) enum Input<'a> {
    /// A prompt, and the messages that it encodes.
    Chat(Prompt, Transcript),
    Raw(&'a [u32]),
}

pub(crate) struct Generated {
    pub(crate) ending: EndReason,
    pub(crate) stats: Stats,
    /// The tokens, if they could not be watched as they came.
    pub(crate) ids: Vec<u32>,
    drafters: Vec<DrafterStats>,
    profile: Option<LayerProfile>,
}

impl Generated {
    fn new(ending: EndReason, stats: Stats) -> Self {
        Self { ending, stats, ids: Vec::new(), drafters: Vec::new(), profile: None }
    }
}

/// More of an answer.
pub(crate) enum Update<'a> {
    /// A token, for a task that watches them. Its text follows.
    Token(&'a TokenDetail),
    /// It is empty after a moment in which nothing came.
    Text(Vec<Event>),
    /// The user has pressed Enter, which has moved the cursor.
    Enter,
}

/// What an engine or a server has to say next.
enum Step {
    Nothing,
    Queued,
    Prefill(f32),
    Layer(Duration, Vec<LayerRoutes>, Box<Stats>),
    Token(Box<TokenDetail>),
    Text(Vec<Event>),
    /// With the text that was still held back.
    End(Vec<Event>, Box<Generated>),
}

enum Running {
    Local(Local),
    Remote(Box<Remote>),
}

impl Running {
    fn next(&mut self) -> Result<Step> {
        match self {
            Self::Local(local) => local.next(),
            Self::Remote(remote) => remote.next(),
        }
    }

    fn interrupt(&mut self) {
        match self {
            Self::Local(local) => local.ticket.interrupt(),
            Self::Remote(remote) => remote.interrupt(),
        }
    }

    fn end_thinking(&self) {
        match self {
            Self::Local(local) => local.ticket.end_thinking(),
            Self::Remote(remote) => remote.end_thinking(),
        }
    }
}

/// Whether the prompt did not fit the context.
pub(crate) fn is_too_long(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(deltafin_engine::Error::ContextExceeded { .. }))
        || error.downcast_ref().is_some_and(|Refusal(why)| why.code == "context_length_exceeded")
}

/// Runs generations, one after another, with the same instruments.
pub(crate) struct Driver {
    stats: bool,
    layer_profile: bool,
    trace: Option<RouterTrace>,
}

impl Driver {
    /// Opens the trace, so that a bad path is found before the model is loaded.
    fn new(
        engine: &EngineArgs,
        sampling: &mut SamplingArgs,
        instruments: &InstrumentArgs,
    ) -> Result<Self> {
        StopStrings::new(&sampling.stop)?;
        let trace = RouterTrace::open(&instruments.trace, &engine.model)?;
        sampling.settle();
        Ok(Self { stats: instruments.stats, layer_profile: instruments.layer_profile, trace })
    }

    /// Whether it records every layer, which a prompt from the prefix cache would skip.
    pub(crate) fn watches_layers(&self) -> bool {
        self.trace.is_some() || self.layer_profile
    }

    fn measures(&self) -> bool {
        self.stats || self.watches_layers()
    }

    /// Has `responder` do `task`, until the answer ends or Ctrl-C ends it. If it `hears_enter`, that key
    /// ends the thinking.
    pub(crate) fn generate(
        &mut self,
        responder: &Responder,
        task: Task,
        (stop, hears_enter): (&Catch, bool),
        mut show: impl FnMut(Update) -> Result<()>,
    ) -> Result<Generated> {
        self.trace.iter_mut().for_each(RouterTrace::start_generation);
        let (mut running, layers) = match responder {
            Responder::Engine(engine) => {
                let local =
                    Local::start(engine, task, self.trace.is_some(), self.watches_layers())?;
                (Running::Local(local), engine.model().layers())
            }
            Responder::Server(notice, tokenizer) => {
                (Running::Remote(Remote::start(notice, tokenizer, &task)?.into()), 0)
            }
        };
        let mut profile = self.layer_profile.then(|| LayerProfile::new(layers));
        let mut bar = Some(Bar::percent("Reading the prompt"));
        let (mut is_thinking, mut queued_reports) = (false, 0);
        loop {
            if stop.is_requested() {
                running.interrupt();
            }
            if hears_enter && deltafin_sys::process::take_enter() {
                // Pressed before any thinking is shown, it was not meant for that.
                if is_thinking {
                    running.end_thinking();
                }
                show(Update::Enter)?;
            }
            match running.next()? {
                Step::Nothing => show(Update::Text(Vec::new()))?,
                Step::Queued => {
                    queued_reports += 1;
                    if queued_reports == 2 {
                        say!(
                            "The server is busy with other requests, and this one waits its turn."
                        );
                    }
                }
                Step::Prefill(done) => {
                    bar.iter().for_each(|bar| bar.set((done * 1e6) as u64, 1_000_000))
                }
                Step::Layer(took, routes, stats) => {
                    profile.iter_mut().for_each(|profile| profile.record(took, &stats));
                    let ends_pass = routes.last().is_some_and(|last| last.layer + 1 == layers);
                    self.trace.as_mut().map_or(Ok(()), |trace| trace.record(routes, ends_pass))?;
                }
                Step::Token(detail) => {
                    bar = None;
                    show(Update::Token(&detail))?;
                }
                Step::Text(text) => {
                    bar = None;
                    is_thinking =
                        text.last().map_or(is_thinking, |last| matches!(last, Event::Reasoning(_)));
                    show(Update::Text(text))?;
                }
                Step::End(text, generated) => {
                    drop(bar);
                    show(Update::Text(text))?;
                    return Ok(Generated { profile, ..*generated });
                }
            }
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
