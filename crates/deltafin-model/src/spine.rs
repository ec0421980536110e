//! The spine's matrices in memory. Those that do not fit are read again, or uploaded to a graphics
//! card again, one stage ahead of use.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};

use deltafin_kernels::{Exposed, Gpu, Matrix, Placed};
use deltafin_storage::{Encoding, SpineMatrix, Weights};
use parking_lot::Mutex;

use crate::catalog::{Catalog, Entry, Linear};
use crate::plan::Home;
use crate::{Error, Result};

/// Matrices that are read at once: enough to keep several drives busy while others are quantised.
pub(crate) const LOADERS: usize = 6;

/// Matrices with their places in the catalog.
type Loaded = Vec<(usize, Held)>;

/// A matrix on the host, on a GPU or both. The GPU lets go first, since fields drop in order.
#[derive(Default)]
struct Held {
    placed: Option<Placed>,
    _exposed: Option<Exposed>,
    host: Option<SpineMatrix>,
}

pub(crate) struct SpineMemory {
    /// A stage, and its uploads. They read `resident`, so they are dropped before it.
    uploading: Mutex<Option<(usize, Loaded)>>,
    /// Each stage's matrices that a graphics card must upload.
    uploaded: Vec<Vec<usize>>,
    source: Arc<Source>,
    resident: Vec<Held>,
    /// Each stage's streamed matrices.
    streamed: Vec<Vec<usize>>,
    ahead: Mutex<Option<Ahead>>,
}

struct Source {
    weights: Weights,
    entries: Vec<Entry>,
    encoding: Encoding,
    homes: Vec<Home>,
    gpu: Option<Gpu>,
}

struct Ahead {
    stage: usize,
    reading: JoinHandle<Result<Loaded>>,
}

/// The matrices that one layer, or the head, may use.
pub(crate) struct Stage<'a> {
    spine: &'a SpineMemory,
    streamed: Loaded,
}

impl SpineMemory {
    /// Loads the matrices whose home is not the disk, and reports bytes done and in all.
    pub(crate) fn load(
        catalog: Catalog,
        encoding: Encoding,
        homes: &[Home],
        gpu: Option<Gpu>,
        mut progress: impl FnMut(u64, u64),
    ) -> Result<Self> {
        let Catalog { weights, entries, .. } = catalog;
        let source = Source { weights, entries, encoding, homes: homes.to_vec(), gpu };
        let mut streamed =
            vec![Vec::new(); source.entries.last().map_or(0, |entry| entry.stage + 1)];
        let (mut kept, mut uploaded) = (Vec::new(), streamed.clone());
        for (index, entry) in source.entries.iter().enumerate() {
            match homes[index] {
                Home::Disk => streamed[entry.stage].push(index),
                Home::Device | Home::Ram => kept.push(index),
            }
            uploaded[entry.stage].extend((homes[index] == Home::Ram).then_some(index));
        }
        let bytes = |index: usize| source.entries[index].bytes(encoding);
        let (mut done, total) = (0, kept.iter().map(|&index| bytes(index)).sum());
        let mut resident: Vec<_> = homes.iter().map(|_| Held::default()).collect();
        progress(done, total);
        source.read(&kept, |index, matrix| {
            resident[index] = matrix;
            done += bytes(index);
            progress(done, total);
        })?;
        let (uploading, ahead) = Default::default();
        Ok(Self { uploading, uploaded, source: Arc::new(source), resident, streamed, ahead })
    }

