//! The prefix cache on disk.

use std::fs;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use deltafin_engine::{Builder, Engine};
use deltafin_model::{Model, Spine};
use deltafin_tests::{Sandbox, fixture};

use crate::*;

fn on_disk(model: &Model, dir: &Path) -> Builder {
    Engine::builder(model).prefix_cache_disk(dir, 1 << 30)
}

/// The cached tokens of one request to an engine of its own.
#[track_caller]
fn cached(builder: Builder) -> usize {
    let engine = builder.start().unwrap();
    checked(&engine, raw(engine.model(), ids(1, 150), 3)).cached
}

fn files(dir: &Path) -> Vec<PathBuf> {
    fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn snapshots_outlast_the_engine_in_files_that_only_their_owner_reads() {
    for model in &*MODELS {
        let home = tempfile::tempdir().unwrap();
        let dir = home.path().join("new/snapshots");
        assert_eq!(cached(on_disk(model, &dir).prefix_cache(0)), 0);
        assert_eq!(cached(on_disk(model, &dir)), 150);
        for path in files(&dir).iter().chain([&dir]) {
            assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o077, 0);
        }
    }
}

#[test]
fn a_snapshot_carries_k31s_keys_and_k3_shares_none_with_it() {
    let (weights, dir) = (deltafin_tests::tiny_k31(), tempfile::tempdir().unwrap());
    let k31 = Model::builder(&weights).threads(1).open().unwrap();
    let found =
        [&MODELS[0], &k31, &k31, &MODELS[0]].map(|model| cached(on_disk(model, dir.path())));
    assert_eq!(found, [0, 0, 150, 150]);
}

#[test]
fn a_snapshot_carries_dsparks_cache() {
    let (model, dir) = (&MODELS[0], tempfile::tempdir().unwrap());
    let drafted = |seed, len| {
        let engine = on_disk(model, dir.path()).drafters(eager_dspark(model)).start().unwrap();
        let found = checked(&engine, raw(model, ids(seed, len), 8));
        (found.cached, found.outcome().drafters[1].proposed > 0)
    };
    assert_eq!([drafted(2, 150), drafted(2, 150)], [(0, true), (150, true)]);
    // One that was made without DSpark serves K3 all the same.
    assert_eq!(cached(on_disk(model, dir.path())), 0);
    assert_eq!([drafted(1, 150), drafted(1, 150)], [(0, true), (150, true)]);
    checked(&on_disk(model, dir.path()).start().unwrap(), raw(model, ids(3, 600), 1));
    assert_eq!(drafted(3, 600), (600, false));
}

#[test]
fn those_of_another_spine_or_of_other_weights_are_ignored() {
    let sandbox = Sandbox::new("");
    let (weights, dir) = (sandbox.copy_fixture("tiny-k3", "k3"), sandbox.path("snapshots"));
    let open = |spine| Model::builder(&weights).spine(spine).open().unwrap();
    let spines = [Spine::Bf16, Spine::Int8, Spine::Bf16];
    assert_eq!(spines.map(|spine| cached(on_disk(&open(spine), &dir))), [0, 0, 150]);

    let shard = weights.join("model-00003-of-000013.safetensors");
    let (old, bytes) = (fs::metadata(&shard).unwrap(), fs::read(&shard).unwrap());
    let file = fs::File::options().write(true).open(&shard).unwrap();
    file.write_all_at(&[bytes[bytes.len() - 2] ^ 1], old.len() - 2).unwrap();
    file.set_modified(old.modified().unwrap()).unwrap();
    assert_eq!(cached(on_disk(&open(Spine::Bf16), &dir)), 0);
}

#[test]
fn damaged_ones_are_ignored_and_written_anew() {
    let model = &MODELS[0];
    let damages: [fn(&mut Vec<u8>); 4] = [
        |bytes| _ = bytes.get_mut(200).map(|byte| *byte ^= 1),
        |bytes| *bytes.last_mut().unwrap() ^= 1,
        |bytes| bytes.truncate(30),
        |bytes| bytes[8] = 2,
    ];
    let dir = tempfile::tempdir().unwrap();
    assert_eq!(cached(on_disk(model, dir.path())), 0);
    for damage in damages {
        for path in files(dir.path()) {
            let mut bytes = fs::read(&path).unwrap();
            damage(&mut bytes);
            fs::write(path, bytes).unwrap();
        }
        assert_eq!([(); 2].map(|()| cached(on_disk(model, dir.path()))), [0, 150]);
    }
}

#[test]
fn the_folder_keeps_to_its_budget_and_to_its_own_files() {
    let (model, dir) = (&MODELS[0], tempfile::tempdir().unwrap());
    let size = model.state_bytes();
    let budget = 6 * (size.page + size.recurrence);
    let start =
        |budget| Engine::builder(model).prefix_cache(0).prefix_cache_disk(dir.path(), budget);
    let used = || files(dir.path()).iter().map(|path| path.metadata().unwrap().len()).sum::<u64>();
    fs::write(dir.path().join("notes.snapshot"), "").unwrap();
    let cached = [1, 2, 1, 3, 4, 5, 2].map(|seed| {
        let cached = checked(&start(budget).start().unwrap(), raw(model, ids(seed, 30), 1)).cached;
        assert!(used() <= budget);
        cached
    });
    assert_eq!(cached, [0, 0, 30, 0, 0, 0, 0]);
    drop(start(1).start().unwrap());
    let mut left = files(dir.path());
    left.sort();
    assert_eq!(left, ["notes.snapshot", "written.json"].map(|name| dir.path().join(name)));
}

#[test]
fn a_folder_that_cannot_be_made_costs_only_the_snapshots() {
    assert_eq!(cached(on_disk(&MODELS[1], fixture("tiny-k3/config.json/x").as_ref())), 0);
}
