//! How often each expert has been used, kept from run to run.
//!
//! The file is little-endian: the magic `DFUSAGE\0`; four `u32` (format version, first layer,
//! layers, experts a layer); an `f32` for each expert, layer by layer; and the CRC-32C of all that.

use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

const MAGIC: &[u8; 8] = b"DFUSAGE\0";
const VERSION: u32 = 1;
const HEADER: usize = 24;
/// Two hundred times K3's experts.
const LARGEST_FILE: u64 = 64 << 20;

/// A usage file could not be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum UsageError {
    /// The system refused.
    #[error("cannot use the expert usage counts in {}: {error}", path.display())]
    Io {
        /// The file.
        path: PathBuf,
        /// The system's reason.
        error: io::Error,
    },
    /// The file is damaged, or is something else.
    #[error("{} does not hold expert usage counts; delete it to count afresh", path.display())]
    Damaged {
        /// The file.
        path: PathBuf,
    },
    /// A later release wrote the file.
    #[error("{} is in format {version}, which is newer than this program; upgrade", path.display())]
    Newer {
        /// The file.
        path: PathBuf,
        /// Its format version.
        version: u32,
    },
}

/// For each expert, the number of passes that used it, with older passes counting for less.
#[derive(Clone, Debug, PartialEq)]
pub struct Usage {
    layers: Range<usize>,
    experts: usize,
    counts: Vec<f32>,
}

impl Usage {
    /// No uses of any expert.
    pub fn new(layers: Range<usize>, experts: usize) -> Self {
        Self { counts: vec![0.0; layers.len() * experts], layers, experts }
    }

    /// Reads a usage file, or gives `None` if there is none.
    pub fn load(path: impl AsRef<Path>) -> Result<Option<Self>, UsageError> {
        let path = path.as_ref().to_owned();
        let mut bytes = Vec::new();
        match File::open(&path).and_then(|file| file.take(LARGEST_FILE).read_to_end(&mut bytes)) {
            Ok(_) => {}
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            Err(error) => return Err(UsageError::Io { path, error }),
        }
        let word = bytes.strip_prefix(MAGIC).and_then(|rest| rest.first_chunk());
        match word.map(|word| u32::from_le_bytes(*word)) {
            Some(VERSION) => Self::decode(&bytes).map(Some).ok_or(UsageError::Damaged { path }),
            Some(version) if version > VERSION => Err(UsageError::Newer { path, version }),
            _ => Err(UsageError::Damaged { path }),
        }
    }

    /// Replaces the file at `path` in one step, creating its folder if need be.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), UsageError> {
        let path = path.as_ref();
        fs::create_dir_all(path.parent().unwrap_or(Path::new("")))
            .and_then(|()| deltafin_sys::file::replace(path, &self.encode()))
            .map_err(|error| UsageError::Io { path: path.to_owned(), error })
    }

    /// The layers that are counted.
    pub fn layers(&self) -> Range<usize> {
        self.layers.clone()
    }

    /// The number of experts in each layer.
    pub fn experts(&self) -> usize {
        self.experts
    }

    /// An expert's count, or 0 if there is no such expert.
    pub fn count(&self, layer: usize, expert: usize) -> f32 {
        self.index(layer, expert).map_or(0.0, |index| self.counts[index])
    }

    /// Adds to an expert's count. Ignores experts out of range, and amounts that are not positive
    /// and finite.
    pub fn add(&mut self, layer: usize, expert: usize, uses: f32) {
        if let Some(index) = self.index(layer, expert).filter(|_| uses > 0.0 && uses.is_finite()) {
            self.counts[index] = (self.counts[index] + uses).min(f32::MAX);
        }
    }

    /// Every `(layer, expert)`, most used first. Ties go by expert and then by layer, so that any
    /// prefix of unused experts is spread over the layers.
    pub fn ranked(&self) -> Vec<(usize, usize)> {
        let by_expert = |expert| self.layers().map(move |layer| (layer, expert));
        let mut all: Vec<_> = (0..self.experts).flat_map(by_expert).collect();
        all.sort_by(|a, b| self.count(b.0, b.1).total_cmp(&self.count(a.0, a.1)));
        all
    }

    pub(crate) fn counts(&self) -> &[f32] {
        &self.counts
    }

    pub(crate) fn counts_mut(&mut self) -> &mut [f32] {
        &mut self.counts
    }

    fn index(&self, layer: usize, expert: usize) -> Option<usize> {
        (self.layers.contains(&layer) && expert < self.experts)
            .then(|| (layer - self.layers.start) * self.experts + expert)
    }

    fn encode(&self) -> Vec<u8> {
        let shape = [self.layers.start, self.layers.len(), self.experts].map(|n| n as u32);
        let mut bytes = MAGIC.to_vec();
        bytes.extend([VERSION].iter().chain(&shape).flat_map(|word| word.to_le_bytes()));
        bytes.extend(self.counts.iter().flat_map(|count| count.to_le_bytes()));
        bytes.extend(deltafin_io::checksum(&bytes).to_le_bytes());
        bytes
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (body, sum) = bytes.split_last_chunk()?;
        let (header, counts) = body.split_at_checked(HEADER)?;
        let word = |index: usize| u32::from_le_bytes(header.as_chunks().0[index]) as usize;
        let (first, layers, experts) = (word(3), word(4), word(5));
        let sound = deltafin_io::checksum(body) == u32::from_le_bytes(*sum)
            && layers.checked_mul(experts)?.checked_mul(4)? == counts.len()
            && !counts.is_empty();
        let counts: Vec<_> = counts.as_chunks().0.iter().map(|&c| f32::from_le_bytes(c)).collect();
        (sound && counts.iter().all(|count| count.is_finite() && *count >= 0.0)).then_some(Self {
            layers: first..first + layers,
            experts,
            counts,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/usage-v1.bin");

    #[test]
    fn the_first_format_still_opens_and_is_written_byte_for_byte() {
        let usage = Usage::load(SAMPLE).unwrap().unwrap();
        assert_eq!((usage.layers(), usage.experts(), usage.count(2, 1)), (1..3, 3, 7.5));
        assert_eq!(usage.ranked(), [(2, 1), (1, 2), (1, 0), (2, 0), (1, 1), (2, 2)]);
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("new/usage.bin");
        assert!(Usage::load(&path).unwrap().is_none());
        usage.save(&path).unwrap();
        assert_eq!(fs::read(&path).unwrap(), fs::read(SAMPLE).unwrap());
        assert_eq!(fs::read_dir(dir.path().join("new")).unwrap().count(), 1);
    }

    #[test]
    fn every_cut_and_every_flipped_byte_is_refused() {
        let good = fs::read(SAMPLE).unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        for at in 0..good.len() {
            let mut flipped = good.clone();
            flipped[at] ^= 0x40;
            for bytes in [&good[..at], &flipped] {
                fs::write(&file, bytes).unwrap();
                assert!(Usage::load(&file).is_err(), "byte {at}");
            }
        }
    }
}
