use std::fs;

use deltafin_tests::hub::{Fault, MockHub, sha256};
use deltafin_tests::upstream::{add_int8, files, fingerprint, install};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;
use crate::sidecar::convert_spine_int8;
use crate::testing::{
    all_experts, copy_of, fixture, open, overwrite, refused, spec_of, truncate, with_hub,
};
use crate::{Encoding, Weights};

const HEAD: &str = "language_model.lm_head.weight";

pub(crate) fn tiny() -> TempDir {
    let root = TempDir::new().unwrap();
    install(&fixture("tiny-k3"), root.path());
    root
}

fn expert_path(root: &TempDir, name: &str) -> PathBuf {
    root.path().join(EXPERTS).join(name)
}

#[track_caller]
pub(crate) fn assert_experts_as_released(weights: &Weights) {
    let released = all_experts(&open(fixture("tiny-k3")).unwrap());
    assert!(all_experts(weights).unwrap() == released.unwrap());
}

fn head(weights: &Weights, encoding: Encoding) -> (Vec<u8>, Option<Vec<f32>>) {
    let matrix = weights.matrix(HEAD, 1024, 128, encoding).unwrap();
    (matrix.bytes.as_ref().to_vec(), matrix.row_scales)
}

fn verify(root: &TempDir, options: &OpenOptions) -> Vec<String> {
    Upstream::open(root.path(), options).unwrap().compare_copies(&|_, _| {}).unwrap()
}

#[test]
fn an_install_reads_as_its_checkpoint_and_is_not_touched() {
    let (root, checkpoint) = (tiny(), open(fixture("tiny-k3")).unwrap());
    assert!(!open(&root).unwrap().has_int8());
    add_int8(root.path());
    let before = fingerprint(root.path());
    let weights = open(&root).unwrap();
    let spec = spec_of(&weights);
    assert_eq!(weights.meta_dir(), crate::meta_dir(&root).unwrap());
    assert!(weights.layout.contents(&spec).unwrap() == checkpoint.layout.contents(&spec).unwrap());
    assert!(weights.has_int8() && weights.layout.int8(HEAD).unwrap().is_some());
    for encoding in [Encoding::Bf16, Encoding::RowInt8] {
        assert!(head(&weights, encoding) == head(&checkpoint, encoding));
    }
    assert_experts_as_released(&weights);
    assert!(verify(&root, &OpenOptions::default()).is_empty());
    assert_eq!(fingerprint(root.path()), before);
}

#[test]
fn the_forks_folders_are_one_union_with_every_copy_on_offer() {
    let (root, second, hot) = (tiny(), TempDir::new().unwrap(), TempDir::new().unwrap());
    for (index, path) in files(&root.path().join(EXPERTS)).iter().enumerate() {
        fs::copy(path, hot.path().join(path.file_name().unwrap())).unwrap();
        if index % 3 == 0 {
            fs::rename(path, second.path().join(path.file_name().unwrap())).unwrap();
        }
    }
    refused(all_experts(&open(&root).unwrap()), &["is missing", "K3_EXPERT_DIR_B"]);
    let options =
        OpenOptions::default().expert_dir(second.path()).expert_dir(root.path().join("gone"));
    assert_experts_as_released(&Weights::open(&root, &options).unwrap());

    let options = options.expert_dir(hot.path()).expert_dir(hot.path().join("."));
    let weights = Weights::open(&root, &options).unwrap();
    let read = weights.experts(&spec_of(&weights)).unwrap().locate(3, 7).unwrap().unwrap();
    assert_eq!(read.plan.pieces()[0].copies.len(), 2);

    overwrite(&hot.path().join("L3-E7.bin"), 3000, b"damage");
    let problems = verify(&root, &options);
    assert!(matches!(&problems[..], [one] if one.contains("L3-E7.bin differs")));
    files(hot.path()).iter().skip(300).for_each(|path| overwrite(path, 0, b"another model"));
    refused(all_experts(&Weights::open(&root, &options).unwrap()), &["differs", "deltafin verify"]);
}

#[test]
fn experts_are_checked_against_the_hashes_that_upstream_recorded() {
    let root = tiny();
    let hash = sha256(&fs::read(expert_path(&root, "L2-E5.bin")).unwrap());
    let manifest = json!({ "entries": [{ "layer": 2, "expert": 5, "source_sha256": hash }] });
    fs::create_dir(root.path().join("k3-experts-scale4")).unwrap();
    fs::write(root.path().join("k3-experts-scale4/scale4-manifest.json"), manifest.to_string())
        .unwrap();
    assert_experts_as_released(&open(&root).unwrap());
    overwrite(&expert_path(&root, "L2-E5.bin"), 0, b"another model");
    refused(all_experts(&open(&root).unwrap()), &["L2-E5.bin", "scale4-manifest.json"]);
    assert_eq!(verify(&root, &OpenOptions::default()).len(), 1);
}

