//! The handle through which requests are made.

use std::sync::Arc;
use std::thread::{self, JoinHandle};

use crossbeam_channel::{Receiver, Sender};
use deltafin_model::Model;
use parking_lot::Mutex;

use crate::job::{Job, ValidatedRequest};
use crate::scheduler::Message;
use crate::status::{SharedStatus, State};
use crate::{Builder, Error, Event, Request, Result, Status, Ticket};

/// One model, and the thread that runs it for every request. Clones share them, and dropping the
/// last [shuts it down](Self::shutdown).
#[derive(Clone)]
pub struct Engine(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    pub(crate) model: Model,
    pub(crate) queue: usize,
    pub(crate) shared: Arc<SharedStatus>,
    pub(crate) inbox: Sender<Message>,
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

    /// Checks a request and queues it. `sink` gets its events on the engine's thread, so every
    /// request waits while it blocks. It is dropped after the last.
    pub fn submit(
        &self,
        request: Request,
        sink: impl FnMut(Event) + Send + 'static,
    ) -> Result<Ticket> {
        let Inner { model, shared, inbox, .. } = &*self.0;
        request.check()?;
        let validate =
            |choice| ValidatedRequest::new(model, &request, choice).map_err(Error::rejected);
        let choices = (0..request.choices).map(validate).collect::<Result<Vec<_>>>()?;
        let mut state = shared.state.lock();
        self.check_room(&state)?;
        state.held += 1;
        state.status.requests += 1;
        let number = state.status.requests;
        state.status.waiting += choices.len();
        let (ticket, outputs) = Ticket::new(Arc::clone(shared), Box::new(sink), choices.len());
        let jobs = choices
            .into_iter()
            .zip(outputs)
            .map(|(choice, output)| Job::new(number, choice, output));
        // Under the lock, so that jobs arrive in order and none after the message to stop.
        let sent = inbox.send(Message::Jobs(jobs.collect()));
        drop(state);
        sent.map_err(|_| Error::Stopped)?;
        Ok(ticket)
    }

    /// The same with a channel for the events, which ends after the last.
    pub fn stream(&self, request: Request) -> Result<(Ticket, Receiver<Event>)> {
        let (sender, events) = crossbeam_channel::unbounded();
        Ok((self.submit(request, move |event| _ = sender.send(event))?, events))
    }

    /// What it is doing. This never waits for a layer.
    pub fn status(&self) -> Status {
        let totals = self.0.model.counters();
        let state = self.0.shared.state.lock();
        Status {
            step_s: state.step_began.map_or(0.0, |began| began.elapsed().as_secs_f64()),

            cache_hits: totals.hits,
            cache_misses: totals.misses,
            expert_bytes: totals.expert_bytes,
            spine_bytes: totals.spine_bytes,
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

impl Inner {
    fn shutdown(&self) {
        self.shared.count(|status| status.alive = false);
        _ = self.inbox.send(Message::Stop);
        // A sink may hold the last clone, and a thread cannot wait for itself.
        let own = thread::current().id();
        let thread = self.thread.lock().take_if(|thread| thread.thread().id() != own);
        if let Some(thread) = thread {
            _ = thread.join();
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.shutdown();
    }
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Engine").field(&self.0.model).finish()
    }
}
