//! Keeping a store's copies on different disks.
//!
//! The folder of a drive that is not mounted lies on the disk below it, and would take a copy there.

use std::path::{Path, PathBuf};

use super::disk::Volume;
use super::drive::{Drive, Found};
use super::manifest::Manifest;
use super::placement::Placement;
use crate::{Error, Result};

/// The pairs of drives of the store in `dir` that may hold copies of one piece and are on one disk.
fn pairs(manifest: &Manifest, dir: &Path) -> Vec<[(usize, Found); 2]> {
    let (mut seen, mut pairs) = (Vec::<(u64, &Drive)>::new(), Vec::new());
    let drives = manifest.drives.iter().filter(|drive| !drive.leaving && drive.limit != Some(0));
    for drive in drives.filter(|_| manifest.copies > 1) {
        let Ok(volume) = Volume::of(&drive.find(dir).dir) else { continue };
        for &(_, other) in seen.iter().filter(|(disk, _)| *disk == volume.disk()) {
            pairs.push([other, drive].map(|drive| (drive.id, drive.find(dir))));
        }
        seen.push((volume.disk(), drive));
    }
    pairs
}

/// The folders of such a pair, among the drives that are there now.
pub(crate) fn find_in_use(manifest: &Manifest, dir: &Path) -> Option<[PathBuf; 2]> {
    let mut pairs = pairs(manifest, dir).into_iter();
    let pair = pairs.find(|pair| pair.iter().all(|(_, found)| found.folder.is_dir()))?;
    Some(pair.map(|(_, found)| found.dir))
}

/// Refuses to put two copies on one disk, unless the store allows that. Two drives that share
/// pieces in the `current` placement may go on doing so. Only `counted` drives are looked at.
pub(crate) fn check(
    manifest: &Manifest,
    dir: &Path,
    current: &Placement,
    counted: impl Fn(usize) -> bool,
) -> Result<()> {
    for [(a, one), (b, other)] in pairs(manifest, dir) {
        if !manifest.allow_same_disk && counted(a) && counted(b) && !current.shares([a, b]) {
            return Err(Error::SameDisk(format!(
                "{} and {} are on the same disk, whose failure would take both copies; mount the \
                 drive that you meant, or allow copies on the same disk",
                one.dir.display(),
                other.dir.display()
            )));
        }
    }
    Ok(())
}
