//! `NAME.sums`: the checksums of the two int8 files that we have written for a matrix.
//!
//! It has the letters `DFI8SM`, a `u16` format version, and then a little-endian CRC-32C for each
//! 64 KiB of the values, and for each 64 KiB of the scales.

use std::path::Path;

use deltafin_io::checksum;

use crate::blob::CHECKED_BLOCK;
use crate::files::read_bounded;

const MAGIC: &[u8; 8] = b"DFI8SM\x01\x00";

/// The checksums of bytes that arrive in any portions.
#[derive(Default)]
pub(super) struct Summer {
    sums: Vec<u32>,
    begun: Vec<u8>,
}

impl Summer {
    pub(super) fn add(&mut self, mut bytes: &[u8]) {
        while let Some(rest) = bytes.split_off(..CHECKED_BLOCK - self.begun.len()) {
            self.begun.extend(rest);
            self.sums.push(checksum(&self.begun));
            self.begun.clear();
        }
        self.begun.extend(bytes);
    }

    pub(super) fn finish(mut self) -> Vec<u32> {
        if !self.begun.is_empty() {
            self.sums.push(checksum(&self.begun));
        }
        self.sums
    }
}

/// Those of the values, and those of the scales.
pub(super) type Sums = [Vec<u32>; 2];

pub(super) fn to_bytes(sums: &Sums) -> Vec<u8> {
    MAGIC.iter().copied().chain(sums.iter().flatten().flat_map(|sum| sum.to_le_bytes())).collect()
}

/// `None` unless the file has the checksums of two files of these lengths.
pub(super) fn read(path: &Path, lens: [u64; 2]) -> Option<Sums> {
    let [values, scales] = lens.map(|len| len.div_ceil(CHECKED_BLOCK as u64) as usize);
    let bytes = read_bounded(path, (MAGIC.len() + 4 * (values + scales)) as u64).ok()?;
    let words = bytes.strip_prefix(MAGIC)?.as_chunks().0;
    let sums: Vec<u32> = words.iter().map(|&word| u32::from_le_bytes(word)).collect();
    (sums.len() == values + scales).then(|| [sums[..values].to_vec(), sums[values..].to_vec()])
}
