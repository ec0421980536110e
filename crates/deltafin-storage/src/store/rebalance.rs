//! Changing a store's drives.
//!
//! The new placement is saved before anything moves, and the copies that it makes needless are
//! freed. Pieces are then copied in batches, and after each batch the manifest records how far the
//! move has come. Only then are the old places freed, so at every moment the store opens and has
//! all its bytes.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use deltafin_io::AlignedBuf;

use super::catalog::{Catalog, Shelf};
use super::drive::{self, resolve};
use super::lock::{self, Lock};
use super::manifest::{Manifest, Move, Seal, Stage, placement_file};
use super::parallel::{self, Meter, Progress};
use super::pieces::each_run;
use super::placement::{Place, Placement};
use super::plan::{Space, arrange};
use super::writer::Need;
use super::{
    BACKUP_FOLDER, DRAFT_FILE, DriveOptions, StoreWriter, WEIGHTS_FILE, command, disk, owner,
};
use crate::blob::CHUNK;
use crate::cache::Usage;
use crate::{Error, Result};

/// The most that an interruption makes us copy again, and that a drive holds twice.
const BATCH_BYTES: u64 = 4 << 30;
/// A small store moves in about this many batches, since its drives may be as tight.
const LEAST_BATCHES: u64 = 8;

/// What [`rebalance`] is to change. With nothing, it finishes an interrupted change, or else
/// shares the store out anew by the drives' speeds and present room.
#[derive(Clone, Debug, Default)]
pub struct Changes {
    add: Vec<DriveOptions>,
    remove: Vec<PathBuf>,
    copies: Option<usize>,
    spare: Option<u64>,
    usage: Option<Usage>,
    measure: bool,
    force: bool,
}

impl Changes {
    /// Adds a drive, or sets the limit or speed of one that the store has.
    pub fn add_drive(mut self, drive: DriveOptions) -> Self {
        self.add.push(drive);
        self
    }

    /// Empties a drive and drops it. The store's own folder is emptied of weights, and stays.
    pub fn remove_drive(mut self, dir: impl Into<PathBuf>) -> Self {
        self.remove.push(dir.into());
        self
    }

    /// Keeps everything on this many different drives.
    pub fn copies(mut self, copies: usize) -> Self {
        self.copies = Some(copies);
        self
    }

    /// Grants this many bytes, over all drives, to further copies of experts.
    pub fn spare(mut self, bytes: u64) -> Self {
        self.spare = Some(bytes);
        self
    }

    /// Gives further copies to the most used experts first.
    pub fn usage(mut self, usage: Usage) -> Self {
        self.usage = Some(usage);
        self
    }

    /// Measures all drives again.
    pub fn measure(mut self, measure: bool) -> Self {
        self.measure = measure;
        self
    }

    /// Goes on even where no sound copy can be read. A repair must then bring those bytes back.
    pub fn force(mut self, force: bool) -> Self {
        self.force = force;
        self
    }

    fn apply(&self, manifest: &mut Manifest, dir: &Path) -> Result<()> {
        if self.measure {
            manifest.drives.iter_mut().for_each(|drive| drive.speed = None);
        }
        self.add.iter().try_for_each(|drive| drive::enlist(&mut manifest.drives, dir, drive))?;
        for path in &self.remove {
            let path = resolve(path)?;
            let named: Vec<_> =
                manifest.drives.iter_mut().filter(|drive| drive.find(dir).dir == path).collect();
            if named.is_empty() {
                return Err(Error::Invalid(format!(
                    "{} is not a drive of this store; {} lists them",
                    path.display(),
                    command("drives", dir)
                )));
            }
            for drive in named {
                match drive.id {
                    0 => drive.limit = Some(0),
                    _ => drive.leaving = true,
                }
            }
        }
        manifest.copies = self.copies.unwrap_or(manifest.copies);
        manifest.spare = self.spare.unwrap_or(manifest.spare);
        Ok(())
    }
}

