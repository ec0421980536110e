//! The queue of launches: barriers, command buffers, and going on after one is lost.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{Result, bail};
use parking_lot::{Mutex, MutexGuard};

use super::api::{Api, Launch};
use super::residency::Residency;
use crate::gpu::Contents;
use crate::gpu::driver::{self, LOST_WORK};

/// The multiply-adds in a command buffer: about 10 ms of the largest GPUs, and 60 ms of the smallest.
/// macOS ends one that keeps the screen waiting for long.
pub(super) const MOST_WORK: u64 = 1 << 36;
/// Small launches are not kept waiting for that much.
const MOST_LAUNCHES: usize = 64;
/// The host runs no further ahead than this, which bounds the memory that waits to be freed.
const MOST_IN_FLIGHT: usize = 16;

pub(super) struct Queue<A: Api> {
    pub(super) api: A,
    state: Mutex<State<A>>,
    /// Taken after `state`.
    pub(super) residency: Mutex<Residency<A>>,
}

/// Command buffers are numbered from 1.
struct State<A: Api> {
    raw: A::Queue,
    /// The launches of the next command buffer, and their work.
    open: Vec<Launch<A::Buffer>>,
    work: u64,
    since_barrier: Accesses,
    committed: u64,
    /// The last of those that are committed, as far as they are not known to have ended.
    in_flight: VecDeque<Arc<A::CommandBuffer>>,
    losses: u64,
    /// Metal's reason for the last loss.
    reason: String,
    /// The bytes that can be resident. It shrinks if work is lost for lack of them.
    working_set: u64,
}

/// The addresses that launches read and write.
#[derive(Default)]
pub(super) struct Accesses {
    pub(super) reads: Vec<Range<usize>>,
    pub(super) writes: Vec<Range<usize>>,
}

impl Accesses {
    fn must_follow(&self, earlier: &Self) -> bool {
        let meet = |these: &[Range<usize>], those: &[Range<usize>]| {
            these.iter().any(|a| those.iter().any(|b| a.start < b.end && b.start < a.end))
        };
        meet(&self.reads, &earlier.writes)
            || meet(&self.writes, &earlier.writes)
            || meet(&self.writes, &earlier.reads)
    }
}

impl<A: Api> State<A> {
    /// The number of the last command buffer that has ended, with all before it.
    fn ended(&self) -> u64 {
        self.committed - self.in_flight.len() as u64
    }
}

impl<A: Api> Queue<A> {
    pub(super) fn new(api: A, working_set: u64) -> Result<Self> {
        let Some(raw) = api.new_queue() else { bail!("Metal gives this process no queue") };
        let state = State {
            raw,
            open: Vec::new(),
            work: 0,
            since_barrier: Accesses::default(),
            committed: 0,
            in_flight: VecDeque::new(),
            losses: 0,
            reason: String::new(),
            working_set,
        };
        Ok(Self { api, state: state.into(), residency: Residency::new(working_set).into() })
    }

    /// Queues `whole`, in several command buffers if its `work` is too much for one.
    ///
    /// # Safety
    /// As for [`Driver::launch`](driver::Driver::launch), and `accesses` must be all that it touches
    /// of memory that any launch writes.
    pub(super) unsafe fn launch(&self, whole: Launch<A::Buffer>, accesses: Accesses, work: u64) {
        let state = &mut *self.state.lock();
        let groups = whole.groups.len() as u64;
        let step = (MOST_WORK / work.div_ceil(groups).max(1)).clamp(1, groups);
        for start in whole.groups.clone().step_by(step as usize) {
            let end = whole.groups.end.min(start + step as u32);
            let share = work / groups * u64::from(end - start);
            if state.work + share > MOST_WORK {
                self.commit(state);
            }
            let follows_barrier = accesses.must_follow(&state.since_barrier);
            if follows_barrier {
                state.since_barrier = Accesses::default();
            }
            state.since_barrier.reads.extend_from_slice(&accesses.reads);
            state.since_barrier.writes.extend_from_slice(&accesses.writes);
            let (buffers, params) = (whole.buffers.clone(), whole.params.clone());
            state.open.push(Launch {
                buffers,
                params,
                groups: start..end,
                follows_barrier,
                ..whole
            });
            state.work += share;
        }
        if state.open.len() >= MOST_LAUNCHES || state.work >= MOST_WORK / 2 {
            self.commit(state);
        }
    }

