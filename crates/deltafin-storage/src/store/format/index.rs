//! Which entries are present, and their checksums.
//!
//! Every entry has a record of fixed place and size, with a checksum of its own. So the file does
//! not depend on the order of writing, never grows, and a torn or damaged record costs one entry.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use deltafin_io::checksum;
use deltafin_sys::file::PositionedIo;
use parking_lot::RwLock;

use super::disk;
use super::geometry::Geometry;
use crate::scale4::{Bases, RAW};

pub(crate) const FILE: &str = "index.bin";
const MAGIC: &[u8; 8] = b"DFINDX\x01\x00";

/// The size of a record with `sums` checksums: state, bases, sums, and its own checksum.
pub(crate) const fn record_bytes(sums: usize) -> usize {
    4 + 4 * sums + 4
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Absent = 0,
    /// Every copy was written, which a killed process does not undo but a power cut may.
    Written = 1,
    /// Every copy has reached its drive.
    Durable = 2,
}

/// What is known of an entry that is present.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Record {
    pub(crate) bases: Bases,
    /// One for each piece of an expert, or each checked block of a spine entry.
    pub(crate) sums: Vec<u32>,
}

impl Record {
    /// Identifies the entry's bytes.
    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        self.bases.into_iter().chain(self.sums.iter().flat_map(|sum| sum.to_le_bytes())).collect()
    }
}

pub(crate) struct Index {
    geometry: Arc<Geometry>,
    /// The records, all of them valid.
    records: RwLock<Vec<u8>>,
}

impl Index {
    /// An index in which nothing is present.
    pub(crate) fn empty(geometry: Arc<Geometry>) -> Self {
        let len = geometry.record(geometry.entries().end - 1).end;
        let index = Self { geometry, records: RwLock::new(vec![0; len]) };
        index.geometry.entries().for_each(|entry| index.set(entry, State::Absent, None));
        index
    }

    /// Takes each record from the first of `folders` in which it is sound. Returns whether that
    /// was the first folder for all of them. An entry with no sound record stays as it was.
    pub(crate) fn load(&self, folders: &[PathBuf]) -> bool {
        let mut records = self.records.write();
        let mut wanted: Vec<usize> = self.geometry.entries().collect();
        for (tried, folder) in folders.iter().enumerate() {
            let file = disk::read(&folder.join(FILE), (MAGIC.len() + records.len()) as u64);
            let file = file.unwrap_or_default();
            let found = file.get(MAGIC.len()..).unwrap_or_default();
            wanted.retain(|&entry| {
                let range = self.geometry.record(entry);
                let sound = found.get(range.clone()).filter(|record| is_sound(entry, record));
                sound.map(|record| records[range].copy_from_slice(record)).is_none()
            });
            if wanted.is_empty() {
                return tried == 0;
            }
        }
        false
    }

    /// Reads one record again, since another process may have written it.
    pub(crate) fn refresh(&self, folder: &Path, entry: usize) {
        let range = self.geometry.record(entry);
        let mut record = vec![0; range.len()];
        let at = (MAGIC.len() + range.start) as u64;
        let read = File::open(folder.join(FILE)).and_then(|f| f.read_exact_at(&mut record, at));
        if read.is_ok() && is_sound(entry, &record) {
            self.records.write()[range].copy_from_slice(&record);
        }
    }

    /// The whole file.
    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        [&MAGIC[..], &self.records.read()].concat()
    }

    /// An entry's record, and its offset in the file.
    pub(crate) fn record_bytes(&self, entry: usize) -> (Vec<u8>, u64) {
        let range = self.geometry.record(entry);
        let at = (MAGIC.len() + range.start) as u64;
        (self.records.read()[range].to_vec(), at)
    }

    pub(crate) fn state(&self, entry: usize) -> State {
        match self.records.read()[self.geometry.record(entry).start] {
            1 => State::Written,
            2 => State::Durable,
            _ => State::Absent,
        }
    }

    pub(crate) fn has(&self, entry: usize) -> bool {
        self.state(entry) != State::Absent
    }

    pub(crate) fn get(&self, entry: usize) -> Option<Record> {
        let records = self.records.read();
        let [[1 | 2, bases @ ..], sums @ .., _] =
            records[self.geometry.record(entry)].as_chunks::<4>().0
        else {
            return None;
        };
        Some(Record { bases: *bases, sums: sums.iter().map(|&s| u32::from_le_bytes(s)).collect() })
    }

    /// Changes a record in memory.
    pub(crate) fn set(&self, entry: usize, state: State, record: Option<&Record>) {
        let range = self.geometry.record(entry);
        let mut bytes = vec![state as u8];
        bytes.extend(record.map_or([RAW; 3], |record| record.bases));
        bytes.extend(record.iter().flat_map(|r| &r.sums).flat_map(|sum| sum.to_le_bytes()));
        bytes.resize(range.len() - 4, 0);
        bytes.extend(sum(entry, &bytes));
        self.records.write()[range].copy_from_slice(&bytes);
    }
}

/// Includes the entry's number, so that a record in the wrong place is not sound.
fn sum(entry: usize, body: &[u8]) -> [u8; 4] {
    (checksum(body) ^ entry as u32).to_le_bytes()
}

fn is_sound(entry: usize, record: &[u8]) -> bool {
    let (body, stored) = record.split_at(record.len() - 4);
    stored == sum(entry, body)
}