/// Changes the drives of the store in `dir`, moving only what must move. Returns the bytes written.
///
/// Nothing changes if the result would not fit. No model may have the store open.
pub fn rebalance(dir: impl AsRef<Path>, changes: &Changes, progress: Progress) -> Result<u64> {
    let dir = dir.as_ref();
    let (catalog, lock) = StoreWriter::lock(dir)?;
    Lock::read(dir)?.alone(dir, || {
        let (mut writer, target) = prepare(catalog, lock, changes)?;
        let written = carry_out(&mut writer, &target, changes.force, progress)?;
        clean_up(&mut writer)?;
        Ok(written)
    })
}

/// Decides on the new placement and records it, unless it is the one that was interrupted.
fn prepare(
    mut catalog: Catalog,
    lock: Lock,
    changes: &Changes,
) -> Result<(StoreWriter, Placement)> {
    let (dir, before) = (catalog.dir.clone(), catalog.manifest.clone());
    let mut manifest = before.clone();
    changes.apply(&mut manifest, &dir)?;
    let interrupted = before.moving.filter(|_| manifest == before);
    let target = match interrupted {
        Some(moving) => catalog.read_placement(moving.to)?,
        None => plan(&catalog, &mut manifest, changes)?,
    };
    if !changes.force {
        check_sources(&catalog, &target)?;
    }
    for added in &changes.add {
        fs::create_dir_all(&added.dir).map_err(Error::io("create", &added.dir))?;
    }
    if interrupted.is_none() {
        let last = before.moving.map_or(before.placement, |moving| moving.to);
        let start = without_surplus(&catalog, &manifest, &target)?;
        // An abandoned move leaves the pieces where neither of its placements says.
        let is_saved = before.moving.is_none() && start == *catalog.placement;
        let from = if is_saved { last } else { last.wrapping_add(1) };
        catalog.placement = Arc::new(start);
        let to = from.wrapping_add(1);
        manifest.files.retain(|name, _| !name.starts_with("placement-"));
        for (number, placement) in [(from, &*catalog.placement), (to, &target)] {
            let bytes = placement.to_bytes();
            disk::replace(&dir.join(placement_file(number)), &bytes)?;
            manifest.files.insert(placement_file(number), Seal::of(&bytes));
        }
        (manifest.placement, manifest.moving) = (from, Some(Move { to, done: 0 }));
        // The drives and the move that suits them are recorded in one step, and before a new
        // drive's folder is made, so that no folder is ever left without an owner.
        disk::replace(&dir.join(super::manifest::FILE), &manifest.to_bytes()?)?;
    }
    catalog.shelf = Shelf { warned: catalog.warned.clone(), ..Shelf::new(dir, manifest) };
    Ok((StoreWriter::attach(catalog, lock, Need::Staying)?, target))
}

fn plan(catalog: &Catalog, manifest: &mut Manifest, changes: &Changes) -> Result<Placement> {
    let Catalog { geometry, placement, shelf, .. } = catalog;
    let mut held = catalog.room(catalog.present(geometry.entries()));
    for drive in manifest.drives.iter().filter(|drive| !drive.leaving) {
        let Some(found) = shelf.drives.get(&drive.id) else { continue };
        if !found.connected || held[drive.id] > 0 && !found.weights().exists() {
            return Err(Error::Unplugged { path: found.weights(), remedy: shelf.remedy() });
        }
        held[drive.id] = held[drive.id].max(disk::allocated(&found.weights()));
    }
    let sparse = manifest.stage == Stage::Sparse || manifest.streamed;
    arrange(
        manifest,
        &shelf.dir,
        geometry,
        placement,
        &Space { held, reserve: 0 },
        changes.usage.as_ref(),
        sparse,
    )
}

