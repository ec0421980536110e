//! The part of the spine that is read again for every pass.
//!
//! Each layer's matrices are one job for the drives. Two slots take turns: one is computed on while
//! the next layer is read ahead into the other.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use crossbeam_channel::{Receiver, Sender};
use deltafin_io::{Pending, Priority, Slot};
use deltafin_storage::{Encoding, MatrixSet, Weights};
use parking_lot::Mutex;

use super::held::{Holder, Residency};
use super::{Indexed, next_layer};
use crate::{Error, Result};

const SLOTS: usize = 2;

type FreeSlots = Arc<Mutex<Vec<Slot>>>;

pub(super) struct Streamer {
    /// `None` for a layer that streams nothing.
    layers: Vec<Option<Arc<LayerRead>>>,
    slot_bytes: usize,
    free: FreeSlots,
    ahead: Mutex<Option<Reading>>,
    /// To the thread that checks what has arrived, and quantises or uploads it if need be.
    tasks: Sender<Task>,
}

/// What one layer streams.
struct LayerRead {
    /// The matrices' places in the catalog.
    indices: Vec<usize>,
    set: MatrixSet,
}

/// A layer that is on its way.
struct Reading {
    layer: usize,
    pending: Pending,
    is_cancelled: Arc<AtomicBool>,
    result: Receiver<Result<StreamedLayer>>,
}

struct Task {
    read: Arc<LayerRead>,
    pending: Pending,
    is_cancelled: Arc<AtomicBool>,
    result: Sender<Result<StreamedLayer>>,
}

/// One layer's streamed matrices. Dropping it frees their slot for another layer.
pub(super) struct StreamedLayer {
    pub(super) matrices: Indexed,
    slot: Option<Arc<Slot>>,
    free: FreeSlots,
}

impl Streamer {
    /// `streamed` lists each layer's matrices. `None` if there are none at all.
    pub(super) fn start(
        weights: &Weights,
        encoding: Encoding,
        holder: &Arc<Holder>,
        streamed: Vec<Vec<usize>>,
    ) -> Result<Option<Self>> {
        if streamed.iter().all(Vec::is_empty) {
            return Ok(None);
        }
        let mut layers = Vec::new();
        for indices in streamed {
            let entries = indices.iter().map(|&index| &holder.entries[index]);
            let set = weights.matrix_set(entries.map(|e| (&*e.name, e.rows, e.cols)), encoding)?;
            layers.push((!indices.is_empty()).then(|| Arc::new(LayerRead { indices, set })));
        }
        let sizes = layers.iter().flatten().map(|read| read.set.slot_bytes());
        let slot_bytes = sizes.max().unwrap_or(0);
        let (free, (tasks, queue)) = (FreeSlots::default(), crossbeam_channel::unbounded::<Task>());
        let (holder, slots) = (holder.clone(), free.clone());
        let work = move || queue.into_iter().for_each(|task| task.run(&holder, &slots));
        thread::Builder::new().name("spine".into()).spawn(work).map_err(Error::Thread)?;
        Ok(Some(Self { layers, slot_bytes, free, ahead: Mutex::new(None), tasks }))
    }

    /// Waits for what `layer` streams, if anything, and reads the next such layer ahead.
    pub(super) fn layer(&self, layer: usize) -> Result<Option<StreamedLayer>> {
        let Some(read) = &self.layers[layer] else { return Ok(None) };
        let mut ahead = self.ahead.lock();
        // Another pass may have run in between. Its read gives its slot back first.
        if let Some(other) = ahead.take_if(|reading| reading.layer != layer) {
            other.cancel();
            _ = other.result.recv();
        }
        let is_old = ahead.is_some();
        let reading = match ahead.take() {
            Some(reading) => reading,
            None => self.begin(layer, read)?,
        };
        reading.pending.promote();
        let next = next_layer(self.layers.len(), layer, |next| self.layers[next].is_some());
        if let Some(read) = &self.layers[next] {
            *ahead = Some(self.begin(next, read)?);
        }
        match reading.wait() {
            // It may have failed long ago, and the drive have come back since.
            Err(_) if is_old => self.begin(layer, read)?.wait().map(Some),
            result => result.map(Some),
        }
    }

    fn begin(&self, layer: usize, read: &Arc<LayerRead>) -> Result<Reading> {
        let free = self.free.lock().pop();
        let slot =
            free.map_or_else(|| Slot::new(self.slot_bytes), Ok).map_err(Error::Allocation)?;
        let pending = read.set.start(Priority::ReadAhead, slot);
        let (is_cancelled, (sender, result)) =
            (Arc::<AtomicBool>::default(), crossbeam_channel::bounded(1));
        let task = Task {
            read: read.clone(),
            pending: pending.clone(),
            is_cancelled: is_cancelled.clone(),
            result: sender,
        };
        // If the thread is gone, waiting for the result says so.
        _ = self.tasks.send(task);
        Ok(Reading { layer, pending, is_cancelled, result })
    }
}

impl Drop for Streamer {
    fn drop(&mut self) {
        // Its slot's memory is given back before this returns.
        if let Some(ahead) = self.ahead.get_mut().take() {
            ahead.cancel();
            _ = ahead.result.recv();
        }
        self.free.lock().clear();
    }
}

impl Reading {
    fn wait(self) -> Result<StreamedLayer> {
        self.pending.promote();
        let lost = |_| Error::Internal("the thread that streams the spine has ended".into());
        self.result.recv().map_err(lost)?
    }

    fn cancel(&self) {
        self.is_cancelled.store(true, Ordering::SeqCst);
        self.pending.cancel();
    }
}

impl Task {
    fn run(self, holder: &Holder, free: &FreeSlots) {
        let finished = self.pending.wait();
        let mut layer = StreamedLayer { matrices: Vec::new(), slot: None, free: free.clone() };
        if self.is_cancelled.load(Ordering::SeqCst) {
            layer.slot = Some(Arc::new(finished.slot));
            _ = self.result.send(Ok(layer));
            return;
        }
        let complete = || {
            for (&index, matrix) in self.read.indices.iter().zip(self.read.set.finish(finished)?) {
                layer.slot = Some(matrix.bytes.slot().clone());
                layer
                    .matrices
                    .push((index, Arc::new(holder.hold(index, matrix, Residency::Disk)?)));
            }
            Ok(layer)
        };
        _ = self.result.send(complete());
    }
}

impl Drop for StreamedLayer {
    fn drop(&mut self) {
        self.matrices.clear();
        let mut free = self.free.lock();
        // Passes on several threads may have needed more slots for a while.
        if let Some(slot) = self.slot.take().and_then(Arc::into_inner)
            && free.len() < SLOTS
        {
            free.push(slot);
        }
    }
}
