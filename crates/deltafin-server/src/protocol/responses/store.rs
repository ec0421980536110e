//! Recent responses and their items, for requests that name them instead of sending them again.

use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;

/// An item's JSON text.
pub(super) type Item = Arc<str>;

/// About what an entry or an item takes beside its text.
const OVERHEAD: usize = 128;

/// What an id stands for.
#[derive(Clone)]
pub(super) enum Stored {
    /// All that led up to a response, and then its output.
    Response(Arc<[Item]>),
    /// One item of an output. It outlasts its response for as long as requests refer to it.
    Item(Item),
}

impl Stored {
    /// Entries share items, and each counts them in full.
    fn bytes(&self) -> usize {
        match self {
            Self::Response(items) => OVERHEAD + items.iter().map(bytes_of).sum::<usize>(),
            Self::Item(item) => OVERHEAD + bytes_of(item),
        }
    }
}

pub(super) fn bytes_of(item: &Item) -> usize {
    OVERHEAD + item.len()
}

pub(super) struct Store {
    pub(super) max_bytes: usize,
    entries: Mutex<Entries>,
}

struct Entries {
    by_id: LruCache<String, Stored>,
    bytes: usize,
}

impl Store {
    pub(super) fn new(max_bytes: usize) -> Self {
        Self { max_bytes, entries: Mutex::new(Entries { by_id: LruCache::unbounded(), bytes: 0 }) }
    }

    pub(super) fn get(&self, id: &str) -> Option<Stored> {
        self.entries.lock().by_id.get(id).cloned()
    }

    /// Makes room by dropping what has gone unused for longest. What can never fit is not kept.
    pub(super) fn insert(&self, id: String, stored: Stored) {
        let bytes = stored.bytes();
        if bytes > self.max_bytes {
            return;
        }
        let mut entries = self.entries.lock();
        entries.bytes += bytes;
        entries.by_id.put(id, stored);
        while entries.bytes > self.max_bytes
            && let Some((_, oldest)) = entries.by_id.pop_lru()
        {
            entries.bytes -= oldest.bytes();
        }
    }
}
