use serde_json::{Value, json};

use super::*;
use crate::store::format::manifest;
use crate::testing::{fixture, refused};

/// The model of which the samples in `tests/fixtures` are stores, with this vocabulary.
fn sample_model(dir: &Path, vocab: usize) -> Weights {
    write_model(dir, 3, 1, [32, 32, vocab]);
    open(dir).unwrap()
}

#[test]
fn a_store_of_version_one_opens_and_stays_so_when_it_is_changed() {
    let dir = TempDir::new().unwrap();
    let (source, store) = (sample_model(&dir.path().join("source"), 3), dir.path().join("store"));
    for (name, bytes) in files(&fixture("store-v1")) {
        fs::create_dir_all(store.join(&name).parent().unwrap()).unwrap();
        fs::write(store.join(name), bytes).unwrap();
    }
    let assert_whole = || {
        assert!(snapshot(&open(&store).unwrap()).unwrap() == snapshot(&source).unwrap());
        assert_eq!(verify(&store, None, &|_, _| ()).unwrap().problem, None);
        let manifest: Value =
            serde_json::from_slice(&fs::read(store.join(manifest::FILE)).unwrap()).unwrap();
        assert_eq!(manifest["version"], 1);
    };
    assert_whole();
    let second = DriveOptions::new(dir.path().join("second")).speed(1 << 40);
    assert!(change(store.clone(), &Changes::default().add_drive(second)).unwrap() > 0);
    assert_whole();
}

#[test]
fn a_store_of_version_two_opens_and_is_still_written_byte_for_byte() {
    let dir = TempDir::new().unwrap();
    // The head and the embedding table are two pieces each.
    let (source, sample) = (sample_model(&dir.path().join("source"), 253), fixture("store-v2"));
    let mut options = StoreOptions::new(dir.path().join("store")).origin(origin());
    options.piece_bytes = ALIGN;
    Pack::new(&source, &options).unwrap().run(&|_, _| ()).unwrap();
    assert!(snapshot(&open(&sample).unwrap()).unwrap() == snapshot(&source).unwrap());
    assert_eq!(verify(&sample, None, &|_, _| ()).unwrap().problem, None);
    assert!(files(&dir.path().join("store")) == files(&sample));
}

/// Opens the sample with one value of its manifest changed, and the checksum made to fit.
fn with_manifest(pointer: &str, value: Value) -> Result<Snapshot> {
    let dir = TempDir::new().unwrap();
    for (name, bytes) in files(&fixture("store-v1")).iter().filter(|f| !f.0.starts_with("backup")) {
        fs::write(dir.path().join(name), bytes).unwrap();
    }
    let path = dir.path().join(manifest::FILE);
    let mut manifest: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    *manifest.pointer_mut(pointer).unwrap() = value;
    manifest["checksum"] = json!(deltafin_io::checksum(manifest["store"].to_string().as_bytes()));
    fs::write(&path, manifest.to_string()).unwrap();
    snapshot(&open(&dir)?)
}

#[test]
fn a_manifest_is_not_trusted() {
    with_manifest("/store/spare", json!(1)).unwrap();
    refused(with_manifest("/version", json!(3)), &["format version 3", "upgrade"]);
    let file = |name: &str, bytes: u64| json!({name: {"bytes": bytes, "checksum": 0}});
    for name in ["../outside", "/absolute", "a/b", "", "weights.bin"] {
        refused(with_manifest("/store/files", file(name, 1)), &["names must be plain"]);
    }
    refused(with_manifest("/store/shards/0/name", json!("../x")), &["names must be plain"]);
    refused(with_manifest("/store/files", file("huge", u64::MAX)), &["512 MiB"]);
    refused(with_manifest("/store/drives", json!([])), &["drives"]);
    refused(with_manifest("/store/moving", json!({"to": 7, "done": 1})), &["placement-7.bin"]);
}

#[test]
fn no_number_in_a_manifest_can_cause_a_panic_or_wrong_bytes() {
    fn numbers(value: &Value, pointer: String, found: &mut Vec<String>) {
        match value {
            Value::Number(_) => found.push(pointer),
            Value::Array(all) => {
                (0..).zip(all).for_each(|(i, v)| numbers(v, format!("{pointer}/{i}"), found))
            }
            Value::Object(all) => {
                all.iter().for_each(|(k, v)| numbers(v, format!("{pointer}/{k}"), found))
            }
            _ => {}
        }
    }
    let text = fs::read(fixture("store-v1").join(manifest::FILE)).unwrap();
    let mut pointers = Vec::new();
    numbers(&serde_json::from_slice(&text).unwrap(), String::new(), &mut pointers);
    let expected = snapshot(&open(fixture("store-v1")).unwrap()).unwrap();
    for pointer in pointers {
        for value in [0, 64, 1 << 15, 1 << 32, 1 << 62, u64::MAX] {
            let found = with_manifest(&pointer, json!(value));
            assert!(found.map_or(true, |found| found == expected), "{pointer} = {value}");
        }
    }
}
