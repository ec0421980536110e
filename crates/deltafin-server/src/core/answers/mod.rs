//! Answers that do not depend on a connection. A client names one when it starts it, and can then ask
//! how far it has come, stop it, or end its thinking.

mod shelf;

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use deltafin_engine::Ticket;
use deltafin_model::StopReason;
use deltafin_model::text::Event;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_blocking;

use self::shelf::Shelf;
use super::Core;
use super::completion::{Completion, Details, Step};
use super::error::ApiError;
use super::log::Pace;
use super::prepare::Prepared;
use crate::Options;

pub use self::shelf::answer_files;

/// Beyond either limit, the answers that have ended leave memory, the oldest first. The first holds on
/// disk too.
const KEPT: usize = 256;
const KEPT_BYTES: usize = 64 << 20;
/// A server that is killed loses about so much of an answer.
const SHELVE_EVERY: Duration = Duration::from_secs(10);

/// Whoever knows an id can read the answer, so it is too long to guess.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct AnswerId(u128);

impl AnswerId {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        u128::from_str_radix(text, 16).ok().map(Self).filter(|id| id.to_string() == text)
    }
}

impl fmt::Display for AnswerId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:032x}", self.0)
    }
}

/// How far an answer has come.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// What the engine is doing for it.
    pub phase: Phase,
    /// The share of the prompt that has been computed.
    pub progress: f32,
    /// About how long the rest of the prompt will take.
    pub left_s: Option<f32>,
    /// Seconds since the request.
    pub waited_s: f64,
    /// The thinking that the client does not have yet.
    pub reasoning: String,
    /// The same of the answer.
    pub content: String,
    /// The bytes of both that there are in all.
    pub lengths: [usize; 2],
    /// Present once it has ended.
    pub end: Option<Result<Ending, Failure>>,
}

/// What the engine is doing for an answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs, reason = "the names say it")]
pub enum Phase {
    #[default]
    Queued,
    Prefill,
    Thinking,
    Answering,
}

/// How an answer has ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ending {
    /// Absent if it was stopped.
    pub stop: Option<StopReason>,
    /// Absent if it was repeated from the response cache.
    pub details: Option<Details>,
}

/// Why an answer could not be finished.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    /// The code that the other routes give the error.
    pub code: String,
    /// Its cause and remedy.
    pub message: String,
}

/// A handle on one answer.
#[derive(Clone)]
pub(crate) struct Answer {
    began: Instant,
    whole: watch::Receiver<Report>,
    orders: mpsc::Sender<fn(&Ticket)>,
}

impl Answer {
    /// With the text after so many bytes of thinking and of content. `None` if it has no such places.
    pub(crate) fn report(&mut self, [reasoning, content]: [usize; 2]) -> Option<Report> {
        let whole = self.whole.borrow_and_update();
        Some(Report {
            waited_s: self.began.elapsed().as_secs_f64(),
            reasoning: whole.reasoning.get(reasoning..)?.into(),
            content: whole.content.get(content..)?.into(),
            lengths: [whole.reasoning.len(), whole.content.len()],
            end: whole.end.clone(),
            ..*whole
        })
    }

    /// Waits until there is more to report.
    pub(crate) async fn changed(&mut self) {
        let _ = self.whole.changed().await;
    }

    /// An answer that has ended takes no orders, and a full queue holds only repeats.
    pub(crate) fn steer(&self, order: fn(&Ticket)) {
        let _ = self.orders.try_send(order);
    }

    /// About how much memory it takes, once it has ended.
    fn ended_bytes(&self) -> Option<usize> {
        let whole = self.whole.borrow();
        let details = whole.end.as_ref()?.as_ref().ok().and_then(|end| end.details.as_ref());
        let ids = details.map_or(0, |details| size_of_val(&details.ids[..]));
        Some(whole.reasoning.len() + whole.content.len() + ids)
    }
}

pub(crate) struct Answers {
    /// The oldest first.
    in_memory: Mutex<VecDeque<(AnswerId, Answer)>>,
    shelf: Shelf,
}

impl Answers {
    pub(crate) fn new(options: &Options) -> Self {
        Self { in_memory: Mutex::default(), shelf: Shelf(options.answers_dir.clone()) }
    }

    pub(crate) async fn get(&self, id: AnswerId) -> Option<Answer> {
        if let Some((_, answer)) = self.in_memory.lock().iter().find(|(known, _)| *known == id) {
            return Some(answer.clone());
        }
        let shelf = self.shelf.clone();
        let report = spawn_blocking(move || shelf.read(id)).await.ok()??;
        Some(Answer {
            began: Instant::now(),
            whole: watch::channel(report).1,
            orders: mpsc::channel(1).0,
        })
    }

