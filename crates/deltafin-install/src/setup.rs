//! A download straight into a store, which needs room for the store alone.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};

use deltafin_hub::{RemoteFile, Repo};
use deltafin_storage::internal::{Meter, Remote, in_parallel};
use deltafin_storage::store::{Status, StoreOptions, StorePlan, StoreWriter};
use deltafin_storage::{Error, Origin, Progress, Result};

use crate::check::Check;
use crate::notes::Notes;
use crate::survey::Survey;
use crate::transfer::Transfer;
use crate::units::{Batch, Unit, segments};

/// How much of a model is downloaded now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Extent {
    /// Everything.
    Full,
    /// The spine. Experts are fetched when they are first used.
    Stream,
}

/// What a [`Setup`] is to do.
#[derive(Clone, Debug)]
#[must_use]
pub struct SetupOptions {
    store: StoreOptions,
    extent: Option<Extent>,
    budget: Option<u64>,
    workers: usize,
}

impl SetupOptions {
    /// The whole model if it fits in `store`, or else its spine, over 8 connections. A store that has
    /// a disk budget stays streamed.
    pub fn new(store: StoreOptions) -> Self {
        Self { store, extent: None, budget: None, workers: 8 }
    }

    /// Insists on one extent.
    pub fn extent(self, extent: Extent) -> Self {
        Self { extent: Some(extent), ..self }
    }

    /// The bytes that the experts of a streamed install may take.
    pub fn disk_budget(self, bytes: u64) -> Self {
        Self { budget: Some(bytes), ..self }
    }

    /// The number of connections.
    pub fn workers(self, workers: usize) -> Self {
        Self { workers: workers.max(1), ..self }
    }
}

/// A download that has been planned, and found to fit. Nothing is written yet.
///
/// It can be interrupted at any point. The same setup then fetches only what the store lacks.
pub struct Setup {
    repo: Repo,
    plan: StorePlan,
    extent: Extent,
    shortage: Option<String>,
    /// The shards' headers, if they were read for this plan.
    starts: Vec<Vec<u8>>,
    workers: usize,
}

impl Setup {
    /// Plans the download of `repo`, or the rest of it. A new store takes the model's small files
    /// and its shards' headers to plan.
    pub fn new(repo: &Repo, options: &SetupOptions) -> Result<Self> {
        let full = options.store.clone().origin(Origin::new(repo.id(), repo.commit()));
        let mut survey = None;
        let mut plan = |extent| {
            let store = match extent {
                Extent::Full => full.clone(),
                Extent::Stream => full.clone().sparse(options.budget),
            };
            if let Some(plan) = StorePlan::resume(&store)? {
                return Ok(plan);
            }
            let survey = match &mut survey {
                Some(survey) => survey,
                none => none.insert(Survey::of(repo, options.workers)?),
            };
            StorePlan::new(survey.contents.clone(), survey.small_files.clone(), &store)
        };
        let first = options.extent.unwrap_or_else(|| {
            let begun = StorePlan::resume(&full.clone().sparse(None)).ok().flatten();
            let has_budget = begun.is_some_and(|plan| plan.status().budget.is_some());
            if has_budget { Extent::Stream } else { Extent::Full }
        });
        let (plan, extent, shortage) = match plan(first) {
            Err(Error::NoRoom(why)) if options.extent.is_none() => {
                (plan(Extent::Stream)?, Extent::Stream, Some(why))
            }
            planned => (planned?, first, None),
        };
        let starts = survey.map(|survey| survey.starts).unwrap_or_default();
        Ok(Self { repo: repo.clone(), plan, extent, shortage, starts, workers: options.workers })
    }

    /// What will be written where.
    pub fn plan(&self) -> &StorePlan {
        &self.plan
    }

    /// How much will be downloaded.
    pub fn extent(&self) -> Extent {
        self.extent
    }

    /// Why the whole model does not fit, if that is why only its spine will be downloaded.
    pub fn shortage(&self) -> Option<&str> {
        self.shortage.as_deref()
    }

