//! Everything about a store but its weights, in memory.
//!
//! The small files lie in the store's folder, and again in a backup folder on every drive. Each is
//! taken from the first place where it is sound.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use deltafin_io::AlignedBuf;

use super::drive::{Found, resolve};
use super::geometry::Geometry;
use super::index::{self, Index, Record};
use super::manifest::{self, Manifest, Seal, placement_file};
use super::pieces::each_run;
use super::placement::{MAX_DRIVES, Place, Placement};
use super::unusable::Unusable;
use super::{BACKUP_FOLDER, DRAFT_FILE, Fetch, command, disk, has_manifest, scale4};
use crate::blob::{Blob, CHECKED_BLOCK, CHUNK, Checks, Warned};
use crate::{Contents, Error, Result, ShardRange};

/// A store's manifest, and the means of finding its other small files.
#[derive(Clone)]
pub(super) struct Shelf {
    pub(super) dir: PathBuf,
    pub(super) manifest: Manifest,
    pub(super) drives: BTreeMap<usize, Found>,
    /// The drives that a writer leaves alone.
    pub(super) unusable: Unusable,
    pub(super) warned: Arc<Warned>,
}

impl Shelf {
    pub(super) fn new(dir: PathBuf, manifest: Manifest) -> Self {
        let drives = manifest.drives.iter().map(|drive| (drive.id, drive.find(&dir))).collect();
        Self { dir, manifest, drives, unusable: Unusable::new(), warned: Arc::default() }
    }

    pub(super) fn load(dir: &Path) -> Result<Self> {
        if !has_manifest(dir) {
            let path = dir.to_owned();
            return Err(if super::is_store(dir) {
                Error::Unfinished { path, command: "`deltafin pack` or `deltafin setup`" }
            } else {
                Error::NotAStore { path }
            });
        }
        let dir = resolve(dir)?;
        let path = dir.join(manifest::FILE);
        let (manifest, is_backup) = match Manifest::read(&path) {
            Ok(manifest) => (manifest, false),
            Err(error) => match Manifest::read(&dir.join(BACKUP_FOLDER).join(manifest::FILE)) {
                Ok(manifest) if !matches!(error, Error::Version { .. }) => (manifest, true),
                _ => return Err(error),
            },
        };
        let shelf = Self::new(dir, manifest);
        shelf.check_is_home()?;
        if is_backup {
            shelf.warn(&path);
        }
        Ok(shelf)
    }

    /// What the user can do about damage.
    pub(super) fn remedy(&self) -> String {
        let repair = format!("run {}", command("verify --repair", &self.dir));
        if self.drives.len() == 1 {
            return repair;
        }
        format!("{repair}, or {} if a drive was unplugged or moved", command("drives", &self.dir))
    }

    pub(super) fn warn(&self, path: &Path) {
        self.warned.once(path, "is missing, damaged or edited", &self.remedy());
    }

    /// The backup folder of each drive that stays and is connected.
    pub(super) fn backups(&self) -> Vec<(usize, PathBuf)> {
        let mut backups = Vec::new();
        for drive in self.manifest.drives.iter().filter(|drive| !drive.leaving) {
            let found = &self.drives[&drive.id];
            if found.connected {
                backups.push((drive.id, found.folder.join(BACKUP_FOLDER)));
            }
        }
        backups
    }

    /// The folders from which a small file can be read, the store's own first. A drive that is
    /// being removed comes last, and may have the only sound copy.
    pub(super) fn folders(&self) -> Vec<PathBuf> {
        let mut folders = vec![self.dir.clone()];
        folders.extend(self.backups().into_iter().map(|(_, backup)| backup));
        for drive in self.manifest.drives.iter().filter(|drive| drive.leaving) {
            folders.push(self.drives[&drive.id].folder.join(BACKUP_FOLDER));
        }
        folders
    }

    /// The folders to which the small files are written, the store's own first.
    pub(super) fn writable_folders(&self) -> Vec<PathBuf> {
        let all = [(0, self.dir.clone())].into_iter().chain(self.backups());
        all.filter(|(id, _)| !self.unusable.contains_key(id)).map(|(_, folder)| folder).collect()
    }

    /// A listed file's bytes, if it is sound in `folder`.
    pub(super) fn read_in(&self, folder: &Path, name: &str) -> Option<Vec<u8>> {
        let seal = self.manifest.files.get(name)?;
        disk::read(&folder.join(name), seal.bytes).ok().filter(|bytes| Seal::of(bytes) == *seal)
    }

