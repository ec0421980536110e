//! What making or finishing a store will take, worked out before anything is written.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fmt, fs};

use deltafin_cache::Usage;
use deltafin_sys::size::decimal;

use super::options::StoreOptions;
use super::place::{DriveOffer, Redundancy, place};
use super::speed::survey;
use super::writer::{Need, StoreWriter};
use crate::store::format::catalog::{Catalog, Home};
use crate::store::format::disk::{self, Volume};
use crate::store::format::drive::{self, Drive, resolve};
use crate::store::format::geometry::Geometry;
use crate::store::format::lock::Lock;
use crate::store::format::manifest::{self, FileSum, Manifest, Stage, placement_file};
use crate::store::format::placement::{MAX_DRIVES, Placement};
use crate::store::format::status::Status;
use crate::store::format::{command, has_manifest, index, same_disk};
use crate::{Contents, Error, Result};

/// A store that is ready to be written. It displays as a table of what each drive will get.
pub struct StorePlan {
    pub(crate) catalog: Catalog,
    /// The small files of a store that does not exist yet.
    new_files: Option<BTreeMap<String, Vec<u8>>>,
    sparse: bool,
    budget: Option<u64>,
    /// The bytes that each drive has yet to take.
    needed: [u64; MAX_DRIVES],
}

impl StorePlan {
    /// Plans a store for `contents`, or the rest of one that was begun for the same.
    ///
    /// `files` are the model's small files by name, `config.json` and the tokenizer among them.
    /// This measures the drives, decides where every byte will lie, and fails if space is short.
    pub fn new(
        contents: Contents,
        mut files: BTreeMap<String, Vec<u8>>,
        options: &StoreOptions,
    ) -> Result<Self> {
        if let Some(name) = files.keys().find(|name| !crate::store::format::is_model_file(name)) {
            return Err(Error::Invalid(format!("a store has its own file called {name}")));
        }
        if let Some(plan) = Self::resume(options)? {
            let listed = &plan.catalog.manifest.files;
            let same =
                |(name, bytes): (&String, &Vec<u8>)| listed.get(name) == Some(&FileSum::of(bytes));
            if *plan.catalog.contents != contents || !files.iter().all(same) {
                return Err(Error::OtherModel { path: plan.catalog.dir.clone() });
            }
            return Ok(plan);
        }
        let dir = resolve(&options.dir)?;
        check_vacant(&dir, &files)?;
        let piece_bytes = Geometry::piece_bytes_for(&contents.spec, options.piece_bytes);
        let spine_piece_bytes = Some(Geometry::spine_piece_bytes_for(options.piece_bytes));
        let geometry = Geometry::new(&contents, piece_bytes, spine_piece_bytes)?;
        files.insert(manifest::ORIGIN_FILE.into(), manifest::origin_bytes(&contents));
        let mut manifest = Manifest {
            stage: if options.packing { Stage::Packing } else { Stage::Downloading },
            streamed: options.sparse,
            checked: false,
            origin: options.origin.clone(),
            experts: contents.spec.clone(),
            piece_bytes,
            spine_piece_bytes,
            copies: options.copies.unwrap_or(1),
            allow_same_disk: options.allow_same_disk,
            spare: options.spare.unwrap_or(0),
            budget: options.budget,
            drives: vec![Drive::HOME],
            placement: 1,
            moving: None,
            files: files.iter().map(|(name, bytes)| (name.clone(), FileSum::of(bytes))).collect(),
            shards: contents.shards.clone(),
            spine: contents.spine.clone(),
        };
        options
            .drives
            .iter()
            .try_for_each(|d| drive::enlist(&mut manifest.drives, &dir, d, |_| false))?;
        let nothing = Placement::default();
        let usage = options.usage.as_ref();
        let space = Space { held: [0; MAX_DRIVES], reserve: options.reserve };
        let placement =
            arrange(&mut manifest, &dir, &geometry, &nothing, &space, usage, options.sparse)?;
        let placed = placement.to_bytes();
        manifest.files.insert(placement_file(1), FileSum::of(&placed));
        files.insert(placement_file(1), placed);
        manifest.to_bytes()?;
        let catalog = Catalog::new(Home::new(dir, manifest), contents, geometry, placement);
        Self::checked(catalog, Some(files), options)
    }

    /// Plans the rest of the store that `options` name, if one was begun there.
    ///
    /// Unless the options are sparse, that completes a sparse store.
    pub fn resume(options: &StoreOptions) -> Result<Option<Self>> {
        if !has_manifest(&options.dir) {
            return Ok(None);
        }
        let catalog = Catalog::load(&options.dir)?;
        let Home { dir, manifest, .. } = &catalog.home;
        if !options.packing && options.origin.is_some() && options.origin != manifest.origin {
            return Err(Error::OtherModel { path: dir.clone() });
        }
        let mut drives = manifest.drives.clone();
        options
            .drives
            .iter()
            .try_for_each(|drive| drive::enlist(&mut drives, dir, drive, |_| false))?;
        if drives != manifest.drives
            || options.copies.is_some_and(|copies| copies != manifest.copies)
            || options.spare.is_some_and(|spare| spare != manifest.spare)
        {
            return Err(Error::Invalid(format!(
                "the store in {} was begun with other drives or copies; leave those options out, \
                 or change them first with {}",
                dir.display(),
                command("drives", dir)
            )));
        }
        Self::checked(catalog, None, options).map(Some)
    }

