//! Filling a store, an entry at a time.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::path::Path;

use deltafin_io::{AlignedBuf, Finished, Outcome, Slot, checksum};
use parking_lot::Mutex;

use super::tensor_writer::TensorWriter;
use crate::fingerprint::DOWNLOAD_LOG;
use crate::store::format::catalog::{Catalog, padded};
use crate::store::format::disk::{self, Writable};
use crate::store::format::drive::Drive;
use crate::store::format::index::{self, Record};
use crate::store::format::lock::Lock;
use crate::store::format::manifest::Stage;
use crate::store::format::status::Status;
use crate::store::format::{BACKUP_FOLDER, recency};
use crate::{Contents, Error, Result, scale4};

/// Which drives a writer cannot do without.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    All,
    /// Those that are not being removed.
    Staying,
    /// It works with those that it can write.
    None,
    /// The same for a repair, which also makes a lost file anew and puts back an edited one.
    Repair,
}

/// What becomes of the bytes that are given for an entry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Write,
    /// They are only compared with the entry's checksums.
    Compare,
}

/// The one writer of a store. Any number of threads may use it at once, in any order.
///
/// An entry that is present may be written again only with the same bytes.
pub struct StoreWriter {
    pub(crate) catalog: Catalog,
    /// By drive. One that is not [needed](Need) may be missing.
    pub(crate) weights: BTreeMap<usize, Writable>,
    /// Locked while a record changes, so that file and memory agree. `None` if the store's own
    /// folder cannot be written.
    pub(crate) index: Mutex<Option<Writable>>,
    /// The entries and bytes that were written since the last flush.
    pub(crate) unflushed: Mutex<(Vec<usize>, u64)>,
    buffers: Mutex<Vec<AlignedBuf>>,
    _locks: Vec<Lock>,
}