/// The present placement, less the copies that `target` drops and the move can do without. The
/// plan counts on their space, which may be needed long before their own batch comes.
fn without_surplus(
    catalog: &Catalog,
    manifest: &Manifest,
    target: &Placement,
) -> Result<Placement> {
    let geometry = &catalog.geometry;
    let leaves = |place: &Place| manifest.drives.iter().any(|d| d.id == place.drive() && d.leaving);
    let mut scratch = AlignedBuf::new(CHUNK.max(geometry.piece_bytes))
        .map_err(Error::io("find memory for", &catalog.dir))?;
    let mut start = Placement::default();
    for entry in geometry.entries() {
        for piece in geometry.pieces(entry) {
            let places = catalog.placement.of(piece);
            let stays = |place: &Place| target.of(piece).contains(place);
            let staying = places.iter().filter(|&place| stays(place)).count();
            let mut lacking = 0..manifest.copies.saturating_sub(staying);
            let mut kept = places.to_vec();
            kept.retain(|place| stays(place) || leaves(place) || lacking.next().is_some());
            // A dropped copy may be the only sound source of the new ones.
            let is_needed = kept.len() < places.len()
                && staying < target.of(piece).len()
                && catalog.pieces(entry).iter().filter(|s| s.piece == piece).any(|stored| {
                    let blob = catalog.blob_at(stored, &kept);
                    each_run(&blob, stored, &mut scratch, |_, _| Ok(())).is_err()
                });
            start.push(if is_needed { places } else { &kept });
        }
    }
    Ok(start)
}

/// Refuses to give up a missing drive that holds the only copy of something.
fn check_sources(catalog: &Catalog, target: &Placement) -> Result<()> {
    let missing: Vec<_> = catalog.drives.iter().filter(|d| !d.1.weights().is_file()).collect();
    let is_missing = |place: &Place| missing.iter().any(|(id, _)| **id == place.drive());
    for entry in catalog.present(catalog.geometry.entries()).filter(|_| !missing.is_empty()) {
        for stored in catalog.pieces(entry) {
            let places = catalog.placement.of(stored.piece);
            if places.iter().all(is_missing) && places != target.of(stored.piece) {
                return Err(Error::Invalid(format!(
                    "{} is missing, and holds the only copy of {}; reconnect it, or add --force \
                     and then run {}",
                    catalog.drives[&places[0].drive()].dir.display(),
                    catalog.geometry.describe(entry),
                    command("verify --repair", &catalog.dir)
                )));
            }
        }
    }
    Ok(())
}

/// The places that a piece has in `to` and not in `from`.
fn gained(from: &Placement, to: &Placement, piece: usize) -> Vec<Place> {
    to.of(piece).iter().copied().filter(|place| !from.of(piece).contains(place)).collect()
}

fn carry_out(
    writer: &mut StoreWriter,
    target: &Placement,
    force: bool,
    progress: Progress,
) -> Result<u64> {
    let Catalog { geometry, placement: old, index, .. } = writer.catalog.clone();
    free_gaps(writer)?;
    let lens = target.file_lens(&geometry);
    for (&drive, file) in &writer.weights {
        file.set_len(file.len()?.max(lens[drive]))?;
    }
    let bytes = |entry: usize| -> u64 {
        let pieces = geometry.pieces(entry).filter(|_| index.has(entry));
        pieces.map(|piece| gained(&old, target, piece).len() as u64 * geometry.room(piece)).sum()
    };
    let total = geometry.entries().map(bytes).sum();
    let meter = Meter::new(total, progress);
    let mut entries = geometry.entries();
    while !entries.is_empty() {
        let (start, mut size) = (entries.start, 0);
        while size <= BATCH_BYTES.min(total / LEAST_BATCHES)
            && let Some(entry) = entries.next()
        {
            size += bytes(entry);
        }
        let batch = start..entries.start;
        copy(writer, target, batch.clone(), force, |entry| meter.add(bytes(entry)))?;
        writer.sync()?;

        let pieces = geometry.pieces(batch.start).start..geometry.pieces(batch.end - 1).end;
        let shelf = &mut writer.catalog.shelf;
        if let Some(moving) = &mut shelf.manifest.moving {
            moving.done = moving.done.max(pieces.end);
        }
        shelf.save()?;
        for piece in pieces {
            gained(target, &old, piece).into_iter().try_for_each(|p| writer.release(piece, p))?;
        }
    }
    let Catalog { shelf, placement, .. } = &mut writer.catalog;
    *placement = Arc::new(target.clone());
    if let Some(moving) = shelf.manifest.moving.take() {
        shelf.manifest.files.remove(&placement_file(shelf.manifest.placement));
        shelf.manifest.placement = moving.to;
    }
    shelf.save()?;
    Ok(total)
}