    pub(super) fn read(&self, name: &str) -> Result<Vec<u8>> {
        for (tried, folder) in self.folders().iter().enumerate() {
            if let Some(bytes) = self.read_in(folder, name) {
                if tried > 0 {
                    self.warn(&self.dir.join(name));
                }
                return Ok(bytes);
            }
        }
        Err(self.bad(name, "it fails its checksum, and so do its backups"))
    }

    pub(super) fn bad(&self, name: &str, problem: &str) -> Error {
        Error::BadStore { path: self.dir.join(name), problem: problem.into() }
    }

    pub(super) fn write(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.writable_folders()
            .iter()
            .try_for_each(|folder| disk::replace(&folder.join(name), bytes))
    }

    /// Writes the manifest, which is the moment at which a change takes effect, and then deletes
    /// what it no longer lists.
    pub(super) fn save(&self) -> Result<()> {
        self.write(manifest::FILE, &self.manifest.to_bytes()?)?;
        for folder in self.writable_folders() {
            for entry in folder.read_dir().map_err(Error::io("list", &folder))?.flatten() {
                let name = entry.file_name().to_string_lossy().into_owned();
                let number = name.strip_prefix("placement-").and_then(|n| n.strip_suffix(".bin"));
                let ours = name == DRAFT_FILE || number.is_some_and(|n| n.parse::<u32>().is_ok());
                if ours && !self.manifest.files.contains_key(&name) {
                    disk::remove(&entry.path())?;
                }
            }
        }
        Ok(())
    }
}

/// One piece of an entry that is present.
pub(super) struct Stored {
    pub(super) entry: usize,
    pub(super) piece: usize,
    pub(super) len: u64,
    /// The bytes that each of `sums` covers.
    pub(super) block: usize,
    pub(super) sums: Vec<u32>,
}

#[derive(Clone)]
pub(super) struct Catalog {
    pub(super) shelf: Shelf,
    pub(super) contents: Arc<Contents>,
    pub(super) geometry: Arc<Geometry>,
    /// Where the pieces lie now, even in the middle of a move.
    pub(super) placement: Arc<Placement>,
    pub(super) index: Arc<Index>,
}

impl std::ops::Deref for Catalog {
    type Target = Shelf;

    fn deref(&self) -> &Shelf {
        &self.shelf
    }
}

impl Catalog {
    pub(super) fn load(dir: &Path) -> Result<Self> {
        let shelf = Shelf::load(dir)?;
        let contents = shelf.manifest.contents(&shelf.read(manifest::ORIGIN_FILE)?);
        let contents =
            contents.ok_or_else(|| shelf.bad(manifest::ORIGIN_FILE, "it is malformed"))?;
        let geometry = Geometry::new(&contents, shelf.manifest.piece_bytes)?;
        let mut catalog = Self::new(shelf, contents, geometry, Placement::default());
        let mut placement = catalog.read_placement(catalog.manifest.placement)?;
        if let Some(moving) = catalog.manifest.moving {
            placement = placement.part_way(&catalog.read_placement(moving.to)?, moving.done);
        }
        catalog.placement = Arc::new(placement);
        if !catalog.index.load(&catalog.folders()) {
            catalog.warn(&catalog.dir.join(index::FILE));
        }
        Ok(catalog)
    }

    /// A catalog in which nothing is present.
    pub(super) fn new(
        shelf: Shelf,
        contents: Contents,
        geometry: Geometry,
        placement: Placement,
    ) -> Self {
        let geometry = Arc::new(geometry);
        let index = Arc::new(Index::empty(geometry.clone()));
        Self { shelf, contents: contents.into(), geometry, placement: placement.into(), index }
    }

    pub(super) fn read_placement(&self, number: u32) -> Result<Placement> {
        let name = placement_file(number);
        Placement::parse(&self.read(&name)?, self.geometry.piece_count(), self.manifest.drive_set())
            .ok_or_else(|| self.bad(&name, "it is malformed"))
    }

    pub(super) fn has_all(&self, mut entries: Range<usize>) -> bool {
        entries.all(|entry| self.index.has(entry))
    }

    /// The bytes that each drive sets aside for `entries`.
    pub(super) fn room(&self, entries: impl Iterator<Item = usize>) -> [u64; MAX_DRIVES] {
        let mut bytes = [0; MAX_DRIVES];
        for piece in entries.flat_map(|entry| self.geometry.pieces(entry)) {
            let room = self.geometry.room(piece);
            self.placement.of(piece).iter().for_each(|place| bytes[place.drive()] += room);
        }
        bytes
    }

