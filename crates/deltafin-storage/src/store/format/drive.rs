//! The drives of a store: where they are now, how fast, and how much they can take.

use std::path::{Component, Path, PathBuf};

use deltafin_sys::disk::device;
use serde::{Deserialize, Serialize};

use super::placement::MAX_DRIVES;
use crate::{Error, Result};

/// A drive that a store is to use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DriveOptions {
    pub(crate) dir: PathBuf,
    pub(crate) limit: Option<u64>,
    pub(crate) speed: Option<u64>,
}

impl DriveOptions {
    /// The drive that holds the folder `dir`, which is created if need be.
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self { dir: dir.into(), limit: None, speed: None }
    }

    /// The most bytes of weights to put there. By default, as many as fit.
    pub fn limit(mut self, bytes: u64) -> Self {
        self.limit = Some(bytes);
        self
    }

    /// Its bytes a second, which are then not measured.
    pub fn speed(mut self, bytes_per_second: u64) -> Self {
        self.speed = Some(bytes_per_second);
        self
    }

    /// The folder.
    pub fn dir(&self) -> &Path {
        &self.dir
    }
}

/// Where a drive other than the store's own folder was last seen.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct DriveLocation {
    dir: PathBuf,
    /// The same from the store's folder, for when the two have moved together.
    relative: PathBuf,
    /// Names our folder in `dir`, which tells this drive from all others of all stores.
    tag: u64,
    /// An unplugged drive leaves its mount point behind, and nothing must be written there.
    mount_point: bool,
}

impl DriveLocation {
    pub(crate) fn new(store: &Path, dir: PathBuf, tag: u64) -> Self {
        let shared = store.components().zip(dir.components()).take_while(|(a, b)| a == b).count();
        let up = store.components().skip(shared).map(|_| Component::ParentDir);
        let relative = up.chain(dir.components().skip(shared)).collect();
        Self { mount_point: is_mount_point(&dir), dir, relative, tag }
    }

    pub(crate) fn folder_name(&self) -> String {
        format!("deltafin-{:016x}", self.tag)
    }

    pub(crate) fn moved_to(&self, store: &Path, dir: PathBuf) -> Self {
        Self::new(store, dir, self.tag)
    }
}

fn is_mount_point(dir: &Path) -> bool {
    device(dir).zip(device(&dir.join(".."))).is_some_and(|(own, parent)| own != parent)
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Drive {
    pub(crate) id: usize,
    pub(crate) site: Option<DriveLocation>,
    /// Bytes a second. Not measured while all drives are one file system.
    pub(crate) speed: Option<u64>,
    pub(crate) limit: Option<u64>,
    /// It is being emptied, and will then be dropped.
    pub(crate) leaving: bool,
}

/// Where a drive is now.
#[derive(Clone, Debug)]
pub(crate) struct Found {
    /// The folder that the user named.
    pub(crate) dir: PathBuf,
    /// The folder that holds our files.
    pub(crate) folder: PathBuf,
    pub(crate) connected: bool,
}

impl Found {
    pub(crate) fn weights(&self) -> PathBuf {
        self.folder.join(super::WEIGHTS_FILE)
    }

    /// Whether `path` is one of the store's files on this drive.
    pub(crate) fn holds(&self, path: &Path) -> bool {
        let parent = path.parent().unwrap_or(path);
        parent == self.folder || parent == self.folder.join(super::BACKUP_FOLDER)
    }
}

impl Drive {
    pub(crate) const HOME: Self =
        Self { id: 0, site: None, speed: None, limit: None, leaving: false };

    pub(crate) fn find(&self, store: &Path) -> Found {
        let Some(site) = &self.site else {
            return Found { dir: store.to_owned(), folder: store.to_owned(), connected: true };
        };
        let name = site.folder_name();
        // The relative path goes first, so that a copy of a store with its drives uses the copies.
        let nearby = store.join(&site.relative).canonicalize().ok();
        let dir = nearby.filter(|dir| dir.join(&name).is_dir()).unwrap_or_else(|| site.dir.clone());
        let folder = dir.join(name);
        let connected =
            folder.is_dir() || dir.is_dir() && (!site.mount_point || is_mount_point(&dir));
        Found { dir, folder, connected }
    }

    /// Whether its folder was a mount point, and has nothing mounted on it now.
    pub(crate) fn is_unmounted(&self, store: &Path) -> bool {
        self.site.as_ref().is_some_and(|site| site.mount_point) && !self.find(store).connected
    }
}

/// The one spelling of a path, which need not exist yet.
pub(crate) fn resolve(path: &Path) -> Result<PathBuf> {
    let mut resolved = PathBuf::new();
    for component in std::path::absolute(path).map_err(Error::io("find", path))?.components() {
        match component {
            Component::ParentDir => drop(resolved.pop()),
            other => resolved.push(other),
        }
        resolved = resolved.canonicalize().unwrap_or(resolved);
    }
    Ok(resolved)
}

/// Adds a drive to the list. One that is listed in that folder already takes on the limit and speed
/// given, unless it `is_replaced`.
pub(crate) fn enlist(
    drives: &mut Vec<Drive>,
    store: &Path,
    options: &DriveOptions,
    is_replaced: impl Fn(&Drive) -> bool,
) -> Result<()> {
    let dir = resolve(&options.dir)?;
    if dir.exists() && !dir.is_dir() {
        return Err(Error::Invalid(format!("{} is a file; name a folder", dir.display())));
    }
    if let Some(drive) = drives.iter_mut().find(|d| d.find(store).dir == dir && !is_replaced(d)) {
        drive.limit = options.limit.or(drive.limit);
        drive.speed = options.speed.or(drive.speed);
        drive.leaving = false;
        return Ok(());
    }
    let id = (1..MAX_DRIVES).find(|&id| drives.iter().all(|drive| drive.id != id));
    let id =
        id.ok_or_else(|| Error::Invalid(format!("a store has at most {MAX_DRIVES} drives")))?;
    let site = Some(DriveLocation::new(store, dir, deltafin_sys::random_u64()));
    drives.push(Drive { id, site, speed: options.speed, limit: options.limit, leaving: false });
    Ok(())
}