fn copy(
    writer: &StoreWriter,
    target: &Placement,
    entries: Range<usize>,
    force: bool,
    done: impl Fn(usize) + Sync,
) -> Result<()> {
    let catalog = &writer.catalog;
    parallel::for_each(
        catalog,
        entries,
        || writer.scratch(),
        |scratch, entry| {
            for stored in catalog.pieces(entry) {
                let places = gained(&catalog.placement, target, stored.piece);
                match places.first().map(|_| writer.copy(&stored, &places, scratch)) {
                    // The checksums stay, so the gap is damage like any other, which a repair fills.
                    Some(Err(Error::Damaged { .. })) if force => {}
                    Some(Err(error)) => return Err(error),
                    _ => {}
                }
            }
            done(entry);
            Ok(())
        },
    )
}

/// Frees all the space that the present placement does not use.
fn free_gaps(writer: &StoreWriter) -> Result<()> {
    let Catalog { geometry, placement, .. } = &writer.catalog;
    for (&drive, file) in &writer.weights {
        for gap in placement.gaps(geometry, drive) {
            if gap.end == u64::MAX { file.set_len(gap.start) } else { file.punch(gap) }?;
        }
    }
    Ok(())
}

/// Frees whatever an interruption left unfreed, and drops the drives that are empty now.
fn clean_up(writer: &mut StoreWriter) -> Result<()> {
    free_gaps(writer)?;
    let shelf = &mut writer.catalog.shelf;
    for drive in shelf.manifest.drives.iter().filter(|drive| drive.leaving) {
        let folder = &shelf.drives[&drive.id].folder;
        if let Err(error) = delete_folder(folder) {
            tracing::warn!("{error}; the store no longer needs {}", folder.display());
        }
    }
    shelf.manifest.drives.retain(|drive| !drive.leaving);
    shelf.save()
}

/// Deletes our files from a drive, and their folder unless somebody has put more in it.
fn delete_folder(folder: &Path) -> Result<()> {
    if !folder.symlink_metadata().is_ok_and(|metadata| metadata.is_dir()) {
        return Ok(());
    }
    let _lock = Lock::write(folder)?;
    disk::remove(&folder.join(WEIGHTS_FILE))?;
    let _ = fs::remove_dir_all(folder.join(BACKUP_FOLDER));
    for name in [owner::FILE, DRAFT_FILE, lock::FILE] {
        disk::remove(&folder.join(name))?;
    }
    let _ = fs::remove_dir(folder);
    Ok(())
}

/// Tells the store in `dir` that the drives found in `to` are now there. Returns where one was.
pub fn relocate(dir: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<PathBuf> {
    let (Catalog { shelf, .. }, _lock) = StoreWriter::lock(dir.as_ref())?;
    let (mut manifest, to) = (shelf.manifest.clone(), resolve(to.as_ref())?);
    let sites = manifest.drives.iter_mut().filter_map(|d| Some((d.id, d.site.as_mut()?)));
    let mut before = Vec::new();
    for (id, site) in sites.filter(|(_, site)| to.join(site.folder_name()).is_dir()) {
        *site = site.moved_to(&shelf.dir, to.clone());
        before.push(shelf.drives[&id].dir.clone());
    }
    let Some(before) = before.into_iter().min_by_key(|dir| *dir == to) else {
        return Err(Error::Invalid(format!(
            "{} holds no drive of this store; name the folder that has its `deltafin-` folder",
            to.display()
        )));
    };
    let moved = Shelf::new(shelf.dir.clone(), manifest);
    moved.check_owner()?;
    for folder in moved.folders().iter().filter(|folder| folder.is_dir()) {
        disk::replace(&folder.join(super::manifest::FILE), &moved.manifest.to_bytes()?)?;
    }
    Ok(before)
}