    /// Those of `entries` that are present.
    pub(super) fn present(&self, entries: Range<usize>) -> impl Iterator<Item = usize> {
        entries.filter(|&entry| self.index.has(entry))
    }

    /// The pieces of an entry that hold any of its bytes.
    pub(super) fn stored(&self, entry: usize, record: Record) -> Vec<Stored> {
        if let Some(len) = self.geometry.spine_len(entry) {
            return vec![Stored {
                entry,
                piece: entry,
                len,
                block: CHECKED_BLOCK,
                sums: record.sums,
            }];
        }
        let block = self.geometry.piece_bytes;
        let total = scale4::stored_len(&self.geometry.spec, record.bases);
        let starts = (0..total).step_by(block).zip(self.geometry.pieces(entry));
        let stored = |((start, piece), sum): ((usize, usize), u32)| Stored {
            entry,
            piece,
            len: block.min(total - start) as u64,
            block,
            sums: vec![sum],
        };
        starts.zip(record.sums).map(stored).collect()
    }

    /// The same for an entry that may be absent, and then has none.
    pub(super) fn pieces(&self, entry: usize) -> Vec<Stored> {
        self.index.get(entry).map_or_else(Vec::new, |record| self.stored(entry, record))
    }

    /// A piece as read from any of its copies, those on faster drives first.
    pub(super) fn blob(&self, stored: &Stored) -> Blob {
        let speed = |place: &Place| {
            self.manifest.drives.iter().find(|d| d.id == place.drive()).and_then(|d| d.speed)
        };
        let mut places = self.placement.of(stored.piece).to_vec();
        places.sort_by_key(|place| std::cmp::Reverse(speed(place)));
        self.blob_at(stored, &places)
    }

    pub(super) fn blob_at(&self, stored: &Stored, places: &[Place]) -> Blob {
        let checks = Checks {
            block: stored.block,
            sums: stored.sums.clone(),
            what: self.geometry.describe(stored.entry),
            repair: self.remedy(),
            warned: self.warned.clone(),
        };
        let copies = places.iter().map(|p| (self.drives[&p.drive()].weights(), p.offset()));
        Blob::checked(copies, stored.len, checks)
    }

    /// Whether the copies at `places`, taken together, have every block of a piece.
    pub(super) fn is_sound(&self, stored: &Stored, places: &[Place], scratch: &mut [u8]) -> bool {
        each_run(&self.blob_at(stored, places), stored, scratch, |_, _| Ok(())).is_ok()
    }

    /// Memory for reading pieces.
    pub(super) fn scratch(&self) -> Result<AlignedBuf> {
        AlignedBuf::new(CHUNK.max(self.geometry.piece_bytes))
            .map_err(Error::io("find memory for", &self.dir))
    }

    /// A spine entry as read from any of its copies.
    pub(super) fn spine_blob(&self, entry: usize) -> Result<Blob> {
        self.pieces(entry).first().map(|stored| self.blob(stored)).ok_or_else(|| self.absent(entry))
    }

    pub(super) fn absent(&self, entry: usize) -> Error {
        Error::Damaged {
            what: self.geometry.describe(entry),
            causes: format!("{} does not list it", self.dir.join(index::FILE).display()),
            repair: self.remedy(),
        }
    }

    /// Downloads `ranges` of the checkpoint, back to back.
    pub(super) fn download(&self, fetch: &dyn Fetch, ranges: &[ShardRange]) -> Result<Vec<u8>> {
        let origin = self.manifest.origin.as_ref().ok_or_else(|| self.no_origin())?;
        let mut bytes = Vec::new();
        for range in ranges {
            let start = bytes.len();
            bytes.resize(start + range.len as usize, 0);
            let shard = &self.contents.shards[range.shard];
            fetch.fetch(origin, shard, range.offset, &mut bytes[start..]).map_err(Error::Fetch)?;
        }
        Ok(bytes)
    }

    pub(super) fn no_origin(&self) -> Error {
        Error::Invalid(format!(
            "what {} has lost cannot be downloaded; run {} with a checkpoint of the same model",
            self.dir.display(),
            command("verify --repair --from FOLDER", &self.dir)
        ))
    }

    /// The released file that an expert comes from, for messages.
    pub(super) fn shard_of(&self, layer: usize, expert: usize) -> Result<PathBuf> {
        let ranges = self.contents.expert_ranges(layer, expert)?;
        Ok(PathBuf::from(&self.contents.shards[ranges[0].shard].name))
    }
}
