//! The engine against answers that were computed alone and cold, on the tiny models.

mod batching;
mod endings;
mod images;
mod metal_gpu;
mod prefixes;
mod sessions;
mod snapshots;

use std::sync::LazyLock;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use deltafin_engine::{Engine, Error, Event, MAX_TOP_LOGPROBS, Outcome, Request, Ticket, Token};
use deltafin_model::text::{self, ChatRequest, Message, Prompt};
use deltafin_model::{DSpark, Model, Settings, Spine};
use deltafin_spec::{ContextDrafter, DSparkDrafter, DraftLength, Drafters};
use deltafin_tests::fixture;

/// Tiny K3, which has a recurrence, and the tiny starter, which has attention alone.
static MODELS: LazyLock<[Model; 2]> = LazyLock::new(|| {
    ["tiny-k3", "tiny-granite-moe"]
        .map(|name| Model::builder(fixture(name)).threads(1).open().unwrap())
});

/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(300);

fn engine(model: &Model) -> Engine {
    Engine::builder(model).start().unwrap()
}

fn eager_dspark(model: &Model) -> Drafters {
    let dspark = DSpark::open(model, fixture("tiny-dspark").as_ref(), Spine::Auto).unwrap();
    let drafters = Drafters::default().with(ContextDrafter::default());
    drafters.with(DSparkDrafter::new(&dspark)).draft_length(DraftLength::Eager)
}

/// Ordinary ids of either model, different for each seed.
fn ids(seed: u32, len: usize) -> Vec<u32> {
    (0..len as u32).map(|at| 10 + (seed * 101 + at * at * 7 + at * seed) % 400).collect()
}

/// Never ends early, and reports enough log probabilities to show a changed bit.
fn exactly(request: Request, model: &Model, settings: Settings) -> Request {
    let never = model.stop_ids().iter().map(|&id| (id, -100.0)).collect();
    request.settings(settings.logit_bias(never)).logprobs(MAX_TOP_LOGPROBS)
}

fn raw(model: &Model, ids: Vec<u32>, max_new: usize) -> Request {
    exactly(Request::raw(ids), model, Settings::default().max_new(max_new))
}

fn prompt(model: &Model, messages: &[Message]) -> Prompt {
    model.tokenizer().unwrap().encode_chat(&ChatRequest::new(messages.to_vec())).unwrap()
}

fn chat(model: &Model, messages: &[Message]) -> Request {
    exactly(Request::chat(prompt(model, messages)), model, Settings::default().max_new(4))
}

#[derive(Debug, Default)]
struct Choice {
    tokens: Vec<Token>,
    content: String,
    outcome: Option<Outcome>,
}

#[derive(Debug, Default)]
struct Answered {
    cached: usize,
    progress: Vec<f32>,
    choices: Vec<Choice>,
    error: Option<Error>,
}

impl Answered {
    fn from_events(events: impl IntoIterator<Item = Event>) -> Self {
        let mut all = Self::default();
        for event in events {
            match event {
                Event::Started { cached_tokens } => all.cached = cached_tokens,
                Event::Prefill { done } => all.progress.push(done),
                Event::Token { choice, token, text } => all.choice(choice, text).tokens.push(token),
                Event::Finished { choice, text, outcome } => {
                    all.choice(choice, text).outcome = Some(*outcome);
                }
                Event::Failed(error) => all.error = Some(error),
                other => panic!("{other:?}"),
            }
        }
        all
    }

    fn ids(&self) -> Vec<u32> {
        self.choices[0].tokens.iter().map(|token| token.id).collect()
    }

    fn outcome(&self) -> &Outcome {
        self.choices[0].outcome.as_ref().unwrap_or_else(|| panic!("{:?}", self.error))
    }

    fn choice(&mut self, index: usize, text: Vec<text::Event>) -> &mut Choice {
        self.choices.resize_with(self.choices.len().max(index + 1), Choice::default);
        for event in text {
            if let text::Event::Content(text) = event {
                self.choices[index].content += &text;
            }
        }
        &mut self.choices[index]
    }
}

struct Asked {
    ticket: Ticket,
    events: Receiver<Event>,
}

impl Asked {
    fn wait(self) -> Answered {
        let events = std::iter::from_fn(|| match self.events.recv_timeout(PATIENCE) {
            Err(timeout @ mpsc::RecvTimeoutError::Timeout) => panic!("{timeout}"),
            event => event.ok(),
        });
        Answered::from_events(events)
    }
}

fn ask(engine: &Engine, request: Request) -> Asked {
    let (sender, events) = mpsc::channel();
    Asked { ticket: engine.submit(request, move |event| _ = sender.send(event)).unwrap(), events }
}

/// Asks, and returns once the engine's thread is held up at the first event that `is_it`. It goes
/// on when the sender is dropped.
fn ask_and_hold(
    engine: &Engine,
    request: Request,
    mut is_it: impl FnMut(&Event) -> bool + Send + 'static,
) -> (Asked, Sender<()>) {
    let ((sender, events), (arrive, arrived)) = (mpsc::channel(), mpsc::channel());
    let (release, released) = mpsc::channel::<()>();
    let sink = move |event| {
        if is_it(&event) {
            _ = (arrive.send(()), released.recv());
        }
        _ = sender.send(event);
    };
    let ticket = engine.submit(request, sink).unwrap();
    arrived.recv_timeout(PATIENCE).unwrap();
    (Asked { ticket, events }, release)
}

/// Has all of `requests` reach the engine at the same moment.
fn ask_together(engine: &Engine, requests: impl IntoIterator<Item = Request>) -> Vec<Asked> {
    let nothing = Request::raw(vec![1]).settings(Settings::default().max_new(0));
    let _held = ask_and_hold(engine, nothing, |event| matches!(event, Event::Finished { .. }));
    requests.into_iter().map(|request| ask(engine, request)).collect()
}

/// Alone, with no cache and no drafts.
fn cold(model: &Model, request: Request) -> Answered {
    let engine = Engine::builder(model).prefix_cache(0).drafters(Drafters::default());
    ask(&engine.start().unwrap(), request).wait()
}

#[track_caller]
fn assert_same(found: &Answered, expected: &Answered) {
    assert!(found.error.is_none(), "{:?}", found.error);
    assert_eq!(found.choices.len(), expected.choices.len());
    for (found, expected) in found.choices.iter().zip(&expected.choices) {
        assert!(!expected.tokens.is_empty() && found.outcome.is_some());
        assert!(found.tokens == expected.tokens, "the tokens or their probabilities differ");
        assert_eq!(found.content, expected.content);
    }
}

/// Asks, checks the answer against a cold run, and returns it.
#[track_caller]
fn checked(engine: &Engine, request: Request) -> Answered {
    let found = ask(engine, request.clone()).wait();
    assert_same(&found, &cold(engine.model(), request));
    found
}