    fn checked(
        catalog: Catalog,
        new_files: Option<BTreeMap<String, Vec<u8>>>,
        options: &StoreOptions,
    ) -> Result<Self> {
        let geometry = &catalog.geometry;
        let wanted = if options.sparse { geometry.spine_entries() } else { geometry.entries() };
        let needed = catalog.room(wanted.clone().filter(|&entry| !catalog.index.has(entry)));
        let planned = catalog.room(wanted);
        let present = catalog.room(catalog.present(geometry.entries()));
        let mut volumes: BTreeMap<u64, u64> = BTreeMap::new();
        for drive in catalog.manifest.drives.iter().filter(|drive| needed[drive.id] > 0) {
            let (id, found) = (drive.id, &catalog.drives[&drive.id]);
            if new_files.is_none() && !found.connected {
                return Err(catalog.unusable_error(&catalog.find_unusable()));
            }
            let volume = Volume::of(&found.dir)?;
            let on_volume = volumes.entry(volume.device).or_default();
            // What an interrupted write took is written over, not taken again.
            *on_volume += (needed[id] + present[id])
                .saturating_sub(disk::allocated(&found.weights()).max(present[id]));
            let (wants, has) = match drive.limit {
                Some(limit) if planned[id] > limit => (planned[id], limit),
                _ => (*on_volume, volume.free),
            };
            if wants > has {
                return Err(Error::NoRoom(format!(
                    "{} must take {} and has room for {}; free some space, or run {}",
                    found.dir.display(),
                    decimal(wants),
                    decimal(has),
                    command("drives add FOLDER", &catalog.dir)
                )));
            }
        }
        let budget = options.budget.or(catalog.manifest.budget).filter(|_| options.sparse);
        Ok(Self { catalog, new_files, sparse: options.sparse, budget, needed })
    }

    /// The store as it is before this plan is carried out.
    pub fn status(&self) -> Status {
        Status::of(&self.catalog)
    }

    /// The released bytes that have yet to be written. A sparse store needs only its spine.
    pub fn missing_bytes(&self) -> u64 {
        let Catalog { contents, geometry, index, .. } = &self.catalog;
        let tensors = contents.spine.iter().filter(|t| !self.catalog.has_all(geometry.tensor(t.0)));
        let experts = geometry.expert_entries().filter(|&e| !self.sparse && !index.has(e)).count();
        tensors.map(|(_, info)| info.range.len).sum::<u64>()
            + (experts * contents.spec.expert_bytes()) as u64
    }

    /// The bytes of experts that will be dropped, since the disk budget has no room for them.
    pub fn evicted_bytes(&self) -> u64 {
        self.catalog.room(self.catalog.beyond(self.budget).into_iter()).iter().sum()
    }

    /// Creates the store, unless it exists, and opens it for writing.
    pub fn start(self) -> Result<StoreWriter> {
        let dir = &self.catalog.dir;
        if self.new_files.is_some() {
            for found in self.catalog.drives.values() {
                fs::create_dir_all(&found.dir).map_err(Error::io("create", &found.dir))?;
            }
        }
        let lock = Lock::write(dir)?;
        if let Some(files) = &self.new_files {
            if has_manifest(dir) {
                return Err(Error::Busy { path: dir.clone(), activity: "has just created it" });
            }
            if self.sparse {
                self.catalog.drives.values().try_for_each(|found| disk::check_holes(&found.dir))?;
            }
            files.iter().try_for_each(|(name, bytes)| disk::replace(&dir.join(name), bytes))?;
            disk::replace(&dir.join(index::FILE), &self.catalog.index.to_bytes())?;
            disk::replace(&dir.join(manifest::FILE), &self.catalog.manifest.to_bytes()?)?;
        }
        // It may have changed between the plan and the lock.
        let mut catalog = Catalog::load(dir)?;
        let manifest = &mut catalog.home.manifest;
        // What a budget evicts comes back unchecked, even to a shard that has passed its check.
        if manifest.stage == Stage::Sparse && manifest.budget.is_none() && self.budget.is_some() {
            crate::store::format::forget_checks(dir)?;
        }
        manifest.budget = self.budget;
        manifest.streamed =
            self.sparse && matches!(manifest.stage, Stage::Packing | Stage::Downloading);
        let writer = StoreWriter::attach(catalog, lock, Need::All)?;
        if writer.catalog.manifest.streamed {
            writer.release_absent_experts()?;
        }
        writer.fit_budget()?;
        Ok(writer)
    }
}

