//! What to read, from where, and where it lands.

use std::path::Path;
use std::sync::Arc;

use crate::BLOCK;

/// The CRC-32C of `bytes`, which is what a [`Check`] holds.
pub fn checksum(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// What the bytes of a piece are checked against, at every read.
#[derive(Clone, Debug)]
pub enum Check {
    /// Nothing. Readers may cut such a piece into parts, and share them out between its copies.
    None,
    /// One checksum of the whole piece.
    Whole(u32),
    /// A checksum for each run of this many bytes. The last run may be shorter.
    Blocks(usize, Arc<[u32]>),
}

impl Check {
    pub(crate) fn is_some(&self) -> bool {
        !matches!(self, Self::None)
    }

    pub(crate) fn passes(&self, bytes: &[u8]) -> bool {
        match self {
            Self::None => true,
            Self::Whole(sum) => checksum(bytes) == *sum,
            Self::Blocks(len, sums) => bytes.chunks(*len).map(checksum).eq(sums.iter().copied()),
        }
    }
}

/// One copy of a piece.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    /// Which of the reader's volumes (folders, each on one drive) holds the file.
    pub volume: usize,
    /// The file. Readers open it on demand, and keep a bounded number of files open.
    pub path: Arc<Path>,
    /// Where the piece starts in the file.
    pub offset: u64,
}

/// Bytes that are placed, checked and read as one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Piece {
    /// Where the first byte lands in the slot.
    pub at: usize,
    /// The length, without padding.
    pub len: usize,
    /// How a read of it is checked.
    pub check: Check,
    /// The places that hold these bytes.
    pub copies: Vec<Location>,
}

/// The pieces that fill one slot.
///
/// Direct reads are widened to whole blocks, so the plan chooses where each piece lands: at the
/// next free block, plus the piece's offset within its block of the file. Pieces that start on a
/// block and are whole blocks long therefore lie back to back.
#[derive(Clone, Debug, Default)]
pub struct ReadPlan {
    pub(crate) pieces: Vec<Piece>,
    end: usize,
}

impl ReadPlan {
    /// A plan with no pieces.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most slot bytes that a piece of `len` bytes takes, whatever its offset in the file.
    /// One that starts on a block takes a block less, as does [`reserve`](Self::reserve).
    pub const fn span(len: usize) -> usize {
        len.next_multiple_of(BLOCK) + BLOCK
    }

    /// Adds a piece, and returns where its first byte lands in the slot.
    ///
    /// Copies should start at the same offset within a block. One that differs from the first
    /// still reads correctly, at the cost of a copy in memory.
    pub fn push(&mut self, len: usize, check: Check, copies: Vec<Location>) -> usize {
        let lead = copies.first().map_or(0, |copy| (copy.offset % BLOCK as u64) as usize);
        let at = self.reserve(lead.saturating_add(len)).saturating_add(lead);
        self.pieces.push(Piece { at, len, check, copies });
        at
    }

    /// Sets aside `len` bytes that no read touches, and returns where they start.
    pub fn reserve(&mut self, len: usize) -> usize {
        let start = self.end;
        let blocks = len.checked_next_multiple_of(BLOCK).unwrap_or(usize::MAX);
        self.end = start.saturating_add(blocks);
        start
    }

    /// The pieces, in the order that they were added.
    pub fn pieces(&self) -> &[Piece] {
        &self.pieces
    }

    /// The size of the slot that the plan needs.
    pub fn slot_bytes(&self) -> usize {
        self.end
    }

    /// The bytes to be read, without padding.
    pub fn payload_bytes(&self) -> usize {
        self.pieces.iter().map(|piece| piece.len).sum()
    }
}

impl AsRef<Self> for ReadPlan {
    fn as_ref(&self) -> &Self {
        self
    }
}
