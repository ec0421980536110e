//! The part of the spine that a GPU with memory of its own uploads again for every pass.
//!
//! Two slots of VRAM take turns: one is computed on while the next layer is uploaded into the other. A
//! pass of few rows uploads only a share, and the CPU multiplies the rest where it lies.

use std::cmp::Reverse;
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
    /// Whether any of the layer's others is left to the CPU.
    pub(super) is_split: bool,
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

    /// Has `share` of what the GPU lacks of `layer` uploaded, and starts on the [next](Self::next_layer).
    /// The matrices that are given are those in memory, and `streamed` those that have just been read.
    pub(super) fn layer(
        &self,
        entries: &[MatrixEntry],
        (layer, share): (usize, f64),
        [own, next]: [&Indexed; 2],
        streamed: &[(usize, Arc<Held>)],
    ) -> Result<Option<UploadedLayer>> {
        if !self.layers[layer] {
            return Ok(None);
        }
        // Another pass may have run in between.
        let begun = self.ahead.lock().take().filter(|begun| begun.layer == layer);
        let mut uploaded = begun.map_or_else(|| self.begin(layer), Ok)?;
        uploaded.fill(entries, own.iter().chain(streamed), share)?;
        let mut ahead = self.begin(self.next_layer(layer))?;
        ahead.fill(entries, next.iter(), share)?;
        *self.ahead.lock() = Some(ahead);
        Ok(Some(uploaded))
    }

    fn begin(&self, layer: usize) -> Result<UploadedLayer> {
        let slot = self.slots.take(1)?;
        Ok(UploadedLayer {
            layer,
            matrices: Vec::new(),
            is_split: false,
            slot,
            sources: Vec::new(),
        })
    }
}

impl UploadedLayer {
    /// Uploads more of the layer's matrices, up to about `share` of those that are not on the GPU.
    fn fill<'a>(
        &mut self,
        entries: &[MatrixEntry],
        held: impl Iterator<Item = &'a (usize, Arc<Held>)>,
        share: f64,
    ) -> Result<()> {
        let size = |index: usize| entries[index].rows * entries[index].cols;
        let mut absent: Vec<_> =
            held.filter(|(_, held)| held.residency != Residency::Device).collect();
        let allowed = share * absent.iter().map(|&&(index, _)| size(index)).sum::<usize>() as f64;
        let mut taken: usize = self.matrices.iter().map(|&(index, _)| size(index)).sum();
        absent.retain(|(index, _)| self.matrices.iter().all(|(uploaded, _)| uploaded != index));
        absent.sort_by_key(|&&(index, _)| Reverse((entries[index].by_head, size(index))));
        // Matrices are large, so layers round up and down in turn.
        let rounding = [0.5, 0.9, 0.3, 0.7, 0.1][self.layer % 5];
        self.is_split = false;
        for (index, held) in absent {
            if !entries[*index].by_head && taken as f64 + size(*index) as f64 * rounding > allowed {
                self.is_split = true;
                continue;
            }
            self.sources.push(held.clone());
            // SAFETY: a held matrix never changes, and `sources` keeps it until the result is dropped.
            let placed = unsafe { self.slot.place(&[held.matrix(&entries[*index])?]) }?;
            self.matrices.push((*index, placed));
            taken += size(*index);
        }
        Ok(())
    }
}
