//! One slot's pieces, and how far each has got.

use std::ops::Range;

use super::{DriveSet, Outcome};
use crate::{BLOCK, Cause, CopyFailure, Location, Piece, ReadError, ReadPlan};

/// A piece without a checksum is cut so that drives can share the job and prefetches give way soon.
const PARTS_PER_JOB: usize = 16;
const SHORTEST_PART: usize = 128 << 10;
const LONGEST_PART: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum PartState {
    Pending,
    Reading { drive: usize, late_at: f64 },
    Done,
}

/// A piece, or a cut of one. The blocks that two parts touch in the slot never overlap.
#[derive(Debug)]
pub(super) struct Part {
    piece: usize,
    pub(super) at: usize,
    pub(super) len: usize,
    /// The drives that may be asked for it.
    pub(super) holders: DriveSet,
    pub(super) state: PartState,
}

struct Attempt {
    part: usize,
    copy: usize,
    drive: usize,
    failure: CopyFailure,
}

pub(super) struct Job<T> {
    pub(super) id: u64,
    /// Changes when the job moves to other memory, which disowns the reads in flight.
    pub(super) serial: u64,
    pub(super) tag: T,
    pub(super) parts: Vec<Part>,
    pub(super) bytes: usize,
    pub(super) pending: usize,
    pub(super) reading: usize,
    /// Whether any part may have only one holder. Without it, a long queue is slow to plan.
    pub(super) has_unshared: bool,
    /// Set when no more reads are to start.
    pub(super) stopped: Option<Outcome>,
    failed: Vec<Attempt>,
}

impl<T: AsRef<ReadPlan>> Job<T> {
    pub(super) fn new(id: u64, serial: u64, tag: T, volumes: &[DriveSet]) -> Self {
        let plan = tag.as_ref();
        let bytes = plan.payload_bytes();
        let step =
            (bytes / PARTS_PER_JOB).clamp(SHORTEST_PART, LONGEST_PART).next_multiple_of(BLOCK);
        let mut parts = Vec::with_capacity(plan.pieces.len().max(PARTS_PER_JOB + 1));
        for (index, piece) in plan.pieces.iter().enumerate() {
            let holders = piece.copies.iter().map(|copy| drives_of(copy, volumes));
            let holders = holders.fold(DriveSet::default(), DriveSet::union);
            let (mut at, end) = (piece.at, piece.at + piece.len);
            while at < end {
                let whole = piece.check.is_some() || end - at < step + step / 4;
                let len = if whole { end - at } else { step - at % BLOCK };
                parts.push(Part { piece: index, at, len, holders, state: PartState::Pending });
                at += len;
            }
        }
        let readable = !parts.is_empty() && parts.iter().all(|part| !part.holders.is_empty());
        let stopped = (!readable).then(|| Outcome::Failed(ReadError { failures: Vec::new() }));
        let has_unshared = parts.iter().any(|part| part.holders.sole().is_some());
        let (pending, reading, failed) = (parts.len(), 0, Vec::new());
        Self { id, serial, tag, parts, bytes, pending, reading, has_unshared, stopped, failed }
    }

    /// The parts that wait for a drive, with their indices.
    pub(super) fn waiting(&self) -> impl Iterator<Item = (usize, &Part)> {
        let open = self.pending > 0 && self.stopped.is_none();
        let parts = if open { &self.parts[..] } else { &[] };
        parts.iter().enumerate().filter(|(_, part)| part.state == PartState::Pending)
    }

    pub(super) fn is_over(&self) -> bool {
        self.reading == 0 && (self.pending == 0 || self.stopped.is_some())
    }

    pub(super) fn piece(&self, part: usize) -> &Piece {
        &self.tag.as_ref().pieces[self.parts[part].piece]
    }

    /// The first copy of a part that `drive` holds and has not failed on: its index, the copy,
    /// and the part's offset in that file.
    pub(super) fn copy(
        &self,
        part: usize,
        drive: usize,
        volumes: &[DriveSet],
    ) -> Option<(usize, &Location, u64)> {
        let piece = self.piece(part);
        let tried =
            |copy| self.failed.iter().any(|a| (a.part, a.copy, a.drive) == (part, copy, drive));
        let mut copies = piece.copies.iter().enumerate();
        let (index, copy) = copies
            .find(|(index, copy)| drives_of(copy, volumes).contains(drive) && !tried(*index))?;
        Some((index, copy, copy.offset.saturating_add((self.parts[part].at - piece.at) as u64)))
    }

    /// The parts from `first` that `drive` can take in one read of at most `budget` bytes, or of
    /// that one part: those that have the same holders and are neighbours in file and slot.
    pub(super) fn run(
        &self,
        first: usize,
        drive: usize,
        budget: usize,
        volumes: &[DriveSet],
    ) -> Range<usize> {
        let head = &self.parts[first];
        let place = |index: usize| {
            let (_, copy, offset) = self.copy(index, drive, volumes)?;
            Some((copy.path.as_os_str(), offset.wrapping_sub(self.parts[index].at as u64)))
        };
        let start = place(first);
        let mut bytes = head.len;
        let follows = |&index: &usize| {
            let (before, part) = (&self.parts[index - 1], &self.parts[index]);
            bytes += part.len;
            part.state == PartState::Pending
                && part.holders == head.holders
                && bytes <= budget
                && part.at <= (before.at + before.len).next_multiple_of(BLOCK)
                && place(index) == start
        };
        first..first + 1 + (first + 1..self.parts.len()).take_while(follows).count()
    }

    /// Records that `drive` failed on a part. Returns the failure and its volume if another copy
    /// is left to try, and otherwise stops the job.
    pub(super) fn fail(
        &mut self,
        part: usize,
        drive: usize,
        cause: Cause,
        volumes: &[DriveSet],
    ) -> Option<(usize, CopyFailure)> {
        let (copy, location, offset) = self.copy(part, drive, volumes)?;
        let volume = location.volume;
        let failure = CopyFailure { path: location.path.clone(), offset, cause };
        self.failed.push(Attempt { part, copy, drive, failure: failure.clone() });
        let all = volumes.iter().copied().fold(DriveSet::default(), DriveSet::union);
        let left: DriveSet =
            all.iter().filter(|&d| self.copy(part, d, volumes).is_some()).collect();
        (self.parts[part].holders, self.has_unshared) = (left, true);
        if !left.is_empty() {
            return Some((volume, failure));
        }
        let attempts = self.failed.iter().filter(|attempt| attempt.part == part);
        let failures = attempts.map(|attempt| attempt.failure.clone()).collect();
        self.stopped.get_or_insert(Outcome::Failed(ReadError { failures }));
        None
    }
}

fn drives_of(copy: &Location, volumes: &[DriveSet]) -> DriveSet {
    volumes.get(copy.volume).copied().unwrap_or_default()
}
