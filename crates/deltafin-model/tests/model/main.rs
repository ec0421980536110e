//! The model against its goldens, against a plain reference, and against itself.

mod bad_input;
mod chat;
mod full_size;
mod goldens;
mod gpu;
mod images;
mod indexer;
mod long_passes;
mod metal_gpu;
mod reference;
mod same_bits;
mod session;
mod shapes;
mod small_gpu;
mod snapshots;
mod streamed_spine;

use std::path::{Path, PathBuf};

use deltafin_model::{Feed, Model, Sequence, Session, Settings, Step};
use proptest::test_runner::{Config, RngSeed};
use serde_json::Value;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

fn json(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

fn cases(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Config::default() }
}

/// A copy of tiny K3 whose `config.json` has been changed.
fn edited_k3(edit: impl FnOnce(&mut Value)) -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    for file in std::fs::read_dir(fixture("tiny-k3")).unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), dir.path().join(file.file_name())).unwrap();
    }
    let mut config = json(&dir.path().join("config.json"));
    edit(&mut config);
    std::fs::write(dir.path().join("config.json"), config.to_string()).unwrap();
    dir
}

/// Runs one feed to its end.
fn run(model: &Model, feed: Feed) -> (Sequence, Vec<Vec<f32>>) {
    let output = model.pass([feed]).finish().unwrap().remove(0);
    (output.sequence, output.logits)
}

/// The logits at every position, from one pass.
fn all_logits(model: &Model, ids: &[u32]) -> Vec<Vec<f32>> {
    run(model, Feed::ids(model.sequence(), ids).logits(ids.len())).1
}

/// The tokens, and the logits that each was chosen from.
fn generate(
    session: &mut Session,
    prompt: &[u32],
    settings: &Settings,
) -> (Vec<u32>, Vec<Vec<f32>>) {
    let (mut generation, mut ids, mut logits) =
        (session.generate(prompt, settings).unwrap(), vec![], vec![]);
    loop {
        match generation.step().unwrap() {
            Step::Token(id) => {
                ids.push(id);
                logits.push(generation.logits().to_vec());
            }
            Step::Done(_) => return (ids, logits),
            _ => {}
        }
    }
}

#[track_caller]
fn assert_same_bits(found: &[Vec<f32>], expected: &[Vec<f32>]) {
    assert_eq!(found.len(), expected.len());
    for (row, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!(
            found.iter().map(|x| x.to_bits()).eq(expected.iter().map(|x| x.to_bits())),
            "row {row} differs"
        );
    }
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(found.len(), expected.len());
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!((found - expected).abs() <= tolerance, "value {index} is {found}, not {expected}");
    }
}

/// Stands for the tests in `gpu`, so that a build without a GPU reports them as ignored.
#[test]
#[cfg_attr(
    not(any(
        feature = "cuda",
        feature = "host-run",
        all(target_os = "macos", target_arch = "aarch64")
    )),
    ignore = "needs a Mac, `--features cuda`, or `cargo xtask cross host-run`"
)]
fn the_gpu_tests_have_a_gpu() {
    for device in deltafin_model::Device::tested() {
        let plan = Model::builder(fixture("tiny-k3")).device(device).plan_for(1 << 32).unwrap();
        assert_eq!(plan.device, device);
    }
}
