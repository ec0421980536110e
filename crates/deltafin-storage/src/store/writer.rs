//! Filling a store, an entry at a time.
//!
//! An entry's bytes go to every copy first and its record second, so a killed process loses only
//! what it was in the middle of. Drives are flushed after every gigabyte rather than every entry.
//! Entries that were not flushed are read again by the next writer, in case the power was cut.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::{fmt, mem};

use deltafin_io::{AlignedBuf, checksum};
use parking_lot::Mutex;

use super::catalog::{Catalog, Stored};
use super::disk::{self, Writable};
use super::geometry::ALIGN;
use super::index::{self, Record, State};
use super::lock::Lock;
use super::manifest::Stage;
use super::placement::Place;
use super::{BACKUP_FOLDER, Status, TensorWriter, scale4};
use crate::blob::{Blob, CHUNK};
use crate::{Contents, Error, Result};

const FLUSH_EVERY: u64 = 1 << 30;

/// Which drives a writer cannot do without.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Need {
    All,
    /// Those that are not being removed.
    Staying,
    /// It works with those that it finds, and makes a lost file anew.
    None,
}

/// What becomes of the bytes that are given for an entry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    Write,
    /// They are only compared with the entry's checksums.
    Compare,
}

/// The one writer of a store. Any number of threads may use it at once, in any order.
///
/// An entry that is present may be written again only with the same bytes.
pub struct StoreWriter {
    pub(super) catalog: Catalog,
    /// By drive. One that is not [needed](Need) may be missing.
    pub(super) weights: BTreeMap<usize, Writable>,
    /// Locked while a record changes, so that file and memory agree.
    index: Mutex<Writable>,
    /// The entries and bytes that were written since the last flush.
    unflushed: Mutex<(Vec<usize>, u64)>,
    buffers: Mutex<Vec<AlignedBuf>>,
    _locks: Vec<Lock>,
}