impl fmt::Display for StorePlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let drives = &self.catalog.manifest.drives;
        let needed: Vec<_> = drives.iter().map(|drive| self.needed[drive.id]).collect();
        self.status().table(f, "to write", &needed)
    }
}

impl fmt::Debug for StorePlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StorePlan").field(&self.catalog.dir).finish()
    }
}

/// What counts towards the drives' room besides their free space.
pub(crate) struct Space {
    /// The bytes that the store has on each drive.
    pub(crate) held: [u64; MAX_DRIVES],
    /// The bytes of the first drive that are promised to other files.
    pub(crate) reserve: u64,
}

/// Surveys the manifest's drives, and places every piece as the manifest asks.
pub(crate) fn arrange(
    manifest: &mut Manifest,
    dir: &Path,
    geometry: &Geometry,
    current: &Placement,
    space: &Space,
    usage: Option<&Usage>,
    sparse: bool,
) -> Result<Placement> {
    let (copies, count) = (manifest.copies, manifest.drives.iter().filter(|d| !d.leaving).count());
    if !(1..=count).contains(&copies) {
        let how = if has_manifest(dir) {
            format!(" with {}", command("drives add FOLDER", dir))
        } else {
            String::new()
        };
        return Err(Error::TooFewDrives(format!(
            "each copy needs a drive of its own, so there can be 1 to {count} copies here, not \
             {copies}; add a drive{how}, or ask for fewer"
        )));
    }
    same_disk::check(manifest, dir, current, |_| true)?;
    let overhead = overhead(manifest, geometry);
    let mut rooms =
        survey(&mut manifest.drives, dir, &space.held, overhead, geometry.total_room())?;
    if manifest.drives[0].limit.is_none() {
        rooms[0].capacity = rooms[0].capacity.saturating_sub(space.reserve);
    }

    let spec = &geometry.spec;
    let mut ranked: Vec<usize> = geometry.expert_entries().collect();
    // Failing better knowledge, those that have further copies keep them, and layers take turns.
    ranked.sort_by_cached_key(|&entry| {
        let (layer, expert) = geometry.expert_of(entry);
        let uses = usage.filter(|u| (u.layers(), u.experts()) == (spec.layers(), spec.experts));
        let uses = uses.map_or(0, |usage| usage.count(layer, expert).to_bits());
        let places: usize = geometry.pieces(entry).map(|piece| current.of(piece).len()).sum();
        (std::cmp::Reverse((uses, places)), expert)
    });
    let redundancy = Redundancy { copies, spare: manifest.spare, ranked: &ranked, sparse };
    place(geometry, &rooms, current, &redundancy).ok_or_else(|| {
        let experts = if sparse { (spec.count() * geometry.expert_room()) as u64 } else { 0 };
        no_room(manifest, dir, &rooms, geometry.total_room() - experts)
    })
}

/// What a drive needs beside weights: the small files, the index, the manifest, and a second
/// placement during a move.
pub(crate) fn overhead(manifest: &Manifest, geometry: &Geometry) -> u64 {
    let drives = manifest.drives.iter().filter(|drive| !drive.leaving).count();
    let files = manifest.files.iter().filter(|(name, _)| !name.starts_with("placement-"));
    files.map(|(_, sum)| sum.bytes).sum::<u64>()
        + (geometry.record(geometry.entries().end - 1).end
            + 512 * manifest.spine.len()
            + 2 * geometry.piece_count() * (1 + 5 * drives)) as u64
}

fn no_room(manifest: &Manifest, dir: &Path, rooms: &[DriveOffer], one_copy: u64) -> Error {
    let offers = manifest.drives.iter().filter_map(|drive| {
        let room = rooms.iter().find(|room| room.drive == drive.id)?;
        Some(format!("{} can take {}", drive.find(dir).dir.display(), decimal(room.capacity)))
    });
    let needs = match manifest.copies {
        1 => format!("the store needs {}", decimal(one_copy)),
        copies => {
            format!("the store needs {copies} times {}, on different drives", decimal(one_copy))
        }
    };
    let offers = offers.collect::<Vec<_>>().join(", ");
    let fewer = if manifest.copies > 1 { ", or ask for fewer copies" } else { "" };
    Error::NoRoom(format!("{needs}, and {offers}; free some space or add a drive{fewer}"))
}

/// Refuses a folder in which a new store would replace, or be mistaken for, other people's files.
fn check_vacant(dir: &Path, files: &BTreeMap<String, Vec<u8>>) -> Result<()> {
    if crate::store::format::is_store(dir) || !dir.exists() {
        return Ok(());
    }
    for entry in dir.read_dir().map_err(Error::io("list", dir))?.flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let is_model = name.ends_with(".safetensors") || name == "k3-meta";
        if is_model || files.contains_key(&name) || !crate::store::format::is_model_file(&name) {
            return Err(Error::Invalid(format!(
                "{} already holds {name}, and is not a store; name a new or empty folder",
                dir.display()
            )));
        }
    }
    Ok(())
}
