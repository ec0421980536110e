//! What identifies a model's weights, without reading them. Saved state is valid only for the
//! fingerprint under which it was computed.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use deltafin_hub::Digest;
use sha2::{Digest as _, Sha256};

use crate::files::{NewFile, read_bounded};

#[derive(Default)]
pub struct Fingerprint(Sha256);

impl Fingerprint {
    pub(crate) fn add(&mut self, bytes: &[u8]) {
        self.0.update(bytes.len().to_le_bytes());
        self.0.update(bytes);
    }

    /// Adds where a model lies, since two of them may have files of one size and age.
    pub(crate) fn add_place(&mut self, dir: &Path) {
        self.add(dir.canonicalize().as_deref().unwrap_or(dir).as_os_str().as_encoded_bytes());
    }

    pub(crate) fn add_file(&mut self, path: &Path) {
        self.add(path.file_name().unwrap_or_default().as_encoded_bytes());
        self.add(&file_stamp(path).unwrap_or_default());
    }

    /// Adds every file in `dir` but hidden ones, which are unfinished or the system's.
    pub(crate) fn add_folder(&mut self, dir: &Path) {
        let mut names: Vec<_> =
            dir.read_dir().into_iter().flatten().flatten().map(|e| e.file_name()).collect();
        names.retain(|name| !name.as_encoded_bytes().starts_with(b"."));
        names.sort_unstable();
        self.add(&names.len().to_le_bytes());
        for name in names {
            self.add_file(&dir.join(name));
        }
    }

    pub(crate) fn finish(self) -> String {
        Digest::Sha256(self.0.finalize().into()).to_string()
    }
}

/// Changes whenever a file is written or replaced. No program can set the change time back.
pub(crate) fn file_stamp(path: &Path) -> Option<Vec<u8>> {
    Some(deltafin_sys::file::change_stamp(&path.metadata().ok()?))
}

pub(crate) const DOWNLOAD_LOG: &str = "downloads.bin";
const MAGIC: &[u8; 8] = b"DFDLOG\x01\x00";
const MAX_LOG_BYTES: u64 = 64 << 20;

/// The downloaded experts on which saved state may depend, in a model that gains more as it runs.
///
/// Its fingerprint cannot simply cover all its files, or every download would discard that state.
/// It covers the log's random id, which lasts for as long as every expert in the log stays as it was.
#[derive(Clone)]
pub(crate) struct DownloadLog(PathBuf);

impl DownloadLog {
    pub(crate) fn in_folder(dir: &Path) -> Self {
        Self(dir.join(DOWNLOAD_LOG))
    }

    /// The id, after the log has been brought up to date. `stamps` has one for each expert that is
    /// on disk. Where the log cannot be written, no other process gets the same id.
    pub(crate) fn id(&self, stamps: &[Option<u32>]) -> [u8; 8] {
        let mut unlogged = stamps.to_vec();
        let known = self.read(stamps, &mut unlogged);
        if let Some(id) = known.filter(|_| self.append(&records(&unlogged))) {
            return id;
        }
        let id = deltafin_sys::random_u64().to_le_bytes();
        let written = NewFile::create(&self.0).and_then(|file| {
            file.append(&[&MAGIC[..], &id, &records(stamps)].concat())?;
            file.publish()
        });
        if let Err(error) = written {
            tracing::debug!("snapshots will not outlast this process: {error}");
        }
        id
    }

    /// The id, if every expert in the log still has its stamp. Those are struck off `unlogged`.
    fn read(&self, stamps: &[Option<u32>], unlogged: &mut [Option<u32>]) -> Option<[u8; 8]> {
        let bytes = read_bounded(&self.0, MAX_LOG_BYTES).ok()?;
        let (id, rest) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
        let (records, []) = rest.as_chunks::<8>() else { return None };
        for &[a, b, c, d, stamp @ ..] in records {
            let index = u32::from_le_bytes([a, b, c, d]) as usize;
            if *stamps.get(index)? != Some(u32::from_le_bytes(stamp)) {
                return None;
            }
            unlogged[index] = None;
        }
        Some(*id)
    }

    /// Notes a download before it is computed on. One that is not kept has no `stamp`, and ends the
    /// log, since nothing can show later whether it was right.
    pub(crate) fn record(&self, index: usize, stamp: Option<u32>) {
        if !stamp.is_some_and(|stamp| self.append(&record(index, stamp))) {
            let _ = fs::remove_file(&self.0);
        }
    }

    fn append(&self, bytes: &[u8]) -> bool {
        File::options().append(true).open(&self.0).and_then(|mut log| log.write_all(bytes)).is_ok()
    }
}

fn record(index: usize, stamp: u32) -> Vec<u8> {
    [index as u32, stamp].map(u32::to_le_bytes).concat()
}

fn records(stamps: &[Option<u32>]) -> Vec<u8> {
    let present = stamps.iter().enumerate().filter_map(|(index, stamp)| Some((index, (*stamp)?)));
    present.flat_map(|(index, stamp)| record(index, stamp)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::fixture;

    #[test]
    fn the_id_outlasts_new_experts_and_no_change_to_a_logged_one() {
        let dir = tempfile::tempdir().unwrap();
        fs::copy(fixture("downloads-v1.bin"), dir.path().join(DOWNLOAD_LOG)).unwrap();
        let log = DownloadLog::in_folder(dir.path());
        assert_eq!(&log.id(&[None, Some(7), None]), b"12345678");
        assert_eq!(&log.id(&[Some(5), Some(7), None]), b"12345678");
        log.record(2, Some(9));
        assert_eq!(&log.id(&[Some(5), Some(7), Some(9)]), b"12345678");

        let mut ids = vec![*b"12345678"];
        for stamps in [[Some(5), Some(7), None], [Some(6), Some(7), None]] {
            ids.push(log.id(&stamps));
            assert_eq!(ids.last(), Some(&log.id(&stamps)));
        }
        log.record(2, None);
        ids.push(log.id(&[Some(6), Some(7), None]));
        assert_eq!(ids.iter().collect::<std::collections::HashSet<_>>().len(), 4);
    }
}
