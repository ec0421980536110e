//! A whole synthetic model in scratch files.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use deltafin_cache::ExpertSource;
use deltafin_io::{AlignedBuf, BLOCK, Location, Readers, Topology};
use deltafin_sys::size::decimal;
use parking_lot::Mutex;

use super::drives::{Placer, ScratchFile};
use super::spine::{Spine, Tensor};
use super::{Pool, ScratchDrive, Shape};
use crate::blob::Blob;
use crate::fingerprint::Fingerprint;
use crate::layout::{Int8Blobs, Layout};
use crate::parallel::{Meter, in_parallel_with};
use crate::{Contents, Error, ExpertSpec, Progress, Result, TensorInfo, Weights, free_space};

/// The scratch bytes for each form of the spine. That is more than a drive keeps in its own memory.
const FORM_BYTES: u64 = 1 << 30;
/// About as many bytes again for K3. It is a prime, so that layers map onto the pool differently.
const POOL_EXPERTS: usize = 61;
/// What must stay free on a drive, so that other programs can go on writing.
const LEFT_FREE: u64 = 256 << 20;
const MOST_WRITERS: usize = 8;

/// A K3 of any [`Shape`] in at most 3.3 GB of files without names, which go when it and its weights
/// are dropped or the process ends. Its values depend on the shape alone.
pub struct Scratch {
    pub(super) files: Vec<ScratchFile>,
    bytes: u64,
    weights: Weights,
}

struct Synthetic {
    meta_dir: PathBuf,
    spec: ExpertSpec,
    spine: Spine,
    pool: Arc<Pool>,
}

impl Scratch {
    /// The bytes of a store that holds all of such a model.
    pub fn store_bytes(shape: &Shape) -> u64 {
        let spec = shape.expert_spec();
        Spine::new(shape, 0).whole_bytes() + (spec.count() * spec.expert_bytes()) as u64
    }

    /// Writes the weights to `drives`, of which there is at least one. The caller puts the shape's
    /// `config.json` into `meta_dir`.
    pub fn write(
        shape: &Shape,
        meta_dir: &Path,
        drives: &[ScratchDrive],
        progress: Progress<'_>,
    ) -> Result<Self> {
        Self::sized(shape, meta_dir, drives, (FORM_BYTES, POOL_EXPERTS), progress)
    }

    /// The same in a few megabytes. That is enough to plan the model's memory, and too few values to
    /// run it on.
    pub fn for_planning(shape: &Shape, meta_dir: &Path, drives: &[ScratchDrive]) -> Result<Self> {
        Self::sized(shape, meta_dir, drives, (0, 1), &|_, _| ())
    }

    pub(super) fn sized(
        shape: &Shape,
        meta_dir: &Path,
        drives: &[ScratchDrive],
        (form_bytes, experts): (u64, usize),
        progress: Progress<'_>,
    ) -> Result<Self> {
        let folders: Vec<_> = drives.iter().map(|drive| drive.folder.clone()).collect();
        let readers = Readers::new(&Topology::discover(&folders));
        let files = folders.iter().map(|folder| ScratchFile::create(folder, &readers));
        let files = files.collect::<Result<Vec<_>>>()?;

        let shares = files.iter().zip(drives).map(|(file, drive)| (file.path.clone(), drive.share));
        let mut placer = Placer::new(shares.collect());
        let (spec, mut spine) = (shape.expert_spec(), Spine::new(shape, form_bytes));
        for ring in &mut spine.rings {
            let lens = ring.piece_lens().into_iter();
            ring.pieces = lens.flat_map(|len| placer.place(1, len)).collect();
        }
        let piece_bytes = Pool::piece_bytes(&spec);
        let pieces = spec.expert_bytes().div_ceil(piece_bytes);
        let places: Vec<_> = (0..experts).map(|_| placer.place(pieces, piece_bytes)).collect();
        for (folder, &bytes) in folders.iter().zip(&placer.ends) {
            check_room(folder, bytes)?;
        }

        let bytes = placer.ends.iter().sum();
        let writer = Writer { files: &files, meter: Meter::new(bytes, progress) };
        for ring in &mut spine.rings {
            let lens = ring.piece_lens();
            let sums = writer.each(lens.len(), lens[0], |piece, bytes| {
                let sums = ring.fill_piece(piece, &mut bytes[..lens[piece]]);
                writer.write(&bytes[..lens[piece]], &ring.pieces[piece])?;
                Ok(sums)
            })?;
            ring.sums = sums.concat();
        }
        let sums = writer.each(experts, spec.expert_bytes(), |index, bytes| {
            let sums = Pool::fill(&spec, index, &mut bytes[..spec.expert_bytes()]);
            for (piece, place) in bytes.chunks(piece_bytes).zip(&places[index]) {
                writer.write(piece, place)?;
            }
            Ok(sums)
        })?;
        files.iter().try_for_each(ScratchFile::flush)?;

        let member = |(places, sums): (Vec<_>, Vec<_>)| places.into_iter().zip(sums).collect();
        let members = places.into_iter().zip(sums).map(member).collect();
        let pool = Arc::new(Pool::new(spec.clone(), readers, members));
        let layout = Arc::new(Synthetic { meta_dir: meta_dir.to_owned(), spec, spine, pool });
        Ok(Self { files, bytes, weights: Weights { layout } })
    }

