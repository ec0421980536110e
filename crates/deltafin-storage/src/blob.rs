//! One tensor's bytes on disk: checked where there are checksums, and taken from another copy where
//! one fails.

use std::collections::HashSet;
use std::iter;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{io, mem};

use deltafin_io::{
    Cause, Check, CopyFailure, Location, Outcome, Pending, Priority, ReadError, ReadPlan, Readers,
    Slot,
};
use parking_lot::Mutex;

use crate::zeros::ZeroRule;
use crate::{Error, Result, TensorInfo};

/// The bytes of a spine tensor that one checksum covers: few enough that reading a single row of
/// the embedding stays cheap.
pub(crate) const CHECKED_BLOCK: usize = 64 << 10;
/// The bytes of a long tensor that are handled at a time.
pub const CHUNK: usize = 4 << 20;
/// Checked bytes are shared out between drives in pieces of about this size.
const PIECE: usize = 1 << 20;

/// Warns once of each damaged file, unless its damage is reported in another way.
#[derive(Debug, Default)]
pub struct Warned(Mutex<HashSet<PathBuf>>);

impl Warned {
    pub(crate) fn silence(&self, path: PathBuf) {
        self.0.lock().insert(path);
    }

    pub(crate) fn once(&self, path: &Path, problem: &str, repair: &str) {
        if !self.0.lock().contains(path) && deltafin_io::is_first_warning(path) {
            tracing::warn!("{} {problem}, so another copy is used; {repair}", path.display());
        }
    }

    pub(crate) fn of_copies(&self, bypassed: &[CopyFailure], repair: &str) {
        for failure in bypassed {
            self.once(&failure.path, &failure.cause.to_string(), repair);
        }
    }
}

/// What a store knows about a blob.
pub(crate) struct Checks {
    /// The bytes that each of `sums` covers.
    pub(crate) block: usize,
    pub(crate) sums: Vec<u32>,
    /// The tensor, for messages.
    pub(crate) what: String,
    /// What the user can do about damage.
    pub(crate) repair: String,
    pub(crate) warned: Arc<Warned>,
}

/// How a blob that no hash vouches for is searched for zeros.
struct ZeroCheck {
    rule: ZeroRule,
    what: String,
    remedy: String,
}

/// A part of a blob whose bytes lie together. It ends where the next begins.
pub(crate) struct Extent {
    pub(crate) start: u64,
    /// At least one.
    pub(crate) copies: Vec<Location>,
}

/// A run of bytes with one or more copies.
pub struct Blob {
    readers: Readers,
    /// At least one, ascending from 0.
    extents: Vec<Extent>,
    len: u64,
    checks: Option<Checks>,
    zeros: Option<ZeroCheck>,
    /// Keeps the bytes in their place for as long as they may be read.
    _lock: Option<Arc<dyn Send + Sync>>,
}

/// Ranges of a blob that are being read.
struct Reading {
    /// Each range, and where it lands in the slot.
    ranges: Vec<(Range<u64>, usize)>,
    pending: Pending,
}

impl Blob {
    /// Bytes in somebody else's file, which has no checksums.
    pub(crate) fn plain(readers: &Readers, location: Location, len: u64) -> Self {
        let extents = vec![Extent { start: 0, copies: vec![location] }];
        Self { readers: readers.clone(), extents, len, checks: None, zeros: None, _lock: None }
    }

    /// Bytes with checksums. Each extent starts on a checked block, and on a block of its file.
    pub(crate) fn checked(
        readers: &Readers,
        extents: Vec<Extent>,
        len: u64,
        checks: Checks,
    ) -> Self {
        let (readers, checks) = (readers.clone(), Some(checks));
        Self { readers, extents, len, checks, zeros: None, _lock: None }
    }

    pub(crate) fn holding(self, lock: Arc<dyn Send + Sync>) -> Self {
        Self { _lock: Some(lock), ..self }
    }

    /// Refuses from now on the zeros that the tensor `name` cannot have.
    pub(crate) fn refusing_zeros(self, name: &str, info: &TensorInfo, remedy: &str) -> Self {
        let rule = ZeroRule::tensor(name, info, self.len);
        Self { zeros: Some(ZeroCheck { rule, what: name.into(), remedy: remedy.into() }), ..self }
    }

    pub(crate) fn check_zeros(&self, bytes: &[u8], offset: u64) -> Result<()> {
        match &self.zeros {
            Some(ZeroCheck { rule, what, remedy }) if rule.is_broken_by(bytes, offset) => {
                let place = self.path().display().to_string();
                Err(Error::Zeros { what: what.clone(), place, remedy: remedy.clone() })
            }
            _ => Ok(()),
        }
    }

    /// Fails if a row of zeros has too many others beside it.
    pub(crate) fn check_zeros_around(&self, row: usize) -> Result<()> {
        if let Some(zeros) = &self.zeros {
            let range = zeros.rule.around(row);
            self.read(&mut Slot::default(), range.start, (range.end - range.start) as usize)?;
        }
        Ok(())
    }

    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    /// The file of the first copy, for messages.
    pub fn path(&self) -> &Path {
        &self.extents[0].copies[0].path
    }

    /// Adds the whole blob to a job that reads other things too, and returns where it lands.
    pub(crate) fn add_to(&self, plan: &mut ReadPlan) -> Range<usize> {
        let at = self.add_range(plan, 0..self.len, PIECE);
        at..at + self.len as usize
    }

    pub(crate) fn warn_of(&self, bypassed: &[CopyFailure]) {
        if let Some(checks) = &self.checks {
            checks.warned.of_copies(bypassed, &checks.repair);
        }
    }

