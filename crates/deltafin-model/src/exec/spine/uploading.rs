//! The part of the spine that a GPU with memory of its own uploads again for every pass.
//!
//! Two slots of VRAM take turns: one is computed on while the next layer is uploaded into the other.

use std::sync::Arc;

use deltafin_kernels::{DeviceWeights, Gpu, VramSlot, VramSlots};
use deltafin_storage::Encoding;
use parking_lot::Mutex;

use super::held::{Held, Residency};
use super::{Indexed, next_layer};
use crate::Result;
use crate::memory::MatrixEntry;

pub(super) struct Uploader {
    /// For each layer, whether the GPU lacks any of its matrices.
    layers: Vec<bool>,
    ahead: Mutex<Option<UploadedLayer>>,
    slots: VramSlots,
}

/// One layer's matrices in a slot.
pub(super) struct UploadedLayer {
    layer: usize,
    pub(super) matrices: Vec<(usize, DeviceWeights)>,
    slot: Arc<VramSlot>,
    /// After `matrices`, so that their uploads have ended when these are dropped.
    sources: Vec<Arc<Held>>,
}

impl Uploader {
    /// `absent` lists each layer's matrices that are not on the GPU. `None` if there are none at all.
    pub(super) fn new(
        gpu: &Gpu,
        entries: &[MatrixEntry],
        encoding: Encoding,
        absent: &[Vec<usize>],
    ) -> Option<Self> {
        let bytes = |&index: &usize| VramSlots::slot_bytes(entries[index].bytes(encoding), 1);
        let widest = absent.iter().map(|layer| layer.iter().map(bytes).sum::<u64>()).max()?;
        let slots = VramSlots::new(gpu, widest as usize, 1);
        slots.set_limit(2);
        let layers = absent.iter().map(|layer| !layer.is_empty()).collect();
        (widest > 0).then(|| Self { layers, ahead: Mutex::new(None), slots })
    }

    pub(super) fn next_layer(&self, layer: usize) -> usize {
        next_layer(self.layers.len(), layer, |next| self.layers[next])
    }

    /// Has the rest of `layer` uploaded, if anything, and starts on the [next](Self::next_layer). The
    /// matrices that are given are those in memory, and `streamed` those that have just been read.
    pub(super) fn layer(
        &self,
        entries: &[MatrixEntry],
        layer: usize,
        [own, next]: [&Indexed; 2],
        streamed: &[(usize, Arc<Held>)],
    ) -> Result<Option<UploadedLayer>> {
        if !self.layers[layer] {
            return Ok(None);
        }
        // Another pass may have run in between.
        let begun = self.ahead.lock().take().filter(|begun| begun.layer == layer);
        let mut uploaded = match begun {
            Some(begun) => begun,
            None => self.begin(entries, layer, own)?,
        };
        uploaded.add(entries, streamed)?;
        let ahead = self.begin(entries, self.next_layer(layer), next)?;
        *self.ahead.lock() = Some(ahead);
        Ok(Some(uploaded))
    }

    fn begin(
        &self,
        entries: &[MatrixEntry],
        layer: usize,
        held: &Indexed,
    ) -> Result<UploadedLayer> {
        let slot = self.slots.take(1)?;
        let mut uploaded = UploadedLayer { layer, matrices: Vec::new(), slot, sources: Vec::new() };
        uploaded.add(entries, held)?;
        Ok(uploaded)
    }
}

impl UploadedLayer {
    fn add(&mut self, entries: &[MatrixEntry], held: &[(usize, Arc<Held>)]) -> Result<()> {
        for (index, held) in held.iter().filter(|(_, held)| held.residency != Residency::Device) {
            self.sources.push(held.clone());
            // SAFETY: a held matrix never changes, and `sources` keeps it until the result is dropped.
            let placed = unsafe { self.slot.place(&[held.matrix(&entries[*index])?]) }?;
            self.matrices.push((*index, placed));
        }
        Ok(())
    }
}