    fn commit(&self, state: &mut State<A>) {
        if state.open.is_empty() {
            return;
        }
        if state.in_flight.len() >= MOST_IN_FLIGHT {
            self.api.wait(&state.in_flight[0]);
        }
        self.poll(state);
        // A buffer works before it has entered its set, so this need not wait for another thread.
        if let Some(mut residency) = self.residency.try_lock() {
            residency.commit(&self.api);
        }
        (state.work, state.since_barrier) = (0, Accesses::default());
        // SAFETY: `launch` was promised the same.
        let commands = unsafe { self.api.commit(&state.raw, std::mem::take(&mut state.open)) };
        state.committed += 1;
        match commands {
            Some(commands) => state.in_flight.push_back(Arc::new(commands)),
            None => self.reopen(state, "it gives no command buffer".into()),
        }
    }

    /// Notes the command buffers that have ended.
    fn poll(&self, state: &mut State<A>) {
        while let Some(outcome) = state.in_flight.front().and_then(|it| self.api.outcome(it)) {
            state.in_flight.pop_front();
            if let Err(reason) = outcome {
                self.reopen(state, reason);
            }
        }
    }

    /// Counts a loss. Metal may ignore all that follows on the same queue, so this takes a new one.
    fn reopen(&self, state: &mut State<A>, reason: String) {
        // Their callers may refill what they read as soon as they count as ended.
        for commands in state.in_flight.drain(..) {
            self.api.wait(&commands);
        }
        tracing::warn!("{LOST_WORK}, which will be done again: {reason}");
        // As in `kIOGPUCommandBufferCallbackErrorOutOfMemory`.
        if reason.contains("ErrorOutOfMemory") {
            state.working_set = state.working_set.min(self.api.allocated() / 16 * 15);
        }
        (state.losses, state.reason) = (state.losses + 1, reason);
        if let Some(raw) = self.api.new_queue() {
            self.residency.lock().attach_to(&self.api, &raw);
            state.raw = raw;
        }
    }

    /// The number of the command buffer that has the latest launch.
    pub(super) fn position(&self) -> u64 {
        let state = self.state.lock();
        state.committed + u64::from(!state.open.is_empty())
    }

    /// The number of the last command buffer that has ended, with all before it.
    pub(super) fn ended(&self) -> u64 {
        let state = &mut *self.state.lock();
        self.poll(state);
        state.ended()
    }

    pub(super) fn working_set(&self) -> u64 {
        self.state.lock().working_set
    }

    pub(super) fn losses(&self) -> u64 {
        self.state.lock().losses
    }

    /// Fails if there have been more `losses` than these.
    pub(super) fn check(&self, losses: u64) -> Result<()> {
        let state = self.state.lock();
        if state.losses != losses {
            bail!("{LOST_WORK}: {}", state.reason);
        }
        Ok(())
    }

    /// Ends the command buffer here. Unlike an event, that also tells whether its work was done.
    pub(super) fn fence(self: &Arc<Self>) -> Fence<A> {
        let state = &mut *self.state.lock();
        let losses = state.losses;
        self.commit(state);
        Fence { queue: self.clone(), number: state.committed, losses }
    }

    /// See [`Residency::add`].
    pub(super) fn keep_resident(
        &self,
        buffer: Arc<A::Buffer>,
        len: usize,
        contents: Contents,
    ) -> Option<usize> {
        let state = self.state.lock();
        self.residency.lock().add(&self.api, &state.raw, buffer, len, contents)
    }
}

pub(super) struct Fence<A: Api> {
    queue: Arc<Queue<A>>,
    number: u64,
    losses: u64,
}

impl<A: Api> driver::Fence for Fence<A> {
    fn wait(&self) -> Result<()> {
        let (queue, mut state) = (&self.queue, self.queue.state.lock());
        // The GPU goes on with later work while the host sees to what it has waited for.
        queue.commit(&mut state);
        queue.poll(&mut state);
        while state.ended() < self.number {
            let awaited = state.in_flight.iter().take((self.number - state.ended()) as usize);
            let last = awaited.rev().find(|it| queue.api.outcome(it).is_none()).cloned();
            if let Some(last) = last {
                MutexGuard::unlocked(&mut state, || queue.api.wait(&last));
            }
            queue.poll(&mut state);
        }
        drop(state);
        queue.check(self.losses)
    }

    fn has_passed(&self) -> bool {
        self.queue.ended() >= self.number
    }
}
