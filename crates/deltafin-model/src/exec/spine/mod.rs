//! The spine's matrices in memory. Those that do not fit are read again, or uploaded to a GPU again,
//! one layer ahead of use. The head counts as the layer after the last.

mod held;
mod streaming;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use deltafin_kernels::{Gpu, Matrix};
use deltafin_storage::{Encoding, Weights};
use parking_lot::Mutex;

use self::held::{Held, Holder};
use self::streaming::{StreamedLayer, Streamer};
use crate::arch::catalog::{Catalog, Linear};
use crate::arch::graph::Matrices;
use crate::memory::MatrixEntry;
use crate::memory::plan::Residency;
use crate::{Error, Result};

/// Matrices that are loaded at once: enough to keep several drives busy while others are quantised.
pub(crate) const LOADERS: usize = 6;

/// Matrices, each with its place in the catalog.
type Indexed = Vec<(usize, Held)>;

pub(crate) struct SpineMemory {
    /// A layer, and its uploads. They read `resident`, so they are dropped before it.
    uploading: Mutex<Option<(usize, Indexed)>>,
    /// Each layer's matrices that a GPU must upload from RAM.
    uploaded: Vec<Vec<usize>>,
    resident: Vec<Held>,
    streamer: Option<Streamer>,
    holder: Arc<Holder>,
    pub(crate) weights: Weights,
}

/// The matrices that one layer may use.
pub(crate) struct LayerWeights<'a> {
    spine: &'a SpineMemory,
    uploaded: Indexed,
    streamed: Option<StreamedLayer>,
}

impl SpineMemory {
    /// Loads the matrices that stay in memory, and reports bytes done and in all.
    pub(crate) fn load(
        catalog: Catalog,
        encoding: Encoding,
        residency: &[Residency],
        gpu: Option<Gpu>,
        progress: impl FnMut(u64, u64),
    ) -> Result<Self> {
        let Catalog { weights, entries, .. } = catalog;
        let by_layer = |wanted: Residency| {
            let mut layers = vec![Vec::new(); entries.last().map_or(0, |entry| entry.layer + 1)];
            for index in (0..entries.len()).filter(|&index| residency[index] == wanted) {
                layers[entries[index].layer].push(index);
            }
            layers
        };
        let (uploaded, streamed) = (by_layer(Residency::Ram), by_layer(Residency::Disk));
        let holder = Arc::new(Holder { entries, residency: residency.to_vec(), gpu });
        Ok(Self {
            uploading: Mutex::new(None),
            uploaded,
            resident: load_resident(&weights, encoding, &holder, progress)?,
            streamer: Streamer::start(&weights, encoding, &holder, streamed)?,
            holder,
            weights,
        })
    }

    /// Waits for the matrices of `layer`, and starts on those of the next that has any to move.
    pub(crate) fn layer(&self, layer: usize) -> Result<LayerWeights<'_>> {
        let mut weights = LayerWeights { spine: self, uploaded: Vec::new(), streamed: None };
        if let Some(streamer) = &self.streamer {
            weights.streamed = streamer.layer(layer)?;
        }
        if !self.uploaded[layer].is_empty() {
            let mut uploading = self.uploading.lock();
            weights.uploaded = match uploading.take().filter(|(begun, _)| *begun == layer) {
                Some((_, uploads)) => uploads,
                None => self.upload(layer)?,
            };
            let next =
                next_layer(self.uploaded.len(), layer, |next| !self.uploaded[next].is_empty());
            *uploading = Some((next, self.upload(next)?));
        }
        Ok(weights)
    }

    /// Starts the layer's uploads, which run beside the GPU's work.
    fn upload(&self, layer: usize) -> Result<Indexed> {
        let mut uploads = Vec::new();
        for &index in &self.uploaded[layer] {
            // SAFETY: resident bytes never change, and outlive both a layer's weights and `uploading`.
            uploads.push((index, unsafe { self.holder.upload(index, &self.resident[index]) }?));
        }
        Ok(uploads)
    }
}

/// The next of `count` layers that is `wanted`, going round to `layer` itself.
fn next_layer(count: usize, layer: usize, wanted: impl Fn(usize) -> bool) -> usize {
    (layer + 1..count).chain(0..layer).find(|&next| wanted(next)).unwrap_or(layer)
}

/// A matrix for each entry of the catalog, of which those that are streamed are empty.
fn load_resident(
    weights: &Weights,
    encoding: Encoding,
    holder: &Holder,
    mut progress: impl FnMut(u64, u64),
) -> Result<Vec<Held>> {
    let Holder { entries, residency, .. } = holder;
    let kept: Vec<_> =
        (0..entries.len()).filter(|&index| residency[index] != Residency::Disk).collect();
    let (mut done, total) = (0, kept.iter().map(|&index| entries[index].bytes(encoding)).sum());
    let mut resident: Vec<_> = entries.iter().map(|_| Held::default()).collect();
    progress(done, total);
    let load = |index: usize| {
        let MatrixEntry { name, rows, cols, .. } = &entries[index];
        holder.hold(index, weights.matrix(name, *rows, *cols, encoding)?)
    };
    let (kept, next) = (&kept, &AtomicUsize::new(0));
    thread::scope(|scope| {
        let (sender, results) = crossbeam_channel::unbounded();
        for sender in vec![sender; LOADERS.min(kept.len())] {
            let work = move || {
                while let Some(&index) = kept.get(next.fetch_add(1, Ordering::Relaxed)) {
                    if sender.send((index, load(index))).is_err() {
                        return;
                    }
                }
            };
            thread::Builder::new().spawn_scoped(scope, work).map_err(Error::Thread)?;
        }
        for (index, matrix) in results {
            resident[index] = matrix?;
            done += entries[index].bytes(encoding);
            progress(done, total);
        }
        Ok(resident)
    })
}

impl Matrices for LayerWeights<'_> {
    fn matrix(&self, Linear(index): Linear) -> Result<Matrix<'_>> {
        let streamed = self.streamed.iter().flat_map(|layer| &layer.matrices);
        let moved = streamed.chain(&self.uploaded).find(|(at, _)| *at == index);
        let held = moved.map_or(&self.spine.resident[index], |(_, held)| held);
        held.matrix(&self.spine.holder.entries[index])
    }
}
