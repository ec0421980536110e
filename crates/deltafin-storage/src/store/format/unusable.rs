//! Drives that are missing or cannot be written, and the commands that replace them.

use std::collections::BTreeMap;

use super::catalog::{Catalog, Home};
use super::{BACKUP_FOLDER, command, disk, quoted};
use crate::Error;

/// By drive, a clause that says what is the matter with it.
pub(crate) type Unusable = BTreeMap<usize, String>;

impl Catalog {
    /// The drives that a writer cannot use now.
    pub(crate) fn find_unusable(&self) -> Unusable {
        let held = self.room(self.present(self.geometry.entries()));
        let mut unusable = Unusable::new();
        for (&id, found) in &self.drives {
            let dir = found.dir.display();
            // A drive that is mounted elsewhere, with all its data, leaves an empty folder here.
            if !found.connected || held[id] > 0 && !found.folder.is_dir() {
                unusable.insert(id, format!("{dir} is missing"));
                continue;
            }
            let ours = [found.folder.clone(), found.folder.join(BACKUP_FOLDER), found.weights()];
            if let Err(cause) = ours.iter().try_for_each(|path| disk::check_writable(path)) {
                unusable.insert(id, format!("{dir} cannot be written ({cause})"));
            }
        }
        unusable
    }
}

impl Home {
    /// The error for a drive that is there without its file of weights.
    pub(crate) fn lost_file(&self, drive: usize) -> Error {
        let remedy = format!("run {}", command("verify --repair", &self.dir));
        Error::Unplugged { path: self.drives[&drive].weights(), remedy }
    }

    /// Names all of these drives at once, since a change cannot leave one of them in place.
    pub(crate) fn unusable_error(&self, unusable: &Unusable) -> Error {
        let causes = unusable.values().cloned().collect::<Vec<_>>().join(", and ");
        let relocate = command("drives relocate FOLDER", &self.dir);
        if unusable.contains_key(&0) {
            return Error::Invalid(format!(
                "{causes}; make the store's own folder writable, or copy it to another drive, \
                 disconnect the old one, and run `deltafin verify --repair` on the copy"
            ));
        }
        let mut remove = String::from("drives remove");
        for id in unusable.keys() {
            remove += &format!(" {}", quoted(&self.drives[id].dir));
        }
        let mut replace = command(&remove, &self.dir);
        let usable = self.manifest.drives.iter().filter(|drive| {
            !drive.leaving && drive.limit != Some(0) && !unusable.contains_key(&drive.id)
        });
        let lacking = self.manifest.copies.saturating_sub(usable.count());
        if lacking > 0 {
            let add = command(&format!("drives add{}", " FOLDER".repeat(lacking)), &self.dir);
            replace = format!("{add} for its replacement and then {replace}");
        }
        Error::Invalid(format!(
            "{causes}; if such a drive has failed, run {replace}; otherwise mount it for writing, \
             and if that is in another place, run {relocate}"
        ))
    }
}
