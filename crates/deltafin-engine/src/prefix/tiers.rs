//! Parts in memory, and behind it on disk.

use std::path::PathBuf;

use deltafin_model::Saved;
use deltafin_model::internal::Lease;
use deltafin_model::{Model, Result};

use super::Part;
use super::disk::{self, Disk};
use super::folder::Folder;
use super::key::Key;
use super::lru::PartLru;

pub(super) struct Tiers {
    memory: PartLru<Part>,
    pub(super) disk: Option<Disk>,
    /// For `memory`, and for what waits to be written.
    lease: Lease,
}

/// A part that is to be kept: its key, its size, and how to get it if a tier lacks it.
pub(super) type NewPart<'a> = (Key, u64, Box<dyn FnOnce() -> Result<Vec<Saved>> + 'a>);

impl Tiers {
    pub(super) fn new(model: &Model, memory: u64, disk: Option<(PathBuf, u64)>) -> Self {
        let disk = disk.and_then(|(dir, budget)| {
            let opened = Disk::open(dir.clone(), budget);
            opened.inspect_err(|error| disk::warn_unusable(&Folder(dir), error)).ok()
        });
        Self { memory: PartLru::new(memory), disk, lease: model.lease_ram() }
    }

    /// The larger tier's.
    pub(super) fn budget(&self) -> u64 {
        self.memory.budget.max(self.disk.as_ref().map_or(0, Disk::budget))
    }

    /// In memory, and on disk.
    pub(super) fn bytes(&self) -> [u64; 2] {
        [self.memory.bytes(), self.disk.as_ref().map_or(0, Disk::bytes)]
    }

    pub(super) fn memory_held(&self) -> u64 {
        self.memory.bytes() + self.disk.as_ref().map_or(0, Disk::pending_bytes)
    }

    pub(super) fn has(&self, key: &Key) -> bool {
        self.memory.peek(key).is_some() || self.disk.as_ref().is_some_and(|disk| disk.has(key))
    }

    pub(super) fn get(&mut self, key: &Key, bytes: u64) -> Option<Part> {
        self.memory.peek(key).cloned().or_else(|| self.disk.as_mut()?.read(key, bytes))
    }

    pub(super) fn forget(&mut self, key: &Key) {
        self.memory.remove(key);
        self.disk.iter_mut().for_each(|disk| disk.forget(key));
    }

    /// Keeps the parts in each tier that can hold the `essential` bytes among them. Those that come
    /// first will be the first to go.
    pub(super) fn keep(&mut self, new_parts: Vec<NewPart<'_>>, essential: u64) -> Result<()> {
        let to_memory = essential <= self.memory.budget;
        let disk = self.disk.as_ref().filter(|disk| essential <= disk.budget());
        let is_missing = |key: &Key| {
            let is_needed = to_memory || disk.is_some_and(|disk| !disk.has_sound(key));
            is_needed && self.memory.peek(key).is_none()
        };
        // The expert cache gives way before the copies are made, as far as it can.
        let new: u64 = new_parts
            .iter()
            .filter(|new_part| is_missing(&new_part.0))
            .map(|new_part| new_part.1)
            .sum();
        _ = self.lease.resize(self.memory_held() + new);
        let mut parts = Vec::new();
        for (key, bytes, make) in new_parts {
            let made = is_missing(&key).then(make).transpose()?.map(Part::from);
            parts.push((key, bytes, made.or_else(|| self.memory.peek(&key).cloned())));
        }
        if let Some(disk) = &mut self.disk
            && essential <= disk.budget()
        {
            disk.keep(&parts);
        }
        for (key, bytes, part) in parts {
            if to_memory && let Some(part) = part {
                self.memory.put(key, part, bytes);
            }
        }
        while self.memory.pop_excess().is_some() {}
        self.settle_memory();
        Ok(())
    }

    /// Claims what it holds, and gives up what it cannot claim.
    pub(super) fn settle_memory(&mut self) {
        while self.lease.resize(self.memory_held()).is_err() && self.let_go() {}
    }

    /// Gives some memory back. Returns whether it had any.
    pub(super) fn release(&mut self) -> bool {
        let had_any = self.let_go();
        self.settle_memory();
        had_any
    }

    fn let_go(&mut self) -> bool {
        match self.disk.as_ref().filter(|disk| disk.pending_bytes() > 0) {
            Some(disk) => {
                disk.flush();
                true
            }
            None => self.memory.pop_oldest().is_some(),
        }
    }
}
