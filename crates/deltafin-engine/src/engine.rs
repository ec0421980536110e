//! The handle through which requests are made.

use std::sync::Arc;
use std::thread::{self, JoinHandle};

use deltafin_model::Model;
use parking_lot::Mutex;

use crate::desk::{Desk, State};
use crate::job::{Job, Order};
use crate::{Builder, Error, Event, Request, Result, Status, Ticket};

/// One model, and the thread that runs it for every request. Clones share them, and dropping the
/// last [shuts it down](Self::shutdown).
#[derive(Clone)]
pub struct Engine(pub(crate) Arc<Parts>);

pub(crate) struct Parts {
    pub(crate) model: Model,
    pub(crate) queue: usize,
    pub(crate) desk: Arc<Desk>,
    pub(crate) thread: Mutex<Option<JoinHandle<()>>>,
}

impl Engine {
    /// Starts choosing how to run `model`.
    pub fn builder(model: &Model) -> Builder {
        Builder::new(model.clone())
    }

    /// The model that it runs.
    pub fn model(&self) -> &Model {
        &self.0.model
    }

    /// Checks a request and queues it. `sink` gets its events on the engine's thread, so it must not
    /// block, and is dropped after the last.
    pub fn submit(
        &self,
        request: Request,
        sink: impl FnMut(Event) + Send + 'static,
    ) -> Result<Ticket> {
        let Parts { model, desk, .. } = &*self.0;
        request.check()?;
        let order = |choice| Order::new(model, &request, choice).map_err(Error::refusal);
        let orders = (0..request.choices).map(order).collect::<Result<Vec<_>>>()?;

        let mut state = desk.state.lock();
        self.check_room(&state)?;
        state.held += 1;
        state.status.requests += 1;
        let number = state.status.requests;
        let (ticket, lines) = Ticket::new(Arc::clone(desk), Box::new(sink), orders.len());
        let jobs = orders.into_iter().zip(lines).map(|(order, line)| Job::new(number, order, line));
        state.inbox.extend(jobs);
        desk.bell.notify_one();
        Ok(ticket)
    }

    /// What it is doing. This never waits for a layer.
    pub fn status(&self) -> Status {
        let totals = self.0.model.totals();
        let state = self.0.desk.state.lock();
        Status {
            step_s: state.step_began.map_or(0.0, |began| began.elapsed().as_secs_f64()),
            waiting: state.status.waiting + state.inbox.len(),
            cache_hits: totals.cache_hits,
            cache_misses: totals.cache_misses,
            drives: totals.drives,
            ..state.status.clone()
        }
    }

    /// Fails every request with [`Error::Stopped`], and waits until the snapshots are on disk.
    pub fn shutdown(&self) {
        self.0.shutdown();
    }

    fn check_room(&self, state: &State) -> Result<()> {
        match self.0.queue {
            _ if !state.status.alive => Err(Error::Stopped),
            limit if state.held > limit => Err(Error::QueueFull { limit }),
            _ => Ok(()),
        }
    }
}

impl Parts {
    fn shutdown(&self) {
        self.desk.count(|status| status.alive = false);
        self.desk.bell.notify_one();
        // A sink may hold the last clone, and a thread cannot wait for itself.
        let own = thread::current().id();
        let thread = self.thread.lock().take_if(|thread| thread.thread().id() != own);
        _ = thread.map(JoinHandle::join);
    }
}

impl Drop for Parts {
    fn drop(&mut self) {
        self.shutdown();
    }
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Engine").field(&self.0.model).finish()
    }
}