    /// The model's weights.
    pub fn weights(&self) -> &Weights {
        &self.weights
    }

    /// What it takes of all its drives together.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Whether reads from the drive with this index bypass the page cache.
    pub fn is_direct(&self, drive: usize) -> bool {
        self.files[drive].is_direct
    }

    /// The path by which errors name the file on that drive.
    pub fn path(&self, drive: usize) -> &Path {
        &self.files[drive].path
    }
}

pub(super) fn check_room(folder: &Path, bytes: u64) -> Result<()> {
    let (needed, free) = (bytes + LEFT_FREE, free_space(folder)?);
    if needed <= free {
        return Ok(());
    }
    Err(Error::NoRoom(format!(
        "the scratch files need {} in {}, and {} is free; free some, or name another drive",
        decimal(needed),
        folder.display(),
        decimal(free)
    )))
}

struct Writer<'a> {
    files: &'a [ScratchFile],
    meter: Meter<'a>,
}

impl Writer<'_> {
    /// Calls `work` on several threads with each number below `count` and a buffer of `len` bytes, in
    /// whole blocks. Returns the checksums that each call gave.
    fn each(
        &self,
        count: usize,
        len: usize,
        work: impl Fn(usize, &mut [u8]) -> Result<Vec<u32>> + Sync,
    ) -> Result<Vec<Vec<u32>>> {
        // Even one processor keeps a drive busier with two.
        let threads = std::thread::available_parallelism().map_or(1, usize::from) + 1;
        let buffer = || {
            AlignedBuf::new(len.next_multiple_of(BLOCK))
                .map_err(Error::io("find memory for", &self.files[0].path))
        };
        let sums = Mutex::new(vec![Vec::new(); count]);
        in_parallel_with(0..count, threads.min(MOST_WRITERS), buffer, |bytes, index| {
            work(index, bytes).map(|given| sums.lock()[index] = given)
        })?;
        Ok(sums.into_inner())
    }

    fn write(&self, bytes: &[u8], place: &Location) -> Result<()> {
        self.files[place.volume].write_at(bytes, place.offset)?;
        self.meter.add(bytes.len() as u64);
        Ok(())
    }
}

impl Synthetic {
    fn get(&self, name: &str) -> Result<&Tensor> {
        self.spine.tensors.get(name).ok_or_else(|| self.lacks(name))
    }
}

impl Layout for Synthetic {
    fn meta_dir(&self) -> &Path {
        &self.meta_dir
    }

    fn readers(&self) -> &Readers {
        self.pool.readers()
    }

    fn tensor(&self, name: &str) -> Option<&TensorInfo> {
        self.spine.tensors.get(name).map(|tensor| &tensor.info)
    }

    fn names(&self) -> Vec<&str> {
        self.spine.tensors.keys().map(String::as_str).collect()
    }

    fn fingerprint(&self, fingerprint: &mut Fingerprint) -> Result<()> {
        for ring in &self.spine.rings {
            fingerprint.add(bytemuck::cast_slice(&ring.sums));
        }
        Ok(())
    }

    fn released(&self, name: &str) -> Result<Blob> {
        Ok(self.spine.blob(self.readers(), name, self.get(name)?.released))
    }

    fn has_int8(&self) -> bool {
        true
    }

    fn int8(&self, name: &str) -> Result<Option<Int8Blobs>> {
        let Some(windows) = self.get(name)?.int8 else { return Ok(None) };
        let [values, scales] = windows.map(|window| self.spine.blob(self.readers(), name, window));
        Ok(Some(Int8Blobs { values, scales, is_sidecar: false }))
    }

    fn experts(&self, spec: &ExpertSpec) -> Result<Arc<dyn ExpertSource>> {
        if *spec != self.spec {
            return Err(Error::mismatch(&self.meta_dir, "its experts have another shape"));
        }
        Ok(self.pool.clone())
    }

    fn contents(&self, _: &ExpertSpec) -> Result<Contents> {
        Err(Error::Invalid("synthetic weights cannot be packed; pack a real model".into()))
    }
}