    /// Starts an answer, unless a twin of its request has done so meanwhile.
    /// It goes to disk unless it `is_attended`.
    pub(crate) fn start(
        core: &Arc<Core>,
        id: AnswerId,
        prepared: Prepared,
        is_attended: bool,
    ) -> Result<Answer, ApiError> {
        let mut answers = core.answers.in_memory.lock();
        if let Some((_, answer)) = answers.iter().find(|(known, _)| *known == id) {
            return Ok(answer.clone());
        }
        let shelf = if is_attended { Shelf(None) } else { core.answers.shelf.clone() };
        let completion = Completion::start(core.clone(), prepared)?;
        let ((writer, whole), (orders, inbox)) =
            (watch::channel(Report::default()), mpsc::channel(16));
        tokio::spawn(Writer { id, report: writer, orders: inbox, shelf }.follow(completion));

        let mut sizes: Vec<_> = answers.iter().filter_map(|(_, old)| old.ended_bytes()).collect();
        while sizes.len() >= KEPT || sizes.iter().sum::<usize>() > KEPT_BYTES {
            let oldest = answers.iter().position(|(_, old)| old.ended_bytes().is_some());
            drop((oldest.and_then(|index| answers.remove(index)), sizes.remove(0)));
        }
        let answer = Answer { began: Instant::now(), whole, orders };
        answers.push_back((id, answer.clone()));
        Ok(answer)
    }

    /// An answer that nobody holds any more is cancelled.
    pub(crate) fn forget(&self, id: AnswerId) {
        self.in_memory.lock().retain(|(known, _)| *known != id);
        self.shelf.remove(id);
    }

    /// Waits until every answer has ended, and so is on disk.
    pub(crate) async fn settle(&self) {
        let reports: Vec<_> =
            self.in_memory.lock().iter().map(|(_, one)| one.whole.clone()).collect();
        for mut report in reports {
            let _ = report.wait_for(|report| report.end.is_some()).await;
        }
    }
}

/// The task that keeps an answer's report up to date.
struct Writer {
    id: AnswerId,
    report: watch::Sender<Report>,
    /// It is closed once the answer is forgotten.
    orders: mpsc::Receiver<fn(&Ticket)>,
    shelf: Shelf,
}

impl Writer {
    async fn follow(mut self, mut completion: Completion) {
        let (mut pace, mut stop, mut shelved) = (Pace::default(), None, Instant::now());
        let end = loop {
            let step = tokio::select! {
                step = completion.next() => step,
                order = self.orders.recv() => {
                    let Some(order) = order else { return self.shelf.remove(self.id) };
                    completion.steer(order);
                    continue;
                }
            };
            match step {
                Step::Prefill(done) => self.report.send_modify(|report| {
                    (report.phase, report.progress) = (Phase::Prefill, done);
                    // The step that leaves the queue says 0 even of a prefill that is resumed.
                    if done > 0.0 {
                        report.left_s = pace.seconds_left(done, Instant::now());
                    }
                }),
                Step::Delta(delta) => {
                    stop = delta.finish.and_then(|finish| finish.stop);
                    self.report.send_modify(|all| delta.text.iter().for_each(|text| all.add(text)));
                    if shelved.elapsed() > SHELVE_EVERY {
                        self.shelve(Err(ApiError::from(deltafin_engine::Error::Stopped).into()))
                            .await;
                        shelved = Instant::now();
                    }
                }
                Step::End(end) => break end,
            }
        };
        let details = match completion {
            Completion::Live(live) => Some(live.details),
            Completion::Replay(..) => None,
        };
        let end = end.map(|_| Ending { stop, details }).map_err(Failure::from);
        self.shelve(end.clone()).await;
        self.report.send_modify(|report| report.end = Some(end));
        if self.orders.is_closed() {
            self.shelf.remove(self.id);
        }
    }

    /// Writes the text so far, with the end that a later server is to report.
    async fn shelve(&mut self, end: Result<Ending, Failure>) {
        let (id, shelf) = (self.id, self.shelf.clone());
        let report = Report { end: Some(end), ..self.report.borrow().clone() };
        if let Ok(Err(error)) = spawn_blocking(move || shelf.write(id, report)).await {
            tracing::warn!("an answer for the page cannot be kept on disk: {error}");
        }
    }
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        Self { code: error.code.into(), message: error.message }
    }
}

impl Report {
    fn add(&mut self, text: &Event) {
        let (phase, whole, more) = match text {
            Event::Reasoning(more) => (Phase::Thinking, &mut self.reasoning, more),
            Event::Content(more) => (Phase::Answering, &mut self.content, more),
            _ => return,
        };
        whole.push_str(more);
        self.phase = phase;
    }
}
