//! Saving a sequence's state and restoring it.
//!
//! The state has two kinds of part. *Pages* hold attention's entries for 64 positions, and are shared
//! by every text with that prefix. K3's *recurrence* holds for one length only.

use deltafin_kernels::{Backend, KvCache, Saved};

use crate::state::SavedLayers;
use crate::{Model, Plan, Result, Sequence};

/// Positions in a page.
pub const PAGE: usize = KvCache::PAGE;

/// Raise this with any change to the bits of a state, so that older snapshots are ignored.
const ARITHMETIC: u32 = 3;

/// The sizes of a model's saved state, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct StateBytes {
    /// One page of every attention layer.
    pub page: u64,
    /// Zero for a model that has attention alone.
    pub recurrence: u64,
}

impl Sequence {
    /// Every attention layer's page number `page`.
    #[doc(hidden)]
    pub fn save_page(&self, page: usize) -> Result<Vec<Saved>> {
        let ops = &self.model.0.ops;
        let parts = self.layers.iter().map(|layer| layer.save_page(ops, page));
        Ok(parts.collect::<Result<Vec<_>>>()?.concat())
    }

    /// Every recurrent layer's state.
    #[doc(hidden)]
    pub fn save_recurrence(&self) -> Result<Vec<Saved>> {
        let ops = &self.model.0.ops;
        self.layers.iter().filter_map(|layer| layer.save_recurrence(ops).transpose()).collect()
    }

    /// Goes back to `len` positions, at which its recurrence was saved as `recurrence`. After an error
    /// it is empty.
    #[doc(hidden)]
    pub fn return_to(&mut self, len: usize, recurrence: &[Saved]) -> Result<()> {
        self.clear_rollback_point();
        self.shorten(len);
        let (ops, mut saved) = (&self.model.0.ops, SavedLayers::new(len, &[], recurrence));
        let mut layers = self.layers.iter_mut();
        let restored = layers.try_for_each(|layer| layer.restore_recurrence(ops, &mut saved));
        restored.and_then(|()| saved.finish()).inspect_err(|_| _ = self.rewind(0))
    }

    /// The recurrence at each [snapshot position](crate::Feed::snapshot_at) of the last pass.
    #[doc(hidden)]
    pub fn take_snapshots(&mut self) -> Vec<Vec<Saved>> {
        let mut snapshots: Vec<Vec<Saved>> = Vec::new();
        for layer in &mut self.layers {
            let states = layer.take_snapshots();
            snapshots.resize_with(snapshots.len().max(states.len()), Vec::new);
            for (snapshot, state) in snapshots.iter_mut().zip(states) {
                snapshot.push(state);
            }
        }
        snapshots
    }
}

/// For the prefix cache.
#[doc(hidden)]
impl Model {
    /// The sequence of `len` positions that was saved as these parts.
    pub fn restore(
        &self,
        len: usize,
        pages: &[&[Saved]],
        recurrence: &[Saved],
    ) -> Result<Sequence> {
        let (ops, mut sequence) = (&self.0.ops, self.sequence());
        sequence.reserve(len, 0)?;
        let mut saved = SavedLayers::new(len, pages, recurrence);
        for layer in &mut sequence.layers {
            layer.restore(ops, &mut saved)?;
        }
        saved.finish()?;
        sequence.grow(len, 0);
        Ok(sequence)
    }

    /// The sizes of those parts.
    pub fn state_bytes(&self) -> StateBytes {
        let sizes = self.0.graph.state_sizes();
        StateBytes { page: PAGE as u64 * sizes.position, recurrence: sizes.recurrent }
    }

    /// Differs between any two models whose states could differ.
    pub fn fingerprint(&self) -> &str {
        &self.0.fingerprint
    }
}

/// What decides the bits of a state: the weights, the spine's format and the back end.
pub(crate) fn fingerprint(weights: &str, plan: &Plan, ops: &Backend) -> String {
    let processor = ops.gpu().map_or("CPU", |gpu| gpu.name());
    format!("{ARITHMETIC} {processor} {:?} {weights}", plan.spine)
}
