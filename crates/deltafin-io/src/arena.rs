//! The memory behind slots, and what is attached to it.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::{io, ptr};

use deltafin_sys::memory;
use parking_lot::Mutex;

use crate::buffer::Pages;

/// A GPU's kernels count a buffer's bytes in 32 bits.
const LARGEST_GROUP: usize = 2 << 30;

type Attachment = Arc<dyn Any + Send + Sync>;

#[derive(Debug)]
pub(crate) struct Arena {
    /// One for each slot. First, so that they are dropped while the pages are still there.
    states: Mutex<Vec<State>>,
    pages: Pages,
    slot_bytes: usize,
    group: usize,
}

#[derive(Clone, Debug)]
enum State {
    /// No attachment may cover it, since that would take its memory.
    Bare,
    /// It has none yet, or none any longer, and is to share the next that a neighbour gets.
    Wanted,
    Attached(Attachment),
}

impl Arena {
    pub(crate) fn new(slot_bytes: usize, count: usize, group: usize) -> io::Result<Self> {
        let total = slot_bytes.checked_mul(count).ok_or(io::ErrorKind::OutOfMemory)?;
        let (pages, group) = (Pages::new(total)?, group.min(LARGEST_GROUP / slot_bytes.max(1)));
        Ok(Self { states: vec![State::Bare; count].into(), pages, slot_bytes, group: group.max(1) })
    }

    pub(crate) fn start_of(&self, slot: usize) -> *mut u8 {
        self.pages.start().wrapping_add(slot * self.slot_bytes)
    }

    /// The slot, and its neighbours in the group on either side for as long as they `belong`.
    fn run_around(
        &self,
        states: &[State],
        slot: usize,
        belongs: fn(&State) -> bool,
    ) -> Range<usize> {
        let first = slot / self.group * self.group;
        let end = states.len().min(first + self.group);
        let ends_run = |&other: &usize| !belongs(&states[other]);
        let start = (first..slot).rfind(ends_run).map_or(first, |other| other + 1);
        start..(slot + 1..end).find(ends_run).unwrap_or(end)
    }

    /// If the slot has no attachment, its neighbours give up theirs, so that one can cover them all.
    pub(crate) fn want_attachment(&self, slot: usize) {
        let states = &mut *self.states.lock();
        if !matches!(states[slot], State::Attached(_)) {
            let run = self.run_around(states, slot, |state| !matches!(state, State::Bare));
            states[run].fill(State::Wanted);
        }
    }

    pub(crate) fn attachment(
        &self,
        slot: usize,
        make: impl FnOnce(*const [u8]) -> Attachment,
    ) -> Attachment {
        let states = &mut *self.states.lock();
        if let State::Attached(attachment) = &states[slot] {
            return attachment.clone();
        }
        let run = self.run_around(states, slot, |state| matches!(state, State::Wanted));
        let bytes =
            ptr::slice_from_raw_parts(self.start_of(run.start), run.len() * self.slot_bytes);
        let attachment = make(bytes);
        states[run].fill(State::Attached(attachment.clone()));
        attachment
    }

    /// Takes the slot's attachment from it, and from the neighbours that share it.
    pub(crate) fn detach(&self, slot: usize) {
        let states = &mut *self.states.lock();
        let run = self.run_around(states, slot, |state| matches!(state, State::Attached(_)));
        if let State::Attached(old) = std::mem::replace(&mut states[slot], State::Bare) {
            for state in &mut states[run] {
                if matches!(state, State::Attached(other) if Arc::ptr_eq(other, &old)) {
                    *state = State::Wanted;
                }
            }
        }
    }

    /// Gives back the whole pages in a range of a slot, unless an attachment may have pinned them.
    ///
    /// # Safety
    /// The range must lie within the slot, and nothing may be reading or writing it.
    pub(crate) unsafe fn release(&self, slot: usize, range: Range<usize>) -> io::Result<()> {
        match self.states.lock()[slot] {
            State::Attached(_) => Ok(()),
            // SAFETY: the arena is an anonymous mapping, and the caller has the range alone.
            _ => unsafe { memory::release(self.start_of(slot).add(range.start), range.len()) },
        }
    }
}
