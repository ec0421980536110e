//! The engine's thread. Between any two layers it takes new jobs in and lets cancelled ones go.
//!
//! Tokens of answers and short prompts share one *quick pass*, which runs to its end. Long prompts
//! have *prompt passes*, which advance a layer at a time in between. Each kind gets half of the time
//! while both have work.

mod admission;
mod endings;
#[cfg(feature = "invariants")]
mod invariants;
mod live;
mod memory;
mod parking;
mod planning;
mod saving;

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Select};
use deltafin_model::internal::Speculator;
use deltafin_model::{Model, Pass};
use deltafin_spec::{Drafters, Speculation};
use deltafin_sys::process::{Awake, keep_awake};

use self::live::Live;
use self::parking::Parked;
use crate::Error;
use crate::job::{Job, PassSnapshots};
use crate::prefix::{PrefixCache, Restore};
use crate::status::SharedStatus;

/// How often an idle engine lets go of what it no longer needs.
const IDLE_TICK: Duration = Duration::from_secs(5);

/// What reaches the engine's thread from its callers.
pub(crate) enum Message {
    /// The answers to one request.
    Jobs(Vec<Job>),
    Stop,
}

pub(crate) struct Scheduler {
    model: Model,
    shared: Arc<SharedStatus>,
    inbox: Receiver<Message>,
    cache: PrefixCache,
    /// The drafters, which are lent to each job.
    speculation: Speculation,
    /// The memory that was free for sequences and passes before any job.
    capacity: u64,
    /// Whether a request can arrive while another runs.
    has_queue: bool,
    /// Jobs that hold no memory.
    waiting: Vec<Job>,
    /// The latest place that has been given out among them.
    turns: u64,
    /// The job whose snapshot is being read from disk.
    restoring: Option<(Job, Restore)>,
    /// How many of the jobs that the status counts as waiting have left the inbox.
    reported_waiting: usize,
    /// Jobs between passes.
    ready: Vec<Job>,
    quick: Option<Running>,
    prompts: Vec<Running>,
    parked: VecDeque<Parked>,
    /// Oldest first.
    live: Vec<Live>,
    /// The seconds that quick passes have had more than prompt passes.
    lead: f64,
    /// A job was sent back for lack of memory, so none starts until another has ended.
    is_crowded: bool,
    /// The latest step found no layer to run.
    is_stalled: bool,
    /// Held while there are jobs, since a machine that is only computing counts as idle.
    awake: Option<Awake>,
}

/// A pass, and the job of each of its feeds.
struct Running {
    pass: Pass,
    jobs: Vec<Job>,
    took: Duration,
}

impl Scheduler {
    pub(crate) fn new(
        model: Model,
        shared: Arc<SharedStatus>,
        inbox: Receiver<Message>,
        cache: PrefixCache,
        drafters: Drafters,
        has_queue: bool,
    ) -> Self {
        Self {
            capacity: model.free_memory(),
            model,
            shared,
            inbox,
            cache,
            speculation: Speculation::new(drafters),
            has_queue,
            waiting: Vec::new(),
            turns: 0,
            restoring: None,
            reported_waiting: 0,
            ready: Vec::new(),
            quick: None,
            prompts: Vec::new(),
            parked: VecDeque::new(),
            live: Vec::new(),
            lead: 0.0,
            is_crowded: false,
            is_stalled: false,
            awake: None,
        }
    }

    pub(crate) fn run(mut self) {
        while self.receive() {
            // The jobs in hand fail as they are dropped. The others are as they were.
            if catch_unwind(AssertUnwindSafe(|| self.step())).is_err() {
                tracing::error!("the engine has recovered from a bug; please report it");
            }
            #[cfg(feature = "invariants")]
            self.check_invariants();
        }
        self.stop();
    }

    /// Reports, waits for work if there is none, and takes new jobs. Returns whether to go on.
    fn receive(&mut self) -> bool {
        let is_idle = self.waiting.is_empty() && self.active().next().is_none();
        if is_idle {
            self.awake = None;
        }
        self.report(is_idle);
        self.await_disk();
        let mut message = if is_idle {
            self.inbox.recv_timeout(IDLE_TICK).ok()
        } else {
            self.inbox.try_recv().ok()
        };
        while let Some(Message::Jobs(jobs)) = message {
            self.awake.get_or_insert_with(|| keep_awake("Deltafin is answering a request"));
            self.reported_waiting += jobs.len();
            let request = jobs.first().map(|job| job.age.0);
            self.waiting.extend(jobs);
            request.into_iter().for_each(|request| self.line_up(request));
            message = self.inbox.try_recv().ok();
        }
        let goes_on = message.is_none();
        self.shared.state.lock().step_began = goes_on.then(Instant::now);
        goes_on
    }

