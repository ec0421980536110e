//! Parts within a budget, of which the least recently used go first.

use ::lru::LruCache;

use super::key::Key;

/// The most parts, which bounds the index and the folder for a model whose parts are tiny.
const MOST_PARTS: usize = 1 << 16;

pub(super) struct PartLru<T> {
    parts: LruCache<Key, (T, u64)>,
    bytes: u64,
    pub(super) budget: u64,
}

impl<T> PartLru<T> {
    pub(super) fn new(budget: u64) -> Self {
        Self { parts: LruCache::unbounded(), bytes: 0, budget }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// This does not count as a use.
    pub(super) fn peek(&self, key: &Key) -> Option<&T> {
        self.parts.peek(key).map(|(part, _)| part)
    }

    /// Adds or replaces a part as the most recently used. The budget waits for [`Self::pop_excess`].
    pub(super) fn put(&mut self, key: Key, part: T, bytes: u64) {
        self.bytes += bytes;
        self.bytes -= self.parts.put(key, (part, bytes)).map_or(0, |(_, bytes)| bytes);
    }

    pub(super) fn remove(&mut self, key: &Key) {
        self.bytes -= self.parts.pop(key).map_or(0, |(_, bytes)| bytes);
    }

    pub(super) fn pop_oldest(&mut self) -> Option<Key> {
        let (key, (_, bytes)) = self.parts.pop_lru()?;
        self.bytes -= bytes;
        Some(key)
    }

    pub(super) fn pop_excess(&mut self) -> Option<Key> {
        let has_excess = self.bytes > self.budget || self.parts.len() > MOST_PARTS;
        if has_excess { self.pop_oldest() } else { None }
    }
}
