//! Whole answers to deterministic requests, so that a repeat costs no pass at all.

use std::{collections::VecDeque, sync::Arc};

use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use crate::{
    reply::{Delta, Usage},
    request::{Fields, Route},
};

/// Fields that cannot change an answer. `prompt` counts through its ids.
const INERT: [&str; 7] =
    ["model", "stream", "stream_options", "user", "metadata", "store", "prompt"];

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Key([u8; 32]);

impl Key {
    /// Every field counts unless it is known not to, so a new one cannot be forgotten here.
    pub(crate) fn new(route: Route, fields: &Fields, ids: &[u32]) -> Self {
        let mut hash = Sha256::new();
        let mut add = |bytes: &[u8]| {
            hash.update(bytes.len().to_le_bytes());
            hash.update(bytes);
        };
        add(route.input().as_bytes());
        add(&ids.iter().flat_map(|id| id.to_le_bytes()).collect::<Vec<_>>());
        for (name, source) in fields.iter().filter(|(name, _)| !INERT.contains(name)) {
            add(name.as_bytes());
            add(source.as_bytes());
        }
        Self(hash.finalize().into())
    }
}

#[derive(Default)]
pub(crate) struct Transcript {
    pub(crate) deltas: Vec<Delta>,
    pub(crate) usage: Usage,
    pub(crate) bytes: usize,
}

pub(crate) struct Memo {
    max_entries: usize,
    max_bytes: usize,
    /// The least recently used comes first.
    entries: Mutex<VecDeque<(Key, Arc<Transcript>)>>,
}

impl Memo {
    pub(crate) fn new(max_entries: usize, max_bytes: usize) -> Self {
        Self { max_entries, max_bytes, entries: Mutex::default() }
    }

    /// Whether a transcript of this size could be kept.
    pub(crate) fn admits(&self, bytes: usize) -> bool {
        self.max_entries > 0 && bytes <= self.max_bytes
    }

    pub(crate) fn get(&self, key: Key) -> Option<Arc<Transcript>> {
        let mut entries = self.entries.lock();
        let place = entries.iter().position(|(known, _)| *known == key)?;
        let (_, transcript) = entries.remove(place)?;
        entries.push_back((key, transcript.clone()));
        Some(transcript)
    }

    pub(crate) fn insert(&self, key: Key, mut transcript: Transcript) {
        transcript.deltas.shrink_to_fit();
        let mut entries = self.entries.lock();
        entries.retain(|(known, _)| *known != key);
        entries.push_back((key, Arc::new(transcript)));
        let mut bytes: usize = entries.iter().map(|(_, transcript)| transcript.bytes).sum();
        while (entries.len() > self.max_entries || bytes > self.max_bytes)
            && let Some((_, oldest)) = entries.pop_front()
        {
            bytes -= oldest.bytes;
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.entries.lock().iter().map(|(_, transcript)| transcript.bytes).sum()
    }
}
