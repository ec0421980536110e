//! Experts that a running model fetches, and keeps as far as the budget allows.
//!
//! Keeping is never worth stopping for: with no room, or another writer at work, the model computes
//! on the download and the store stays as it is.

use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::store::format::catalog::Catalog;
use crate::store::format::disk::Volume;
use crate::store::format::index::{Record, State};
use crate::store::format::lock::Lock;
use crate::store::format::manifest::Stage;
use crate::store::format::placement::MAX_DRIVES;
use crate::store::format::recency::Recency;
use crate::store::write::writer::{Mode, Need, StoreWriter};
use crate::{Downloader, Error, Result};

/// A read that has not ended after this long was given up, as prefetches may be.
const LONGEST_READ: Duration = Duration::from_secs(3600);
/// The space that fetching leaves free on a drive, for the user's other programs.
const HEADROOM: u64 = 256 << 20;

struct SpaceAccount {
    writer: Arc<StoreWriter>,
    /// The bytes that each drive has set aside for the spine, and for the experts that it has.
    spine: [u64; MAX_DRIVES],
    experts: [u64; MAX_DRIVES],
}

pub(crate) struct OnDemand {
    fetch: Arc<dyn Downloader>,
    recency: Arc<Recency>,
    /// By entry: since when the cache has been reading it. It must not be evicted meanwhile.
    reading: Mutex<Vec<Option<Instant>>>,
    /// Opened by the first download, so that a run which fetches nothing locks nothing.
    account: Mutex<Option<SpaceAccount>>,
    warning: Once,
}

impl OnDemand {
    pub(crate) fn new(
        catalog: &Catalog,
        fetch: Arc<dyn Downloader>,
        recency: Arc<Recency>,
    ) -> Self {
        let reading = Mutex::new(vec![None; catalog.geometry.entries().end]);
        Self { fetch, recency, reading, account: Mutex::new(None), warning: Once::new() }
    }

    /// An expert's record, if it is present. It then stays so until the read ends.
    pub(crate) fn begin_read(&self, catalog: &Catalog, entry: usize) -> Option<Record> {
        let mut reading = self.reading.lock();
        let record = catalog.index.get(entry)?;
        reading[entry] = Some(Instant::now());
        Some(record)
    }

    pub(crate) fn end_read(&self, entry: usize) {
        self.reading.lock()[entry] = None;
    }

    /// Learns whether another process has fetched an expert in the meantime.
    pub(crate) fn refresh(&self, catalog: &Catalog, entry: usize) {
        let account = self.account.lock();
        if account.is_none() {
            catalog.index.refresh(&catalog.dir, entry);
        }
    }

    pub(crate) fn download(&self, catalog: &Catalog, entry: usize) -> Result<Vec<u8>> {
        let (layer, expert) = catalog.geometry.expert_of(entry);
        catalog.download(&*self.fetch, &catalog.contents.expert_ranges(layer, expert)?)
    }

    pub(crate) fn keep(&self, catalog: &Catalog, lock: &Lock, entry: usize, bytes: &[u8]) {
        let kept = self.make_room(catalog, lock, entry).and_then(|writer| {
            let Some(writer) = writer else { return Ok(()) };
            writer.put_expert(entry, &[bytes], Mode::Write).inspect_err(|_| {
                if let Some(account) = &mut *self.account.lock() {
                    subtract(&mut account.experts, &catalog.room(entry..entry + 1));
                }
            })
        });
        if let Err(error) = kept {
            self.warning.call_once(|| tracing::warn!("a fetched expert is not kept: {error}"));
        }
    }

    /// Books an expert's space, evicting the least recently used. `None` if it is not to be kept.
    fn make_room(
        &self,
        catalog: &Catalog,
        lock: &Lock,
        entry: usize,
    ) -> Result<Option<Arc<StoreWriter>>> {
        let cost = catalog.room(entry..entry + 1);
        if cost.iter().sum::<u64>() > catalog.budget() {
            return Ok(None);
        }
        let mut account = self.account.lock();
        let account = match &mut *account {
            Some(account) => account,
            None => account.insert(SpaceAccount::open(catalog)?),
        };
        if catalog.index.has(entry) {
            return Ok(None);
        }
        for (_, found) in catalog.drives.iter().filter(|&(&id, _)| cost[id] > 0) {
            if Volume::of(&found.folder)?.free < HEADROOM {
                return Err(Error::NoRoom(format!("{} is full; free some", found.dir.display())));
            }
        }
        // The writer's manifest is the newer, and a full download lifts the budget.
        while !account.admits(&cost, account.writer.catalog.budget()) {
            account.writer.catalog.check_sure_owner()?;
            // Another process would go on reading the place of what is evicted.
            let evicted = lock.alone(&catalog.dir, || {
                let Some(victim) = self.withdraw(catalog) else { return Ok(false) };
                subtract(&mut account.experts, &catalog.room(victim..victim + 1));
                account.writer.forget_entries(&[victim]).map(|()| true)
            })?;
            if !evicted {
                return Ok(None);
            }
        }
        account.experts.iter_mut().zip(cost).for_each(|(held, cost)| *held += cost);
        Ok(Some(account.writer.clone()))
    }

    /// Chooses an expert to evict, and hides it from new reads.
    fn withdraw(&self, catalog: &Catalog) -> Option<usize> {
        let reading = self.reading.lock();
        let idle = |&entry: &usize| reading[entry].is_none_or(|t| t.elapsed() > LONGEST_READ);
        let present = catalog.present(catalog.geometry.expert_entries());
        let victim = present.filter(idle).min_by_key(|&entry| self.recency.of(entry))?;
        catalog.index.set(victim, State::Absent, None);
        Some(victim)
    }
}

impl SpaceAccount {
    fn open(reader: &Catalog) -> Result<Self> {
        let (mut catalog, lock) = StoreWriter::lock(&reader.dir)?;
        // The reader and the writer share one index, brought up to date.
        reader.index.load(&catalog.folders());
        catalog.index = reader.index.clone();
        let writer = Arc::new(StoreWriter::attach(catalog, lock, Need::All)?);
        let spine = reader.room(reader.geometry.spine_entries());
        let experts = reader.room(reader.present(reader.geometry.expert_entries()));
        Ok(Self { writer, spine, experts })
    }

    fn admits(&self, cost: &[u64; MAX_DRIVES], budget: u64) -> bool {
        let manifest = &self.writer.catalog.manifest;
        let within_limits = manifest.drives.iter().all(|drive| {
            let after = self.spine[drive.id] + self.experts[drive.id] + cost[drive.id];
            cost[drive.id] == 0 || drive.limit.is_none_or(|limit| after <= limit)
        });

        manifest.stage == Stage::Complete
            || within_limits && self.experts.iter().chain(cost).sum::<u64>() <= budget
    }
}

fn subtract(held: &mut [u64; MAX_DRIVES], cost: &[u64; MAX_DRIVES]) {
    held.iter_mut().zip(cost).for_each(|(held, cost)| *held = held.saturating_sub(*cost));
}
