//! Starting an engine.

use std::path::PathBuf;
use std::sync::Arc;
use std::thread;

use deltafin_model::Model;
use deltafin_spec::{ContextDrafter, Drafters};
use parking_lot::Mutex;

use crate::engine::Inner;
use crate::prefix::{DiskOptions, PrefixCache};
use crate::scheduler::Scheduler;
use crate::status::SharedStatus;
use crate::{Engine, Error, Result};

/// Under a sixth of what a typical 2 TB drive is rated for over five years.
const DAILY_WRITES: u64 = 100 << 30;

/// Choices for an engine. None of them changes an answer.
#[must_use]
pub struct Builder {
    model: Model,
    queue: usize,
    drafters: Drafters,
    memory: Option<u64>,
    disk: Option<(PathBuf, u64)>,
    daily_writes: u64,
}

impl Builder {
    pub(crate) fn new(model: Model) -> Self {
        let drafters = Drafters::default().with(ContextDrafter::default());
        Self { model, queue: 64, drafters, memory: None, disk: None, daily_writes: DAILY_WRITES }
    }

    /// How many requests it holds besides the oldest, running or not. The default is 64.
    pub fn queue(self, queue: usize) -> Self {
        Self { queue, ..self }
    }

    /// What drafts for its answers, in place of the context drafter alone.
    pub fn drafters(self, drafters: Drafters) -> Self {
        Self { drafters, ..self }
    }

    /// The most bytes of memory for snapshots, which come out of the expert cache; 0 keeps none. The
    /// default is a sixteenth of the spare memory at most, or one conversation if the disk holds none.
    ///
    /// Unless both tiers are off, the latest text and one earlier one also stay in memory until something
    /// needs the room.
    pub fn prefix_cache(self, bytes: u64) -> Self {
        Self { memory: Some(bytes), ..self }
    }

    /// Also keeps up to `bytes` of snapshots in `dir`, which only its owner can read, so that they
    /// outlast the process. Engines and models may share a folder. By default nothing is written.
    pub fn prefix_cache_disk(self, dir: impl Into<PathBuf>, bytes: u64) -> Self {
        Self { disk: (bytes > 0).then(|| (dir.into(), bytes)), ..self }
    }

    /// The most bytes that are written to that folder in a day, by all engines that use it. The default
    /// is 100 GiB.
    pub fn prefix_cache_writes(self, bytes: u64) -> Self {
        Self { daily_writes: bytes, ..self }
    }

    /// Starts its thread. A folder for snapshots that cannot be used gives a warning.
    pub fn start(self) -> Result<Engine> {
        let Self { model, queue, drafters, memory, disk, daily_writes } = self;
        let shared = Arc::new(SharedStatus::default());
        shared.count(|status| status.alive = true);
        let disk = disk.map(|(dir, bytes)| DiskOptions { dir, bytes, daily_writes });
        let cache = PrefixCache::new(&model, memory, disk);
        let (inbox, messages) = crossbeam_channel::unbounded();
        let scheduler = Scheduler::new(
            model.clone(),
            Arc::clone(&shared),
            messages,
            cache,
            drafters,
            queue > 0,
        );
        let thread = thread::Builder::new().name("engine".into()).stack_size(8 << 20);
        let thread = thread
            .spawn(|| scheduler.run())
            .map_err(|error| Error::Model(deltafin_model::Error::Thread(error).into()))?;
        Ok(Engine(Arc::new(Inner {
            model,
            queue,
            shared,
            inbox,
            thread: Mutex::new(Some(thread)),
        })))
    }
}
