//! One tensor's bytes on disk: read past the page cache, checked where there are checksums, and
//! taken from another copy where one fails.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use deltafin_io::{AlignedBuf, BLOCK, Cause, DirectFile, checksum};
use parking_lot::Mutex;

use crate::{Error, Result};

/// The bytes of a spine tensor that one checksum covers: few enough that reading a single row of
/// the embedding stays cheap.
pub(crate) const CHECKED_BLOCK: usize = 64 << 10;
/// The bytes that one read of a long tensor asks for.
pub(crate) const CHUNK: usize = 4 << 20;

/// Warns once of each damaged file, unless its damage is reported in another way.
#[derive(Debug, Default)]
pub(crate) struct Warned(Mutex<HashSet<PathBuf>>);

impl Warned {
    pub(crate) fn silence(&self, path: PathBuf) {
        self.0.lock().insert(path);
    }

    pub(crate) fn once(&self, path: &Path, problem: &str, repair: &str) {
        if !self.0.lock().contains(path) && deltafin_io::is_first_warning(path) {
            tracing::warn!("{} {problem}, so another copy is used; {repair}", path.display());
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

struct Place {
    path: PathBuf,
    offset: u64,
    file: OnceLock<Result<DirectFile, Cause>>,
}

impl Place {
    fn file(&self) -> Result<&DirectFile, Cause> {
        let file = self.file.get_or_init(|| Ok(DirectFile::open(&self.path)?));
        file.as_ref().map_err(Cause::clone)
    }

    fn read(&self, out: &mut [u8], offset: u64) -> Result<(), Cause> {
        Ok(self.file()?.read_exact_at(out, self.offset + offset)?)
    }
}

/// A run of bytes with one or more copies.
pub(crate) struct Blob {
    copies: Vec<Place>,
    len: u64,
    checks: Option<Checks>,
    /// Keeps the bytes in their place for as long as they may be read.
    _lock: Option<Arc<dyn Send + Sync>>,
}

impl Blob {
    /// Bytes in somebody else's file, which has no checksums.
    pub(crate) fn plain(path: PathBuf, offset: u64, len: u64) -> Self {
        let copies = vec![Place { path, offset, file: OnceLock::new() }];
        Self { copies, len, checks: None, _lock: None }
    }

    /// Bytes in a store: at least one (file, offset), in the order in which they are to be tried.
    pub(crate) fn checked(
        copies: impl Iterator<Item = (PathBuf, u64)>,
        len: u64,
        checks: Checks,
    ) -> Self {
        let copies = copies.map(|(path, offset)| Place { path, offset, file: OnceLock::new() });
        Self { copies: copies.collect(), len, checks: Some(checks), _lock: None }
    }

    pub(crate) fn holding(self, lock: Arc<dyn Send + Sync>) -> Self {
        Self { _lock: Some(lock), ..self }
    }

    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    /// The file of the first copy, for messages.
    pub(crate) fn path(&self) -> &Path {
        &self.copies[0].path
    }

    /// Memory that [`read`](Self::read) can use for up to `len` bytes.
    pub(crate) fn scratch(&self, len: usize) -> Result<AlignedBuf> {
        let margin = self.checks.as_ref().map_or(BLOCK, |checks| checks.block);
        self.allocate(len + 2 * margin)
    }

    pub(crate) fn allocate(&self, len: usize) -> Result<AlignedBuf> {
        AlignedBuf::new(len).map_err(Error::io("find memory for", self.path()))
    }

    /// Reads any range that lies within the blob.
    pub(crate) fn read<'a>(
        &self,
        scratch: &'a mut AlignedBuf,
        offset: u64,
        len: usize,
    ) -> Result<&'a [u8]> {
        let Some(checks) = &self.checks else {
            let place = &self.copies[0];
            let read = place
                .file()
                .and_then(|f| Ok(&*f.read_range(scratch, place.offset + offset, len)?));
            return read.map_err(|cause| self.unreadable(cause));
        };
        let lead = (offset % checks.block as u64) as usize;
        let start = offset - lead as u64;
        let end = (offset + len as u64).next_multiple_of(checks.block as u64).min(self.len);
        self.read_checked(checks, &mut scratch[..(end - start) as usize], start)?;
        Ok(&scratch[lead..lead + len])
    }

    /// Passes the whole blob to `visit`, in runs that are multiples of `unit` bytes.
    pub(crate) fn stream(
        &self,
        unit: usize,
        mut visit: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let step = ((CHUNK / unit).max(1) * unit).min(self.len.max(1) as usize);
        let mut scratch = self.scratch(step)?;
        (0..self.len).step_by(step).try_for_each(|offset| {
            visit(self.read(&mut scratch, offset, step.min((self.len - offset) as usize))?)
        })
    }

    /// Reads the whole blob into memory of its own.
    pub(crate) fn load(&self) -> Result<AlignedBuf> {
        let mut out = self.allocate(self.len as usize)?;
        if self.checks.is_none() {
            // In one call, an unaligned read needs its staging memory only once.
            return self.read_blocks(&mut out, 0).map(|()| out);
        }
        for (index, chunk) in out.chunks_mut(CHUNK).enumerate() {
            self.read_blocks(chunk, (index * CHUNK) as u64)?;
        }
        Ok(out)
    }

    /// Fills `out` with a range that starts on a checked block, and ends on one or with the blob.
    pub(crate) fn read_blocks(&self, out: &mut [u8], offset: u64) -> Result<()> {
        match &self.checks {
            Some(checks) => self.read_checked(checks, out, offset),
            None => self.copies[0].read(out, offset).map_err(|cause| self.unreadable(cause)),
        }
    }

    fn read_checked(&self, checks: &Checks, out: &mut [u8], offset: u64) -> Result<()> {
        // A copy that cannot be read at all should not slow the others to a block a request.
        let mut skipped = Vec::new();
        let read = self.copies.iter().any(|place| {
            place.read(out, offset).map_err(|cause| skipped.push((place, cause))).is_ok()
        });
        let first = offset as usize / checks.block;
        for (index, block) in (first..).zip(out.chunks_mut(checks.block)) {
            if !read || checksum(block) != checks.sums[index] {
                self.recover(checks, block, index)?;
            }
        }
        warn(checks, &skipped);
        Ok(())
    }

    fn recover(&self, checks: &Checks, block: &mut [u8], index: usize) -> Result<()> {
        let mut failures = Vec::new();
        for place in &self.copies {
            match place.read(block, (index * checks.block) as u64) {
                Ok(()) if checksum(block) == checks.sums[index] => {
                    warn(checks, &failures);
                    return Ok(());
                }
                Ok(()) => failures.push((place, Cause::Checksum)),
                Err(cause) => failures.push((place, cause)),
            }
        }
        let causes: Vec<_> =
            failures.iter().map(|(place, why)| format!("{} {why}", place.path.display())).collect();
        Err(Error::Damaged {
            what: checks.what.clone(),
            causes: causes.join(", and "),
            repair: checks.repair.clone(),
        })
    }

    fn unreadable(&self, cause: Cause) -> Error {
        match cause {
            Cause::Io(e) => Error::io("read", self.path())(io::Error::new(e.kind(), e.to_string())),
            _ => Error::bad_file(self.path(), cause.to_string()),
        }
    }
}

fn warn(checks: &Checks, failures: &[(&Place, Cause)]) {
    for (place, cause) in failures {
        checks.warned.once(&place.path, &cause.to_string(), &checks.repair);
    }
}