    /// Waits for the streamed matrices of `stage`, and starts on those of the next that has any.
    pub(crate) fn stage(&self, stage: usize) -> Result<Stage<'_>> {
        let mut streamed = Vec::new();
        if !self.streamed[stage].is_empty() {
            let mut ahead = self.ahead.lock();
            // Another pass may have run in between. Its read ends first, to keep memory bounded.
            let ready = ahead
                .take()
                .map(|ahead| (ahead.stage, ahead.wait()))
                .filter(|(read, _)| *read == stage);
            streamed = ready.map_or_else(|| self.start(stage)?.wait(), |(_, loaded)| loaded)?;
            *ahead = Some(self.start(next_with_any(&self.streamed, stage))?);
        }
        if !self.uploaded[stage].is_empty() {
            let mut uploading = self.uploading.lock();
            let begun = uploading.take().filter(|(begun, _)| *begun == stage);
            streamed.extend(begun.map_or_else(|| self.upload(stage), |(_, loaded)| Ok(loaded))?);
            let next = next_with_any(&self.uploaded, stage);
            *uploading = Some((next, self.upload(next)?));
        }
        Ok(Stage { spine: self, streamed })
    }

    /// Starts the stage's uploads, which run beside the card's work.
    fn upload(&self, stage: usize) -> Result<Loaded> {
        let upload = |&index: &usize| {
            let (held, entry) = (&self.resident[index], &self.source.entries[index]);
            let matrix = [held.matrix(entry)?];
            // SAFETY: resident bytes never change, and outlive both a stage and `uploading`.
            let placed = self.source.gpu.as_ref().map(|gpu| unsafe { gpu.place(&matrix, None) });
            Ok((index, Held { placed: placed.transpose()?, ..Held::default() }))
        };
        self.uploaded[stage].iter().map(upload).collect()
    }

    fn start(&self, stage: usize) -> Result<Ahead> {
        let (source, indices) = (Arc::clone(&self.source), self.streamed[stage].clone());
        let reading = thread::Builder::new().name("spine".into()).spawn(move || {
            let mut loaded = Vec::new();
            source.read(&indices, |index, matrix| loaded.push((index, matrix)))?;
            Ok(loaded)
        });
        Ok(Ahead { stage, reading: reading.map_err(Error::Thread)? })
    }
}

/// The next stage with a list that is not empty, going round to `stage` itself.
fn next_with_any(lists: &[Vec<usize>], stage: usize) -> usize {
    (stage + 1..lists.len()).chain(0..stage).find(|&next| !lists[next].is_empty()).unwrap_or(stage)
}

impl Ahead {
    fn wait(self) -> Result<Loaded> {
        self.reading.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl Source {
    fn hold(&self, index: usize) -> Result<Held> {
        let entry @ Entry { name, rows, cols, .. } = &self.entries[index];
        let host = self.weights.matrix(name, *rows, *cols, self.encoding)?;
        let Some(gpu) = &self.gpu else { return Ok(Held { host: Some(host), ..Held::default() }) };
        let matrix = [matrix_of(&host, entry)?];
        if !gpu.shares_memory() && self.homes[index] != Home::Ram {
            return Ok(Held { placed: Some(gpu.copy(&matrix)?), ..Held::default() });
        }
        // SAFETY: the bytes neither move nor change, and `Held` drops them after these two.
        let (placed, exposed) = unsafe {
            let exposed = gpu.expose(host.bytes.as_ref())?;
            (gpu.shares_memory().then(|| gpu.place(&matrix, Some(&exposed))).transpose()?, exposed)
        };
        Ok(Held { placed, _exposed: Some(exposed), host: Some(host) })
    }

    /// Reads these matrices in parallel, and hands each to `deliver` on the caller's thread.
    fn read(&self, indices: &[usize], mut deliver: impl FnMut(usize, Held)) -> Result<()> {
        let next = &AtomicUsize::new(0);
        thread::scope(|scope| {
            let (sender, results) = std::sync::mpsc::channel();
            for sender in vec![sender; LOADERS.min(indices.len())] {
                let work = move || {
                    while let Some(&index) = indices.get(next.fetch_add(1, Ordering::Relaxed)) {
                        if sender.send((index, self.hold(index))).is_err() {
                            return;
                        }
                    }
                };
                thread::Builder::new().spawn_scoped(scope, work).map_err(Error::Thread)?;
            }
            for (index, matrix) in results {
                deliver(index, matrix?);
            }
            Ok(())
        })
    }
}

impl Stage<'_> {
    pub(crate) fn matrix(&self, Linear(index): Linear) -> Result<Matrix<'_>> {
        let streamed = self.streamed.iter().find(|(at, _)| *at == index);
        let held = streamed.map_or(&self.spine.resident[index], |(_, held)| held);
        held.matrix(&self.spine.source.entries[index])
    }
}

impl Held {
    fn matrix(&self, entry: &Entry) -> Result<Matrix<'_>> {
        match (&self.placed, &self.host) {
            (Some(placed), _) => Ok(placed.matrix(0)),
            (None, Some(host)) => matrix_of(host, entry),
            (None, None) => {
                Err(Error::Internal(format!("{} was used outside its layer", entry.name)))
            }
        }
    }
}

fn matrix_of<'a>(host: &'a SpineMatrix, entry: &Entry) -> Result<Matrix<'a>> {
    Ok(match &host.row_scales {
        Some(scales) => Matrix::int8(host.bytes.as_ref(), scales, entry.cols)?,
        None => Matrix::bf16(host.bytes.as_ref(), entry.cols)?,
    })
}
