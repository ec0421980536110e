//! A small bank of experts on disk, in any of the shapes that real layouts take.

use std::collections::HashSet;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use deltafin_io::{BLOCK, Location, ReadError, ReadPlan, checksum};
use parking_lot::{Condvar, Mutex};
use tempfile::TempDir;

use crate::cache::*;

pub(super) const LAYERS: Range<usize> = 1..4;
pub(super) const EXPERTS: usize = 12;

#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub(super) volumes: usize,
    pub(super) copies: usize,
    /// The bytes of each of an expert's three matrices, which are a piece each.
    pub(super) piece: usize,
    /// Where the first expert starts in each file.
    pub(super) header: usize,
    pub(super) checked: bool,
}

pub(super) const IN_PLACE: Shape =
    Shape { volumes: 1, copies: 1, piece: 5000, header: 1048, checked: false };
pub(super) const STORE: Shape =
    Shape { volumes: 3, copies: 2, piece: BLOCK, header: 0, checked: true };

/// What the hub of a sparse bank has yet to give, and how it behaves.
#[derive(Default)]
pub(super) struct Hub {
    pub(super) missing: HashSet<(usize, usize)>,
    pub(super) asked: Vec<(usize, usize)>,
    /// Downloads wait until this many have been asked for.
    pub(super) quorum: usize,
    pub(super) down: bool,
    pub(super) no_room: bool,
}

pub(super) struct Bank {
    dir: TempDir,
    shape: Shape,
    pub(super) hub: Mutex<Hub>,
    hub_asked: Condvar,
    /// The experts that have been read whole, in order.
    pub(super) finished: Mutex<Vec<(usize, usize)>>,
}

impl Bank {
    pub(super) fn new(shape: Shape) -> Arc<Self> {
        let dir = tempfile::tempdir().unwrap();
        let (hub, finished) = (Mutex::default(), Mutex::default());
        let bank = Self { dir, shape, hub, hub_asked: Condvar::new(), finished };
        (0..shape.volumes).for_each(|volume| bank.write(volume));
        Arc::new(bank)
    }

    pub(super) fn write(&self, volume: usize) {
        let mut bytes = vec![0; self.shape.header];
        for (layer, expert) in LAYERS.flat_map(|layer| (0..EXPERTS).map(move |e| (layer, e))) {
            bytes.extend((0..3).flat_map(|matrix| self.matrix(layer, expert, matrix)));
        }
        fs::create_dir_all(self.dir.path().join(volume.to_string())).unwrap();
        let file = File::create(self.file(volume)).unwrap();
        file.write_all_at(&bytes, 0).unwrap();
    }

    pub(super) fn file(&self, volume: usize) -> PathBuf {
        self.dir.path().join(format!("{volume}/experts"))
    }

    pub(super) fn cache(self: &Arc<Self>, cached: usize, ring: usize) -> ExpertCache {
        ExpertCache::new(self.clone(), self.options(cached, ring)).unwrap()
    }

    pub(super) fn options(&self, cached: usize, ring: usize) -> CacheOptions {
        CacheOptions::new((cached * self.slot_bytes()) as u64, ring).keep_free(0)
    }

    pub(super) fn assert_sound(&self, layer: usize, expert: &Expert) {
        for (index, matrix) in [expert.gate(), expert.up(), expert.down()].into_iter().enumerate() {
            let expected = self.matrix(layer, expert.id(), index);
            assert!(matrix == ExpertMatrix::Bf16(&expected), "layer {layer}, {expert:?}");
        }
    }

    /// Drains a request, checks every byte, and returns the ids as they came.
    pub(super) fn fetch(
        &self,
        cache: &ExpertCache,
        layer: usize,
        ids: &[usize],
        order: Order,
    ) -> Result<Vec<usize>, CacheError> {
        self.drain(layer, cache.request(layer, &wanted(ids))?, order)
    }

    pub(super) fn drain(
        &self,
        layer: usize,
        mut fetch: Fetch,
        order: Order,
    ) -> Result<Vec<usize>, CacheError> {
        let mut ids = Vec::new();
        loop {
            let batch = fetch.next(order)?;
            if batch.is_empty() {
                return Ok(ids);
            }
            batch.iter().for_each(|expert| self.assert_sound(layer, expert));
            ids.extend(batch.iter().map(Expert::id));
        }
    }

    /// Bytes that are never zero, and differ from matrix to matrix and from block to block.
    fn matrix(&self, layer: usize, expert: usize, matrix: usize) -> Vec<u8> {
        let index = (layer * EXPERTS + expert) * 3 + matrix;
        (0..self.shape.piece).map(|at| ((index + at + at / 251) % 255 + 1) as u8).collect()
    }

    fn read(&self, layer: usize, expert: usize) -> ExpertRead {
        let Shape { volumes, copies, piece, header, checked } = self.shape;
        let mut plan = ReadPlan::new();
        let [gate, up, down] = [0, 1, 2].map(|matrix| {
            let index = ((layer - LAYERS.start) * EXPERTS + expert) * 3 + matrix;
            let copy = |nth| {
                let volume = (expert + matrix / 2 + nth) % volumes;
                Location {
                    volume,
                    path: self.file(volume).into(),
                    offset: (header + index * piece) as u64,
                }
            };
            let sum = checked.then(|| checksum(&self.matrix(layer, expert, matrix)));
            let at = plan.push(piece, sum, (0..copies).map(copy).collect());
            MatrixPlace::Bf16(at..at + piece)
        });
        ExpertRead { plan, gate, up, down }
    }
}

impl ExpertSource for Bank {
    fn layers(&self) -> Range<usize> {
        LAYERS
    }

    fn experts(&self) -> usize {
        EXPERTS
    }

    fn expert_bytes(&self) -> usize {
        3 * self.shape.piece
    }

    fn slot_bytes(&self) -> usize {
        3 * ReadPlan::span(self.shape.piece)
    }

    fn volumes(&self) -> Vec<PathBuf> {
        (0..self.shape.volumes).map(|volume| self.dir.path().join(volume.to_string())).collect()
    }

    fn locate(&self, layer: usize, expert: usize) -> Result<Option<ExpertRead>, SourceError> {
        Ok((!self.hub.lock().missing.contains(&(layer, expert))).then(|| self.read(layer, expert)))
    }

    fn download(
        &self,
        layer: usize,
        expert: usize,
        slot: &mut [u8],
    ) -> Result<ExpertRead, SourceError> {
        let mut hub = self.hub.lock();
        hub.asked.push((layer, expert));
        self.hub_asked.notify_all();
        self.hub_asked.wait_while(&mut hub, |hub| hub.asked.len() < hub.quorum);
        if hub.down {
            return Err("the hub is down".into());
        }
        let read = self.read(layer, expert);
        if !hub.no_room {
            hub.missing.remove(&(layer, expert));
            return Ok(read);
        }
        for (matrix, piece) in read.plan.pieces().iter().enumerate() {
            slot[piece.at..][..piece.len].copy_from_slice(&self.matrix(layer, expert, matrix));
        }
        Ok(ExpertRead { plan: ReadPlan::new(), ..read })
    }

    fn finish(
        &self,
        layer: usize,
        expert: usize,
        _: &ExpertRead,
        _: &mut [u8],
    ) -> Result<(), SourceError> {
        self.finished.lock().push((layer, expert));
        Ok(())
    }

    fn remedy(&self, _: &ReadError) -> String {
        "mend it".into()
    }
}

pub(super) fn wanted(ids: &[usize]) -> Vec<Wanted> {
    ids.iter().map(|&expert| Wanted { expert, rows: 1 }).collect()
}