#[test]
fn a_recoded_expert_is_named_and_neither_deleted_nor_downloaded() {
    let (root, mock) = (tiny(), MockHub::serving(KIMI_K3.id, &fixture("tiny-k3")));
    truncate(&expert_path(&root, "L4-E1.bin"), 16_785_408);
    let before = fingerprint(root.path());
    let weights = Weights::open(&root, &with_hub(&mock.endpoint())).unwrap();
    refused(all_experts(&weights), &["L4-E1.bin", "16,785,408", "argodrive-ds4"]);
    assert_eq!((fingerprint(root.path()), mock.requests()), (before, 0));
}

/// What `numpy.savez` writes, less the central directory.
fn npz(expert: &[u8], spec: &ExpertSpec, method: u8) -> Vec<u8> {
    let (mut out, mut rest) = (Vec::new(), expert);
    for (part, [rows, cols]) in spec.k3_shapes().into_iter().enumerate() {
        let name = format!("w{}_{}.npy", part / 2 + 1, ["packed", "scale"][part % 2]);
        let mut member = [0; 30];
        member[..4].copy_from_slice(b"PK\x03\x04");
        (member[8], member[26], member[28]) = (method, name.len() as u8, 20);
        let header =
            format!("{{'descr': '|u1', 'fortran_order': False, 'shape': ({rows}, {cols}), }}");
        let array = format!("{header:117}\n");
        let data = rest.split_off(..rows * cols).unwrap();
        let magic = b"\x93NUMPY\x01\x00\x76\x00";
        out.extend([&member, name.as_bytes(), &[0; 20], magic, array.as_bytes(), data].concat());
    }
    out
}

#[test]
fn numpy_archives_are_read_in_place_unless_compressed() {
    let root = tiny();
    let spec = spec_of(&open(&root).unwrap());
    let expert = fs::read(expert_path(&root, "L9-E47.bin")).unwrap();
    fs::remove_file(expert_path(&root, "L9-E47.bin")).unwrap();
    fs::write(expert_path(&root, "L9-E47.npz"), npz(&expert, &spec, 0)).unwrap();
    assert_experts_as_released(&open(&root).unwrap());
    fs::write(expert_path(&root, "L9-E47.npz"), npz(&expert, &spec, 8)).unwrap();
    refused(all_experts(&open(&root).unwrap()), &["L9-E47.npz", "--convert-npz"]);
}

#[test]
fn a_partial_install_downloads_what_it_lacks_once_and_beside_its_own_files() {
    let (root, mock) = (tiny(), MockHub::serving(KIMI_K3.id, &fixture("tiny-k3")));
    for name in ["L1-E0.bin", "L5-E10.bin", "L9-E9.bin"] {
        fs::remove_file(expert_path(&root, name)).unwrap();
    }
    truncate(&expert_path(&root, "L2-E2.bin"), 100);
    fs::remove_file(root.path().join(RESIDENT).join(HEAD)).unwrap();
    let before = fingerprint(root.path());
    refused(open(&root).unwrap().table(HEAD, 1024, 128), &[HEAD, "fetch-weights"]);

    mock.fail_once("", Fault::CutBody);
    let install = Upstream::open(root.path(), &with_hub(&mock.endpoint())).unwrap();
    assert_eq!(install.missing_experts().unwrap(), [(1, 0), (2, 2), (5, 10), (9, 9)]);
    let missing = install.missing_spine_bytes() + 4 * install.expert_bytes();
    install.fetch_spine(2, &|_, _| {}).unwrap();
    install.fetch_experts(&[(1, 0), (1, 1)], 2, &|_, _| {}).unwrap();
    assert_experts_as_released(&Weights::open(&root, &with_hub(&mock.endpoint())).unwrap());
    assert_eq!(mock.bytes_served(), missing);

    let offline = open(&root).unwrap();
    assert_experts_as_released(&offline);
    assert!(
        head(&offline, Encoding::Bf16) == head(&open(fixture("tiny-k3")).unwrap(), Encoding::Bf16)
    );
    let mut after = fingerprint(root.path());
    after.retain(|path, _| !path.starts_with(root.path().join("deltafin-downloads")));
    assert_eq!(after, before);
}

#[test]
fn nothing_is_downloaded_from_another_model() {
    let (root, other) = (tiny(), copy_of("tiny-k3"));
    fs::write(other.path().join("config.json"), "{}").unwrap();
    fs::remove_file(expert_path(&root, "L1-E0.bin")).unwrap();
    let mock = MockHub::serving(KIMI_K3.id, other.path());
    refused(
        all_experts(&Weights::open(&root, &with_hub(&mock.endpoint())).unwrap()),
        &["config.json is different"],
    );
    assert_eq!(mock.bytes_served(), 0);
}

