//! How an entry becomes present, durable, or absent again.
//!
//! An entry's bytes go to every copy first and its record second, so a killed process loses only
//! what it was in the middle of. Drives are flushed after every gigabyte rather than every entry.
//! Entries that were not flushed are read again by the next writer, in case the power was cut.

use std::mem;

use super::writer::StoreWriter;
use crate::store::format::catalog::Catalog;
use crate::store::format::disk::{self, Writable};
use crate::store::format::index::{self, Record, State};
use crate::store::format::placement::{Place, Placement};
use crate::{Error, Result};

const FLUSH_EVERY: u64 = 1 << 30;

impl StoreWriter {
    /// Mends the entries that were not flushed, and forgets those that no copy has.
    pub(crate) fn check_unflushed(&self) -> Result<()> {
        let catalog = &self.catalog;
        let mut scratch = catalog.scratch()?;
        let is_open = |place: &Place| self.weights.contains_key(&place.drive());
        for entry in catalog.geometry.entries() {
            let mut places = catalog.geometry.pieces(entry).flat_map(|p| catalog.placement.of(p));
            // An entry with a copy on a drive that is not open waits for a writer that has it.
            if catalog.index.state(entry) != State::Written || !places.all(is_open) {
                continue;
            }
            let mended = catalog.pieces(entry).iter().try_for_each(|stored| {
                self.mend(stored, catalog.placement.of(stored.piece), &mut scratch)
            });
            match mended {
                Ok(()) => self.unflushed.lock().0.push(entry),
                Err(Error::Damaged { .. }) => self.record(entry, State::Absent, None)?,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Declares an entry present, now that its bytes are written.
    pub(crate) fn commit(&self, entry: usize, record: &Record, bytes: u64) -> Result<()> {
        // A repaired entry stays durable, so that an interrupted repair cannot get it forgotten.
        if !self.catalog.index.has(entry) {
            self.record(entry, State::Written, Some(record))?;
        }
        let mut unflushed = self.unflushed.lock();
        unflushed.0.push(entry);
        unflushed.1 += bytes;
        if unflushed.1 < FLUSH_EVERY {
            return Ok(());
        }
        unflushed.1 = 0;
        drop(unflushed);
        self.sync()
    }

    fn record(&self, entry: usize, state: State, record: Option<&Record>) -> Result<()> {
        self.record_in(&self.index.lock(), entry, state, record)
    }

    fn record_in(
        &self,
        file: &Option<Writable>,
        entry: usize,
        state: State,
        record: Option<&Record>,
    ) -> Result<()> {
        self.catalog.index.set(entry, state, record);
        let (bytes, offset) = self.catalog.index.record_bytes(entry);
        file.iter().try_for_each(|file| file.write_at(&bytes, offset))
    }

    pub(crate) fn sync(&self) -> Result<()> {
        let entries = mem::take(&mut self.unflushed.lock().0);
        self.weights.values().try_for_each(Writable::sync)?;
        let file = self.index.lock();
        for entry in entries {
            if let Some(record) = self.catalog.index.get(entry) {
                self.record_in(&file, entry, State::Durable, Some(&record))?;
            }
        }
        file.iter().try_for_each(Writable::sync)
    }

    /// Makes everything so far safe from a power cut, and backs up the index. Dropping the writer
    /// does so too, but cannot report a failure.
    pub fn flush(&self) -> Result<()> {
        self.sync()?;
        let _unchanging = self.index.lock();
        let index = self.catalog.index.to_bytes();
        let folders = self.catalog.writable_folders();
        let mut backups = folders.iter().filter(|&folder| *folder != self.catalog.dir);
        backups.try_for_each(|folder| disk::replace(&folder.join(index::FILE), &index))
    }

    pub(crate) fn forget_entries(&self, entries: &[usize]) -> Result<()> {
        let Catalog { geometry, placement, .. } = &self.catalog;
        entries.iter().try_for_each(|&entry| self.record(entry, State::Absent, None))?;
        self.index.lock().iter().try_for_each(Writable::sync)?;
        for piece in entries.iter().flat_map(|&entry| geometry.pieces(entry)) {
            placement.of(piece).iter().try_for_each(|&place| self.release(piece, place))?;
        }
        Ok(())
    }

    /// Frees the space that was set aside for experts while the store was meant to be complete.
    pub(crate) fn release_absent_experts(&self) -> Result<()> {
        let Catalog { geometry, placement, index, .. } = &self.catalog;
        let mut kept = Placement::default();
        for entry in geometry.entries() {
            let is_kept = index.has(entry) || geometry.spine_entries().contains(&entry);
            for piece in geometry.pieces(entry) {
                kept.push(if is_kept { placement.of(piece) } else { &[] });
            }
        }
        for (&drive, file) in &self.weights {
            let len = file.len()?;
            for gap in kept.gaps(geometry, drive).into_iter().filter(|gap| gap.start < len) {
                file.punch(gap.start..gap.end.min(len))?;
            }
        }
        Ok(())
    }

    /// Frees the space of a copy that is no longer listed.
    pub(crate) fn release(&self, piece: usize, place: Place) -> Result<()> {
        let range = place.offset()..place.offset() + self.catalog.geometry.room(piece);
        self.weights.get(&place.drive()).map_or(Ok(()), |file| file.punch(range))
    }
}
