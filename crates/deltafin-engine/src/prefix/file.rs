//! The file that holds one part of a snapshot, as `docs/internals/storage-format.md` describes it.

use std::io::{self, Read, Write};

use crc_fast::{CrcAlgorithm, Digest};
use deltafin_model::Saved;

use super::key::Key;

const MAGIC: &[u8; 8] = b"DFSNAPSH";
const VERSION: u32 = 1;
const MOST_ARRAYS: u32 = 1024;

const _: () = assert!(cfg!(target_endian = "little"), "floats are written as they lie in memory");

fn header(key: &Key) -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes(), key].concat()
}

pub(super) fn write(mut file: impl Write, key: &Key, arrays: &[Saved]) -> io::Result<()> {
    let mut sum = Digest::new(CrcAlgorithm::Crc64Nvme);
    let mut put = |bytes: &[u8]| {
        sum.update(bytes);
        file.write_all(bytes)
    };
    let count = |count: usize| u32::try_from(count).map(u32::to_le_bytes).map_err(io::Error::other);
    put(&header(key))?;
    put(&count(arrays.len())?)?;
    for array in arrays {
        put(&count(array.floats().len())?)?;
        put(bytemuck::cast_slice(array.floats()))?;
    }
    file.write_all(&sum.finalize().to_le_bytes())?;
    file.flush()
}

/// Reads a file of `len` bytes, and never takes more memory than that.
pub(super) fn read(file: impl Read, len: u64, key: &Key) -> io::Result<Vec<Saved>> {
    let mut file = Summed { rest: file.take(len), sum: Digest::new(CrcAlgorithm::Crc64Nvme) };
    let mut found = header(key);
    file.fill(&mut found)?;
    ensure(found == header(key))?;
    let count = file.number()?;
    ensure(count <= MOST_ARRAYS)?;
    let array = |_| {
        let floats = file.number()?;
        ensure(u64::from(floats) * 4 <= file.rest.limit())?;
        Saved::new(floats as usize, |floats| file.fill(bytemuck::cast_slice_mut(floats)))
    };
    let arrays = (0..count).map(array).collect::<io::Result<_>>()?;
    let (expected, mut stored) = (file.sum.finalize(), [0; 8]);
    file.fill(&mut stored)?;
    ensure(stored == expected.to_le_bytes() && file.rest.limit() == 0)?;
    Ok(arrays)
}

struct Summed<R> {
    rest: io::Take<R>,
    sum: Digest,
}

impl<R: Read> Summed<R> {
    fn fill(&mut self, bytes: &mut [u8]) -> io::Result<()> {
        self.rest.read_exact(bytes).map(|()| self.sum.update(bytes))
    }

    fn number(&mut self) -> io::Result<u32> {
        let mut bytes = [0; 4];
        self.fill(&mut bytes).map(|()| u32::from_le_bytes(bytes))
    }
}

fn ensure(is_sound: bool) -> io::Result<()> {
    let damage =
        || io::Error::new(io::ErrorKind::InvalidData, "it is damaged, or of another version");
    is_sound.then_some(()).ok_or_else(damage)
}

/// Reads `bytes` as the file that they claim to be.
#[cfg(feature = "fuzzing")]
pub fn fuzz_snapshot(bytes: &[u8]) {
    let key = bytes.get(12..44).and_then(|key| key.try_into().ok()).unwrap_or_default();
    _ = read(bytes, bytes.len() as u64, &key);
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &[u8] = include_bytes!("../../tests/samples/snapshot-v1.bin");
    const KEY: Key = [7; 32];

    fn floats(bytes: &[u8], key: &Key) -> Option<Vec<Vec<f32>>> {
        let arrays = read(bytes, bytes.len() as u64, key).ok()?;
        Some(arrays.iter().map(|array| array.floats().to_vec()).collect())
    }

    #[test]
    fn version_1_opens_and_is_what_is_written() {
        let expected = vec![vec![1.0, -2.5, 3.25], vec![0.5]];
        let (arrays, mut written) = (expected.iter().map(|one| Saved::copy_of(one)), Vec::new());
        write(&mut written, &KEY, &arrays.collect::<Vec<_>>()).unwrap();
        assert_eq!(written, SAMPLE);
        assert_eq!(floats(SAMPLE, &KEY), Some(expected));
    }

    #[test]
    fn every_flipped_bit_cut_addition_and_wrong_name_is_refused() {
        for bit in 0..8 * SAMPLE.len() {
            let mut damaged = SAMPLE.to_vec();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(floats(&damaged, &KEY), None);
            assert_eq!(floats(&SAMPLE[..bit / 8], &KEY), None);
        }
        assert_eq!(floats(&[SAMPLE, &[0]].concat(), &KEY), None);
        assert_eq!(floats(SAMPLE, &[8; 32]), None);
    }
}
