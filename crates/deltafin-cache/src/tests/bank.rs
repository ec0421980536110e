//! A small bank of experts on disk, in any of the shapes that real layouts take.

use std::collections::HashSet;
use std::fs::{self, File};
use std::ops::Range;

use std::path::PathBuf;
use std::sync::Arc;

use deltafin_io::{
    BLOCK, Check, EmulatedDrive, Emulation, Location, ReadError, ReadPlan, Readers, Topology,
    checksum,
};
use deltafin_sys::file::PositionedIo;
use parking_lot::{Condvar, Mutex};
use tempfile::TempDir;

use crate::*;

pub(crate) const LAYERS: Range<usize> = 1..4;
pub(crate) const EXPERTS: usize = 12;

#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) volumes: usize,
    pub(crate) copies: usize,
    /// The bytes of each of an expert's three matrices, which are a piece each.
    pub(crate) piece: usize,
    /// Where the first expert starts in each file.
    pub(crate) header: usize,
    pub(crate) checked: bool,
}

pub(crate) const IN_PLACE: Shape =
    Shape { volumes: 1, copies: 1, piece: 5000, header: 1048, checked: false };
pub(crate) const STORE: Shape =
    Shape { volumes: 3, copies: 2, piece: BLOCK, header: 0, checked: true };

/// What the hub of a sparse bank has yet to give, and how it behaves.
#[derive(Default)]
pub(crate) struct Hub {
    pub(crate) missing: HashSet<(usize, usize)>,
    pub(crate) asked: Vec<(usize, usize)>,
    /// Downloads wait until this many have been asked for.
    pub(crate) quorum: usize,
    pub(crate) down: bool,
    pub(crate) no_room: bool,
}

pub(crate) struct Bank {
    dir: Arc<TempDir>,
    shape: Shape,
    readers: Readers,
    pub(crate) hub: Mutex<Hub>,
    hub_asked: Condvar,
    /// The experts that have been read whole, in order.
    pub(crate) finished: Mutex<Vec<(usize, usize)>>,
}

impl Bank {
    pub(crate) fn new(shape: Shape) -> Arc<Self> {
        let dir = Arc::new(tempfile::tempdir().unwrap());
        let volumes = vec![dir.path().to_owned(); shape.volumes];
        let bank = Self::at(dir, shape, &Topology::discover(&volumes));
        (0..shape.volumes).for_each(|volume| bank.write(volume));
        bank
    }

    /// The same files, on these drives.
    pub(crate) fn on_drives(&self, drives: &[EmulatedDrive]) -> Arc<Self> {
        let volumes = vec![self.dir.path().to_owned(); self.shape.volumes];
        let topology = Topology::emulate(&volumes, &Emulation::new(drives.to_vec()).unwrap());
        Self::at(self.dir.clone(), self.shape, &topology.unwrap())
    }

    fn at(dir: Arc<TempDir>, shape: Shape, topology: &Topology) -> Arc<Self> {
        let (hub, finished, readers) = (Mutex::default(), Mutex::default(), Readers::new(topology));
        Arc::new(Self { dir, shape, readers, hub, hub_asked: Condvar::new(), finished })
    }

    pub(crate) fn write(&self, volume: usize) {
        let mut bytes = vec![0; self.shape.header];
        for (layer, expert) in LAYERS.flat_map(|layer| (0..EXPERTS).map(move |e| (layer, e))) {
            bytes.extend((0..3).flat_map(|matrix| self.matrix(layer, expert, matrix)));
        }
        fs::create_dir_all(self.dir.path().join(volume.to_string())).unwrap();
        let file = File::create(self.file(volume)).unwrap();
        file.write_all_at(&bytes, 0).unwrap();
    }

    pub(crate) fn file(&self, volume: usize) -> PathBuf {
        self.dir.path().join(format!("{volume}/experts"))
    }

    pub(crate) fn cache(self: &Arc<Self>, cached: usize, ring: usize) -> ExpertCache {
        ExpertCache::new(self.clone(), self.options(cached, ring)).unwrap()
    }

    pub(crate) fn options(&self, cached: usize, ring: usize) -> CacheOptions {
        CacheOptions::new((cached * self.slot_bytes()) as u64, ring).keep_free(0)
    }

    pub(crate) fn assert_sound(&self, layer: usize, expert: &Expert) {
        for (index, matrix) in [expert.gate(), expert.up(), expert.down()].into_iter().enumerate() {
            let expected = self.matrix(layer, expert.id(), index);
            assert!(matrix == ExpertMatrix::Bf16(&expected), "layer {layer}, {expert:?}");
        }
    }

    /// Drains a request, checks every byte, and returns the ids as they came.
    pub(crate) fn fetch(
        &self,
        cache: &ExpertCache,
        layer: usize,
        ids: &[usize],
        order: Delivery,
    ) -> Result<Vec<usize>, CacheError> {
        self.drain(layer, cache.request(layer, &wanted(ids))?, order)
    }

    pub(crate) fn drain(
        &self,
        layer: usize,
        mut fetch: Fetch,
        order: Delivery,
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
            let at = plan.push(
                piece,
                sum.map_or(Check::None, Check::Whole),
                (0..copies).map(copy).collect(),
            );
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

    fn readers(&self) -> &Readers {
        &self.readers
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

pub(crate) fn wanted(ids: &[usize]) -> Vec<ExpertUse> {
    ids.iter().map(|&expert| ExpertUse { expert, rows: 1 }).collect()
}