#[test]
fn the_inventory_is_untrusted() {
    let root = tiny();
    let path = root.path().join(META).join(tensors::FILE);
    let good: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    let changed = |key: &str, value: Value| {
        let mut entry = good[HEAD].clone();
        entry[key] = value;
        json!({ HEAD: entry })
    };
    for bad in [
        json!({ "../../outside": good[HEAD] }),
        changed("shard", json!("/outside")),
        changed("hlen", json!(u64::MAX)),
        changed("offsets", json!([8, 0])),
        changed("shape", json!([u64::MAX, u64::MAX])),
        json!([]),
    ] {
        fs::write(&path, bad.to_string()).unwrap();
        refused(open(&root), &[tensors::FILE, "setup-k3"]);
    }
}

#[test]
fn our_int8_files_are_upstreams_byte_for_byte_and_wrong_ones_are_not_used() {
    let (theirs, ours, checkpoint) = (tiny(), tiny(), copy_of("tiny-k3"));
    add_int8(theirs.path());
    let int8 = |root: &TempDir| {
        let mut paths = files(&root.path().join("k3-resident-int8"));
        paths.retain(|path| ["i8", "sc"].iter().any(|end| path.extension().unwrap() == *end));
        let content = |p: &PathBuf| (p.file_name().unwrap().to_owned(), fs::read(p).unwrap());
        paths.iter().map(content).collect::<Vec<_>>()
    };
    for root in [&ours, &checkpoint] {
        assert_eq!(
            convert_spine_int8(root.path(), 2, &|_, _| {}).unwrap(),
            int8(&theirs).len() / 2
        );
        assert!(int8(root) == int8(&theirs) && open(root).unwrap().has_int8());
    }
    let before = fingerprint(theirs.path());
    assert_eq!(convert_spine_int8(theirs.path(), 2, &|_, _| {}).unwrap(), 0);
    assert_eq!(fingerprint(theirs.path()), before);

    let right = head(&open(&ours).unwrap(), Encoding::RowInt8);
    overwrite(&theirs.path().join(format!("k3-resident-int8/tensors/{HEAD}.i8")), 0, &[0; 4096]);
    assert!(head(&open(&theirs).unwrap(), Encoding::RowInt8) == right);
    assert!(verify(&theirs, &OpenOptions::default())[0].contains("differs from its receipt"));
}

#[test]
fn our_int8_files_have_checksums_and_those_without_still_open() {
    let dir = copy_of("tiny-k3");
    let right = head(&open(&dir).unwrap(), Encoding::RowInt8);
    convert_spine_int8(dir.path(), 2, &|_, _| {}).unwrap();
    let file = |end: &str| dir.path().join(format!("k3-resident-int8/tensors/{HEAD}.{end}"));
    assert_eq!(fs::read(file("sums")).unwrap(), fs::read(fixture("int8-v1.sums")).unwrap());
    for end in ["i8", "sc", "sums"] {
        let sound = fs::read(file(end)).unwrap();
        overwrite(&file(end), 0x107 % sound.len() as u64 + 8, &[0x11]);
        assert!(head(&open(&dir).unwrap(), Encoding::RowInt8) == right, "{end}");
        fs::write(file(end), sound).unwrap();
    }

    fs::remove_file(file("sums")).unwrap();
    assert!(open(&dir).unwrap().layout.int8(HEAD).unwrap().is_some());
    overwrite(&file("i8"), 5000, &[0; 4096]);
    assert!(head(&open(&dir).unwrap(), Encoding::RowInt8) == right);
    overwrite(&file("i8"), 5000, &[1; 4096]);
    assert_eq!(convert_spine_int8(dir.path(), 2, &|_, _| {}).unwrap(), 1);
    assert!(head(&open(&dir).unwrap(), Encoding::RowInt8) == right);
}

#[test]
fn upstreams_histogram_seeds_the_usage_counts() {
    let root = tiny();
    assert!(Upstream::usage_in(root.path()).is_none());
    let mut bytes = b"K3HEATv1".to_vec();
    bytes.extend([1u32, 1, 9, 48].iter().flat_map(|word| word.to_le_bytes()));
    bytes.extend([0; 24]);
    bytes.extend((0..9 * 48).flat_map(|index| (index as f32).to_le_bytes()));
    bytes.extend(<sha2::Sha256 as sha2::Digest>::digest(&bytes));
    let path = root.path().join(META).join("expert_heat.v1.bin");
    fs::write(&path, bytes).unwrap();
    assert_eq!(Upstream::usage_in(root.path()).unwrap().count(3, 5), 101.0);
    overwrite(&path, 100, &[1]);
    assert!(Upstream::usage_in(root.path()).is_none());
}
