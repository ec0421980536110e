//! When each expert of a sparse store was last used, so that its budget drops the stalest.
//!
//! The times only guide. Any reader may save them, without a lock, and a damaged file counts as none.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use deltafin_io::checksum;

use super::catalog::Catalog;
use super::disk;
use crate::files::NewFile;

pub(crate) const FILE: &str = "recency.bin";
const MAGIC: &[u8; 8] = b"DFRECY\x01\x00";

pub(crate) struct Recency {
    path: PathBuf,
    first_entry: usize,
    /// For each expert, microseconds since 1970, or 0.
    times: Vec<AtomicU64>,
    /// The latest of them. It only grows, even if the system's clock is put back.
    latest: AtomicU64,
    /// What `latest` was when the file last had it all.
    saved: AtomicU64,
}

impl Recency {
    pub(crate) fn load(catalog: &Catalog) -> Self {
        let (path, entries) = (catalog.dir.join(FILE), catalog.geometry.expert_entries());
        let times = read(&path, entries.len()).unwrap_or_else(|| vec![0; entries.len()]);
        let latest = times.iter().copied().max().unwrap_or(0);
        Self {
            path,
            first_entry: entries.start,
            times: times.into_iter().map(AtomicU64::new).collect(),
            latest: latest.into(),
            saved: latest.into(),
        }
    }

    /// Makes an expert the most recently used.
    pub(crate) fn touch(&self, entry: usize) {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        self.latest.fetch_max(now, Relaxed);
        let time = self.latest.fetch_add(1, Relaxed) + 1;
        self.times[entry - self.first_entry].store(time, Relaxed);
    }

    pub(crate) fn of(&self, entry: usize) -> u64 {
        self.times[entry - self.first_entry].load(Relaxed)
    }

    /// Adds these times to those in the file, which another process may have changed.
    pub(crate) fn save(&self) {
        let latest = self.latest.load(Relaxed);
        if self.saved.swap(latest, Relaxed) == latest {
            return;
        }
        let saved = NewFile::create(&self.path).and_then(|file| {
            let mut times = read(&self.path, self.times.len()).unwrap_or_default();
            times.resize(self.times.len(), 0);
            for (time, ours) in times.iter_mut().zip(&self.times) {
                *time = ours.load(Relaxed).max(*time);
            }
            file.append(&encode(&times))?;
            file.publish()
        });
        // A store may well be read-only.
        saved.unwrap_or_else(|error| tracing::debug!("the order of use is not kept: {error}"));
    }
}

fn encode(times: &[u64]) -> Vec<u8> {
    let mut bytes = MAGIC.to_vec();
    bytes.extend(times.iter().flat_map(|time| time.to_le_bytes()));
    bytes.extend(checksum(&bytes).to_le_bytes());
    bytes
}

fn read(path: &Path, experts: usize) -> Option<Vec<u64>> {
    let bytes = disk::read(path, (MAGIC.len() + 8 * experts + 4) as u64).ok()?;
    let words = bytes.strip_prefix(MAGIC)?.as_chunks().0.iter();
    let times: Vec<_> = words.map(|&word| u64::from_le_bytes(word)).collect();
    let is_sane = times.len() == experts && times.iter().all(|&time| time < 1 << 62);
    (is_sane && encode(&times) == bytes).then_some(times)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::fixture;

    #[test]
    fn the_first_format_opens_is_written_byte_for_byte_and_is_ignored_if_damaged() {
        let (sample, times) = (fixture("recency-v1.bin"), [0, 1_700_000_000_000_000, 7]);
        assert_eq!(read(&sample, 3).unwrap(), times);
        assert_eq!(read(&sample, 2), None);
        let mut bytes = std::fs::read(sample).unwrap();
        assert_eq!(encode(&times), bytes);
        bytes[9] ^= 1;
        let damaged = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&damaged, bytes).unwrap();
        assert_eq!(read(damaged.path(), 3), None);
    }
}
