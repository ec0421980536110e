//! What the tests of this crate and of `deltafin-install` share.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use deltafin_cache::{CacheError, Delivery, ExpertCache, ExpertMatrix, ExpertUse};
use deltafin_sys::file::PositionedIo;
use tempfile::TempDir;

use crate::blob::Warned;
use crate::expert_reader::ExpertReader;
use crate::{ExpertSpec, OpenOptions, Result, Weights};

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

/// A copy of a fixture that a test may damage.
pub fn copy_of(name: &str) -> TempDir {
    let dir = TempDir::new().unwrap();
    for entry in fixture(name).read_dir().unwrap() {
        let entry = entry.unwrap();
        fs::write(dir.path().join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
    }
    dir
}

pub fn open(dir: impl AsRef<Path>) -> Result<Weights> {
    Weights::open(dir, &OpenOptions::default())
}

pub fn spec_of(weights: &Weights) -> ExpertSpec {
    ExpertSpec::in_folder(weights.meta_dir()).unwrap()
}

/// An expert's released parts, as a model would get them.
pub fn through_cache(
    cache: &ExpertCache,
    layer: usize,
    expert: usize,
) -> Result<Vec<Vec<u8>>, CacheError> {
    let got =
        cache.request(layer, &[ExpertUse { expert, rows: 1 }])?.next(Delivery::InOrder)?.remove(0);
    let order = match got.gate() {
        ExpertMatrix::Mxfp4 { .. } => [got.gate(), got.down(), got.up()],
        ExpertMatrix::Bf16(_) => [got.gate(), got.up(), got.down()],
    };
    let parts = order.into_iter().flat_map(|matrix| match matrix {
        ExpertMatrix::Mxfp4 { packed, scales } => vec![packed.to_vec(), scales.to_vec()],
        ExpertMatrix::Bf16(values) => vec![values.to_vec()],
    });
    Ok(parts.collect())
}

pub fn overwrite(path: &Path, offset: u64, bytes: &[u8]) {
    File::options().write(true).open(path).unwrap().write_all_at(bytes, offset).unwrap();
}

pub fn truncate(path: &Path, len: u64) {
    File::options().write(true).open(path).unwrap().set_len(len).unwrap();
}

/// Asserts that `result` is an error whose message has all of `words`.
#[track_caller]
pub fn refused<T>(result: Result<T, impl ToString>, words: &[&str]) {
    let Err(error) = result else { panic!("no error, but expected one with {words:?}") };
    let message = error.to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}

/// Every expert's released bytes, downloading those that are missing as the cache would.
pub fn all_experts(weights: &Weights) -> Result<Vec<Vec<u8>>, String> {
    let (spec, warned) = (spec_of(weights), Warned::default());
    let source = weights.experts(&spec).map_err(|e| e.to_string())?;
    let mut reader = ExpertReader::new(&*source, &warned).unwrap();
    let read = |(layer, expert)| match reader.read(layer, expert).map_err(|e| e.to_string())? {
        Some(runs) => Ok(runs.concat()),
        None => {
            let mut slot = vec![0; source.slot_bytes()];
            source.download(layer, expert, &mut slot).map_err(|e| e.to_string())?;
            Ok(slot[..spec.expert_bytes()].to_vec())
        }
    };
    spec.ids().map(read).collect()
}

#[cfg(feature = "download")]
pub fn with_hub(endpoint: &str) -> OpenOptions {
    OpenOptions::default().hub(deltafin_hub::Hub::builder().endpoint(endpoint).build().unwrap())
}