    /// Reads any range that lies within the blob. `scratch` is replaced if it is too small. A range
    /// that starts on a checked block lands at its start.
    pub(crate) fn read<'a>(
        &self,
        scratch: &'a mut Slot,
        offset: u64,
        len: usize,
    ) -> Result<&'a [u8]> {
        let reading =
            self.start(mem::take(scratch), iter::once(offset..offset + len as u64), PIECE)?;
        let landed = self.finish(reading, scratch)?;
        Ok(&scratch[landed[0].clone()])
    }

    /// Passes each range of each job to `visit`. A job's ranges are read at once, and while the job
    /// before is visited.
    pub(crate) fn read_jobs(
        &self,
        scratch: &mut Slot,
        jobs: impl Iterator<Item = impl IntoIterator<Item = Range<u64>>>,
        mut visit: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut ahead = None;
        for job in jobs.map(Some).chain([None]) {
            let next =
                job.map(|ranges| self.start(mem::take(scratch), ranges, PIECE)).transpose()?;
            if let Some(reading) = mem::replace(&mut ahead, next) {
                for place in self.finish(reading, scratch)? {
                    visit(&scratch[place])?;
                }
            }
        }
        Ok(())
    }

    /// Passes the whole blob to `visit`, in runs that are multiples of `unit` bytes. Each run is read
    /// while the one before is visited.
    pub fn stream(&self, unit: usize, visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let step = (CHUNK / unit).max(1) * unit;
        let run = |offset: u64| iter::once(offset..self.len.min(offset + step as u64));
        self.read_jobs(&mut Slot::default(), (0..self.len).step_by(step).map(run), visit)
    }

    fn start(
        &self,
        mut slot: Slot,
        ranges: impl IntoIterator<Item = Range<u64>>,
        piece_bytes: usize,
    ) -> Result<Reading> {
        let mut plan = ReadPlan::new();
        let add =
            |range: Range<u64>| (range.clone(), self.add_range(&mut plan, range, piece_bytes));
        let ranges = ranges.into_iter().map(add).collect();
        if slot.len() < plan.slot_bytes() {
            // The next ranges of this length may take another block or two, as they happen to lie.
            let len = plan.slot_bytes() + 2 * CHECKED_BLOCK;
            slot = Slot::new(len).map_err(Error::io("find memory for", self.path()))?;
        }
        Ok(Reading { ranges, pending: self.readers.start(Priority::Demand, plan, slot) })
    }

    fn finish(&self, reading: Reading, scratch: &mut Slot) -> Result<Vec<Range<usize>>> {
        let mut finished = reading.pending.wait();
        let mut bypassed = mem::take(&mut finished.bypassed);
        // Copies that are damaged in different blocks of one piece still add up to a sound one.
        if let (Outcome::Failed(error), Some(checks)) = (&finished.outcome, &self.checks)
            && error.failures.len() > 1
        {
            let ranges = reading.ranges.iter().map(|(range, _)| range.clone());
            finished = self.start(finished.slot, ranges, checks.block)?.pending.wait();
            bypassed.append(&mut finished.bypassed);
        }
        *scratch = finished.slot;
        if let Outcome::Failed(error) = finished.outcome {
            return Err(self.unreadable(&error));
        }
        self.warn_of(&bypassed);
        let mut landed = Vec::new();
        for (range, at) in reading.ranges {
            let place = at..at + (range.end - range.start) as usize;
            self.check_zeros(&scratch[place.clone()], range.start)?;
            landed.push(place);
        }
        Ok(landed)
    }

    /// Returns where the range lands. Checked bytes are widened to whole checked blocks.
    fn add_range(&self, plan: &mut ReadPlan, range: Range<u64>, piece_bytes: usize) -> usize {
        let Some(Checks { block, sums, .. }) = &self.checks else {
            let (copies, _) = self.locate(range.start);
            return plan.push((range.end - range.start) as usize, Check::None, copies);
        };
        let lead = range.start % *block as u64;
        let lands = plan.slot_bytes() + lead as usize;
        let step = ((piece_bytes / block).max(1) * block) as u64;
        let (mut at, end) = (range.start - lead, range.end.next_multiple_of(*block as u64));
        while at < end.min(self.len) {
            let (copies, extent_end) = self.locate(at);
            let len = (end.min(extent_end).min(at + step) - at) as usize;
            let sums = &sums[at as usize / block..][..len.div_ceil(*block)];
            plan.push(len, Check::Blocks(*block, sums.into()), copies);
            at += len as u64;
        }
        lands
    }

    /// The copies of the byte at `offset`, and where its extent ends.
    fn locate(&self, offset: u64) -> (Vec<Location>, u64) {
        let next = self.extents.partition_point(|extent| extent.start <= offset);
        let Extent { start, copies } = &self.extents[next - 1];
        let shifted =
            |copy: &Location| Location { offset: copy.offset + offset - start, ..copy.clone() };
        let end = self.extents.get(next).map_or(self.len, |extent| extent.start);
        (copies.iter().map(shifted).collect(), end)
    }

    fn unreadable(&self, error: &ReadError) -> Error {
        if let Some(Checks { what, repair, .. }) = &self.checks {
            let (what, repair) = (what.clone(), repair.clone());
            return Error::Damaged { what, causes: error.to_string(), repair };
        }
        match error.failures.first().map(|failure| &failure.cause) {
            Some(Cause::Io(e)) => {
                Error::io("read", self.path())(io::Error::new(e.kind(), e.to_string()))
            }
            cause => Error::bad_file(self.path(), cause.unwrap_or(&Cause::Cut).to_string()),
        }
    }
}
