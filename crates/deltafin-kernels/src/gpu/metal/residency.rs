//! Keeping the weights wired, in several small residency sets.
//!
//! macOS 27 decides residency for a set as a whole, and one large set is reported to run many times
//! slower. The spine has sets of its own, which the cache's changes therefore leave alone.

use std::sync::Arc;

use super::api::{Api, MOST_SETS};
use crate::gpu::Contents;

/// A set holds this share of what the GPU can keep resident.
const SET_ONE_IN: u64 = 20;

pub(super) struct Residency<A: Api> {
    sets: Vec<Set<A>>,
    set_bytes: u64,
}

struct Set<A: Api> {
    raw: A::ResidencySet,
    contents: Contents,
    bytes: u64,
    /// Buffers enter together, since a commit is expensive.
    arriving: Vec<Arc<A::Buffer>>,
}

impl<A: Api> Residency<A> {
    pub(super) fn new(working_set: u64) -> Self {
        Self { sets: Vec::new(), set_bytes: working_set / SET_ONE_IN }
    }

    /// Has `buffer` enter a set at the next [`commit`](Self::commit), and returns the set's number.
    /// Without a set a buffer is still made resident whenever it is used.
    pub(super) fn add(
        &mut self,
        api: &A,
        queue: &A::Queue,
        buffer: Arc<A::Buffer>,
        len: usize,
        contents: Contents,
    ) -> Option<usize> {
        let has_room = |set: &Set<A>| {
            set.bytes == 0 || set.contents == contents && set.bytes + len as u64 <= self.set_bytes
        };
        let number = match self.sets.iter().position(has_room) {
            Some(number) => number,
            None if self.sets.len() < MOST_SETS => {
                let raw = api.new_set()?;
                api.attach(queue, &raw);
                self.sets.push(Set { raw, contents, bytes: 0, arriving: Vec::new() });
                self.sets.len() - 1
            }
            None => {
                let alike =
                    self.sets.iter().enumerate().filter(|(_, set)| set.contents == contents);
                alike.min_by_key(|(_, set)| set.bytes)?.0
            }
        };
        let set = &mut self.sets[number];
        (set.contents, set.bytes) = (contents, set.bytes + len as u64);
        set.arriving.push(buffer);
        Some(number)
    }

    /// Takes `buffer` out of its set at once, since its pages are about to go.
    pub(super) fn remove(&mut self, api: &A, buffer: Arc<A::Buffer>, len: usize, number: usize) {
        let set = &mut self.sets[number];
        set.bytes -= len as u64;
        match set.arriving.iter().position(|other| Arc::ptr_eq(other, &buffer)) {
            Some(place) => drop(set.arriving.swap_remove(place)),
            None => api.change_set(&set.raw, &[], &[buffer]),
        }
    }

    /// Wires the buffers that have been added.
    pub(super) fn commit(&mut self, api: &A) {
        for set in self.sets.iter_mut().filter(|set| !set.arriving.is_empty()) {
            api.change_set(&set.raw, &std::mem::take(&mut set.arriving), &[]);
            api.request_residency(&set.raw);
        }
    }

    /// Asks again for what is wired. macOS 26 lets go of it a second after the GPU's last work.
    pub(super) fn renew(&self, api: &A) {
        for set in self.sets.iter().filter(|set| set.bytes > 0) {
            api.request_residency(&set.raw);
        }
    }

    pub(super) fn attach_to(&self, api: &A, queue: &A::Queue) {
        for set in &self.sets {
            api.attach(queue, &set.raw);
        }
    }
}
