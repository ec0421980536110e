//! The slots that hold no expert, and which of them take memory.

use std::any::Any;
use std::sync::Arc;

use deltafin_io::Slot;

use crate::runtime::Resident;

pub(crate) struct Pool {
    /// Those that the cache may use. They are taken first.
    warm: Vec<Slot>,
    /// Those whose pages the system has.
    cold: Vec<Slot>,
    /// Whether warm slots take memory even before their first use.
    is_resident: bool,
    /// Whether all slots in use have been attached.
    is_attached: bool,
    /// Whether neighbours share their attachments, which the release of any one ends for all.
    is_grouped: bool,
}

impl Pool {
    /// `warm` are the ring's and the cache's, and `cold` those into which the cache may grow. Each
    /// `group` of them can share an attachment.
    pub(crate) fn new(
        mut warm: Vec<Slot>,
        mut cold: Vec<Slot>,
        is_resident: bool,
        group: usize,
    ) -> Self {
        // Slots are taken from the end, and neighbours share huge pages.
        warm.reverse();
        cold.reverse();
        Self { warm, cold, is_resident, is_attached: false, is_grouped: group > 1 }
    }

    pub(crate) fn cold(&self) -> usize {
        self.cold.len()
    }

    pub(crate) fn is_resident(&self) -> bool {
        self.is_resident
    }

    pub(crate) fn take(&mut self) -> Option<Slot> {
        self.warm.pop().or_else(|| self.cold.pop())
    }

    pub(crate) fn give_back(&mut self, slot: Slot) {
        self.warm.push(slot);
    }

    /// Gives pages back to the system until this many slots are `cold`, as far as any are free.
    pub(crate) fn release(&mut self, cold: usize, residents: &mut [Option<Arc<Resident>>]) {
        let count = cold.saturating_sub(self.cold.len()).min(self.warm.len());
        if count == 0 {
            return;
        }
        if self.is_grouped {
            self.vacate_last(count, residents);
        }
        for mut slot in self.warm.drain(self.warm.len() - count..).rev() {
            slot.release();
            self.cold.push(slot);
        }
        self.is_attached = false;
    }

    /// Moves experts forward in the arena, so that the last `count` warm slots lie at its end. Scattered
    /// ones would break up every group.
    fn vacate_last(&mut self, count: usize, residents: &mut [Option<Arc<Resident>>]) {
        // An expert that is being computed on has another reference, and stays.
        let unused = residents.iter_mut().flatten().filter_map(Arc::get_mut);
        let mut filled: Vec<_> = unused.map(|resident| &mut resident.slot).collect();
        filled.sort_by_key(|slot| slot.as_ptr());
        self.warm.sort_by_key(|slot| slot.as_ptr());
        let mut starts: Vec<_> = filled.iter().map(|slot| slot.as_ptr()).collect();
        starts.extend(self.warm.iter().map(|slot| slot.as_ptr()));
        starts.sort();
        let first_to_go = starts[starts.len() - count];
        let leaving = filled.into_iter().filter(|slot| slot.as_ptr() >= first_to_go);
        for (from, to) in leaving.zip(&mut self.warm) {
            to.copy_from_slice(from);
            std::mem::swap(from, to);
        }
        self.warm.sort_by_key(|slot| slot.as_ptr());
    }

    /// Makes the attachments of all but this many `cold` slots.
    pub(crate) fn attach<T: Any + Send + Sync>(
        &mut self,
        cold: usize,
        residents: &[Option<Arc<Resident>>],
        make: impl Fn(*const [u8]) -> T,
    ) {
        if self.is_attached && self.cold.len() <= cold {
            return;
        }
        self.warm.extend(self.cold.drain(cold.min(self.cold.len())..));
        let filled = residents.iter().flatten().map(|resident| &resident.slot);
        Slot::attach_all(&self.warm.iter().chain(filled).collect::<Vec<_>>(), make);
        (self.is_attached, self.is_resident) = (true, true);
    }
}
