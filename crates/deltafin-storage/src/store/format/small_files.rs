//! Checking and restoring the copies of a store's small files.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::catalog::Catalog;
use super::index::Index;
use super::manifest::{Manifest, Stage};
use super::{disk, index, is_model_file, manifest};
use crate::{Error, Result};

impl Catalog {
    /// The copies that are not sound.
    ///
    /// A writer brings the backups up to date one after another, each with its manifest last. One
    /// that an interruption has left behind, or not begun, is not damaged.
    pub(crate) fn damaged_small_files(&self) -> Vec<PathBuf> {
        let mut damaged =
            self.damaged_in(&self.dir, Manifest::read(&self.dir.join(manifest::FILE)));
        let held = self.room(self.present(self.geometry.entries()));
        let is_changing = self.manifest.moving.is_some()
            || matches!(self.manifest.stage, Stage::Packing | Stage::Downloading);
        for (id, backup) in self.backups() {
            match Manifest::read(&backup.join(manifest::FILE)) {
                Err(Error::Io { cause, .. })
                    if cause.kind() == ErrorKind::NotFound && is_changing && held[id] == 0 => {}
                theirs => damaged.extend(self.damaged_in(&backup, theirs)),
            }
        }
        damaged
    }

    /// `theirs` is the manifest in that folder.
    fn damaged_in(&self, folder: &Path, theirs: Result<Manifest>) -> Vec<PathBuf> {
        let mut names = Vec::new();
        let listed = &theirs.as_ref().unwrap_or(&self.manifest).files;
        for (name, sum) in &self.manifest.files {
            if listed.get(name) == Some(sum) && self.read_in(folder, name).is_none() {
                names.push(name.as_str());
            }
        }
        if theirs.is_err() {
            names.push(manifest::FILE);
        }
        if !Index::empty(self.geometry.clone()).load(&[folder.to_owned()]) {
            names.push(index::FILE);
        }
        names.into_iter().map(|name| folder.join(name)).collect()
    }

    /// Makes every copy sound that can be written, and saves the manifest.
    ///
    /// A file of the model's that has changed may hold somebody's edit, so it is never written
    /// over. In the store's own folder it stays as it is unless this `is_repair`.
    pub(crate) fn restore_small_files(&self, is_repair: bool) -> Result<()> {
        for name in self.manifest.files.keys() {
            let bytes = self.read(name)?;
            for folder in self.writable_folders() {
                let path = folder.join(name);
                if is_model_file(name) && path.exists() && self.read_in(&folder, name).is_none() {
                    if !is_repair && folder == self.dir {
                        continue;
                    }
                    let kept = disk::move_aside(&path)?;
                    tracing::warn!(
                        "{} was damaged or edited, and is put back as released; what it held is \
                         now in {}",
                        path.display(),
                        kept.display()
                    );
                }
                disk::replace(&path, &bytes)?;
            }
        }
        self.write(index::FILE, &self.index.to_bytes())?;
        self.save()
    }
}
