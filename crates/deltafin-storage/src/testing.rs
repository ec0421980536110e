//! What this crate's tests share.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::cache::{CacheError, ExpertCache, ExpertMatrix, Order, Wanted};
use crate::{ExpertSpec, OpenOptions, Result, Weights};

pub(crate) fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

/// A copy of a fixture that a test may damage.
pub(crate) fn copy_of(name: &str) -> TempDir {
    let dir = TempDir::new().unwrap();
    for entry in fixture(name).read_dir().unwrap() {
        let entry = entry.unwrap();
        fs::write(dir.path().join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
    }
    dir
}

pub(crate) fn open(dir: impl AsRef<Path>) -> Result<Weights> {
    Weights::open(dir, &OpenOptions::default())
}

pub(crate) fn spec_of(weights: &Weights) -> ExpertSpec {
    ExpertSpec::in_folder(weights.meta_dir()).unwrap()
}

/// An expert's released parts, as a model would get them.
pub(crate) fn through_cache(
    cache: &ExpertCache,
    layer: usize,
    expert: usize,
) -> Result<Vec<Vec<u8>>, CacheError> {
    let got = cache.request(layer, &[Wanted { expert, rows: 1 }])?.next(Order::Listed)?.remove(0);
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

pub(crate) fn overwrite(path: &Path, offset: u64, bytes: &[u8]) {
    File::options().write(true).open(path).unwrap().write_all_at(bytes, offset).unwrap();
}

pub(crate) fn truncate(path: &Path, len: u64) {
    File::options().write(true).open(path).unwrap().set_len(len).unwrap();
}

/// Asserts that `result` is an error whose message has all of `words`.
#[track_caller]
pub(crate) fn refused<T>(result: Result<T, impl ToString>, words: &[&str]) {
    let Err(error) = result else { panic!("no error, but expected one with {words:?}") };
    let message = error.to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}