impl StoreWriter {
    /// Opens the store in `dir`. [`StorePlan`](super::StorePlan) does so after checking for space.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self> {
        let (catalog, lock) = Self::lock(dir.as_ref())?;
        Self::attach(catalog, lock, Need::All)
    }

    /// Takes the right to write, and then reads the catalog, which nobody else can now change.
    pub(super) fn lock(dir: &Path) -> Result<(Catalog, Lock)> {
        // No lock file is left in a folder that is not a store.
        if !super::is_store(dir) {
            return Err(Error::NotAStore { path: dir.to_owned() });
        }
        let lock = Lock::write(dir)?;
        Ok((Catalog::load(dir)?, lock))
    }

    /// Opens the drives, saves the manifest, and makes every copy of the small files sound.
    pub(super) fn attach(catalog: Catalog, lock: Lock, need: Need) -> Result<Self> {
        let mut locks = vec![lock];
        let mut weights = BTreeMap::new();
        let held = catalog.room(catalog.present(catalog.geometry.entries()));
        let lens = catalog.placement.file_lens(&catalog.geometry);
        for drive in &catalog.manifest.drives {
            let (id, found) = (drive.id, &catalog.drives[&drive.id]);
            let lost = held[id] > 0 && !found.weights().exists();
            let needed = need == Need::All || need == Need::Staying && !drive.leaving;
            if needed && (lost || !found.connected) {
                return Err(Error::Unplugged { path: found.weights(), remedy: catalog.remedy() });
            }
            if !found.connected || drive.leaving && (lost || need == Need::Staying) {
                continue;
            }
            if id != 0 {
                disk::make_folder(&found.folder)?;
                locks.push(Lock::write(&found.folder)?);
            }
            disk::make_folder(&found.folder.join(BACKUP_FOLDER))?;
            let file = Writable::open(found.weights())?.uncached();
            if file.len()? < lens[id] {
                file.set_len(lens[id])?;
            }
            weights.insert(id, file);
        }
        for name in catalog.manifest.files.keys() {
            catalog.write(name, &catalog.read(name)?)?;
        }
        catalog.write(index::FILE, &catalog.index.to_bytes())?;
        catalog.save()?;
        let index = Mutex::new(Writable::open(catalog.dir.join(index::FILE))?);
        let (unflushed, buffers) = Default::default();
        let writer = Self { catalog, weights, index, unflushed, buffers, _locks: locks };
        writer.check_unflushed()?;
        Ok(writer)
    }

    fn check_unflushed(&self) -> Result<()> {
        let catalog = &self.catalog;
        let mut scratch = self.scratch()?;
        for entry in
            catalog.geometry.entries().filter(|&e| catalog.index.state(e) == State::Written)
        {
            let sound = catalog.pieces(entry).iter().all(|stored| {
                let places = catalog.placement.of(stored.piece).iter();
                places.filter(|place| self.weights.contains_key(&place.drive())).all(|&place| {
                    each_run(
                        &catalog.blob_at(stored, &[place]),
                        stored,
                        &mut scratch,
                        |_, _| Ok(()),
                    )
                    .is_ok()
                })
            });
            if sound {
                self.unflushed.lock().0.push(entry);
            } else {
                self.record(entry, State::Absent, None)?;
            }
        }
        Ok(())
    }

    /// What the store is to hold, and where each part lies in the released checkpoint.
    pub fn contents(&self) -> &Contents {
        &self.catalog.contents
    }

    /// What the store holds now.
    pub fn status(&self) -> Status {
        Status::of(&self.catalog)
    }

    /// Whether a spine tensor is present.
    pub fn has_tensor(&self, name: &str) -> bool {
        self.tensor_entries(name).is_ok_and(|entries| self.catalog.has_all(entries))
    }

    /// Whether an expert is present.
    pub fn has_expert(&self, layer: usize, expert: usize) -> bool {
        self.catalog.geometry.expert(layer, expert).is_ok_and(|entry| self.catalog.index.has(entry))
    }

    /// The most disk space that an expert takes, with all its copies. Budgets count this.
    pub fn expert_disk_bytes(&self, layer: usize, expert: usize) -> Result<u64> {
        let entry = self.catalog.geometry.expert(layer, expert)?;
        Ok(self.catalog.room(entry..entry + 1).iter().sum())
    }

    /// Begins a spine tensor. Its row-int8 form is made on the way.
    pub fn tensor(&self, name: &str) -> Result<TensorWriter<'_>> {
        TensorWriter::new(self, name, Mode::Write)
    }

    /// Writes an expert from its released bytes: those of [`Contents::expert_ranges`], in order.
    ///
    /// The scale byte 255 gives [`Error::BadScale`].
    pub fn write_expert(&self, layer: usize, expert: usize, bytes: &[u8]) -> Result<()> {
        self.put_expert(self.catalog.geometry.expert(layer, expert)?, &[bytes], Mode::Write)
    }

    pub(super) fn put_expert(&self, entry: usize, runs: &[&[u8]], mode: Mode) -> Result<()> {
        let geometry = &self.catalog.geometry;
        let given: usize = runs.iter().map(|run| run.len()).sum();
        if given != geometry.spec.expert_bytes() {
            return Err(self.wrong_length(
                entry,
                given as u64,
                geometry.spec.expert_bytes() as u64,
            ));
        }
        let pooled = self.buffers.lock().pop();
        let mut buffer = pooled.map_or_else(|| self.allocate(geometry.expert_room()), Ok)?;
        let Some(bases) = scale4::encode(&geometry.spec, runs, &mut buffer) else {
            let (layer, expert) = geometry.expert_of(entry);
            return Err(Error::BadScale {
                path: self.catalog.shard_of(layer, expert)?,
                layer,
                expert,
            });
        };
        let len = scale4::stored_len(&geometry.spec, bases);
        let mut sums: Vec<_> = buffer[..len].chunks(geometry.piece_bytes).map(checksum).collect();
        sums.resize(geometry.pieces_per_expert, 0);
        let record = Record { bases, sums };
        if self.catalog.index.get(entry).is_some_and(|known| known != record) {
            return Err(self.differs(entry));
        }
        if mode == Mode::Write {
            self.write_pieces(entry, padded(&mut buffer, len))?;
            self.commit(entry, &record, len as u64)?;
        }
        self.buffers.lock().push(buffer);
        Ok(())
    }

    /// Writes an expert to all its places, neighbouring pieces in one request.
    fn write_pieces(&self, entry: usize, bytes: &[u8]) -> Result<()> {
        let Catalog { geometry, placement, .. } = &self.catalog;
        let mut writes: Vec<(usize, u64, Range<usize>)> = Vec::new();
        let starts = (0..bytes.len()).step_by(geometry.piece_bytes);
        for (piece, start) in geometry.pieces(entry).zip(starts) {
            let end = bytes.len().min(start + geometry.piece_bytes);
            for place in self.writable(placement.of(piece))? {
                let continues = |(drive, offset, range): &&mut (usize, u64, Range<usize>)| {
                    (*drive, *offset + range.len() as u64, range.end)
                        == (place.drive(), place.offset(), start)
                };
                match writes.iter_mut().find(continues) {
                    Some((.., range)) => range.end = end,
                    None => writes.push((place.drive(), place.offset(), start..end)),
                }
            }
        }
        writes
            .into_iter()
            .try_for_each(|(d, at, range)| self.weights[&d].write_at(&bytes[range], at))
    }

    /// Those of `places` whose drives are open, which must be at least one.
    fn writable(&self, places: &[Place]) -> Result<Vec<Place>> {
        let open = places.iter().filter(|place| self.weights.contains_key(&place.drive()));
        Some(open.copied().collect::<Vec<_>>()).filter(|open| !open.is_empty()).ok_or_else(|| {
            let path = self.catalog.drives[&places[0].drive()].weights();
            Error::Unplugged { path, remedy: self.catalog.remedy() }
        })
    }

    /// Fails unless each piece of `entries` has a place that can be written.
    pub(super) fn reachable(&self, entries: Range<usize>) -> Result<()> {
        let mut pieces = entries.flat_map(|entry| self.catalog.geometry.pieces(entry));
        pieces.try_for_each(|piece| self.writable(self.catalog.placement.of(piece)).map(drop))
    }

    /// Writes aligned bytes at `offset` within each of `places`.
    pub(super) fn write_at(&self, places: &[Place], offset: u64, bytes: &[u8]) -> Result<()> {
        let write = |p: &Place| self.weights[&p.drive()].write_at(bytes, p.offset() + offset);
        self.writable(places)?.iter().try_for_each(write)
    }

    /// Copies a piece from whichever of its copies are sound to `targets`.
    pub(super) fn copy(
        &self,
        stored: &Stored,
        targets: &[Place],
        scratch: &mut AlignedBuf,
    ) -> Result<()> {
        let blob = self.catalog.blob(stored);
        each_run(&blob, stored, scratch, |offset, bytes| self.write_at(targets, offset, bytes))
    }

    /// Memory for [`each_run`].
    pub(super) fn scratch(&self) -> Result<AlignedBuf> {
        self.allocate(CHUNK.max(self.catalog.geometry.piece_bytes))
    }

    pub(super) fn allocate(&self, len: usize) -> Result<AlignedBuf> {
        AlignedBuf::new(len).map_err(Error::io("find memory for", &self.catalog.dir))
    }

    /// Declares an entry present, now that its bytes are written.
    pub(super) fn commit(&self, entry: usize, record: &Record, bytes: u64) -> Result<()> {
        // A repaired entry stays durable, so that an interrupted repair cannot get it forgotten.
        if !self.catalog.index.has(entry) {
            self.record(entry, State::Written, Some(record))?;
        }
        let mut unflushed = self.unflushed.lock();
        unflushed.0.push(entry);
        unflushed.1 += bytes;
        if unflushed.1 < FLUSH_EVERY {
            return Ok(());
        }
        unflushed.1 = 0;
        drop(unflushed);
        self.sync()
    }

    fn record(&self, entry: usize, state: State, record: Option<&Record>) -> Result<()> {
        self.record_in(&self.index.lock(), entry, state, record)
    }

    fn record_in(
        &self,
        file: &Writable,
        entry: usize,
        state: State,
        record: Option<&Record>,
    ) -> Result<()> {
        self.catalog.index.set(entry, state, record);
        let (bytes, offset) = self.catalog.index.record_bytes(entry);
        file.write_at(&bytes, offset)
    }

    pub(super) fn sync(&self) -> Result<()> {
        let entries = mem::take(&mut self.unflushed.lock().0);
        self.weights.values().try_for_each(Writable::sync)?;
        let file = self.index.lock();
        for entry in entries {
            if let Some(record) = self.catalog.index.get(entry) {
                self.record_in(&file, entry, State::Durable, Some(&record))?;
            }
        }
        file.sync()
    }

    /// Makes everything so far safe from a power cut, and backs up the index. Dropping the writer
    /// does so too, but cannot report a failure.
    pub fn flush(&self) -> Result<()> {
        self.sync()?;
        let _unchanging = self.index.lock();
        let index = self.catalog.index.to_bytes();
        let backups = self.catalog.folders().into_iter().skip(1);
        backups.into_iter().try_for_each(|folder| disk::replace(&folder.join(index::FILE), &index))
    }

    /// Passes a tensor's released bytes to `visit`, in order, a few megabytes at a time.
    pub fn read_tensor(&self, name: &str, mut visit: impl FnMut(&[u8])) -> Result<()> {
        self.catalog.spine_blob(self.tensor_entries(name)?.start)?.stream(1, |bytes| {
            visit(bytes);
            Ok(())
        })
    }

    /// An expert's released bytes.
    pub fn read_expert(&self, layer: usize, expert: usize) -> Result<Vec<u8>> {
        let catalog = &self.catalog;
        let (spec, entry) = (&catalog.geometry.spec, catalog.geometry.expert(layer, expert)?);
        let record = catalog.index.get(entry).ok_or_else(|| catalog.absent(entry))?;
        let bases = record.bases;
        let mut slot = self.allocate(catalog.geometry.expert_room())?;
        let rooms = slot.chunks_mut(catalog.geometry.piece_bytes);
        for (stored, room) in catalog.stored(entry, record).iter().zip(rooms) {
            catalog.blob(stored).read_blocks(&mut room[..stored.len as usize], 0)?;
        }
        scale4::expand(spec, bases, &mut slot);
        Ok(scale4::parts(spec).into_iter().map(|part| &slot[part]).collect::<Vec<_>>().concat())
    }

    /// Makes spine tensors and experts absent again, and frees their space.
    pub fn forget<'a>(
        &self,
        tensors: impl IntoIterator<Item = &'a str>,
        experts: impl IntoIterator<Item = (usize, usize)>,
    ) -> Result<()> {
        let mut entries = Vec::new();
        for name in tensors {
            entries.extend(self.tensor_entries(name)?);
        }
        for (layer, expert) in experts {
            entries.push(self.catalog.geometry.expert(layer, expert)?);
        }
        self.forget_entries(&entries)
    }

    pub(super) fn forget_entries(&self, entries: &[usize]) -> Result<()> {
        let Catalog { geometry, placement, .. } = &self.catalog;
        entries.iter().try_for_each(|&entry| self.record(entry, State::Absent, None))?;
        self.index.lock().sync()?;
        for piece in entries.iter().flat_map(|&entry| geometry.pieces(entry)) {
            placement.of(piece).iter().try_for_each(|&place| self.release(piece, place))?;
        }
        Ok(())
    }

    /// Frees the space of a copy that is no longer listed.
    pub(super) fn release(&self, piece: usize, place: Place) -> Result<()> {
        let range = place.offset()..place.offset() + self.catalog.geometry.room(piece);
        self.weights.get(&place.drive()).map_or(Ok(()), |file| file.punch(range))
    }

    /// Declares the store complete. Everything must be present.
    pub fn finish(self) -> Result<()> {
        let entries = self.catalog.geometry.entries();
        self.close(entries, Stage::Complete)
    }

    /// Declares the store ready to run, and to fetch experts as they are needed. The spine must be
    /// present. A store that is complete stays so.
    pub fn finish_sparse(self) -> Result<()> {
        let complete = self.catalog.manifest.stage == Stage::Complete;
        let entries = self.catalog.geometry.spine_entries();
        self.close(entries, if complete { Stage::Complete } else { Stage::Sparse })
    }

    fn close(mut self, mut required: Range<usize>, stage: Stage) -> Result<()> {
        if let Some(entry) = required.find(|&entry| !self.catalog.index.has(entry)) {
            let what = self.catalog.geometry.describe(entry);
            return Err(Error::Invalid(format!("the store cannot be finished without {what}")));
        }
        self.flush()?;
        let manifest = &mut self.catalog.shelf.manifest;
        manifest.stage = stage;
        manifest.budget = manifest.budget.filter(|_| stage == Stage::Sparse);
        self.catalog.save()
    }

    pub(super) fn tensor_entries(&self, name: &str) -> Result<Range<usize>> {
        Some(self.catalog.geometry.tensor(name))
            .filter(|entries| !entries.is_empty())
            .ok_or_else(|| Error::Invalid(format!("the model has no spine tensor {name}")))
    }

    pub(super) fn differs(&self, entry: usize) -> Error {
        Error::Differs {
            path: self.catalog.dir.clone(),
            what: self.catalog.geometry.describe(entry),
        }
    }

    pub(super) fn wrong_length(&self, entry: usize, given: u64, len: u64) -> Error {
        let what = self.catalog.geometry.describe(entry);
        Error::Invalid(format!("{what} has {len} bytes, not {given}"))
    }

    /// The store's folder.
    pub fn dir(&self) -> &Path {
        &self.catalog.dir
    }
}

impl Drop for StoreWriter {
    fn drop(&mut self) {
        // Whatever stays unflushed is checked by the next writer.
        let _ = self.flush();
    }
}

impl fmt::Debug for StoreWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StoreWriter").field(&self.catalog.dir).finish()
    }
}

/// The first `len` bytes of `buffer`, with zeros up to a length that can be written uncached.
pub(super) fn padded(buffer: &mut [u8], len: usize) -> &[u8] {
    let padded = &mut buffer[..len.next_multiple_of(ALIGN)];
    padded[len..].fill(0);
    padded
}

/// Reads a piece, checked, and passes each padded run of it to `visit` with its offset.
pub(super) fn each_run(
    blob: &Blob,
    stored: &Stored,
    scratch: &mut [u8],
    mut visit: impl FnMut(u64, &[u8]) -> Result<()>,
) -> Result<()> {
    let step = (CHUNK / stored.block).max(1) * stored.block;
    (0..stored.len).step_by(step).try_for_each(|offset| {
        let len = step.min((stored.len - offset) as usize);
        blob.read_blocks(&mut scratch[..len], offset)?;
        visit(offset, padded(scratch, len))
    })
}
