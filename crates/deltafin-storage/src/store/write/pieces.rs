//! Getting the bytes of pieces to their places.

use std::ops::Range;

use deltafin_io::Slot;

use super::writer::StoreWriter;
use crate::Result;
use crate::store::format::catalog::{Catalog, Stored, each_run, padded};
use crate::store::format::placement::Place;

impl StoreWriter {
    /// Writes an expert to all its places, neighbouring pieces in one request.
    pub(crate) fn write_pieces(&self, entry: usize, bytes: &[u8]) -> Result<()> {
        let Catalog { geometry, placement, .. } = &self.catalog;
        let mut writes: Vec<(usize, u64, Range<usize>)> = Vec::new();
        let starts = (0..bytes.len()).step_by(geometry.piece_bytes);
        for (piece, start) in geometry.pieces(entry).zip(starts) {
            let end = bytes.len().min(start + geometry.piece_bytes);
            for place in self.writable(placement.of(piece))? {
                let continues = |(drive, offset, range): &&mut (usize, u64, Range<usize>)| {
                    (*drive, *offset + range.len() as u64, range.end)
                        == (place.drive(), place.offset(), start)
                };
                match writes.iter_mut().find(continues) {
                    Some((.., range)) => range.end = end,
                    None => writes.push((place.drive(), place.offset(), start..end)),
                }
            }
        }
        writes
            .into_iter()
            .try_for_each(|(d, at, range)| self.weights[&d].write_at(&bytes[range], at))
    }

    /// Those of `places` whose drives are open, which must be at least one.
    fn writable(&self, places: &[Place]) -> Result<Vec<Place>> {
        let open = places.iter().filter(|place| self.weights.contains_key(&place.drive()));
        let open: Vec<_> = open.copied().collect();
        if open.is_empty() {
            return Err(self.catalog.unusable_error(&self.catalog.unusable));
        }
        Ok(open)
    }

    /// Fails unless each piece of `entries` has a place that can be written.
    pub(crate) fn reachable(&self, entries: Range<usize>) -> Result<()> {
        let mut pieces = entries.flat_map(|entry| self.catalog.geometry.pieces(entry));
        pieces.try_for_each(|piece| self.writable(self.catalog.placement.of(piece)).map(drop))
    }

    /// Writes aligned bytes at `offset` within each of `places`.
    pub(crate) fn write_at(&self, places: &[Place], offset: u64, bytes: &[u8]) -> Result<()> {
        let write = |p: &Place| self.weights[&p.drive()].write_at(bytes, p.offset() + offset);
        self.writable(places)?.iter().try_for_each(write)
    }

    /// Writes aligned bytes at `offset` within a spine entry, to every copy of the pieces there.
    pub(crate) fn write_spine_at(
        &self,
        entry: usize,
        mut offset: u64,
        mut bytes: &[u8],
    ) -> Result<()> {
        let Catalog { geometry, placement, .. } = &self.catalog;
        let step = geometry.spine_piece_bytes;
        while !bytes.is_empty() {
            let piece = geometry.pieces(entry).start + (offset / step) as usize;
            let (now, later) = bytes.split_at(bytes.len().min((step - offset % step) as usize));
            self.write_at(placement.of(piece), offset % step, now)?;
            (offset, bytes) = (offset + now.len() as u64, later);
        }
        Ok(())
    }

    /// Copies a piece from whichever of its copies are sound to `targets`.
    pub(crate) fn copy(
        &self,
        stored: &Stored,
        targets: &[Place],
        scratch: &mut Slot,
    ) -> Result<()> {
        let blob = self.catalog.blob(stored);
        each_run(&blob, stored, scratch, |offset, bytes| self.write_at(targets, offset, bytes))
    }

    /// Copies those blocks of a piece that some copy still has, for a piece that is not whole.
    pub(crate) fn copy_sound_blocks(
        &self,
        stored: &Stored,
        targets: &[Place],
        scratch: &mut Slot,
    ) -> Result<()> {
        let blob = self.catalog.blob(stored);
        for offset in (0..stored.len).step_by(stored.block) {
            let len = stored.block.min((stored.len - offset) as usize);
            if blob.read(scratch, offset, len).is_ok() {
                self.write_at(targets, offset, padded(scratch, len))?;
            }
        }
        Ok(())
    }

    /// Writes the copy at `place` again from the piece's sound blocks, and reads it back.
    pub(crate) fn rewrite(&self, stored: &Stored, place: Place, scratch: &mut Slot) -> Result<()> {
        self.copy(stored, &[place], scratch)?;
        if self.catalog.is_sound(stored, &[place], scratch) {
            return Ok(());
        }
        let file = self.catalog.drives[&place.drive()].weights();
        let cause = format!("{} does not give back what was written to it", file.display());
        Err(self.catalog.unusable_error(&[(place.drive(), cause)].into()))
    }

    /// Reads the copy at each of `places`, and rewrites those that are not sound.
    pub(crate) fn mend(&self, stored: &Stored, places: &[Place], scratch: &mut Slot) -> Result<()> {
        for &place in places {
            if !self.catalog.is_sound(stored, &[place], scratch) {
                self.rewrite(stored, place, scratch)?;
            }
        }
        Ok(())
    }
}