    /// Creates the store with the model's configuration and tokenizer, and locks it.
    pub fn start(self) -> Result<Download> {
        let store = self.plan.start()?;
        let notes = Notes::in_store(store.dir());
        self.starts.iter().enumerate().try_for_each(|(n, start)| notes.save_start(n, start))?;
        let remote = Remote::new(self.repo, store.contents().shards());
        Ok(Download { store, remote, extent: self.extent, workers: self.workers })
    }
}

impl fmt::Debug for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Setup").field(&self.plan).field(&self.extent).finish()
    }
}

/// A [`Setup`] that has its store.
pub struct Download {
    store: StoreWriter,
    remote: Remote,
    extent: Extent,
    workers: usize,
}

enum Task<'a> {
    Fetch(Batch<'a>),
    /// A shard that was whole already, and that no worker will therefore complete.
    Check(usize),
}

impl Download {
    /// The store as it is now.
    pub fn status(&self) -> Status {
        self.store.status()
    }

    /// Downloads what is missing, and checks each shard against the hub's hash as soon as all of it
    /// is there. Only then is the store finished. A streamed install can check only those shards
    /// that have no experts.
    pub fn run(self, downloading: Progress, checking: Progress) -> Result<()> {
        let status = self.store.status();
        let is_whole =
            status.finished && !status.sparse && status.experts_present == status.experts;
        if !is_whole || self.extent == Extent::Full && !status.checked {
            let files = self.remote.identify(None)?;
            // Mending one shard can put another in doubt, if they share an expert.
            while self.fill(&files, downloading, checking)? {}
        }
        if self.extent == Extent::Stream {
            return self.store.finish_sparse();
        }
        let dir = self.store.dir().to_owned();
        self.store.finish_checked()?;
        deltafin_storage::store::forget_checks(&dir)
    }

    /// Fetches and checks what is due, and says whether anything was.
    fn fill(
        &self,
        files: &[RemoteFile],
        downloading: Progress,
        checking: Progress,
    ) -> Result<bool> {
        let (store, contents) = (&self.store, self.store.contents());
        let transfer = Transfer::new(store, &self.remote, self.workers)?;
        let wanted = |unit: &Unit| self.extent == Extent::Full || matches!(unit, Unit::Tensor(_));
        let missing: Vec<_> =
            Unit::all(contents).filter(|u| wanted(u) && !u.is_in(store)).collect();
        let batches = transfer.batches(&missing)?;

        let segments = segments(contents)?;
        let due: BTreeSet<_> = (0..files.len())
            .filter(|&shard| segments[shard].iter().all(|segment| wanted(&segment.unit)))
            .filter(|&shard| !transfer.notes.is_checked(shard, &files[shard]))
            .collect();
        let mut awaited: Vec<_> = files.iter().map(|_| AtomicUsize::new(0)).collect();
        batches
            .iter()
            .flat_map(|batch| &batch.ranges)
            .for_each(|r| *awaited[r.shard].get_mut() += 1);
        let whole = due.iter().filter(|&&shard| awaited[shard].load(Ordering::Relaxed) == 0);
        let tasks: Vec<_> = whole
            .map(|&shard| Task::Check(shard))
            .chain(batches.into_iter().map(Task::Fetch))
            .collect();

        if tasks.is_empty() {
            return Ok(false);
        }
        let downloaded =
            Meter::new(missing.iter().map(|unit| unit.len(contents)).sum(), downloading);
        let checked = Meter::new(due.iter().map(|&shard| files[shard].size).sum(), checking);
        let check = |shard: usize| {
            Check { transfer: &transfer, shard, file: &files[shard], segments: &segments[shard] }
                .run(&|bytes| checked.add(bytes))
        };
        in_parallel(&tasks, self.workers, |task| match task {
            Task::Check(shard) => check(*shard),
            Task::Fetch(batch) => {
                transfer.run(batch, &|bytes| downloaded.add(bytes))?;
                batch.ranges.iter().try_for_each(|range| {
                    let last = awaited[range.shard].fetch_sub(1, Ordering::AcqRel) == 1;
                    if last && due.contains(&range.shard) { check(range.shard) } else { Ok(()) }
                })
            }
        })?;
        Ok(true)
    }
}

impl fmt::Debug for Download {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Download").field(&self.store).field(&self.extent).finish()
    }
}
