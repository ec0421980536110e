//! Which matrices of the spine are in memory now. They leave at once when their room is needed, and
//! are loaded again when a pass begins.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use super::held::{Held, Residency};
use super::{LOADERS, SpineMemory};
use crate::memory::MatrixEntry;
use crate::{Error, Result};

/// Where the plan's order of the matrices is cut.
#[derive(Clone, Default)]
pub(crate) struct Cuts {
    /// The device holds those from here on, and those that are not in the order.
    pub(crate) device: usize,
    /// RAM holds those before this for a GPU.
    pub(crate) ram: usize,
    /// It also holds these, if the GPU has had to give them up.
    pub(crate) displaced: Range<usize>,
}

pub(super) struct Resident {
    cuts: Cuts,
    /// Each matrix's place in the order.
    ranks: Vec<usize>,
    pub(super) held: Vec<Option<Arc<Held>>>,
    /// Counts the changes to `held`.
    pub(super) version: u64,
}

impl Resident {
    pub(super) fn new(matrices: usize, order: &[usize], cuts: Cuts) -> Self {
        let mut ranks = vec![usize::MAX; matrices];
        for (rank, &index) in order.iter().enumerate() {
            ranks[index] = rank;
        }
        Self { cuts, ranks, held: vec![None; matrices], version: 0 }
    }

    pub(super) fn residency(&self) -> Vec<Residency> {
        self.held
            .iter()
            .map(|held| held.as_ref().map_or(Residency::Disk, |held| held.residency))
            .collect()
    }

    fn wanted(&self, index: usize) -> Residency {
        match self.ranks[index] {
            rank if rank >= self.cuts.device => Residency::Device,
            rank if rank < self.cuts.ram || self.cuts.displaced.contains(&rank) => Residency::Ram,
            _ => Residency::Disk,
        }
    }

    /// Those that would be the last to leave come first.
    fn missing(&self) -> Vec<usize> {
        let is_missing =
            |&index: &usize| self.held[index].is_none() && self.wanted(index) != Residency::Disk;
        let mut missing: Vec<_> = (0..self.held.len()).filter(is_missing).collect();
        missing.sort_by_key(|&index| std::cmp::Reverse(self.ranks[index]));
        missing
    }
}

impl SpineMemory {
    /// Frees the matrices that are then in the wrong place. A layer that is running keeps its own
    /// until it ends.
    pub(crate) fn cut(&self, change: impl FnOnce(&mut Cuts)) {
        let resident = &mut *self.resident.lock();
        change(&mut resident.cuts);
        for index in 0..resident.held.len() {
            let wanted = resident.wanted(index);
            if resident.held[index].take_if(|held| held.residency != wanted).is_some() {
                resident.version += 1;
            }
        }
    }

    pub(crate) fn cuts(&self) -> Cuts {
        self.resident.lock().cuts.clone()
    }

    pub(crate) fn matrix_bytes(&self, index: usize) -> u64 {
        self.holder.entries[index].bytes(self.encoding)
    }

    /// Loads the matrices that the cuts leave room for, and reports bytes done and in all.
    pub(crate) fn refill(&self, mut progress: impl FnMut(u64, u64)) -> Result<()> {
        let _alone = self.refilling.lock();
        let missing = self.resident.lock().missing();
        if missing.is_empty() {
            return Ok(());
        }
        // The loaders take the place of its buffers.
        *self.movers.lock() = None;
        let (mut done, total) = (0, missing.iter().map(|&index| self.matrix_bytes(index)).sum());
        progress(done, total);
        let (missing, next) = (&missing, &AtomicUsize::new(0));
        thread::scope(|scope| {
            let (sender, results) = crossbeam_channel::unbounded();
            for sender in vec![sender; LOADERS.min(missing.len())] {
                let work = move || {
                    while let Some(&index) = missing.get(next.fetch_add(1, Ordering::Relaxed)) {
                        if sender.send(self.load_one(index).map(|()| index)).is_err() {
                            return;
                        }
                    }
                };
                thread::Builder::new().spawn_scoped(scope, work).map_err(Error::Thread)?;
            }
            for index in results {
                done += self.matrix_bytes(index?);
                progress(done, total);
            }
            Ok(())
        })
    }

    /// The cuts may move meanwhile, since a GPU that turns out to be full reclaims memory.
    fn load_one(&self, index: usize) -> Result<()> {
        let wanted = self.resident.lock().wanted(index);
        if wanted == Residency::Disk {
            return Ok(());
        }
        let entry @ MatrixEntry { name, rows, cols, .. } = &self.holder.entries[index];
        let read = self.weights.matrix(name, *rows, *cols, entry.encoding(self.encoding))?;
        let (held, mut resident) = (self.holder.hold(index, read, wanted), self.resident.lock());
        if resident.wanted(index) == wanted {
            resident.held[index] = Some(Arc::new(held?));
            resident.version += 1;
        }
        Ok(())
    }
}
