//! Which home a drive belongs to.
//!
//! A copy of a store's own folder names the same drives as the original, and would move or delete
//! pieces that the original still lists. So each drive records the home that last wrote to it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::catalog::Shelf;
use super::manifest::{self, Manifest};
use super::{BACKUP_FOLDER, command, disk};
use crate::{Error, Result};

/// In each further drive's folder: [`MAGIC`], then the path of the store's own folder.
pub(super) const FILE: &str = "home.txt";
const MAGIC: &[u8] = b"deltafin-home 1\n";
const MAX_BYTES: u64 = 1 << 16;

/// Records `home` as the owner of a drive's folder.
pub(super) fn claim(folder: &Path, home: &Path) -> Result<()> {
    disk::replace(&folder.join(FILE), &[MAGIC, home.as_os_str().as_bytes()].concat())
}

fn recorded(folder: &Path) -> Option<PathBuf> {
    let bytes = disk::read(&folder.join(FILE), MAX_BYTES).ok()?;
    Some(OsStr::from_bytes(bytes.strip_prefix(MAGIC)?).into())
}

/// A folder can have several paths, by bind mounts or letter case.
fn identity(path: &Path) -> Option<(u64, u64)> {
    path.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()))
}

/// Grows with every step of every rebalance.
fn age(manifest: &Manifest) -> (u32, usize) {
    manifest.moving.map_or((manifest.placement, usize::MAX), |moving| (moving.to, moving.done))
}

impl Shelf {
    /// Fails if writing to the drives could harm another store, or follow an outdated placement.
    pub(super) fn check_owner(&self) -> Result<()> {
        for (_, found) in self.drives.iter().filter(|&(&id, _)| id != 0) {
            if let Some(other) = self.rival(&found.folder) {
                return Err(Error::Invalid(format!(
                    "{} is a copy of the store in {}, which still uses the drive {}; use that \
                     store, delete its folder if this copy is to take its place, or make a \
                     separate store with `deltafin pack`",
                    self.dir.display(),
                    other.display(),
                    found.dir.display()
                )));
            }
            let backup = found.folder.join(BACKUP_FOLDER);
            if Manifest::read(&backup.join(manifest::FILE))
                .is_ok_and(|theirs| age(&theirs) > age(&self.manifest))
            {
                return Err(Error::Invalid(format!(
                    "{} is out of date: the drive {} was rearranged from another copy of it; use \
                     that copy, or copy the files in {} over these and run {}",
                    self.dir.display(),
                    found.dir.display(),
                    backup.display(),
                    command("verify --repair", &self.dir)
                )));
            }
        }
        Ok(())
    }

    /// The other store that `folder` belongs to. One that has its own copy of it does not count.
    fn rival(&self, folder: &Path) -> Option<PathBuf> {
        let home = recorded(folder).filter(|home| identity(home) != identity(&self.dir))?;
        let other = Shelf::load(&home).ok()?;
        let theirs = other.drives.values().find(|d| d.folder.file_name() == folder.file_name())?;
        identity(&theirs.folder).is_none_or(|id| Some(id) == identity(folder)).then_some(home)
    }

    /// Fails if this is a further drive's folder, whose backup makes it look like a store.
    pub(super) fn check_is_home(&self) -> Result<()> {
        let inside = self.dir.parent().filter(|_| self.dir.ends_with(BACKUP_FOLDER));
        let folder = inside.unwrap_or(&self.dir);
        let mut sites = self.manifest.drives.iter().filter_map(|drive| drive.site.as_ref());
        if !sites.any(|site| folder.ends_with(site.folder_name())) {
            return Ok(());
        }
        let home = recorded(folder).map(|home| format!(" (last seen at {})", home.display()));
        Err(Error::Invalid(format!(
            "{} is one drive of a store; name the store's own folder{}, or if that is lost, copy \
             the files in {} to a new folder and run `deltafin verify --repair` on that",
            folder.display(),
            home.unwrap_or_default(),
            folder.join(BACKUP_FOLDER).display()
        )))
    }
}
