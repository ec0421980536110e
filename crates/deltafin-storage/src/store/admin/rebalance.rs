//! Changing a store's drives.
//!
//! The new placement is saved before anything [moves](super::moving), and the copies that it makes
//! needless are freed once the others have been checked. Where a drive has no [room](super::headroom) yet for what it is to take, the
//! change goes in rounds, each planned from where the last one ended.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, iter};

use deltafin_cache::Usage;
use parking_lot::Mutex;

use super::headroom::within_reach;
use super::moving::{carry_out, clean_up};
use crate::parallel::Meter;
use crate::store::format::catalog::{Catalog, Home};
use crate::store::format::drive::{self, Drive, DriveOptions, resolve};
use crate::store::format::lock::Lock;
use crate::store::format::manifest::{FileSum, Manifest, Move, placement_file};
use crate::store::format::placement::{Place, Placement};
use crate::store::format::unusable::Unusable;
use crate::store::format::{command, disk, quoted, same_disk};
use crate::store::write::parallel;
use crate::store::write::plan::{Space, arrange};
use crate::store::write::writer::{Need, StoreWriter};
use crate::{Error, Progress, Result};

/// A round can at least use the room that the one before has made, so few are ever needed.
const MOST_ROUNDS: usize = 100;

/// What [`rebalance`] is to change. With nothing, it finishes an interrupted change, or else
/// shares the store out anew by the drives' speeds and present room.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Changes {
    add: Vec<DriveOptions>,
    remove: Vec<PathBuf>,
    copies: Option<usize>,
    allow_same_disk: bool,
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

    /// Lets copies share a disk, now and in later changes.
    pub fn allow_same_disk(mut self, allow: bool) -> Self {
        self.allow_same_disk = allow;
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

    /// The manifest as it is to be.
    fn apply(&self, catalog: &Catalog) -> Result<Manifest> {
        let (dir, mut manifest) = (&catalog.dir, catalog.manifest.clone());
        manifest.allow_same_disk |= self.allow_same_disk;
        if self.measure {
            manifest.drives.iter_mut().for_each(|drive| drive.speed = None);
        }
        let held = catalog.room(catalog.present(catalog.geometry.entries()));
        let is_gone = |drive: &Drive| held[drive.id] > 0 && !drive.find(dir).folder.is_dir();
        for added in &self.add {
            // A new disk may be mounted where a dead one was, and is then a drive of its own.
            let is_replaced = |drive: &Drive| is_gone(drive) && !drive.is_unmounted(dir);
            drive::enlist(&mut manifest.drives, dir, added, is_replaced)?;
        }
        for path in &self.remove {
            let path = resolve(path)?;
            let mut named: Vec<_> =
                manifest.drives.iter_mut().filter(|drive| drive.find(dir).dir == path).collect();
            if named.iter().any(|drive| is_gone(drive)) {
                named.retain(|drive| is_gone(drive));
            }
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
        Ok(manifest)
    }
}

/// Changes the drives of the store in `dir`, moving only what must move. Returns the bytes written.
///
/// Nothing changes if the result would not fit. No model may have the store open. While a drive is
/// missing or read-only, others can be added, and get their share when it is removed.
///
/// `checking` hears of the copies that are read before others are dropped, and `moving` of the rest.
pub fn rebalance(
    dir: impl AsRef<Path>,
    changes: &Changes,
    checking: Progress,
    moving: Progress,
) -> Result<u64> {
    let dir = dir.as_ref();
    let first = StoreWriter::lock(dir)?;
    first.0.check_sure_owner()?;
    let further =
        Changes { usage: changes.usage.clone(), force: changes.force, ..Changes::default() };
    let later = iter::repeat_with(|| StoreWriter::lock(dir).map(|locked| (locked, &further)));
    Lock::read(dir)?.alone(dir, || {
        let mut written = 0;
        for round in iter::once(Ok((first, changes))).chain(later).take(MOST_ROUNDS) {
            let ((catalog, lock), changes) = round?;
            let Some(Round { mut writer, target, is_last }) =
                prepare(catalog, lock, changes, checking)?
            else {
                return Ok(written);
            };
            written += carry_out(&mut writer, &target, changes.force, moving)?;
            if is_last {
                return clean_up(&mut writer).map(|()| written);
            }
        }
        Err(too_tight())
    })
}

fn too_tight() -> Error {
    Error::NoRoom(
        "the drives are too full to move pieces between them; free some space or add a drive, and \
         run the same command again"
            .into(),
    )
}

/// A move that has been recorded.
struct Round {
    writer: StoreWriter,
    target: Placement,
    /// Whether it is known to complete the change.
    is_last: bool,
}

/// Decides on the next placement and records it, unless an interrupted one can still be reached.
/// `None` if nothing can move yet.
fn prepare(
    mut catalog: Catalog,
    lock: Lock,
    changes: &Changes,
    checking: Progress,
) -> Result<Option<Round>> {
    let (dir, before) = (catalog.dir.clone(), catalog.manifest.clone());
    let mut manifest = changes.apply(&catalog)?;
    let unusable = catalog.find_unusable();
    if manifest.drives.iter().any(|drive| !drive.leaving && unusable.contains_key(&drive.id)) {
        return add_replacements(catalog, lock, changes, manifest, &unusable).map(|()| None);
    }
    if let Some(moving) = before.moving.filter(|_| manifest == before) {
        let target = catalog.read_placement(moving.to)?;
        if within_reach(&catalog, &target)? == target {
            check_sources(&catalog, &target, changes)?;
            create_folders(changes, &manifest)?;
            let writer = StoreWriter::attach(catalog, lock, Need::Staying)?;
            return Ok(Some(Round { writer, target, is_last: false }));
        }
    }
    let goal = plan(&catalog, &mut manifest, changes)?;
    check_sources(&catalog, &goal, changes)?;
    let start = without_surplus(&catalog, &manifest, &goal, checking)?;
    // An abandoned move leaves the pieces where neither of its placements says.
    let is_saved = before.moving.is_none() && start == *catalog.placement;
    catalog.placement = Arc::new(start);
    let warned = catalog.warned.clone();
    let home = |manifest| {
        let mut home = Home::new(dir.clone(), manifest);
        home.warned = warned.clone();
        home
    };
    catalog.home = home(manifest.clone());
    let target = within_reach(&catalog, &goal)?;
    let is_last = target == goal;
    if !is_last && is_saved && target == *catalog.placement {
        return Err(too_tight());
    }
    create_folders(changes, &manifest)?;

    let last = before.moving.map_or(before.placement, |moving| moving.to);
    let from = if is_saved { last } else { last.wrapping_add(1) };
    let to = from.wrapping_add(1);
    manifest.files.retain(|name, _| !name.starts_with("placement-"));
    for (number, placement) in [(from, &*catalog.placement), (to, &target)] {
        let bytes = placement.to_bytes();
        disk::replace(&dir.join(placement_file(number)), &bytes)?;
        manifest.files.insert(placement_file(number), FileSum::of(&bytes));
    }
    (manifest.placement, manifest.moving) = (from, Some(Move { to, done: 0 }));
    // The drives and the move that suits them are recorded in one step, and before a new drive's
    // folder is made, so that no folder is ever left without an owner.
    disk::replace(&dir.join(crate::store::format::manifest::FILE), &manifest.to_bytes()?)?;
    catalog.home = home(manifest);
    let writer = StoreWriter::attach(catalog, lock, Need::Staying)?;
    Ok(Some(Round { writer, target, is_last }))
}

/// Lists new drives beside `unusable` ones, so that those can be removed. Refuses any other change.
fn add_replacements(
    mut catalog: Catalog,
    lock: Lock,
    changes: &Changes,
    manifest: Manifest,
    unusable: &Unusable,
) -> Result<()> {
    let before = &catalog.manifest;
    let only_adds = manifest.drives.len() > before.drives.len()
        && changes.remove.is_empty()
        && (manifest.copies, manifest.spare) == (before.copies, before.spare);
    if !only_adds || unusable.contains_key(&0) {
        return Err(catalog.unusable_error(unusable));
    }
    same_disk::check(&manifest, &catalog.dir, &catalog.placement, |id| {
        !unusable.contains_key(&id)
    })?;
    create_folders(changes, &manifest)?;
    disk::replace(&catalog.dir.join(crate::store::format::manifest::FILE), &manifest.to_bytes()?)?;
    catalog.home = Home::new(catalog.dir.clone(), manifest);
    let writer = StoreWriter::attach(catalog, lock, Need::None)?;
    tracing::warn!("nothing moves yet, since {}", writer.catalog.unusable_error(unusable));
    Ok(())
}

fn create_folders(changes: &Changes, manifest: &Manifest) -> Result<()> {
    for added in &changes.add {
        fs::create_dir_all(&added.dir).map_err(Error::io("create", &added.dir))?;
        if manifest.is_partial() {
            disk::check_holes(&added.dir)?;
        }
    }
    Ok(())
}

fn plan(catalog: &Catalog, manifest: &mut Manifest, changes: &Changes) -> Result<Placement> {
    let Catalog { geometry, placement, home, .. } = catalog;
    let mut held = catalog.room(catalog.present(geometry.entries()));
    for drive in manifest.drives.iter().filter(|drive| !drive.leaving) {
        let Some(found) = home.drives.get(&drive.id) else { continue };
        if held[drive.id] > 0 && !found.weights().exists() {
            return Err(home.lost_file(drive.id));
        }
        held[drive.id] = held[drive.id].max(disk::allocated(&found.weights()));
    }
    let sparse = manifest.is_partial();
    arrange(
        manifest,
        &home.dir,
        geometry,
        placement,
        &Space { held, reserve: 0 },
        changes.usage.as_ref(),
        sparse,
    )
}

/// The present placement, less the copies that `target` drops and the move can do without. The
/// plan counts on their space, which may be needed long before their own batch comes.
///
/// A piece keeps all its copies if one of those that would remain is not sound. The move mends it.
fn without_surplus(
    catalog: &Catalog,
    manifest: &Manifest,
    target: &Placement,
    progress: Progress,
) -> Result<Placement> {
    let Catalog { geometry, placement, .. } = catalog;
    let leaves = |place: &Place| manifest.drives.iter().any(|d| d.id == place.drive() && d.leaving);
    let kept = |piece: usize| {
        let stays = |place: &Place| target.of(piece).contains(place);
        let mut kept = placement.of(piece).to_vec();
        let mut lacking =
            0..manifest.copies.saturating_sub(kept.iter().filter(|p| stays(p)).count());
        kept.retain(|place| stays(place) || leaves(place) || lacking.next().is_some());
        kept
    };
    let to_check = |piece: usize| {
        let mut kept = kept(piece);
        let drops_any = kept.len() < placement.of(piece).len();
        kept.retain(|place| drops_any && !leaves(place));
        kept
    };
    let bytes = |entry: usize| -> u64 {
        geometry
            .pieces(entry)
            .map(|piece| to_check(piece).len() as u64 * geometry.room(piece))
            .sum()
    };
    let meter = Meter::new(catalog.present(geometry.entries()).map(bytes).sum(), progress);
    let damaged = Mutex::new(BTreeSet::new());
    parallel::for_each(
        catalog,
        geometry.entries(),
        || catalog.scratch(),
        |scratch, entry| {
            for stored in catalog.pieces(entry) {
                if !to_check(stored.piece).iter().all(|&p| catalog.is_sound(&stored, &[p], scratch))
                {
                    damaged.lock().insert(stored.piece);
                }
            }
            if catalog.index.has(entry) {
                meter.add(bytes(entry));
            }
            Ok(())
        },
    )?;
    let (damaged, mut start) = (damaged.into_inner(), Placement::default());
    for piece in 0..geometry.piece_count() {
        match damaged.contains(&piece) {
            true => start.push(placement.of(piece)),
            false => start.push(&kept(piece)),
        }
    }
    Ok(start)
}

/// Refuses to give up a missing drive that holds the only copy of something, unless forced.
fn check_sources(catalog: &Catalog, target: &Placement, changes: &Changes) -> Result<()> {
    if changes.force {
        return Ok(());
    }
    let missing: Vec<_> = catalog.drives.iter().filter(|d| !d.1.weights().is_file()).collect();
    let is_missing = |place: &Place| missing.iter().any(|(id, _)| **id == place.drive());
    for entry in catalog.present(catalog.geometry.entries()).filter(|_| !missing.is_empty()) {
        for stored in catalog.pieces(entry) {
            let places = catalog.placement.of(stored.piece);
            if places.iter().all(is_missing) && places != target.of(stored.piece) {
                let drive = &catalog.drives[&places[0].drive()].dir;
                return Err(Error::Invalid(format!(
                    "{} is missing, and holds the only copy of {}; reconnect it, or run {} and then {}",
                    drive.display(),
                    catalog.geometry.describe(entry),
                    command(&format!("drives remove --force {}", quoted(drive)), &catalog.dir),
                    command("verify --repair", &catalog.dir)
                )));
            }
        }
    }
    Ok(())
}

/// Tells the store in `dir` that the drives found in `to` are now there. Returns where one was.
///
/// That also settles that the store's drives are its own, after it has moved to another file system.
pub fn relocate(dir: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<PathBuf> {
    let (mut catalog, _lock) = StoreWriter::lock(dir.as_ref())?;
    let home = &catalog.home;
    let (mut manifest, to) = (home.manifest.clone(), resolve(to.as_ref())?);
    let sites = manifest.drives.iter_mut().filter_map(|d| Some((d.id, d.site.as_mut()?)));
    let mut before = Vec::new();
    for (id, site) in sites.filter(|(_, site)| to.join(site.folder_name()).is_dir()) {
        *site = site.moved_to(&home.dir, to.clone());
        before.push(home.drives[&id].dir.clone());
    }
    let Some(before) = before.into_iter().min_by_key(|dir| *dir == to) else {
        return Err(Error::Invalid(format!(
            "{} holds no drive of this store; name the folder that has its `deltafin-` folder",
            to.display()
        )));
    };
    let moved = Home::new(home.dir.clone(), manifest);
    moved.check_owner()?;
    catalog.home = moved;
    catalog.home.unusable = catalog.find_unusable();
    catalog.home.unusable.remove(&0);
    let moved = &catalog.home;
    for (id, found) in &moved.drives {
        if *id != 0 && found.folder.is_dir() && !moved.unusable.contains_key(id) {
            moved.claim(&found.folder)?;
        }
    }
    for folder in moved.writable_folders().iter().filter(|folder| folder.is_dir()) {
        disk::replace(
            &folder.join(crate::store::format::manifest::FILE),
            &moved.manifest.to_bytes()?,
        )?;
    }
    Ok(before)
}
