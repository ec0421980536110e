//! Equal shares of one arena.

use std::any::Any;
use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;
use std::{slice, thread};

use crate::BLOCK;
use crate::arena::Arena;

/// Block-aligned memory that one job reads into. Whoever holds the value owns the bytes.
#[derive(Debug, Default)]
pub struct Slot {
    /// `None` in the default slot, which is empty.
    arena: Option<Arc<Arena>>,
    /// Its place there.
    index: usize,
    len: usize,
}

impl Slot {
    /// A slot of `len` bytes, rounded up to whole blocks, in an arena of its own.
    pub fn new(len: usize) -> io::Result<Self> {
        Ok(Self::arena(len, 1)?.remove(0))
    }

    /// Reserves an arena of `count` slots of `len` bytes, rounded up to whole blocks.
    ///
    /// The slots lie back to back, so small ones share huge pages. They take memory only once
    /// they are touched.
    pub fn arena(len: usize, count: usize) -> io::Result<Vec<Self>> {
        Self::arena_in_groups(len, count, 1)
    }

    /// The same, where each `group` of neighbours can share an [attachment](Self::attachment).
    pub fn arena_in_groups(len: usize, count: usize, group: usize) -> io::Result<Vec<Self>> {
        let len = len.checked_next_multiple_of(BLOCK).ok_or(io::ErrorKind::OutOfMemory)?;
        let arena = Arc::new(Arena::new(len, count, group)?);
        Ok((0..count).map(|index| Self { arena: Some(arena.clone()), index, len }).collect())
    }

    /// What `make` made of this slot's memory the first time, such as a GPU's handle to it. `None` if
    /// that is not a `T`.
    ///
    /// That memory includes the neighbours that were [attached with it](Self::attach_all). It lasts through
    /// refills, until any of them is released. The result must not be kept longer than the slot is.
    pub fn attachment<T: Any + Send + Sync>(
        &self,
        make: impl FnOnce(*const [u8]) -> T,
    ) -> Option<Arc<T>> {
        self.arena.as_ref()?.attachment(self.index, |bytes| Arc::new(make(bytes))).downcast().ok()
    }

    /// Makes the attachments of all `slots`, as few as their groups allow.
    pub fn attach_all<T: Any + Send + Sync>(slots: &[&Self], make: impl Fn(*const [u8]) -> T) {
        for slot in slots {
            slot.arena.iter().for_each(|arena| arena.want_attachment(slot.index));
        }
        for slot in slots {
            slot.attachment(&make);
        }
    }

    /// Gives the slot's whole pages back to the system. Its contents are lost.
    pub fn release(&mut self) {
        self.release_from(0);
    }

    /// The same for the pages from `offset` on.
    pub fn release_from(&mut self, offset: usize) {
        self.arena.iter().for_each(|arena| arena.detach(self.index));
        // SAFETY: the slot is borrowed exclusively.
        unsafe { self.release_range(offset.min(self.len)..self.len) };
    }

    /// Does nothing while the slot has an attachment, which may have pinned its pages.
    ///
    /// # Safety
    /// The range must lie within the slot, and nothing may be reading or writing it.
    pub(crate) unsafe fn release_range(&self, range: Range<usize>) {
        let Some(arena) = &self.arena else { return };
        // SAFETY: the caller's promise.
        let result = unsafe { arena.release(self.index, range) };
        if let Err(error) = result {
            tracing::debug!("a slot's memory could not be given back: {error}");
        }
    }

    /// Makes the system provide the slots' pages now, using every processor. Contents are lost.
    pub fn touch_all(slots: &mut [Self]) {
        let threads = thread::available_parallelism().map_or(1, usize::from);
        thread::scope(|scope| {
            for share in slots.chunks_mut(slots.len().div_ceil(threads).max(1)) {
                let pages = share.iter_mut().flat_map(|slot| slot.iter_mut().step_by(BLOCK));
                // Without a thread, these pages are provided when they are first read into.
                let _ =
                    thread::Builder::new().spawn_scoped(scope, || pages.for_each(|byte| *byte = 1));
            }
        });
    }

    pub(crate) fn start(&self) -> *mut u8 {
        match &self.arena {
            Some(arena) => arena.start_of(self.index),
            None => std::ptr::dangling_mut(),
        }
    }

    /// The length, without forming a reference to bytes that a drive may be writing.
    pub(crate) fn size(&self) -> usize {
        self.len
    }
}

impl Deref for Slot {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: these are `len` initialised bytes of an arena that the slot keeps alive, and no
        // other slot overlaps them. Readers write only to slots that they own and never deref.
        unsafe { slice::from_raw_parts(self.start(), self.len) }
    }
}

impl DerefMut for Slot {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and the borrow is exclusive.
        unsafe { slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releasing_a_slot_drops_its_pages_and_spares_its_neighbours() {
        let mut slots = Slot::arena(25 * BLOCK + 1, 3).unwrap();
        slots.iter_mut().for_each(|slot| slot.fill(7));
        slots[1].release();
        assert_eq!(slots[1][13 * BLOCK], 0);
        assert!(slots[0].iter().chain(slots[2].iter()).all(|&byte| byte == 7));
    }

    #[test]
    fn an_attachment_is_made_once_and_goes_with_the_pages() {
        let (mut slot, handle) = (Slot::arena(BLOCK, 1).unwrap().remove(0), Arc::new(()));
        (0..2).for_each(|_| assert!(slot.attachment(|_| handle.clone()).is_some()));
        assert_eq!(Arc::strong_count(&handle), 2);
        slot.release();
        assert_eq!(Arc::strong_count(&handle), 1);
    }

    #[test]
    fn neighbours_share_an_attachment_that_never_covers_a_released_slot() {
        let mut slots = Slot::arena_in_groups(BLOCK, 7, 4).unwrap();
        let start = slots[0].as_ptr().addr();
        let cover = |bytes: *const [u8]| ((bytes.addr() - start) / BLOCK, bytes.len() / BLOCK);
        let covered = |slots: &[Slot], wanted: &[usize]| -> Vec<_> {
            let wanted: Vec<_> = wanted.iter().map(|&index| &slots[index]).collect();
            Slot::attach_all(&wanted, cover);
            wanted.iter().map(|slot| *slot.attachment(cover).unwrap()).collect()
        };
        let whole = [[(0, 4); 4].as_slice(), &[(4, 2); 2]].concat();
        assert_eq!(covered(&slots, &[0, 1, 2, 3, 4, 5]), whole);

        let old = Arc::downgrade(&slots[0].attachment(cover).unwrap());
        slots[1].release();
        assert!(old.upgrade().is_none());
        assert_eq!(covered(&slots, &[0, 2, 3, 4]), [(0, 1), (2, 2), (2, 2), (4, 2)]);
        assert_eq!(covered(&slots, &[0, 1, 2, 3, 4, 5]), whole);
        assert_eq!(*slots[6].attachment(cover).unwrap(), (6, 1), "a late one leaves the others be");
    }

    #[test]
    fn an_arena_too_large_to_address_is_an_error() {
        assert!(Slot::arena(usize::MAX / 2, 3).is_err());
    }
}
