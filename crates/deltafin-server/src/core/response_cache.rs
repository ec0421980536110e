//! Whole answers to deterministic requests, so that a repeat costs no pass at all.

use std::sync::Arc;

use deltafin_model::text::Prompt;
use lru::LruCache;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use super::completion::{Delta, Usage};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Key([u8; 32]);

impl Key {
    /// One body can be valid on two routes, whose defaults differ.
    pub(super) fn new(route: &str, identity: &[u8; 32], prompt: &Prompt) -> Self {
        let mut hash = Sha256::new_with_prefix(Sha256::digest(route)).chain_update(identity);
        for id in &prompt.ids {
            hash.update(id.to_le_bytes());
        }
        // Images of one size have the same ids.
        for image in prompt.images() {
            hash.update(image.digest());
        }
        Self(hash.finalize().into())
    }
}

#[derive(Default)]
pub(crate) struct Transcript {
    pub(super) deltas: Vec<Delta>,
    pub(super) usage: Usage,
    pub(super) bytes: usize,
}

pub(crate) struct ResponseCache {
    max_entries: usize,
    max_bytes: usize,
    entries: Mutex<LruCache<Key, Arc<Transcript>>>,
}

impl ResponseCache {
    pub(super) fn new(max_entries: usize, max_bytes: usize) -> Self {
        Self { max_entries, max_bytes, entries: Mutex::new(LruCache::unbounded()) }
    }

    /// Whether a transcript of this size could be kept.
    pub(super) fn admits(&self, bytes: usize) -> bool {
        self.max_entries > 0 && bytes <= self.max_bytes
    }

    pub(super) fn get(&self, key: Key) -> Option<Arc<Transcript>> {
        self.entries.lock().get(&key).cloned()
    }

    pub(super) fn insert(&self, key: Key, mut transcript: Transcript) {
        transcript.deltas.shrink_to_fit();
        let mut entries = self.entries.lock();
        entries.put(key, Arc::new(transcript));
        let mut bytes: usize = entries.iter().map(|(_, transcript)| transcript.bytes).sum();
        while (entries.len() > self.max_entries || bytes > self.max_bytes)
            && let Some((_, oldest)) = entries.pop_lru()
        {
            bytes -= oldest.bytes;
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.entries.lock().iter().map(|(_, transcript)| transcript.bytes).sum()
    }
}
