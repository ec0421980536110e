//! The header of a safetensors file, which is untrusted.
//!
//! The `safetensors` crate wants the whole file in memory and owns every name. We have headers
//! alone while downloading, and half a million names, most of which we need not keep.

use std::borrow::Cow;
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::{Dtype, Error, Result, ShardRange, TensorInfo};

/// The longest header that the format allows.
pub const MAX_HEADER_BYTES: u64 = 100_000_000;
const MAX_NAME_BYTES: usize = 1024;
const MAX_DIMENSIONS: usize = 8;

/// What git leaves in place of a large file that it has not fetched.
const LFS_POINTER: &[u8; 8] = b"version ";

/// The start of a shard on disk.
pub(crate) enum Start {
    Header { file_bytes: u64, json: Vec<u8> },
    LfsPointer,
}

pub(crate) fn read(path: &Path) -> Result<Start> {
    let metadata = path.metadata().map_err(Error::io("read", path))?;
    // Opening a pipe would wait for ever.
    if !metadata.is_file() {
        return Err(Error::bad_file(path, "is not a regular file"));
    }
    let file_bytes = metadata.len();
    let cut = || Error::bad_file(path, format!("is cut: it ends after {file_bytes} bytes"));
    let rest = file_bytes.checked_sub(8).ok_or_else(cut)?;
    let mut file = File::open(path).map_err(Error::io("open", path))?;
    let mut prefix = [0; 8];
    file.read_exact(&mut prefix).map_err(Error::io("read", path))?;
    if &prefix == LFS_POINTER {
        return Ok(Start::LfsPointer);
    }
    let len = u64::from_le_bytes(prefix);
    if len > MAX_HEADER_BYTES {
        let problem = format!(
            "is not a safetensors file: its header claims {len} bytes, \
             and the limit is {MAX_HEADER_BYTES}"
        );
        return Err(Error::bad_file(path, problem));
    }
    if len > rest {
        return Err(cut());
    }
    let mut json = vec![0; len as usize];
    file.read_exact(&mut json).map_err(Error::io("read", path))?;
    Ok(Start::Header { file_bytes, json })
}

/// The tensors in the header of shard number `shard`, in file order.
///
/// As the format demands, they must cover the data exactly: no overlap, gap or surplus.
pub(crate) fn parse<'a>(
    path: &Path,
    shard: usize,
    file_bytes: u64,
    json: &'a [u8],
) -> Result<Vec<(Cow<'a, str>, TensorInfo)>> {
    let bad = |problem: String| Error::bad_file(path, problem);
    let malformed = |e: &dyn fmt::Display| bad(format!("has a malformed header ({e})"));
    let text = str::from_utf8(json).map_err(|e| malformed(&e))?;
    let Entries::<Entry>(mut entries) = serde_json::from_str(text).map_err(|e| malformed(&e))?;
    entries.sort_unstable_by_key(|(_, entry)| entry.data_offsets);

    let data = 8 + json.len() as u64;
    let mut covered = 0;
    let mut tensors = Vec::with_capacity(entries.len());
    for (name, Entry { dtype, shape, data_offsets: [begin, end] }) in entries {
        if name.len() > MAX_NAME_BYTES || shape.len() > MAX_DIMENSIONS {
            return Err(malformed(&format!(
                "a name is longer than {MAX_NAME_BYTES} bytes, \
                 or a tensor has more than {MAX_DIMENSIONS} dimensions"
            )));
        }
        let len = end.checked_sub(begin).filter(|&len| Some(len) == dtype.bytes(&shape));
        let Some(len) = len.filter(|_| end.checked_add(data).is_some()) else {
            return Err(malformed(&format!("{name:?} does not have the size of its shape")));
        };
        if begin != covered {
            let fault = if begin < covered { "overlaps another tensor" } else { "follows a gap" };
            return Err(malformed(&format!("{name:?} {fault}")));
        }
        covered = end;
        let range = ShardRange { shard, offset: data + begin, len };
        tensors.push((name, TensorInfo { dtype, shape, range }));
    }
    let expected = data + covered;
    if file_bytes != expected {
        let fault = if file_bytes < expected { "is cut" } else { "is too long" };
        return Err(bad(format!("{fault}: it has {file_bytes} bytes instead of {expected}")));
    }
    Ok(tensors)
}

#[derive(Deserialize)]
struct Entry {
    dtype: Dtype,
    shape: Vec<usize>,
    data_offsets: [u64; 2],
}

#[derive(Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

/// Names and what is said of them, in file order. A map would hide duplicates, and cost more.
pub(crate) struct Entries<'a, E>(pub(crate) Vec<(Cow<'a, str>, E)>);

impl<'de, E: Deserialize<'de>> Deserialize<'de> for Entries<'de, E> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Entries(Vec::new()))
    }
}

impl<'de, E: Deserialize<'de>> Visitor<'de> for Entries<'de, E> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(Name(name)) = map.next_key()? {
            if name == "__metadata__" {
                map.next_value::<IgnoredAny>()?;
            } else {
                self.0.push((name, map.next_value()?));
            }
        }
        Ok(self)
    }
}
