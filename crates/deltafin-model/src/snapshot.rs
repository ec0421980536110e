//! Saving a sequence's state and restoring it.
//!
//! The state has two kinds of part. *Pages* hold attention's entries for 64 positions, and are shared
//! by every text with that prefix. K3's *recurrence* holds for one length only.

use deltafin_kernels::{Backend, KvCache, Saved};

use crate::ledger::Lease;
use crate::sequence::LayerState;
use crate::{Error, Model, Plan, Result, Sequence};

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
        let caches = self.layers.iter().filter_map(|layer| match layer {
            LayerState::Cached(cache) => Some(cache),
            LayerState::Recurrent(_) => None,
        });
        save_page(&self.model.0.ops, caches, page)
    }

    /// Every recurrent layer's state.
    #[doc(hidden)]
    pub fn save_recurrence(&self) -> Result<Vec<Saved>> {
        let states = self.layers.iter().filter_map(|layer| match layer {
            LayerState::Recurrent(layer) => Some(layer.save(&self.model.0.ops)),
            LayerState::Cached(_) => None,
        });
        states.collect()
    }

    /// The recurrence at each length that the last pass was asked to [keep](crate::Feed::keep).
    #[doc(hidden)]
    pub fn take_kept(&mut self) -> Vec<Vec<Saved>> {
        let mut kept: Vec<Vec<Saved>> = Vec::new();
        for layer in &mut self.layers {
            if let LayerState::Recurrent(layer) = layer {
                kept.resize_with(layer.kept.len(), Vec::new);
                kept.iter_mut().zip(layer.kept.drain(..)).for_each(|(all, one)| all.push(one));
            }
        }
        kept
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
        let (mut caches, mut states) = (Vec::new(), recurrence.iter());
        for layer in &mut sequence.layers {
            match layer {
                LayerState::Cached(cache) => caches.push(cache),
                LayerState::Recurrent(layer) => {
                    layer.restore(ops, states.next().ok_or_else(misfit)?)?
                }
            }
        }
        restore_pages(ops, caches, pages, len)?;
        sequence.grow(len, 0);
        Ok(sequence)
    }

    /// The sizes of those parts.
    pub fn state_bytes(&self) -> StateBytes {
        let mut bytes = StateBytes::default();
        for layer in self.0.graph.empty_state() {
            match layer {
                LayerState::Cached(cache) => {
                    bytes.page += (PAGE * cache.bytes_per_position()) as u64
                }
                LayerState::Recurrent(layer) => {
                    bytes.recurrence += layer.weights.state_bytes() as u64
                }
            }
        }
        bytes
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

pub(crate) fn save_page<'a>(
    ops: &Backend,
    caches: impl Iterator<Item = &'a KvCache>,
    page: usize,
) -> Result<Vec<Saved>> {
    Ok(caches.map(|cache| cache.save(ops, page)).collect::<Result<_, _>>()?)
}

pub(crate) fn restore_pages(
    ops: &Backend,
    caches: Vec<&mut KvCache>,
    pages: &[&[Saved]],
    len: usize,
) -> Result<()> {
    if pages.iter().any(|page| page.len() != caches.len()) {
        return Err(misfit());
    }
    for (layer, cache) in caches.into_iter().enumerate() {
        cache.restore(ops, &pages.iter().map(|page| &page[layer]).collect::<Vec<_>>(), len)?;
    }
    Ok(())
}

fn misfit() -> Error {
    Error::Invalid("the snapshot is of a model with other layers; delete it".into())
}

/// What decides the bits of a state: the weights, the spine's format and the back end.
pub(crate) fn fingerprint(weights: &str, plan: &Plan, ops: &Backend) -> String {
    let processor = ops.gpu().map_or("CPU", |gpu| gpu.name());
    format!("{ARITHMETIC} {processor} {:?} {weights}", plan.spine)
}
