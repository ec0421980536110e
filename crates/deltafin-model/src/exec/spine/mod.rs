//! The spine's matrices in memory. Those that do not fit are read again, one layer ahead of use. Those
//! that a GPU lacks are uploaded again, or left to the CPU. The head counts as the layer after the last.

mod held;
mod resident;
mod streaming;
mod uploading;

use std::sync::Arc;

use deltafin_kernels::{Backend, Gpu, Matrix};
use deltafin_storage::{Encoding, Weights};
use parking_lot::Mutex;

use self::held::{Held, Holder, Residency};
pub(crate) use self::resident::Cuts;
use self::resident::Resident;
use self::streaming::{StreamedLayer, Streamer};
use self::uploading::{UploadedLayer, Uploader};
use crate::arch::catalog::{Catalog, Linear};
use crate::arch::graph::Matrices;
use crate::{Error, Result};

/// Matrices that are loaded at once: enough to keep several drives busy while others are quantised.
pub(crate) const LOADERS: usize = 6;

/// Matrices, each with its place in the catalog.
type Indexed = Vec<(usize, Arc<Held>)>;

/// Its locks are taken in the order of its fields. A budget may take the last at any allocation on a
/// GPU, so nothing is allocated under that.
pub(crate) struct SpineMemory {
    refilling: Mutex<()>,
    movers: Mutex<Option<Arc<Movers>>>,
    resident: Mutex<Resident>,
    /// Each layer's matrices.
    layers: Vec<Vec<usize>>,
    holder: Arc<Holder>,
    encoding: Encoding,
    pub(crate) weights: Weights,
}

/// What brings the matrices that one [version](Resident::version) lacks.
struct Movers {
    version: u64,
    /// For each layer, the bytes that the device lacks.
    absent_bytes: Vec<u64>,
    uploader: Option<Uploader>,
    streamer: Option<Streamer>,
}

/// The matrices that one layer may use.
pub(crate) struct LayerWeights<'a> {
    spine: &'a SpineMemory,
    /// First, since it reads the others.
    uploaded: Option<UploadedLayer>,
    streamed: Option<StreamedLayer>,
    resident: Indexed,
}

impl SpineMemory {
    /// Loads the matrices that stay in memory, and reports bytes done and in all. `order` is that in
    /// which they may give way.
    pub(crate) fn load(
        catalog: Catalog,
        encoding: Encoding,
        (order, cuts): (&[usize], Cuts),
        gpu: Option<Gpu>,
        progress: impl FnMut(u64, u64),
    ) -> Result<Self> {
        let Catalog { weights, entries, .. } = catalog;
        let mut layers = vec![Vec::new(); entries.last().map_or(0, |entry| entry.layer + 1)];
        for (index, entry) in entries.iter().enumerate() {
            layers[entry.layer].push(index);
        }
        let spine = Self {
            refilling: Mutex::new(()),
            movers: Mutex::new(None),
            resident: Mutex::new(Resident::new(entries.len(), order, cuts)),
            layers,
            holder: Arc::new(Holder { entries, gpu }),
            encoding,
            weights,
        };
        spine.refill(progress)?;
        Ok(spine)
    }

