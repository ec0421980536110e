//! One tensor's bytes on disk: read past the page cache, checked where there are checksums, and
//! taken from another copy where one fails.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use deltafin_io::{AlignedBuf, BLOCK, Cause, DirectFile, checksum};
use parking_lot::Mutex;

use crate::zeros::ZeroRule;
use crate::{Error, Result, TensorInfo};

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

/// How a blob that no hash vouches for is searched for zeros.
struct Screen {
    rule: ZeroRule,
    what: String,
    remedy: String,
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
    screen: Option<Screen>,
    /// Keeps the bytes in their place for as long as they may be read.
    _lock: Option<Arc<dyn Send + Sync>>,
}

impl Blob {
    /// Bytes in somebody else's file, which has no checksums.
    pub(crate) fn plain(path: PathBuf, offset: u64, len: u64) -> Self {
        let copies = vec![Place { path, offset, file: OnceLock::new() }];
        Self { copies, len, checks: None, screen: None, _lock: None }
    }

    /// Bytes in a store: at least one (file, offset), in the order in which they are to be tried.
    pub(crate) fn checked(
        copies: impl Iterator<Item = (PathBuf, u64)>,
        len: u64,
        checks: Checks,
    ) -> Self {
        let copies = copies.map(|(path, offset)| Place { path, offset, file: OnceLock::new() });
        Self { copies: copies.collect(), len, checks: Some(checks), screen: None, _lock: None }
    }

    pub(crate) fn holding(self, lock: Arc<dyn Send + Sync>) -> Self {
        Self { _lock: Some(lock), ..self }
    }

    /// Refuses from now on the zeros that the tensor `name` cannot have.
    pub(crate) fn screened(self, name: &str, info: &TensorInfo, remedy: &str) -> Self {
        let rule = ZeroRule::tensor(name, info, self.len);
        Self { screen: Some(Screen { rule, what: name.into(), remedy: remedy.into() }), ..self }
    }

    fn screen(&self, bytes: &[u8], offset: u64) -> Result<()> {
        match &self.screen {
            Some(Screen { rule, what, remedy }) if rule.is_broken_by(bytes, offset) => {
                let place = self.path().display().to_string();
                Err(Error::Zeros { what: what.clone(), place, remedy: remedy.clone() })
            }
            _ => Ok(()),
        }
    }

    /// Fails if a row of zeros has too many others beside it.
    pub(crate) fn screen_around(&self, row: usize) -> Result<()> {
        let Some(screen) = &self.screen else { return Ok(()) };
        let range = screen.rule.around(row);
        let len = (range.end - range.start) as usize;
        self.read(&mut self.scratch(len)?, range.start, len).map(drop)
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
            let bytes = read.map_err(|cause| self.unreadable(cause))?;
            return self.screen(bytes, offset).map(|()| bytes);
        };
        let lead = (offset % checks.block as u64) as usize;
        let start = offset - lead as u64;
        let end = (offset + len as u64).next_multiple_of(checks.block as u64).min(self.len);
        self.read_checked(checks, &mut scratch[..(end - start) as usize], start)?;
        let bytes = &scratch[lead..lead + len];
        self.screen(bytes, offset).map(|()| bytes)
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
            self.read_blocks(&mut out, 0)?;
        } else {
            for (index, chunk) in out.chunks_mut(CHUNK).enumerate() {
                self.read_blocks(chunk, (index * CHUNK) as u64)?;
            }
        }
        self.screen(&out, 0).map(|()| out)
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
