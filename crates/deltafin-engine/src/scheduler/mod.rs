//! The engine's thread. Between any two layers it takes new jobs in and lets cancelled ones go.
//!
//! Tokens of answers and short prompts share one *quick pass*, which runs to its end. Long prompts
//! have *prompt passes*, which advance a layer at a time in between. Each kind gets half of the time
//! while both have work.

mod admission;
mod endings;
mod memory;
mod planning;

use std::collections::VecDeque;
use std::mem::take;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use deltafin_model::internal::Answer;
use deltafin_model::{Model, Pass};
use deltafin_spec::{Drafters, PassCosts};

use self::endings::Parked;
use crate::Error;
use crate::desk::Desk;
use crate::job::Job;
use crate::prefix::PrefixCache;

/// How often an idle engine lets go of what it no longer needs.
const IDLE_TICK: Duration = Duration::from_secs(5);

pub(crate) struct Scheduler {
    model: Model,
    desk: Arc<Desk>,
    cache: PrefixCache,
    drafters: Drafters,
    costs: PassCosts,
    /// The memory that was free for sequences and passes before any job.
    capacity: u64,
    /// Whether a request can arrive while another runs.
    has_queue: bool,
    /// Jobs that hold no memory, oldest first.
    waiting: VecDeque<Job>,
    /// Jobs between passes.
    ready: Vec<Job>,
    quick: Option<Running>,
    prompts: Vec<Running>,
    parked: VecDeque<Parked>,
    /// The seconds that quick passes have had more than prompt passes.
    lead: f64,
    /// A job was sent back for lack of memory, so none starts until another has ended.
    is_crowded: bool,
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
        desk: Arc<Desk>,
        cache: PrefixCache,
        drafters: Drafters,
        has_queue: bool,
    ) -> Self {
        let (costs, waiting, ready, quick, prompts, parked, lead, is_crowded) = Default::default();
        let capacity = model.free_memory();
        Self {
            model,
            desk,
            cache,
            drafters,
            costs,
            capacity,
            has_queue,
            waiting,
            ready,
            quick,
            prompts,
            parked,
            lead,
            is_crowded,
        }
    }

    pub(crate) fn run(mut self) {
        while self.visit_desk() {
            // The jobs in hand fail as they are dropped. The others are as they were.
            if catch_unwind(AssertUnwindSafe(|| self.step())).is_err() {
                tracing::error!("the engine has recovered from a bug; please report it");
            }
        }
        let running = self.quick.take().into_iter().chain(take(&mut self.prompts));
        let jobs = running.flat_map(|running| running.jobs).chain(take(&mut self.ready));
        jobs.chain(take(&mut self.waiting)).for_each(|mut job| job.line.fail(Error::Stopped));
    }

    /// Reports, waits for work if there is none, and takes new jobs. Returns whether to go on.
    fn visit_desk(&mut self) -> bool {
        self.cache.settle_memory();
        let desk = Arc::clone(&self.desk);
        let mut state = desk.state.lock();
        let status = &mut state.status;
        status.waiting = self.waiting.len();
        status.prefilling = self.active().filter(|job| job.is_prefilling()).count();
        status.decoding = self.active().count() - status.prefilling;
        [status.prefix_memory_bytes, status.prefix_disk_bytes] = self.cache.bytes();
        let is_idle = status.waiting + status.prefilling + status.decoding == 0;
        if is_idle && status.alive && state.inbox.is_empty() {
            state.step_began = None;
            desk.bell.wait_for(&mut state, IDLE_TICK);
        }
        self.waiting.extend(state.inbox.drain(..));
        state.status.waiting = self.waiting.len();
        state.step_began = Some(Instant::now()).filter(|_| state.status.alive);
        state.status.alive
    }

    fn step(&mut self) {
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
            self.break_deadlock();
        }
        self.lead = 0.0;
    }

    /// Advances the prompt pass that has had the least time. Returns whether there was one.
    fn run_prompt_layer(&mut self) -> bool {
        let began = Instant::now();
        let running = match self.plan_prompt_pass() {
            Some(new) => {
                self.prompts.iter_mut().for_each(|running| running.took = Duration::ZERO);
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
            self.recover(running, &error);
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
        let is_decoding = |answer: &Answer| answer.generated() > 0 && answer.waiting() == 1;
        let only_decodes = jobs.iter().all(|job| is_decoding(&job.answer));
        let outputs = match pass.finish() {
            Ok(outputs) => outputs,
            Err(error) => return jobs.into_iter().for_each(|job| self.fail(job, &error)),
        };
        self.desk.count(|status| {
            status.passes += 1;
            status.last_error = None;
        });
        for (mut job, mut output) in jobs.into_iter().zip(outputs) {
            let (was_prefilling, kept) = (job.is_prefilling(), output.sequence.take_kept());
            job.take_in(output);
            let lengths = take(&mut job.keeping).lengths;
            if was_prefilling {
                let dspark = job.drafters.dspark().and_then(|drafter| drafter.cache.as_ref());
                self.cache.save(&mut job.answer, dspark, &lengths, kept);
            }
            self.speak(job);
        }
        if only_decodes {
            self.costs.record(rows, took + began.elapsed());
        }
    }

    /// Sends the tokens that are ready, after which the job has ended or is ready for a pass.
    fn speak(&mut self, mut job: Job) {
        match job.speak(&self.model) {
            Ok(false) => self.ready.push(job),
            Ok(true) => self.finish(job, None),
            Err(error) => self.fail(job, &error),
        }
    }

    /// The jobs that hold memory.
    fn active(&self) -> impl Iterator<Item = &Job> {
        let running = self.quick.iter().chain(&self.prompts);
        running.flat_map(|running| &running.jobs).chain(&self.ready)
    }
}
