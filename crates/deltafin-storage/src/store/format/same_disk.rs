//! Keeping a store's copies on different disks.
//!
//! The folder of a drive that is not mounted lies on the disk below it, and would take a copy there.

use std::path::{Path, PathBuf};

use super::disk::Volume;
use super::drive::Found;
use super::manifest::Manifest;
use crate::{Error, Result};

/// Two drives of the store in `dir` that may hold copies of one piece and are on one disk. Only
/// drives that are `counted` are looked at.
pub(crate) fn find(
    manifest: &Manifest,
    dir: &Path,
    counted: impl Fn(usize, &Found) -> bool,
) -> Option<[PathBuf; 2]> {
    if manifest.copies < 2 {
        return None;
    }
    let mut seen: Vec<(u64, PathBuf)> = Vec::new();
    for drive in manifest.drives.iter().filter(|drive| !drive.leaving && drive.limit != Some(0)) {
        let found = drive.find(dir);
        if !counted(drive.id, &found) {
            continue;
        }
        let Ok(disk) = Volume::of(&found.dir).map(|volume| volume.disk()) else { continue };
        if let Some((_, other)) = seen.iter().find(|(known, _)| *known == disk) {
            return Some([other.clone(), found.dir]);
        }
        seen.push((disk, found.dir));
    }
    None
}

/// The same for the drives that are there now.
pub(crate) fn find_in_use(manifest: &Manifest, dir: &Path) -> Option<[PathBuf; 2]> {
    find(manifest, dir, |_, found| found.folder.is_dir())
}

/// Refuses to put two copies on one disk, unless the store allows that.
pub(crate) fn check(
    manifest: &Manifest,
    dir: &Path,
    counted: impl Fn(usize) -> bool,
) -> Result<()> {
    match find(manifest, dir, |id, _| counted(id)) {
        Some([one, other]) if !manifest.allow_same_disk => Err(Error::SameDisk(format!(
            "{} and {} are on the same disk, whose failure would take both copies; mount the \
             drive that you meant, or allow copies on the same disk",
            one.display(),
            other.display()
        ))),
        _ => Ok(()),
    }
}
