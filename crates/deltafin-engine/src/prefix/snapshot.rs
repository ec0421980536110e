//! A snapshot and its parts, in memory.

use std::sync::Arc;

use deltafin_model::Saved;
use deltafin_model::internal::Lease;
use serde::{Deserialize, Serialize};

/// Why a later prompt may go on from a snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Reuse {
    /// It lies inside a prompt, which may be edited after it.
    Inside,
    /// It lies shortly before the end of a system prompt, whose last lines tend to change.
    NearShared,
    /// It ends a system prompt, or texts have parted there before.
    Shared,
    /// It ends a prompt.
    Prompt,
    /// It lies in an answer: at its end, or where its tool calls begin.
    Answer,
}

/// A length at which a snapshot is to be taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Position {
    pub(crate) len: usize,
    pub(crate) reuse: Reuse,
}

/// What a sequence needs, besides its pages, to go back to a position.
#[derive(Clone)]
pub(crate) struct Snapshot {
    pub(crate) at: Position,
    /// Absent in a model that has none, and while the sequence itself is still there.
    pub(crate) recurrence: Option<Arc<Part>>,
    /// Present at the end of a prompt.
    pub(crate) logits: Option<Arc<Part>>,
}

/// An array for each layer. Its memory is counted once, whoever holds it.
pub(crate) struct Part {
    pub(crate) arrays: Vec<Saved>,
    _memory: Option<Lease>,
}

impl Snapshot {
    /// Of a sequence that has this length now.
    pub(crate) fn here(len: usize, reuse: Reuse) -> Self {
        Self { at: Position { len, reuse }, recurrence: None, logits: None }
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.recurrence.iter().chain(&self.logits).map(|part| part.bytes()).sum()
    }
}

impl Part {
    pub(crate) fn new(arrays: Vec<Saved>, memory: Option<Lease>) -> Arc<Self> {
        Arc::new(Self { arrays, _memory: memory })
    }

    pub(crate) fn floats(&self) -> Vec<f32> {
        self.arrays.iter().flat_map(Saved::floats).copied().collect()
    }

    pub(super) fn bytes(&self) -> u64 {
        self.arrays.iter().map(|array| size_of_val(array.floats()) as u64).sum()
    }
}
