use std::fs;
use std::path::Path;

use deltafin_cache::{CacheOptions, ExpertCache};

use super::{SCALE4_DIR, convert_experts_scale4};
use crate::testing::all_experts;
use crate::testing::{copy_of, open, overwrite, refused, spec_of, through_cache, truncate};
use crate::upstream::tests::{assert_experts_as_released, tiny};
use crate::{OpenOptions, Result};

const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/sidecar/scale4-v1.ds4.gz");

fn convert(dir: &Path, resume: bool) -> Result<usize> {
    convert_experts_scale4(
        dir,
        &OpenOptions::default(),
        &dir.join(SCALE4_DIR),
        resume,
        2,
        &|_, _| {},
    )
}

/// The bytes that reading an expert takes from the drives.
fn payload(dir: &Path, layer: usize, expert: usize) -> usize {
    let weights = open(dir).unwrap();
    let source = weights.experts(&spec_of(&weights)).unwrap();
    let plan = source.locate(layer, expert).unwrap().unwrap().plan;
    assert!(plan.slot_bytes() <= source.slot_bytes());
    plan.payload_bytes()
}

#[test]
fn sidecars_shorten_reads_of_both_layouts_and_change_no_byte() {
    for dir in [copy_of("tiny-k3"), tiny()] {
        let whole = payload(dir.path(), 1, 0);
        assert_eq!(convert(dir.path(), true).unwrap(), 9);
        assert_eq!(payload(dir.path(), 1, 0), whole - 3 * 96 / 2);
        assert_experts_as_released(&open(&dir).unwrap());

        truncate(&dir.path().join(SCALE4_DIR).join("L1.ds4"), 5000);
        assert_eq!(payload(dir.path(), 1, 0), whole);
        assert_eq!(convert(dir.path(), true).unwrap(), 1);
    }
}

#[test]
fn scales_that_do_not_fit_are_read_as_released() {
    let root = tiny();
    overwrite(&root.path().join("k3-experts/L2-E3.bin"), 1536, &[10, 200]);
    let (before, whole) = (all_experts(&open(&root).unwrap()), payload(root.path(), 2, 3));
    convert(root.path(), true).unwrap();
    assert_eq!(payload(root.path(), 2, 3), whole);
    assert!(all_experts(&open(&root).unwrap()) == before);
}

#[test]
fn scales_are_never_paired_with_other_weights() {
    let root = tiny();
    convert(root.path(), true).unwrap();
    let expert = |name: &str| root.path().join("k3-experts").join(name);
    fs::copy(expert("L3-E1.bin"), expert("L3-E0.bin")).unwrap();
    refused(all_experts(&open(&root).unwrap()), &["L3-E0.bin", "checksum"]);
    let weights = open(&root).unwrap();
    let source = weights.experts(&spec_of(&weights)).unwrap();
    let cache = ExpertCache::new(source, CacheOptions::new(0, 1)).unwrap();
    let advice = through_cache(&cache, 3, 0).unwrap_err().to_string();
    assert!(advice.contains("setup --full") && !advice.contains("--no-resume"), "{advice}");
    let install = crate::Upstream::open(root.path(), &OpenOptions::default()).unwrap();
    let problems = install.compare_copies(&|_, _| {}).unwrap();
    assert!(problems.len() == 1 && problems[0].contains("L3-E0.bin"), "{problems:?}");
    assert_eq!(convert(root.path(), false).unwrap(), 9);
    all_experts(&open(&root).unwrap()).unwrap();
}

#[test]
fn the_first_format_is_still_read() {
    let dir = copy_of("tiny-k3");
    let whole = payload(dir.path(), 1, 0);
    fs::create_dir(dir.path().join(SCALE4_DIR)).unwrap();
    let mut sample = flate2::read::GzDecoder::new(fs::File::open(SAMPLE).unwrap());
    let mut file = fs::File::create(dir.path().join(SCALE4_DIR).join("L1.ds4")).unwrap();
    std::io::copy(&mut sample, &mut file).unwrap();
    assert!(payload(dir.path(), 1, 0) < whole);
    assert_experts_as_released(&open(&dir).unwrap());
}
