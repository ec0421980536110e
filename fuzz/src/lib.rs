//! What the targets share: the tiny models, a scratch folder, and a mutator that keeps JSON whole.

mod mutate;

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use deltafin_model::text::Tokenizer;
pub use mutate::mutate_json;
use tempfile::TempDir;

/// One tokenizer of each kind.
pub static TOKENIZERS: LazyLock<[Tokenizer; 2]> = LazyLock::new(|| {
    ["tiny-k3-tokenizer", "tiny-granite-moe"].map(|name| Tokenizer::open(fixture(name)).unwrap())
});

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures").join(name)
}

/// A new folder with these files.
pub fn folder(files: &[(&str, &[u8])]) -> TempDir {
    let dir = TempDir::new().unwrap();
    for (name, bytes) in files {
        let path = dir.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
    dir
}

/// Links into `dir` those files of a fixture that `wanted` picks and that it does not have yet.
pub fn link(dir: &TempDir, name: &str, wanted: impl Fn(&str) -> bool) {
    for entry in fixture(name).read_dir().unwrap().map(Result::unwrap) {
        let path = dir.path().join(entry.file_name());
        if wanted(&entry.file_name().to_string_lossy()) && !path.exists() {
            symlink(entry.path(), path).unwrap();
        }
    }
}

/// Mutates a target's inputs with [`mutate_json`].
#[macro_export]
macro_rules! json_inputs {
    () => {
        libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
            $crate::mutate_json(data, size, max_size, seed)
        });
    };
}