    /// Waits for the snapshot that is being read, or for a message, if no pass can run meanwhile.
    fn await_disk(&self) {
        let reading = self.restoring.as_ref().and_then(|(_, restore)| restore.reading.as_ref());
        if let Some(reading) = reading.filter(|_| self.is_stalled) {
            let mut either = Select::new();
            either.recv(reading);
            either.recv(&self.inbox);
            _ = either.ready_timeout(IDLE_TICK);
        }
    }

    fn report(&mut self, is_idle: bool) {
        let prefilling = self.active().filter(|job| job.state.is_prefilling()).count();
        let (decoding, waiting) = (self.active().count() - prefilling, self.waiting.len());
        let mut state = self.shared.state.lock();
        let status = &mut state.status;
        status.waiting =
            status.waiting + waiting - std::mem::replace(&mut self.reported_waiting, waiting);
        (status.prefilling, status.decoding) = (prefilling, decoding);
        [status.prefix_memory_bytes, status.prefix_disk_bytes] = self.cache.bytes();
        if is_idle {
            state.step_began = None;
        }
    }

    fn step(&mut self) {
        self.is_stalled = false;
        self.sweep();
        self.admit();
        if self.quick.is_none() {
            if self.lead > 0.0 && self.run_prompt_layer() {
                return;
            }
            self.lead = self.lead.min(0.0);
            self.quick = self.plan_quick_pass();
        }
        if let Some(running) = self.quick.take() {
            let began = Instant::now();
            self.quick = self.run_layer(running);
            self.lead += began.elapsed().as_secs_f64();
            return;
        }
        if !self.run_prompt_layer() {
            self.is_stalled = true;
            self.break_deadlock();
        }
        self.lead = 0.0;
    }

    /// Advances the prompt pass that has had the least time. Returns whether there was one.
    fn run_prompt_layer(&mut self) -> bool {
        let began = Instant::now();
        let running = match self.plan_prompt_pass() {
            Some(new) => {
                for running in &mut self.prompts {
                    running.took = Duration::ZERO;
                }
                new
            }
            None => match (0..self.prompts.len()).min_by_key(|&index| self.prompts[index].took) {
                Some(index) => self.prompts.remove(index),
                None => return false,
            },
        };
        let unfinished = self.run_layer(running);
        self.prompts.extend(unfinished);
        self.lead -= began.elapsed().as_secs_f64();
        true
    }

    /// Returns the pass unless it has ended.
    fn run_layer(&mut self, mut running: Running) -> Option<Running> {
        let began = Instant::now();
        if let Err(error) = running.pass.advance() {
            self.recover(running, error);
            return None;
        }
        let (took, share) = (began.elapsed(), running.jobs.len() as u32);
        running.took += took;
        for (feed, job) in running.jobs.iter_mut().enumerate() {
            job.note_layer(&running.pass, feed, took, share);
        }
        if !running.pass.is_done() {
            return Some(running);
        }
        self.end_pass(running);
        None
    }

    fn end_pass(&mut self, Running { pass, jobs, took }: Running) {
        let (began, rows) = (Instant::now(), pass.rows());
        let only_decodes = jobs.iter().all(|job| job.state.is_decoding());
        let outputs = match pass.finish() {
            Ok(outputs) => outputs,
            Err(error) => {
                let error = Arc::new(error);
                for job in jobs {
                    self.fail(job, Error::Model(error.clone()));
                }
                return;
            }
        };
        self.shared.count(|status| {
            status.passes += 1;
            status.last_error = None;
        });
        self.cache.note_work(rows);
        for (mut job, mut output) in jobs.into_iter().zip(outputs) {
            let (was_prefilling, kept) =
                (job.state.is_prefilling(), output.sequence.take_snapshots());
            job.end_pass(output);
            if was_prefilling {
                self.save_prefill(&mut job, kept);
            }
            job.pass_snapshots = PassSnapshots::default();
            self.emit(job);
        }
        if only_decodes {
            self.speculation.pass_timed(rows, took + began.elapsed());
        }
    }

    /// Sends the tokens that are ready, after which the job has ended or is ready for a pass.
    fn emit(&mut self, mut job: Job) {
        let was_at_calls = job.state.is_at_calls() && !job.state.has_token_ready();
        match job.emit() {
            Ok(false) if job.state.is_at_calls() && !was_at_calls => {
                self.save_before_calls(&mut job);
                self.ready.push(job);
            }
            Ok(false) => self.ready.push(job),
            Ok(true) => self.finish(job, None),
            Err(error) => self.fail(job, Error::Model(error.into())),
        }
    }

    /// The jobs that hold memory.
    fn active(&self) -> impl Iterator<Item = &Job> {
        self.computing().chain(self.restoring.as_ref().map(|(job, _)| job))
    }

    /// Those among them that have a sequence.
    fn computing(&self) -> impl Iterator<Item = &Job> {
        let running = self.quick.iter().chain(&self.prompts);
        running.flat_map(|running| &running.jobs).chain(&self.ready)
    }
}
