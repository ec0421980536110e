//! The spine's matrices in memory. Those that do not fit are read again one stage ahead of use.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};

use deltafin_kernels::Matrix;
use deltafin_storage::{Encoding, Residency, SpineMatrix, Weights};
use parking_lot::Mutex;

use crate::catalog::{Catalog, Entry, Linear};
use crate::{Error, Result};

/// Matrices that are read at once: enough to keep several drives busy while others are quantised.
pub(crate) const LOADERS: usize = 6;

/// Matrices with their places in the catalog.
type Loaded = Vec<(usize, SpineMatrix)>;

pub(crate) struct SpineMemory {
    source: Arc<Source>,
    resident: Vec<Option<SpineMatrix>>,
    /// Each stage's streamed matrices.
    streamed: Vec<Vec<usize>>,
    ahead: Mutex<Option<Ahead>>,
}

struct Source {
    weights: Weights,
    entries: Vec<Entry>,
    encoding: Encoding,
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
    /// Loads the matrices that are not `streamed`, and reports bytes done and in all.
    pub(crate) fn load(
        catalog: Catalog,
        encoding: Encoding,
        is_streamed: &[bool],
        mut progress: impl FnMut(u64, u64),
    ) -> Result<Self> {
        let source = Source { weights: catalog.weights, entries: catalog.entries, encoding };
        let mut streamed =
            vec![Vec::new(); source.entries.last().map_or(0, |entry| entry.stage + 1)];
        let mut kept = Vec::new();
        for (index, entry) in source.entries.iter().enumerate() {
            if is_streamed[index] { &mut streamed[entry.stage] } else { &mut kept }.push(index);
        }
        let bytes = |index: usize| source.entries[index].bytes(encoding);
        let (mut done, total) = (0, kept.iter().map(|&index| bytes(index)).sum());
        let mut resident = vec![None; source.entries.len()];
        progress(done, total);
        source.read(&kept, |index, matrix| {
            resident[index] = Some(matrix);
            done += bytes(index);
            progress(done, total);
        })?;
        Ok(Self { source: Arc::new(source), resident, streamed, ahead: Mutex::default() })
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
            let mut following = (stage + 1..self.streamed.len()).chain(0..=stage);
            let next = following.find(|&next| !self.streamed[next].is_empty());
            *ahead = next.map(|next| self.start(next)).transpose()?;
        }
        Ok(Stage { spine: self, streamed })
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

impl Ahead {
    fn wait(self) -> Result<Loaded> {
        self.reading.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl Source {
    /// Reads these matrices in parallel, and hands each to `deliver` on the caller's thread.
    fn read(&self, indices: &[usize], mut deliver: impl FnMut(usize, SpineMatrix)) -> Result<()> {
        let next = &AtomicUsize::new(0);
        thread::scope(|scope| {
            let (sender, results) = std::sync::mpsc::channel();
            for sender in vec![sender; LOADERS.min(indices.len())] {
                let work = move || {
                    while let Some(&index) = indices.get(next.fetch_add(1, Ordering::Relaxed)) {
                        let Entry { name, rows, cols, .. } = &self.entries[index];
                        let matrix = self.weights.matrix(
                            name,
                            *rows,
                            *cols,
                            self.encoding,
                            Residency::Loaded,
                        );
                        if sender.send((index, matrix)).is_err() {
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
        let entry = &self.spine.source.entries[index];
        let streamed =
            || self.streamed.iter().find(|(at, _)| *at == index).map(|(_, matrix)| matrix);
        let Some(matrix) = self.spine.resident[index].as_ref().or_else(streamed) else {
            return Err(Error::Internal(format!("{} was used outside its layer", entry.name)));
        };
        Ok(match &matrix.row_scales {
            Some(scales) => Matrix::int8(matrix.bytes.as_ref(), scales, entry.cols)?,
            None => Matrix::bf16(matrix.bytes.as_ref(), entry.cols)?,
        })
    }
}
