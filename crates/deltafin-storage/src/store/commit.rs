//! How an entry becomes present, durable, or absent again.
//!
//! An entry's bytes go to every copy first and its record second, so a killed process loses only
//! what it was in the middle of. Drives are flushed after every gigabyte rather than every entry.
//! Entries that were not flushed are read again by the next writer, in case the power was cut.

use std::mem;

use super::StoreWriter;
use super::catalog::Catalog;
use super::disk::{self, Writable};
use super::index::{self, Record, State};
use super::pieces::each_run;
use super::placement::Place;
use crate::Result;

const FLUSH_EVERY: u64 = 1 << 30;

impl StoreWriter {
    pub(super) fn check_unflushed(&self) -> Result<()> {
        let catalog = &self.catalog;
        let mut scratch = self.scratch()?;
        for entry in
            catalog.geometry.entries().filter(|&e| catalog.index.state(e) == State::Written)
        {
            let sound = catalog.pieces(entry).iter().all(|stored| {
                let places = catalog.placement.of(stored.piece).iter();
                places.filter(|place| self.weights.contains_key(&place.drive())).all(|&place| {
                    each_run(
                        &catalog.blob_at(stored, &[place]),
                        stored,
                        &mut scratch,
                        |_, _| Ok(()),
                    )
                    .is_ok()
                })
            });
            if sound {
                self.unflushed.lock().0.push(entry);
            } else {
                self.record(entry, State::Absent, None)?;
            }
        }
        Ok(())
    }

    /// Declares an entry present, now that its bytes are written.
    pub(super) fn commit(&self, entry: usize, record: &Record, bytes: u64) -> Result<()> {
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
        file: &Writable,
        entry: usize,
        state: State,
        record: Option<&Record>,
    ) -> Result<()> {
        self.catalog.index.set(entry, state, record);
        let (bytes, offset) = self.catalog.index.record_bytes(entry);
        file.write_at(&bytes, offset)
    }

    pub(super) fn sync(&self) -> Result<()> {
        let entries = mem::take(&mut self.unflushed.lock().0);
        self.weights.values().try_for_each(Writable::sync)?;
        let file = self.index.lock();
        for entry in entries {
            if let Some(record) = self.catalog.index.get(entry) {
                self.record_in(&file, entry, State::Durable, Some(&record))?;
            }
        }
        file.sync()
    }

    /// Makes everything so far safe from a power cut, and backs up the index. Dropping the writer
    /// does so too, but cannot report a failure.
    pub(crate) fn flush(&self) -> Result<()> {
        self.sync()?;
        let _unchanging = self.index.lock();
        let index = self.catalog.index.to_bytes();
        let backups = self.catalog.folders().into_iter().skip(1);
        backups.into_iter().try_for_each(|folder| disk::replace(&folder.join(index::FILE), &index))
    }

    pub(super) fn forget_entries(&self, entries: &[usize]) -> Result<()> {
        let Catalog { geometry, placement, .. } = &self.catalog;
        entries.iter().try_for_each(|&entry| self.record(entry, State::Absent, None))?;
        self.index.lock().sync()?;
        for piece in entries.iter().flat_map(|&entry| geometry.pieces(entry)) {
            placement.of(piece).iter().try_for_each(|&place| self.release(piece, place))?;
        }
        Ok(())
    }

    /// Frees the space of a copy that is no longer listed.
    pub(super) fn release(&self, piece: usize, place: Place) -> Result<()> {
        let range = place.offset()..place.offset() + self.catalog.geometry.room(piece);
        self.weights.get(&place.drive()).map_or(Ok(()), |file| file.punch(range))
    }
}
