//! Which drive each volume is on.

use std::path::PathBuf;

use crate::MAX_DRIVES;
use crate::schedule::DriveSet;
#[cfg(feature = "emulation")]
use crate::{EmulatedDrive, Emulation, EmulationError};

/// The drives behind a list of volumes.
#[derive(Clone, Debug)]
pub struct Topology {
    /// For each volume, the drives that can read it.
    pub(crate) volumes: Vec<DriveSet>,
    #[cfg(feature = "emulation")]
    pub(crate) emulated: Vec<EmulatedDrive>,
    folders: Vec<PathBuf>,
}

impl Topology {
    /// Groups folders by their file system or APFS container. One that is missing counts as a drive.
    pub fn discover(volumes: &[PathBuf]) -> Self {
        let mut devices = Vec::new();
        let mut folders = Vec::new();
        let mut drive_of = |folder: &PathBuf| {
            let device = deltafin_sys::disk::pool(folder).ok();
            let known = devices.iter().position(|&other| device.is_some() && other == device);
            if known.is_none() && devices.len() < MAX_DRIVES {
                devices.push(device);
                folders.push(folder.clone());
            }
            DriveSet::of(known.unwrap_or(devices.len() - 1))
        };
        Self {
            volumes: volumes.iter().map(&mut drive_of).collect(),
            #[cfg(feature = "emulation")]
            emulated: Vec::new(),
            folders,
        }
    }

    /// Puts each folder on its own emulated drive, or a single folder on all of them.
    #[cfg(feature = "emulation")]
    pub fn emulate(volumes: &[PathBuf], emulation: &Emulation) -> Result<Self, EmulationError> {
        let emulated = emulation.drives.clone();
        let drives = emulated.len();
        let (volumes, folders) = match volumes {
            [only] => (vec![(0..drives).collect()], vec![only.clone(); drives]),
            _ if volumes.len() == drives => {
                ((0..drives).map(DriveSet::of).collect(), volumes.into())
            }
            _ => return Err(EmulationError::Mismatch { volumes: volumes.len(), drives }),
        };
        Ok(Self { volumes, emulated, folders })
    }

    /// A folder on each drive, in the order of the drives.
    pub fn folders(&self) -> &[PathBuf] {
        &self.folders
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn folders_on_one_device_share_a_drive_and_a_missing_one_does_not() {
        let dirs = [tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap()];
        let volumes = [dirs[0].path().into(), dirs[0].path().join("gone"), dirs[1].path().into()];
        let topology = Topology::discover(&volumes);
        assert_eq!(topology.volumes, [0, 1, 0].map(DriveSet::of));
        assert_eq!(topology.folders(), &volumes[..2]);
        assert!(Topology::emulate(&volumes, &"1,2".parse().unwrap()).is_err());
    }
}
