//! Moving a store's pieces to a placement that has been saved.
//!
//! Pieces are copied in batches, and after each batch the manifest records how far the move has
//! come. Only then are the old places freed, so at every moment the store opens and has all its bytes.

use std::fs;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::catalog::Catalog;
use super::headroom::Headroom;
use super::lock::{self, Lock};
use super::manifest::placement_file;
use super::parallel::{self, Meter, Progress};
use super::placement::Placement;
use super::{BACKUP_FOLDER, DRAFT_FILE, StoreWriter, WEIGHTS_FILE, disk, owner};
use crate::{Error, Result};

/// The most that an interruption makes us copy again, and that a drive holds twice.
const BATCH_BYTES: u64 = 4 << 30;
/// A small store moves in about this many batches, since its drives may be as tight.
const LEAST_BATCHES: u64 = 8;

/// Returns the bytes written.
pub(super) fn carry_out(
    writer: &mut StoreWriter,
    target: &Placement,
    force: bool,
    progress: Progress,
) -> Result<u64> {
    let Catalog { geometry, placement: old, index, .. } = writer.catalog.clone();
    free_gaps(writer)?;
    let lens = target.file_lens(&geometry);
    for (&drive, file) in &writer.weights {
        file.set_len(file.len()?.max(lens[drive]))?;
    }
    let bytes = |entry: usize| -> u64 {
        let pieces = geometry.pieces(entry).filter(|_| index.has(entry));
        pieces.map(|piece| old.gained(target, piece).len() as u64 * geometry.room(piece)).sum()
    };
    let total = geometry.entries().map(bytes).sum();
    let meter = Meter::new(total, progress);
    let mut entries = geometry.entries();
    while !entries.is_empty() {
        let (start, mut size) = (entries.start, 0);
        let mut headroom = Headroom::of(&writer.catalog)?;
        while !entries.is_empty() && size <= BATCH_BYTES.min(total / LEAST_BATCHES) {
            if !headroom.take(&writer.catalog, target, entries.start) && size > 0 {
                break;
            }
            size += bytes(entries.start);
            entries.start += 1;
        }
        let batch = start..entries.start;
        let pieces = geometry.pieces(batch.start).start..geometry.pieces(batch.end - 1).end;
        let copied = copy(writer, target, batch, force, |entry| meter.add(bytes(entry)));
        if let Err(error) = copied.and_then(|()| writer.sync()) {
            // If a drive is full, even a change of plan needs room for its small files.
            for piece in pieces {
                old.gained(target, piece).into_iter().for_each(|p| _ = writer.release(piece, p));
            }
            return Err(error);
        }
        let shelf = &mut writer.catalog.shelf;
        if let Some(moving) = &mut shelf.manifest.moving {
            moving.done = moving.done.max(pieces.end);
        }
        shelf.save()?;
        for piece in pieces {
            target.gained(&old, piece).into_iter().try_for_each(|p| writer.release(piece, p))?;
        }
    }
    let Catalog { shelf, placement, .. } = &mut writer.catalog;
    *placement = Arc::new(target.clone());
    if let Some(moving) = shelf.manifest.moving.take() {
        shelf.manifest.files.remove(&placement_file(shelf.manifest.placement));
        shelf.manifest.placement = moving.to;
    }
    shelf.save()?;
    Ok(total)
}

fn copy(
    writer: &StoreWriter,
    target: &Placement,
    entries: Range<usize>,
    force: bool,
    done: impl Fn(usize) + Sync,
) -> Result<()> {
    let catalog = &writer.catalog;
    parallel::for_each(
        catalog,
        entries,
        || writer.scratch(),
        |scratch, entry| {
            for stored in catalog.pieces(entry) {
                let places = catalog.placement.gained(target, stored.piece);
                match places.first().map(|_| writer.copy(&stored, &places, scratch)) {
                    // The checksums stay, so the gap is damage like any other, which a repair fills.
                    Some(Err(Error::Damaged { .. })) if force => {}
                    Some(Err(error)) => return Err(error),
                    _ => {}
                }
            }
            done(entry);
            Ok(())
        },
    )
}

/// Frees all the space that the present placement does not use.
fn free_gaps(writer: &StoreWriter) -> Result<()> {
    let Catalog { geometry, placement, .. } = &writer.catalog;
    for (&drive, file) in &writer.weights {
        for gap in placement.gaps(geometry, drive) {
            if gap.end == u64::MAX { file.set_len(gap.start) } else { file.punch(gap) }?;
        }
    }
    Ok(())
}

/// Frees whatever an interruption left unfreed, and drops the drives that are empty now.
pub(super) fn clean_up(writer: &mut StoreWriter) -> Result<()> {
    free_gaps(writer)?;
    let shelf = &mut writer.catalog.shelf;
    for drive in shelf.manifest.drives.iter().filter(|drive| drive.leaving) {
        let folder = &shelf.drives[&drive.id].folder;
        if let Err(error) = delete_folder(folder) {
            tracing::warn!("{error}; the store no longer needs {}", folder.display());
        }
    }
    shelf.manifest.drives.retain(|drive| !drive.leaving);
    shelf.save()
}

/// Deletes our files from a drive, and their folder unless somebody has put more in it.
fn delete_folder(folder: &Path) -> Result<()> {
    if !folder.symlink_metadata().is_ok_and(|metadata| metadata.is_dir()) {
        return Ok(());
    }
    let _lock = Lock::write(folder)?;
    disk::remove(&folder.join(WEIGHTS_FILE))?;
    let _ = fs::remove_dir_all(folder.join(BACKUP_FOLDER));
    // The first is what keeps Spotlight away.
    for name in [".metadata_never_index", owner::FILE, DRAFT_FILE, lock::FILE] {
        disk::remove(&folder.join(name))?;
    }
    let _ = fs::remove_dir(folder);
    Ok(())
}
