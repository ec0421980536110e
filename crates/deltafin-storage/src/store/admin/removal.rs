//! Deleting a store. Only files with the store's own names go, and no symbolic link is followed.

use std::fs;
use std::path::{Path, PathBuf};

use crate::store::format::catalog::Home;
use crate::store::format::drive::resolve;
use crate::store::format::lock::{self, Lock};
use crate::store::format::{BACKUP_FOLDER, disk, forget_checks, is_mutable, manifest, owner};
use crate::{Error, Result};

/// What keeps Spotlight away.
const NO_INDEX_FILE: &str = ".metadata_never_index";

/// Where a store takes up room. Finding that out reads only its manifest.
pub struct Footprint {
    /// Absent if the store was interrupted before it had a manifest.
    home: Option<Home>,
    /// The store's own folder, then its folder on each other drive.
    pub shares: Vec<Share>,
}

/// A store's folder on one drive.
#[non_exhaustive]
pub struct Share {
    /// The folder.
    pub folder: PathBuf,
    /// The space that the store's files take there.
    pub bytes: u64,
    /// Why deleting the store would leave this folder as it is.
    pub stays_because: Option<&'static str>,
}

impl Footprint {
    /// That of the store in `dir`.
    pub fn of(dir: &Path) -> Result<Self> {
        let home = match Home::load(dir) {
            Err(Error::Unfinished { .. }) => None,
            loaded => Some(loaded?),
        };
        let mut folders = vec![(resolve(dir)?, None)];
        if let Some(home) = &home {
            for (_, found) in home.drives.iter().filter(|&(&id, _)| id != 0) {
                let stays_because = if !found.connected {
                    Some("its drive is not connected")
                } else if found.folder.is_symlink() {
                    Some("it is a symbolic link")
                } else if !home.surely_owns(&found.folder) {
                    Some("a copy of this store may still need it")
                } else {
                    None
                };
                folders.push((found.folder.clone(), stays_because));
            }
        }
        let share = |(folder, stays_because): (PathBuf, _)| {
            let bytes = own_files(home.as_ref(), &folder).iter().map(|f| disk::allocated(f)).sum();
            Share { folder, bytes, stays_because }
        };
        Ok(Self { shares: folders.into_iter().map(share).collect(), home })
    }

    /// Deletes the store, unless a process uses it. The manifest goes last, so a deletion that is
    /// interrupted can be run again.
    pub fn delete(&self) -> Result<()> {
        let [own, others @ ..] = &self.shares[..] else { return Ok(()) };
        let (dir, home) = (&own.folder, self.home.as_ref());
        let writer = Lock::write(dir)?;
        Lock::read(dir)?.alone(dir, || {
            for share in others.iter().filter(|share| share.stays_because.is_none()) {
                delete_folder(home, &share.folder)?;
            }
            forget_checks(dir)?;
            delete_files(home, dir, writer)
        })
    }
}

/// Deletes a store's files from a drive, and their folder unless somebody has put more in it.
pub(super) fn delete_folder(home: Option<&Home>, folder: &Path) -> Result<()> {
    if !is_real_folder(folder) {
        return Ok(());
    }
    delete_files(home, folder, Lock::write(folder)?)
}

fn delete_files(home: Option<&Home>, folder: &Path, _writer: Lock) -> Result<()> {
    let mut files = own_files(home, folder);
    files.sort_by_key(|file| (file.ends_with(lock::FILE), file.ends_with(manifest::FILE)));
    files.iter().try_for_each(|file| disk::remove(file))?;
    let _ = fs::remove_dir(folder.join(BACKUP_FOLDER));
    let _ = fs::remove_dir(folder);
    Ok(())
}

fn is_real_folder(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir())
}

/// The store's files in one of its folders, and in the backup there.
fn own_files(home: Option<&Home>, folder: &Path) -> Vec<PathBuf> {
    let is_own = |name: &str| {
        is_mutable(name)
            || manifest::is_placement_file(name)
            || [NO_INDEX_FILE, owner::FILE, manifest::ORIGIN_FILE].contains(&name)
            || home.is_some_and(|home| home.manifest.files.contains_key(name))
    };
    let mut files = Vec::new();
    for dir in [folder.join(BACKUP_FOLDER), folder.to_owned()].iter().filter(|d| is_real_folder(d))
    {
        for entry in dir.read_dir().into_iter().flatten().flatten() {
            if entry.file_name().to_str().is_some_and(is_own) && !is_real_folder(&entry.path()) {
                files.push(entry.path());
            }
        }
    }
    files
}
