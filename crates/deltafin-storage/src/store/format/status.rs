//! What a store holds and where, for people.

use std::fmt;
use std::path::{Path, PathBuf};

use deltafin_sys::disk::free_space;
use deltafin_sys::size::decimal;

use super::catalog::Catalog;
use super::manifest::Stage;
use super::{command, same_disk};
use crate::{Origin, Result};

/// One drive of a store.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DriveStatus {
    /// The folder that the user named.
    pub dir: PathBuf,
    /// The folder that holds the store's files: `dir`, or one within it.
    pub folder: PathBuf,
    /// Whether the drive and its weights are there.
    pub connected: bool,
    /// Whether it is being removed.
    pub leaving: bool,
    /// Bytes a second. Not measured while all drives are one file system.
    pub speed: Option<u64>,
    /// The most bytes that the user lets it hold.
    pub limit: Option<u64>,
    /// The bytes that are set aside for what it holds now.
    pub used: u64,
    /// The same once the store is complete.
    pub planned: u64,
    /// The part of `planned` that is experts.
    pub expert_bytes: u64,
    /// Free bytes on its file system.
    pub free: Option<u64>,
}

/// The state of a store. It displays as a table of drives.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// The store's folder.
    pub dir: PathBuf,
    /// Where its weights were released, if that is known.
    pub origin: Option<Origin>,
    /// Whether a model can run from it.
    pub finished: bool,
    /// Whether it fetches experts as they are needed.
    pub sparse: bool,
    /// Whether all of it has matched the hashes that its origin publishes.
    pub checked: bool,
    /// The bytes that the experts of a sparse store may take.
    pub budget: Option<u64>,
    /// Whether a change of drives was interrupted.
    pub moving: bool,
    /// The least number of drives that hold each byte.
    pub copies: usize,
    /// Two drives that hold copies of the same bytes on one disk.
    pub same_disk: Option<[PathBuf; 2]>,
    /// The experts that it holds.
    pub experts_present: usize,
    /// The experts of the model.
    pub experts: usize,
    /// The store's own folder, then the other drives.
    pub drives: Vec<DriveStatus>,
}

/// The state of the store in `dir`. This reads no weights and changes nothing.
pub fn status(dir: impl AsRef<Path>) -> Result<Status> {
    Ok(Status::of(&Catalog::load(dir.as_ref())?))
}

impl Status {
    pub(crate) fn of(catalog: &Catalog) -> Self {
        let Catalog { geometry, home, .. } = catalog;
        let manifest = &home.manifest;
        let used = catalog.room(catalog.present(geometry.entries()));
        let spine = catalog.room(geometry.spine_entries());
        let experts = catalog.room(geometry.expert_entries());
        let drives = manifest.drives.iter().map(|drive| {
            let (id, found) = (drive.id, &home.drives[&drive.id]);
            let connected = used[id] == 0 || found.weights().is_file();
            DriveStatus {
                dir: found.dir.clone(),
                folder: found.folder.clone(),
                connected,
                leaving: drive.leaving,
                speed: drive.speed,
                limit: drive.limit,
                used: used[id],
                planned: spine[id] + experts[id],
                expert_bytes: experts[id],
                free: free_space(&found.dir).ok().flatten().filter(|_| connected),
            }
        });
        Self {
            dir: home.dir.clone(),
            origin: manifest.origin.clone(),
            finished: matches!(manifest.stage, Stage::Sparse | Stage::Complete),
            sparse: manifest.stage == Stage::Sparse,
            checked: manifest.checked,
            budget: manifest.budget,
            moving: manifest.moving.is_some() || manifest.drives.iter().any(|drive| drive.leaving),
            copies: manifest.copies,
            same_disk: same_disk::find_in_use(manifest, &home.dir),
            experts_present: catalog.present(geometry.expert_entries()).count(),
            experts: geometry.spec.count(),
            drives: drives.collect(),
        }
    }

    /// Writes a line for each drive, with one column of the caller's choice.
    pub(crate) fn table(
        &self,
        f: &mut fmt::Formatter<'_>,
        title: &str,
        bytes: &[u64],
    ) -> fmt::Result {
        let all: u64 = self.drives.iter().map(|drive| drive.expert_bytes).sum();
        write!(
            f,
            "{title:>10} {:>10} {:>10} {:>12} {:>8}  folder",
            "limit", "free", "speed", "experts"
        )?;
        let optional = |bytes: Option<u64>| bytes.map_or("-".into(), decimal);
        for (drive, &bytes) in self.drives.iter().zip(bytes) {
            write!(
                f,
                "\n{:>10} {:>10} {:>10} {:>12} {:>7.0}%  {}{}{}",
                decimal(bytes),
                optional(drive.limit),
                optional(drive.free),
                drive.speed.map_or("-".into(), |speed| decimal(speed) + "/s"),
                100.0 * drive.expert_bytes as f64 / all as f64,
                drive.dir.display(),
                if drive.connected { "" } else { " (missing)" },
                if drive.leaving { " (being removed)" } else { "" },
            )?;
        }
        Ok(())
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { dir, experts_present, experts, copies, .. } = self;
        let noun = if *copies == 1 { "copy" } else { "copies" };
        writeln!(f, "{}: {experts_present} of {experts} experts, {copies} {noun}", dir.display())?;
        self.table(f, "holds", &self.drives.iter().map(|drive| drive.used).collect::<Vec<_>>())?;
        if let Some([one, other]) = &self.same_disk {
            let (one, other) = (one.display(), other.display());
            write!(
                f,
                "\n{one} and {other} are on one disk, whose failure would take both copies."
            )?;
        }
        if !self.finished {
            write!(f, "\nThe store is unfinished. Run the command that began it again.")?;
        }
        if self.moving {
            let finish = command("drives rebalance", dir);
            write!(f, "\nA change of drives was interrupted. Finish it with {finish}.")?;
        }
        if self.finished && !self.sparse && !self.checked && self.origin.is_some() {
            let check = command("setup --full", dir);
            write!(f, "\nIt has not been checked against the hub's hashes. {check} does that.")?;
        }
        if self.drives.first().is_some_and(|home| !home.connected) {
            let repair = command("verify --repair", dir);
            write!(f, "\nThe weights in the store's own folder are gone. Run {repair}.")?;
        }
        if self.drives.iter().skip(1).any(|drive| !drive.connected) {
            write!(
                f,
                "\nReconnect a missing drive, point to it with {}, or give it up with {}.",
                command("drives relocate FOLDER", dir),
                command("drives remove FOLDER", dir)
            )?;
        }
        Ok(())
    }
}
