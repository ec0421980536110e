//! Saving a sequence's state and restoring it.
//!
//! The state has two kinds of part. *Pages* hold attention's entries for 64 positions, and are shared
//! by every text with that prefix. K3's *recurrence* holds for one length only.

use deltafin_kernels::{Backend, KvCache, Saved};

use crate::memory::budget::Lease;
use crate::state::SavedLayers;
use crate::{Model, Plan, Result, Sequence};

/// Positions in a page.
pub const PAGE: usize = KvCache::PAGE;

/// Raise this with any change to the bits of a state, so that older snapshots are ignored.
const ARITHMETIC: u32 = 1;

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
        self.layers.iter().filter_map(|layer| layer.save_page(ops, page).transpose()).collect()
    }

    /// Every recurrent layer's state.
    #[doc(hidden)]
    pub fn save_recurrence(&self) -> Result<Vec<Saved>> {
        let ops = &self.model.0.ops;
        self.layers.iter().filter_map(|layer| layer.save_recurrence(ops).transpose()).collect()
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

    /// An empty claim on RAM, which comes out of the expert cache as it grows.
    pub fn lease_ram(&self) -> Lease {
        self.0.ram.lease()
    }

    /// The bytes of RAM that could still be claimed.
    pub fn free_ram(&self) -> u64 {
        self.0.ram.free()
    }
}

/// What decides the bits of a state: the weights, the spine's format and the back end.
pub(crate) fn fingerprint(weights: &str, plan: &Plan, ops: &Backend) -> String {
    let processor = ops.gpu().map_or("CPU", |gpu| gpu.name());
    format!("{ARITHMETIC} {processor} {:?} {weights}", plan.spine)
}