    /// Waits for the matrices of `layer`, and starts on those of the next that has any to move.
    /// `ops` is to multiply them by this many `rows`.
    pub(crate) fn layer(
        &self,
        layer: usize,
        ops: &Backend,
        rows: usize,
    ) -> Result<LayerWeights<'_>> {
        let (movers, [resident, next]) = self.look_up(layer)?;
        let mut weights = LayerWeights { spine: self, uploaded: None, streamed: None, resident };
        if let Some(streamer) = &movers.streamer {
            weights.streamed = streamer.layer(layer)?;
        }
        let share = ops.split().map(|split| split.spine_share(rows, movers.absent_bytes[layer]));
        if let Some(uploader) = &movers.uploader {
            let streamed = weights.streamed.as_ref().map_or(&[][..], |layer| &layer.matrices);
            let held = [&weights.resident, &next];
            let share = share.filter(|_| self.encoding == Encoding::RowInt8).unwrap_or(1.0);
            weights.uploaded =
                uploader.layer(&self.holder.entries, (layer, share), held, streamed)?;
        }
        // The next layer's router runs early.
        let routers = self.layers.get(layer + 1).into_iter().flatten();
        let routers = routers.filter(|&&index| self.holder.entries[index].pinned);
        weights.resident.extend(self.resident.lock().those(routers));
        Ok(weights)
    }

    /// The movers, and at the same moment what is in memory of `layer` and of the next to be uploaded.
    fn look_up(&self, layer: usize) -> Result<(Arc<Movers>, [Indexed; 2])> {
        let mut movers = self.movers.lock();
        loop {
            let resident = self.resident.lock();
            if let Some(movers) =
                movers.as_ref().filter(|movers| movers.version == resident.version)
            {
                let next = movers.uploader.as_ref().map(|uploader| uploader.next_layer(layer));
                let next = next.into_iter().flat_map(|next| &self.layers[next]);
                return Ok((
                    movers.clone(),
                    [resident.those(&self.layers[layer]), resident.those(next)],
                ));
            }
            let (version, residency) = (resident.version, resident.residency());
            drop(resident);
            // The old buffers go before the new ones come.
            *movers = None;
            *movers = Some(Arc::new(self.start_movers(version, &residency)?));
        }
    }

    fn start_movers(&self, version: u64, residency: &[Residency]) -> Result<Movers> {
        let by_layer = |is_wanted: fn(Residency) -> bool| -> Vec<Vec<usize>> {
            let those = |layer: &Vec<usize>| {
                layer.iter().copied().filter(|&index| is_wanted(residency[index])).collect()
            };
            self.layers.iter().map(those).collect()
        };
        let absent = by_layer(|residency| residency != Residency::Device);
        let streamed = by_layer(|residency| residency == Residency::Disk);
        let uploader = |gpu| Uploader::new(gpu, &self.holder.entries, self.encoding, &absent);
        Ok(Movers {
            version,
            absent_bytes: absent
                .iter()
                .map(|layer| layer.iter().map(|&index| self.matrix_bytes(index)).sum())
                .collect(),
            uploader: self.holder.discrete_gpu().and_then(uploader),
            streamer: Streamer::start(&self.weights, self.encoding, &self.holder, streamed)?,
        })
    }
}

impl Resident {
    /// Those of `indices` that are in memory.
    fn those<'a>(&self, indices: impl IntoIterator<Item = &'a usize>) -> Indexed {
        indices.into_iter().filter_map(|&index| Some((index, self.held[index].clone()?))).collect()
    }
}

/// The next of `count` layers that is `wanted`, going round to `layer` itself.
fn next_layer(count: usize, layer: usize, wanted: impl Fn(usize) -> bool) -> usize {
    (layer + 1..count).chain(0..layer).find(|&next| wanted(next)).unwrap_or(layer)
}

impl Matrices for LayerWeights<'_> {
    fn is_split(&self) -> bool {
        self.uploaded.as_ref().is_some_and(|layer| layer.is_split)
    }

    fn matrix(&self, Linear(index): Linear) -> Result<Matrix<'_>> {
        let mut uploaded = self.uploaded.iter().flat_map(|layer| &layer.matrices);
        if let Some((_, weights)) = uploaded.find(|(at, _)| *at == index) {
            return Ok(weights.matrix(0));
        }
        let (entry, streamed) = (&self.spine.holder.entries[index], self.streamed.iter());
        let mut held = self.resident.iter().chain(streamed.flat_map(|layer| &layer.matrices));
        match held.find(|(at, _)| *at == index) {
            Some((_, held)) => held.matrix(entry),
            None => Err(Error::Internal(format!("{} was used outside its layer", entry.name))),
        }
    }
}
