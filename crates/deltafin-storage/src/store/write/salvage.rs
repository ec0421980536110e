//! Putting a damaged expert together from its sound pieces and a download of the rest.

use std::ops::Range;

use deltafin_io::Slot;

use super::writer::StoreWriter;
use crate::scale4::{Bases, RAW};
use crate::store::format::index::Record;
use crate::{Downloader, ExpertSpec, Result, ShardRange, scale4};

impl StoreWriter {
    /// An expert's released bytes. The caller must check them against `record`.
    pub(crate) fn salvage(
        &self,
        entry: usize,
        record: Record,
        fetch: &dyn Downloader,
    ) -> Result<Vec<u8>> {
        let (catalog, geometry) = (&self.catalog, &self.catalog.geometry);
        let (spec, bases) = (&geometry.spec, record.bases);
        let mut slot = self.allocate(geometry.expert_room())?;
        let (mut scratch, mut bad) = (Slot::default(), Vec::new());
        for stored in catalog.stored(entry, record) {
            let range = stored.start as usize..(stored.start + stored.len) as usize;
            match catalog.blob(&stored).read(&mut scratch, 0, range.len()) {
                Ok(bytes) => slot[range].copy_from_slice(bytes),
                Err(_) => bad.push(range),
            }
        }
        scale4::expand(spec, bases, &mut slot);
        let parts: Vec<_> = scale4::parts(spec).into_iter().map(|part| &slot[part]).collect();
        let mut bytes = parts.concat();
        let (layer, expert) = geometry.expert_of(entry);
        let whole = catalog.contents.expert_ranges(layer, expert)?;
        for range in behind(spec, bases, &bad) {
            let fetched = catalog.download(fetch, &within(&whole, &range))?;
            bytes[range].copy_from_slice(&fetched);
        }
        Ok(bytes)
    }
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> Option<Range<usize>> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|both| !both.is_empty())
}

/// The ranges of the released expert from which the `bad` ranges of the stored one were made.
fn behind(spec: &ExpertSpec, bases: Bases, bad: &[Range<usize>]) -> Vec<Range<usize>> {
    let mut ranges: Vec<Range<usize>> = Vec::new();
    let planes_start = 3 * spec.weight_bytes();
    let (mut released, mut plane) = (0, planes_start);
    for (number, part) in scale4::parts(spec).into_iter().enumerate() {
        // A byte in scale4 form stands for two released ones.
        let (mut stored, mut factor) = (part.clone(), 1);
        if part.start >= planes_start {
            factor = if bases[number / 2] == RAW { 1 } else { 2 };
            stored = plane..plane + part.len() / factor;
            plane = stored.end;
        }
        for lost in bad.iter().filter_map(|range| overlap(range, &stored)) {
            let [start, end] =
                [lost.start, lost.end].map(|at| released + (at - stored.start) * factor);
            match ranges.last_mut() {
                Some(last) if last.end == start => last.end = end,
                _ => ranges.push(start..end),
            }
        }
        released += part.len();
    }
    ranges
}

/// Where `wanted` lies in the shards, if `whole` is read back to back.
fn within(whole: &[ShardRange], wanted: &Range<usize>) -> Vec<ShardRange> {
    let mut end = 0;
    let cut = |range: &ShardRange| {
        let start = end;
        end += range.len as usize;
        let both = overlap(&(start..end), wanted)?;
        let offset = range.offset + (both.start - start) as u64;
        Some(ShardRange { offset, len: both.len() as u64, ..*range })
    };
    whole.iter().filter_map(cut).collect()
}