impl StoreWriter {
    /// Opens the store in `dir`. [`StorePlan`](super::plan::StorePlan) does so after checking for space.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self> {
        let (catalog, lock) = Self::lock(dir.as_ref())?;
        Self::attach(catalog, lock, Need::All)
    }

    /// Takes the right to write, and then reads the catalog, which nobody else can now change.
    pub(crate) fn lock(dir: &Path) -> Result<(Catalog, Lock)> {
        // No lock file is left in a folder that is not a store.
        if !crate::store::format::is_store(dir) {
            return Err(Error::NotAStore { path: dir.to_owned() });
        }
        let lock = Lock::write(dir)?;
        let catalog = Catalog::load(dir)?;
        catalog.check_owner()?;
        Ok((catalog, lock))
    }

    /// Opens the drives, saves the manifest, and makes every copy of the small files sound.
    pub(crate) fn attach(mut catalog: Catalog, lock: Lock, need: Need) -> Result<Self> {
        catalog.check_owner()?;
        // An entry without a record can be filled with any bytes.
        let is_whole = catalog.has_all(catalog.geometry.entries());
        catalog.home.manifest.checked &= is_whole;
        let mut locks = vec![lock];
        let mut weights = BTreeMap::new();
        let held = catalog.room(catalog.present(catalog.geometry.entries()));
        let lens = catalog.placement.file_lens(&catalog.geometry);
        let unusable = catalog.find_unusable();
        let is_needed =
            |drive: &Drive| need == Need::All || need == Need::Staying && !drive.leaving;
        if catalog.manifest.drives.iter().any(|d| is_needed(d) && unusable.contains_key(&d.id)) {
            return Err(catalog.unusable_error(&unusable));
        }
        catalog.home.unusable = unusable;
        let mut failed = Vec::new();
        for drive in &catalog.manifest.drives {
            let (id, found) = (drive.id, &catalog.drives[&drive.id]);
            let lost = held[id] > 0 && !found.weights().exists();
            if is_needed(drive) && lost {
                return Err(catalog.lost_file(id));
            }
            let is_emptied = drive.leaving && need != Need::All && need != Need::Repair;
            if is_emptied || catalog.unusable.contains_key(&id) {
                continue;
            }
            let mut open = || {
                if id != 0 {
                    disk::make_folder(&found.folder)?;
                    locks.push(Lock::write(&found.folder)?);
                    catalog.claim_unless_in_doubt(&found.folder)?;
                }

                let backups = found.folder.join(BACKUP_FOLDER);
                disk::make_folder(&backups)?;
                disk::try_writing(&backups)?;
                if !lost || need == Need::Repair {
                    let file = Writable::open(found.weights())?.uncached();
                    file.grow(lens[id], !catalog.manifest.is_partial())?;
                    weights.insert(id, file);
                }
                Ok(())
            };
            match open() {
                Err(Error::Io { cause, .. }) if !is_needed(drive) => {
                    failed
                        .push((id, format!("{} cannot be written ({cause})", found.dir.display())));
                }
                opened => opened?,
            }
        }
        catalog.home.unusable.extend(failed);
        catalog.restore_small_files(need == Need::Repair)?;
        let index = match catalog.unusable.contains_key(&0) {
            true => Mutex::new(None),
            false => Mutex::new(Some(Writable::open(catalog.dir.join(index::FILE))?)),
        };
        let (unflushed, buffers) = Default::default();
        let writer = Self { catalog, weights, index, unflushed, buffers, _locks: locks };
        writer.check_unflushed()?;
        Ok(writer)
    }

    /// What the store is to hold, and where each part lies in the released checkpoint.
    pub fn contents(&self) -> &Contents {
        &self.catalog.contents
    }

    /// What the store holds now.
    pub fn status(&self) -> Status {
        Status::of(&self.catalog)
    }

    /// The bytes that the file system of the store's own folder has set aside for weights to come.
    pub fn preallocated_bytes(&self) -> u64 {
        let held = self.catalog.room(self.catalog.present(self.catalog.geometry.entries()));
        disk::allocated(&self.catalog.drives[&0].weights()).saturating_sub(held[0])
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

    pub(crate) fn put_expert(&self, entry: usize, runs: &[&[u8]], mode: Mode) -> Result<()> {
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

    pub(crate) fn allocate(&self, len: usize) -> Result<AlignedBuf> {
        AlignedBuf::new(len).map_err(Error::io("find memory for", &self.catalog.dir))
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
        let slot = Slot::new(catalog.geometry.expert_room());
        let slot = slot.map_err(Error::io("find memory for", &catalog.dir))?;
        let Finished { mut slot, outcome, bypassed, .. } =
            catalog.readers.read(catalog.expert_plan(entry, record), slot);
        if let Outcome::Failed(error) = outcome {
            let what = catalog.geometry.describe(entry);
            return Err(Error::Damaged {
                what,
                causes: error.to_string(),
                repair: catalog.remedy(),
            });
        }
        catalog.warned.of_copies(&bypassed, &catalog.remedy());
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

    /// Declares the store complete. Everything must be present.
    pub fn finish(self) -> Result<()> {
        let entries = self.catalog.geometry.entries();
        self.close(entries, Stage::Complete)
    }

    /// The same, once every shard has matched the origin's hash.
    pub fn finish_checked(mut self) -> Result<()> {
        self.catalog.home.manifest.checked = true;
        self.finish()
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
        let manifest = &mut self.catalog.home.manifest;
        (manifest.stage, manifest.streamed) = (stage, false);
        manifest.budget = manifest.budget.filter(|_| stage == Stage::Sparse);
        self.catalog.save()?;
        if stage == Stage::Complete {
            disk::remove(&self.catalog.dir.join(recency::FILE))?;
            disk::remove(&self.catalog.dir.join(DOWNLOAD_LOG))?;
        }
        Ok(())
    }

    pub(crate) fn tensor_entries(&self, name: &str) -> Result<Range<usize>> {
        Some(self.catalog.geometry.tensor(name))
            .filter(|entries| !entries.is_empty())
            .ok_or_else(|| Error::Invalid(format!("the model has no spine tensor {name}")))
    }

    pub(crate) fn differs(&self, entry: usize) -> Error {
        Error::Differs {
            path: self.catalog.dir.clone(),
            what: self.catalog.geometry.describe(entry),
        }
    }

    pub(crate) fn wrong_length(&self, entry: usize, given: u64, len: u64) -> Error {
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
