//! Where the copies of each piece lie.

use std::ops::Range;

use super::geometry::{ALIGN, Geometry};

const MAGIC: &[u8; 8] = b"DFPLAC\x01\x00";
/// Drives are numbered below this, so that a set of them is one word.
pub(crate) const MAX_DRIVES: usize = 64;

/// Some of a store's drives, by number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct DriveSet(u64);

impl DriveSet {
    pub(crate) fn has(self, drive: usize) -> bool {
        drive < MAX_DRIVES && self.0 >> drive & 1 == 1
    }

    pub(crate) fn add(&mut self, drive: usize) {
        self.0 |= 1 << drive;
    }

    pub(crate) fn remove(&mut self, drive: usize) {
        self.0 &= !(1 << drive);
    }

    pub(crate) fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    pub(crate) fn iter(mut self) -> impl Iterator<Item = usize> {
        std::iter::from_fn(move || {
            let drive = (self.0 != 0).then(|| self.0.trailing_zeros() as usize)?;
            self.remove(drive);
            Some(drive)
        })
    }
}

impl FromIterator<usize> for DriveSet {
    fn from_iter<I: IntoIterator<Item = usize>>(drives: I) -> Self {
        Self(drives.into_iter().fold(0, |set, drive| set | 1 << drive))
    }
}

/// One copy of a piece: a drive, and an offset into that drive's file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    drive: u8,
    /// In units of [`ALIGN`]. Kept as bytes, so that millions of places need no padding.
    block: [u8; 4],
}

impl Place {
    /// `None` past 64 TiB.
    pub(crate) fn new(drive: usize, offset: u64) -> Option<Self> {
        let block = u32::try_from(offset / ALIGN as u64).ok()?;
        Some(Self { drive: drive as u8, block: block.to_le_bytes() })
    }

    pub(crate) fn drive(self) -> usize {
        self.drive.into()
    }

    pub(crate) fn offset(self) -> u64 {
        u64::from(u32::from_le_bytes(self.block)) * ALIGN as u64
    }
}

/// For each piece, its required copies and then any spare ones.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Placement {
    ends: Vec<u32>,
    places: Vec<Place>,
}

impl Placement {
    /// Appends the next piece.
    pub(crate) fn push(&mut self, places: &[Place]) {
        self.places.extend(places);
        self.ends.push(self.places.len() as u32);
    }

    /// A piece's copies. There are none in the placement of a store that does not exist yet.
    pub(crate) fn of(&self, piece: usize) -> &[Place] {
        let Some(&end) = self.ends.get(piece) else { return &[] };
        let start = piece.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.places[start as usize..end as usize]
    }

    /// Whether some piece has copies on both of these drives.
    pub(crate) fn shares(&self, drives: [usize; 2]) -> bool {
        let is_on = |piece, drive| self.of(piece).iter().any(|place| place.drive() == drive);
        (0..self.ends.len()).any(|piece| drives.iter().all(|&drive| is_on(piece, drive)))
    }

    /// The places that a piece has in `target` and not here.
    pub(crate) fn gained(&self, target: &Self, piece: usize) -> Vec<Place> {
        target.of(piece).iter().copied().filter(|place| !self.of(piece).contains(place)).collect()
    }

    /// The state of a move from here to `target`, of which the first `done` pieces have arrived.
    pub(crate) fn part_way(&self, target: &Self, done: usize) -> Self {
        let mut merged = Self::default();
        for piece in 0..self.ends.len() {
            merged.push(if piece < done { target } else { self }.of(piece));
        }
        merged
    }

    /// The parts of a drive's file that no piece uses, ascending. The last has no end.
    pub(crate) fn gaps(&self, geometry: &Geometry, drive: usize) -> Vec<Range<u64>> {
        let mut used = Vec::new();
        for piece in 0..self.ends.len() {
            let here = self.of(piece).iter().filter(|place| place.drive() == drive);
            used.extend(here.map(|place| (place.offset(), geometry.room(piece))));
        }
        used.sort_unstable();
        let mut gaps = Vec::new();
        let mut end = 0;
        for (offset, room) in used {
            if offset > end {
                gaps.push(end..offset);
            }
            end = end.max(offset + room);
        }
        gaps.push(end..u64::MAX);
        gaps
    }

    /// The length that each drive's file needs.
    pub(crate) fn file_lens(&self, geometry: &Geometry) -> [u64; MAX_DRIVES] {
        let mut lens = [0; MAX_DRIVES];
        for piece in 0..self.ends.len() {
            for place in self.of(piece) {
                let len = &mut lens[place.drive()];
                *len = (place.offset() + geometry.room(piece)).max(*len);
            }
        }
        lens
    }

    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        for piece in 0..self.ends.len() {
            bytes.push(self.of(piece).len() as u8);
            for place in self.of(piece) {
                bytes.push(place.drive);
                bytes.extend(place.block);
            }
        }
        bytes
    }

    /// `None` unless the file gives each of `pieces` one or more copies, on different `drives`.
    pub(crate) fn parse(bytes: &[u8], pieces: usize, drives: DriveSet) -> Option<Self> {
        let mut rest = bytes.strip_prefix(MAGIC)?;
        let mut placement = Self::default();
        for _ in 0..pieces {
            let count = usize::from(*rest.split_off_first().filter(|&&count| count > 0)?);
            let mut unused = drives;
            for &[drive, block @ ..] in rest.split_off(..5 * count)?.as_chunks::<5>().0 {
                unused.has(drive.into()).then(|| unused.remove(drive.into()))?;
                placement.places.push(Place { drive, block });
            }
            placement.push(&[]);
        }
        rest.is_empty().then_some(placement)
    }
}
