//! The room that a move needs on the way.
//!
//! A placement fits once it is reached. But a full drive may be due to take pieces before it has
//! given others away, and other programs may have used its space since the plan was made.

use std::collections::BTreeMap;

use crate::Result;
use crate::store::format::catalog::Catalog;
use crate::store::format::disk::{self, Volume};
use crate::store::format::placement::{MAX_DRIVES, Placement};
use crate::store::write::plan::overhead;

/// The bytes that each file system can still take.
pub(crate) struct Headroom {
    /// For each drive that stays, its file system.
    devices: [Option<u64>; MAX_DRIVES],
    free: BTreeMap<u64, u64>,
}

impl Headroom {
    pub(crate) fn of(catalog: &Catalog) -> Result<Self> {
        let (mut devices, mut free) = ([None; MAX_DRIVES], BTreeMap::new());
        let overhead = overhead(&catalog.manifest, &catalog.geometry);
        for drive in catalog.manifest.drives.iter().filter(|drive| !drive.leaving) {
            let volume = Volume::of(&catalog.drives[&drive.id].dir)?;
            devices[drive.id] = Some(volume.device);
            let free = free.entry(volume.device).or_insert(volume.free);
            *free = free.saturating_sub(overhead);
        }
        Ok(Self { devices, free })
    }

    /// Books the places that an entry gains in `target`, unless there is no room for all of them.
    pub(crate) fn take(&mut self, catalog: &Catalog, target: &Placement, entry: usize) -> bool {
        let mut free = self.free.clone();
        for (drive, bytes) in gains(catalog, &catalog.placement, target, entry) {
            let free = self.devices[drive].and_then(|device| free.get_mut(&device));
            match free.filter(|free| **free >= bytes) {
                Some(free) => *free -= bytes,
                None => return false,
            }
        }
        self.free = free;
        true
    }

    fn give(&mut self, drive: usize, bytes: u64) {
        if let Some(free) = self.devices[drive].and_then(|device| self.free.get_mut(&device)) {
            *free = free.saturating_add(bytes);
        }
    }
}

/// The drive and size of each place that an entry has in `to` and not in `from`.
fn gains(catalog: &Catalog, from: &Placement, to: &Placement, entry: usize) -> Vec<(usize, u64)> {
    let pieces = catalog.geometry.pieces(entry).filter(|_| catalog.index.has(entry));
    let of = |piece| {
        let room = catalog.geometry.room(piece);
        from.gained(to, piece).into_iter().map(move |place| (place.drive(), room))
    };
    pieces.flat_map(of).collect()
}

/// As much of `target` as one pass over the entries has room for. The rest stay where they are.
pub(crate) fn within_reach(catalog: &Catalog, target: &Placement) -> Result<Placement> {
    let geometry = &catalog.geometry;
    let mut headroom = Headroom::of(catalog)?;
    // A move begins by freeing all that is not in the placement.
    let held = catalog.room(catalog.present(geometry.entries()));
    for (&drive, found) in &catalog.drives {
        headroom.give(drive, disk::allocated(&found.weights()).saturating_sub(held[drive]));
    }
    let mut reached = Placement::default();
    for entry in geometry.entries() {
        let moves = headroom.take(catalog, target, entry);
        let placement = if moves { target } else { &catalog.placement };
        geometry.pieces(entry).for_each(|piece| reached.push(placement.of(piece)));
        for (drive, bytes) in gains(catalog, placement, &catalog.placement, entry) {
            headroom.give(drive, bytes);
        }
    }
    Ok(reached)
}
