//! One tensor's bytes on disk: read past the page cache, checked where there are checksums, and
//! taken from another copy where one fails.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use deltafin_io::{AlignedBuf, BLOCK, Cause, DirectFile, checksum};
use memmap2::{Mmap, MmapOptions};
use parking_lot::Mutex;

use crate::{Error, Result};

/// The bytes of a spine tensor that one checksum covers: few enough that reading a single row of
/// the embedding stays cheap.
pub(crate) const CHECKED_BLOCK: usize = 64 << 10;
/// The bytes that one read of a long tensor asks for.
pub(crate) const CHUNK: usize = 4 << 20;

/// The files that have had their one warning.
#[derive(Debug, Default)]
pub(crate) struct Warned(Mutex<HashSet<PathBuf>>);

impl Warned {
    pub(crate) fn once(&self, path: &Path, problem: &str, repair: &str) {
        if self.0.lock().insert(path.to_owned()) {
            tracing::warn!("{} {problem}, so another copy is used; {repair}", path.display());
        }
    }
}

/// What a store knows about a blob.
pub(crate) struct Checks {
    /// One for every [`CHECKED_BLOCK`].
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

    fn map(&self, len: usize) -> Result<Mmap, Cause> {
        let file = File::open(&self.path)?;
        if file.metadata()?.len() < self.offset + len as u64 {
            return Err(Cause::Cut);
        }
        // SAFETY: the range lies within the file, and we never rewrite weights that a model has
        // open with other bytes. That no other program does is the usual condition of a mapping.
        Ok(unsafe { MmapOptions::new().offset(self.offset).len(len).map(&file) }?)
    }
}

/// A run of bytes with one or more copies.
pub(crate) struct Blob {
    copies: Vec<Place>,
    len: u64,
    checks: Option<Checks>,
}

impl Blob {
    /// Bytes in somebody else's file, which has no checksums.
    pub(crate) fn plain(path: PathBuf, offset: u64, len: u64) -> Self {
        Self { copies: vec![Place { path, offset, file: OnceLock::new() }], len, checks: None }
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
        let margin = if self.checks.is_some() { CHECKED_BLOCK } else { BLOCK };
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
        let lead = (offset % CHECKED_BLOCK as u64) as usize;
        let start = offset - lead as u64;
        let end = (offset + len as u64).next_multiple_of(CHECKED_BLOCK as u64).min(self.len);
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
        match &self.checks {
            Some(checks) => {
                for (index, chunk) in out.chunks_mut(CHUNK).enumerate() {
                    self.read_checked(checks, chunk, (index * CHUNK) as u64)?;
                }
            }
            None => self.copies[0].read(&mut out, 0).map_err(|cause| self.unreadable(cause))?,
        }
        Ok(out)
    }

    /// Maps a copy that is sound from end to end. `None` if each of them has some damage.
    pub(crate) fn map(&self) -> Result<Option<Mmap>> {
        let len = self.len as usize;
        let Some(checks) = &self.checks else {
            return self.copies[0].map(len).map(Some).map_err(|cause| self.unreadable(cause));
        };
        let mut failures = Vec::new();
        for place in &self.copies {
            match self.check_cached(checks, place).and_then(|()| place.map(len)) {
                Ok(map) => {
                    warn(checks, &failures);
                    return Ok(Some(map));
                }
                Err(cause) => failures.push((place, cause)),
            }
        }
        Ok(None)
    }

    /// Checks a copy through the page cache, whose pages a mapping then shares. Reading the
    /// mapping itself would turn a bad sector into a fatal signal.
    fn check_cached(&self, checks: &Checks, place: &Place) -> Result<(), Cause> {
        use std::os::unix::fs::FileExt;
        let file = File::open(&place.path)?;
        let mut buffer = vec![0; CHECKED_BLOCK];
        for (start, &sum) in (0..self.len).step_by(CHECKED_BLOCK).zip(&checks.sums) {
            let block = &mut buffer[..CHECKED_BLOCK.min((self.len - start) as usize)];
            file.read_exact_at(block, place.offset + start)?;
            if checksum(block) != sum {
                return Err(Cause::Checksum);
            }
        }
        Ok(())
    }

    /// Fills `out`, which starts on a checked block and ends on one or with the blob.
    fn read_checked(&self, checks: &Checks, out: &mut [u8], offset: u64) -> Result<()> {
        // A copy that cannot be read at all should not slow the others to a block a request.
        let mut skipped = Vec::new();
        let read = self.copies.iter().any(|place| {
            place.read(out, offset).map_err(|cause| skipped.push((place, cause))).is_ok()
        });
        let first = offset as usize / CHECKED_BLOCK;
        for (index, block) in (first..).zip(out.chunks_mut(CHECKED_BLOCK)) {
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
            match place.read(block, (index * CHECKED_BLOCK) as u64) {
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
