//! Files that are read past the page cache.

use std::fs::File;
use std::io;

use std::path::{Path, PathBuf};
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

use deltafin_sys::file::{PositionedIo, set_direct};

use crate::{AlignedBuf, BLOCK};

/// The most that an unaligned read stages at a time.
const BOUNCE: usize = 4 << 20;
/// The most that one system call asks for. macOS refuses 2 GiB and more.
const LONGEST_CALL: usize = 1 << 30;

/// A file opened for uncached reads: `O_DIRECT` on Linux, `F_NOCACHE` on macOS.
///
/// Where the file system refuses them, reads go through the page cache, and the process logs one
/// warning. Any number of threads may read at once.
#[derive(Debug)]
pub(crate) struct DirectFile {
    file: File,
    path: PathBuf,
    direct: AtomicBool,
}

impl DirectFile {
    /// Opens `path` for reading.
    pub(crate) fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        let path = path.as_ref();
        let file = File::open(path)?;
        let direct = set_direct(&file, true).is_ok();
        if !direct && file.metadata()?.is_file() {
            warn_of_page_cache(path);
        }
        Ok(Self { file, path: path.to_owned(), direct: AtomicBool::new(direct) })
    }

    /// The path that was opened.
    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Whether reads bypass the page cache.
    fn is_direct(&self) -> bool {
        self.direct.load(Ordering::Relaxed)
    }

    /// Fills `out` from `offset`, at any alignment. A file that ends first gives
    /// [`io::ErrorKind::UnexpectedEof`].
    ///
    /// Nothing is copied, but for the two ends, when the address of `out` and `offset` are equal
    /// modulo [`BLOCK`].
    pub(crate) fn read_exact_at(&self, out: &mut [u8], offset: u64) -> io::Result<()> {
        let end = offset.checked_add(out.len() as u64).filter(|&end| end <= i64::MAX as u64);
        end.ok_or(io::ErrorKind::UnexpectedEof)?;
        let lead = (offset % BLOCK as u64) as usize;
        if out.as_ptr().addr() % BLOCK != lead {
            return self.read_staged(out, offset);
        }
        let (head, rest) = out.split_at_mut(((BLOCK - lead) % BLOCK).min(out.len()));
        let (body, tail) = rest.split_at_mut(rest.len() / BLOCK * BLOCK);
        let body_offset = offset + head.len() as u64;
        self.read_staged(head, offset)?;
        self.read_blocks(body, body_offset, body.len())?;
        self.read_staged(tail, body_offset + body.len() as u64)
    }

    /// Reads a range into `scratch` and returns it, without a copy and in one request to the drive.
    ///
    /// # Panics
    /// If `scratch` is shorter than `len + 2 * BLOCK` and the widened range does not fit.
    fn read_range<'a>(
        &self,
        scratch: &'a mut AlignedBuf,
        offset: u64,
        len: usize,
    ) -> io::Result<&'a mut [u8]> {
        let lead = (offset % BLOCK as u64) as usize;
        let blocks = &mut scratch[..(lead + len).next_multiple_of(BLOCK)];
        self.read_blocks(blocks, offset - lead as u64, lead + len)?;
        Ok(&mut blocks[lead..lead + len])
    }

    fn read_staged(&self, out: &mut [u8], mut offset: u64) -> io::Result<()> {
        if out.is_empty() {
            return Ok(());
        }
        let mut scratch = AlignedBuf::new(out.len().min(BOUNCE) + 2 * BLOCK)?;
        for part in out.chunks_mut(BOUNCE) {
            part.copy_from_slice(self.read_range(&mut scratch, offset, part.len())?);
            offset += part.len() as u64;
        }
        Ok(())
    }

    /// Reads whole aligned blocks, of which the first `needed` bytes must exist: the last block
    /// may pass the end of the file.
    pub(crate) fn read_blocks(&self, out: &mut [u8], offset: u64, needed: usize) -> io::Result<()> {
        let mut done = 0;
        while done < needed {
            let was_direct = self.is_direct();
            let end = out.len().min(done + LONGEST_CALL);
            match self.file.read_at(&mut out[done..end], offset.saturating_add(done as u64)) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(read) => done += read,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if was_direct && error.kind() == io::ErrorKind::InvalidInput => {
                    // Going on from a short read at the end of a file is unaligned too.
                    if self.file.metadata()?.len() < offset.saturating_add(needed as u64) {
                        return Err(io::ErrorKind::UnexpectedEof.into());
                    }
                    // Some file systems accept the flag and refuse the reads.
                    set_direct(&self.file, false)?;
                    self.direct.store(false, Ordering::Relaxed);
                    warn_of_page_cache(&self.path);
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

fn warn_of_page_cache(path: &Path) {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        tracing::warn!(
            "the file system of {} refuses direct reads, so reads go through the page cache, \
             which is slower; a local ext4, XFS or APFS drive avoids that",
            path.display()
        );
    });
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn file_of(len: usize) -> (tempfile::NamedTempFile, Vec<u8>) {
        let bytes: Vec<u8> = (0..len).map(|i| (i * 31 + i / 251) as u8).collect();
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, &bytes).unwrap();
        (file, bytes)
    }

    #[test]
    fn any_range_reads_at_any_alignment_or_reports_the_end_of_the_file() {
        let (path, bytes) = file_of(5 * BLOCK + 24);
        let file = DirectFile::open(&path).unwrap();
        let config = ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        };
        proptest!(config, |(offset in 0..5 * BLOCK, len in 1..4 * BLOCK, shift in 0..2usize)| {
            let mut buffer = AlignedBuf::new(6 * BLOCK).unwrap();
            let out = &mut buffer[offset % BLOCK + shift..][..len];
            let result = file.read_exact_at(out, offset as u64).map_err(|error| error.kind());
            match bytes.get(offset..offset + len) {
                Some(expected) => prop_assert!(result.is_ok() && out == expected),
                None => prop_assert_eq!(result, Err(io::ErrorKind::UnexpectedEof)),
            }
        });
    }

    #[test]
    fn a_long_unaligned_read_is_staged_in_parts() {
        let (path, bytes) = file_of(2 * BOUNCE + 100);
        let mut out = AlignedBuf::new(bytes.len() - 8).unwrap();
        DirectFile::open(&path).unwrap().read_exact_at(&mut out, 8).unwrap();
        assert!(out[..] == bytes[8..]);
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn a_file_system_without_direct_reads_falls_back() {
        let file = DirectFile::open("/proc/version").unwrap();
        let mut out = [0; 5];
        file.read_exact_at(&mut out, 0).unwrap();
        assert_eq!((&out, file.is_direct()), (b"Linux", false));
    }
}
