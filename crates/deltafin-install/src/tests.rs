use std::fs;
use std::path::Path;
use std::time::Duration;

use deltafin_cache::Usage;
use deltafin_hub::{Hub, KIMI_K3, Pinned};
use deltafin_storage::store::{self, DriveOptions, StoreOptions, failing_after};
use deltafin_storage::testing::{
    all_experts, copy_of, fixture, open, overwrite, refused, spec_of, with_hub,
};
use deltafin_storage::{Result, Weights};
use deltafin_tests::hub::{COMMIT, Fault, MockHub, sha256};
use deltafin_tests::upstream::files;
use tempfile::TempDir;

use crate::*;

const ID: &str = "test/tiny";
const SHARD: &str = "model-00003-of-000013.safetensors";

fn hub(mock: &MockHub, retries: u32) -> Hub {
    let builder = Hub::builder().endpoint(mock.endpoint());
    builder.retries(retries, Duration::from_millis(1)).build().unwrap()
}

fn options(dir: &TempDir) -> SetupOptions {
    SetupOptions::new(StoreOptions::new(dir.path())).workers(3)
}

fn set_up(hub: &Hub, options: &SetupOptions) -> Result<()> {
    Setup::new(&hub.repo(ID, "main")?, options)?.start()?.run(&|_, _| {}, &|_, _| {})
}

/// The store's every released byte is the checkpoint's.
#[track_caller]
fn assert_holds(dir: &Path, checkpoint: &str) {
    let (store, checkpoint) = (open(dir).unwrap(), open(fixture(checkpoint)).unwrap());
    let contents = checkpoint.layout().contents(&spec_of(&checkpoint)).unwrap();
    for name in contents.spine.keys() {
        let load = |weights: &Weights| {
            let mut all = Vec::new();
            let append = |bytes: &[u8]| {
                all.extend_from_slice(bytes);
                Ok(())
            };
            weights.layout().released(name).unwrap().stream(1, append).unwrap();
            all
        };
        assert!(load(&store) == load(&checkpoint), "{name}");
    }
    assert!(all_experts(&store).unwrap() == all_experts(&checkpoint).unwrap());
    assert_eq!(store::verify(dir, None, &|_, _| {}).unwrap().problem, None);
    assert!(!dir.join("download-v1").exists());
}

/// The bytes that an undisturbed setup of tiny-k3 fetches.
fn clean_download() -> u64 {
    let (mock, dir) = (MockHub::serving(ID, &fixture("tiny-k3")), TempDir::new().unwrap());
    set_up(&hub(&mock, 0), &options(&dir)).unwrap();
    mock.bytes_served()
}

#[test]
fn a_download_becomes_the_same_weights_and_a_second_one_fetches_nothing() {
    for name in ["tiny-k3", "tiny-granite-moe"] {
        let (mock, dir) = (MockHub::serving(ID, &fixture(name)), TempDir::new().unwrap());
        set_up(&hub(&mock, 0), &options(&dir)).unwrap();
        assert_holds(dir.path(), name);
        let all =
            files(&fixture(name)).into_iter().filter(|f| !f.to_str().unwrap().contains("golden"));
        let served = mock.bytes_served();
        assert!(served < all.map(|f| f.metadata().unwrap().len()).sum::<u64>() * 102 / 100);
        set_up(&hub(&mock, 0), &options(&dir)).unwrap();
        assert_eq!(mock.bytes_served(), served);
    }
}

#[test]
fn any_mix_of_faults_gives_the_same_weights() {
    let faults = [Fault::RangeNotSatisfiable, Fault::RateLimited(0), Fault::ServerError];
    let faults =
        [&faults[..], &[Fault::IgnoredRange, Fault::ShiftedRange, Fault::CutBody]].concat();
    for seed in 0..3 {
        let (mock, dir) = (MockHub::serving(ID, &fixture("tiny-k3")), TempDir::new().unwrap());
        mock.fail_randomly(seed, 30, &faults);
        set_up(&hub(&mock, 8), &options(&dir)).unwrap_or_else(|e| panic!("seed {seed}: {e}"));
        assert_holds(dir.path(), "tiny-k3");
    }
}

#[test]
fn a_flipped_byte_anywhere_is_found_and_fetched_again() {
    let shard = fs::read(fixture("tiny-k3").join(SHARD)).unwrap();
    let data = 8 + u64::from_le_bytes(*shard.first_chunk().unwrap());
    let name = memchr::memmem::find(&shard, b"q_proj").unwrap() as u64;
    let (end, clean) = (shard.len() as u64, clean_download());
    for offset in [0, 6, name, data - 500, data + 1, data + 50_000, end - 2000, end - 1] {
        let (mock, dir) = (MockHub::serving(ID, &fixture("tiny-k3")), TempDir::new().unwrap());
        mock.flip_once(SHARD, offset);
        mock.flip_once("config.json", 100);
        set_up(&hub(&mock, 0), &options(&dir)).unwrap_or_else(|e| panic!("byte {offset}: {e}"));
        assert_holds(dir.path(), "tiny-k3");
        assert!(mock.bytes_served() < clean + 2 * end, "byte {offset}");
    }
}

#[test]
fn a_shard_that_never_matches_leaves_no_usable_store() {
    let (mock, dir) = (MockHub::serving(ID, &fixture("tiny-k3")), TempDir::new().unwrap());
    mock.flip_always(SHARD, 400_000);
    refused(set_up(&hub(&mock, 0), &options(&dir)), &[SHARD, "wrong checksum", "HF_ENDPOINT"]);
    refused(open(&dir), &["unfinished"]);
    let sound = MockHub::serving(ID, &fixture("tiny-k3"));
    set_up(&hub(&sound, 0), &options(&dir)).unwrap();
    assert_holds(dir.path(), "tiny-k3");
}

#[test]
fn a_disk_that_fills_up_again_and_again_ends_with_the_same_weights() {
    let (mock, dir) = (MockHub::serving(ID, &fixture("tiny-k3")), TempDir::new().unwrap());
    let (root, hub) = (dir.path().canonicalize().unwrap(), hub(&mock, 0));
    let mut rounds = 0;
    for steps in (0..).map(|round| 1 + 7 * round * round) {
        match failing_after(&root, steps, || set_up(&hub, &options(&dir))).0 {
            Ok(()) => break,
            full => refused(full, &["free some space"]),
        }
        rounds += 1;
    }
    assert!(rounds > 5);
    assert_holds(dir.path(), "tiny-k3");
}

#[test]
fn a_large_tensor_goes_on_from_the_byte_that_was_reached() {
    let (mock, dir) = (MockHub::serving(ID, &fixture("tiny-k3")), TempDir::new().unwrap());
    let (hub, options) = (hub(&mock, 0), options(&dir).workers(1));
    let download = Setup::new(&hub.repo(ID, COMMIT).unwrap(), &options).unwrap().start().unwrap();
    // This shard begins with the head, of 256 KiB.
    mock.fail_once("00011", Fault::CutBody);
    refused(download.run(&|_, _| {}, &|_, _| {}), &["00011", "resume"]);
    set_up(&hub, &options).unwrap();
    assert_holds(dir.path(), "tiny-k3");
    assert_eq!(mock.bytes_served(), clean_download());
}

#[test]
fn a_streamed_install_is_filled_ahead_on_use_and_in_full_with_no_byte_twice() {
    let (mock, dir) = (MockHub::serving(ID, &fixture("tiny-k3")), TempDir::new().unwrap());
    set_up(&hub(&mock, 0), &options(&dir).extent(Extent::Stream)).unwrap();
    let online = with_hub(&mock.endpoint());
    let (spec, missing) = missing_experts(dir.path(), &online).unwrap();
    assert_eq!(missing.len(), spec.count());

    let wanted = [(2, 5), (2, 6), (9, 0), (2, 5)];
    assert_eq!(fetch_experts(dir.path(), &online, &wanted, 2, &|_, _| {}).unwrap(), 3);
    let source = Weights::open(&dir, &online).unwrap().experts(&spec).unwrap();
    source.download(4, 4, &mut vec![0; source.slot_bytes()]).unwrap();
    drop(source);
    assert_eq!(missing_experts(dir.path(), &online).unwrap().1.len(), spec.count() - 4);

    set_up(&hub(&mock, 0), &options(&dir).extent(Extent::Full)).unwrap();
    assert_holds(dir.path(), "tiny-k3");
    assert_eq!(mock.bytes_served(), clean_download());
}

#[test]
fn completing_a_streamed_install_checks_what_was_fetched_on_use() {
    let (mock, dir) = (MockHub::serving(ID, &fixture("tiny-k3")), TempDir::new().unwrap());
    set_up(&hub(&mock, 0), &options(&dir).extent(Extent::Stream)).unwrap();
    mock.fail_once("", Fault::FlippedByte);
    fetch_experts(dir.path(), &with_hub(&mock.endpoint()), &[(3, 3)], 1, &|_, _| {}).unwrap();
    set_up(&hub(&mock, 0), &options(&dir)).unwrap();
    assert_holds(dir.path(), "tiny-k3");
}

#[test]
fn a_full_setup_checks_a_complete_store_whose_downloads_were_never_hashed() {
    let mock = MockHub::serving(ID, &fixture("tiny-k3"));
    let (streamed, dir) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    set_up(&hub(&mock, 0), &options(&streamed).extent(Extent::Stream)).unwrap();
    let (_, all) = missing_experts(streamed.path(), &with_hub(&mock.endpoint())).unwrap();
    let contents = open(&streamed).unwrap().layout().contents(&spec_of(&open(&streamed).unwrap()));
    let contents = contents.unwrap();
    let range = contents.expert_ranges(3, 3).unwrap()[0];
    mock.flip_once(&contents.shards[range.shard].name, range.offset);
    fetch_experts(streamed.path(), &with_hub(&mock.endpoint()), &all, 2, &|_, _| {}).unwrap();
    let pack = store::Pack::new(&open(&streamed).unwrap(), &StoreOptions::new(dir.path()));
    pack.unwrap().run(&|_, _| {}).unwrap();
    let is_checked = || store::status(dir.path()).unwrap().checked;
    assert!(!is_checked());
    set_up(&hub(&mock, 0), &options(&dir).extent(Extent::Full)).unwrap();
    assert!(is_checked());
    assert_holds(dir.path(), "tiny-k3");

    for index in ["index.bin", "backup/index.bin"] {
        fs::remove_file(dir.path().join(index)).unwrap();
    }
    let repair = store::Repair::default().source(open(fixture("tiny-k3")).unwrap());
    assert_eq!(store::verify(dir.path(), Some(&repair), &|_, _| {}).unwrap().problem, None);
    assert!(!is_checked());
}

#[test]
fn a_store_with_a_budget_stays_streamed_unless_told_otherwise() {
    let (mock, dir) = (MockHub::serving(ID, &fixture("tiny-k3")), TempDir::new().unwrap());
    set_up(&hub(&mock, 0), &options(&dir).extent(Extent::Stream).disk_budget(5 << 14)).unwrap();
    set_up(&hub(&mock, 0), &options(&dir)).unwrap();
    let status = store::status(dir.path()).unwrap();
    assert_eq!((status.experts_present, status.budget), (0, Some(5 << 14)));
}

#[test]
fn fetching_ahead_stops_at_the_budget() {
    let (mock, dir) = (MockHub::serving(ID, &fixture("tiny-k3")), TempDir::new().unwrap());
    set_up(&hub(&mock, 0), &options(&dir).extent(Extent::Stream).disk_budget(5 << 14)).unwrap();
    let (_, all) = missing_experts(dir.path(), &with_hub(&mock.endpoint())).unwrap();
    for fetched in [5, 0] {
        assert_eq!(
            fetch_experts(dir.path(), &with_hub(&mock.endpoint()), &all, 2, &|_, _| {}).unwrap(),
            fetched
        );
    }
}

#[test]
fn space_decides_the_extent_and_planning_writes_nothing() {
    let (mock, dir) = (MockHub::serving(ID, &fixture("tiny-k3")), TempDir::new().unwrap());
    let repo = hub(&mock, 0).repo(ID, COMMIT).unwrap();
    let plan = |store: StoreOptions| Setup::new(&repo, &SetupOptions::new(store));
    let limited =
        |bytes| StoreOptions::new(dir.path()).drive(DriveOptions::new(dir.path()).limit(bytes));
    let whole = plan(StoreOptions::new(dir.path())).unwrap();
    let room = whole.plan().status().drives[0].planned;
    assert_eq!((whole.extent(), whole.shortage()), (Extent::Full, None));

    let streamed = plan(limited(room - (1 << 20))).unwrap();
    assert!(streamed.extent() == Extent::Stream && streamed.shortage().is_some());
    let insisting = SetupOptions::new(limited(room - (1 << 20))).extent(Extent::Full);
    refused(Setup::new(&repo, &insisting), &["not enough space"]);
    refused(plan(limited(1 << 20)), &["not enough space"]);
    refused(plan(StoreOptions::new(dir.path()).reserve(u64::MAX)), &["not enough space"]);
    assert!(files(dir.path()).is_empty());
}

#[test]
fn a_repository_that_is_no_whole_checkpoint_is_refused_before_any_weights() {
    let check = |id: &str, spoil: &dyn Fn(&Path), words: &[&str]| {
        let (source, dir) = (copy_of("tiny-k3"), TempDir::new().unwrap());
        spoil(source.path());
        let mock = MockHub::serving(id, source.path());
        refused(
            Setup::new(&hub(&mock, 0).repo(id, KIMI_K3.commit).unwrap(), &options(&dir)),
            words,
        );
    };
    check(ID, &|dir| fs::remove_file(dir.join(SHARD)).unwrap(), &["has no", SHARD]);
    check(ID, &|dir| fs::remove_file(dir.join("config.json")).unwrap(), &["has no config.json"]);
    check(ID, &|dir| overwrite(&dir.join(SHARD), 0, &[255; 8]), &[SHARD, "header"]);
    check(ID, &|dir| overwrite(&dir.join(SHARD), 8, b"["), &[SHARD, "malformed"]);
    check(KIMI_K3.id, &|_| {}, &["config.json", "Kimi-K3"]);
}

#[test]
fn a_drafter_is_downloaded_once_and_replaces_nothing() {
    let (source, root) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let pins = [("LICENSE", "terms"), ("model.safetensors", "weights")].map(|(name, content)| {
        fs::write(source.path().join(name), content).unwrap();
        (name, content.len() as u64, &*sha256(content.as_bytes()).leak())
    });
    let drafter =
        DrafterFiles { folder: "draft", model: Pinned::new(ID, COMMIT, Vec::from(pins).leak()) };
    let (mock, dir) = (MockHub::serving(ID, source.path()), drafter.dir(root.path()));
    assert_eq!((drafter.is_at(&dir), drafter.missing_bytes(&dir)), (false, 12));
    for _ in 0..2 {
        drafter.install(&hub(&mock, 0), &dir, &|_, _| {}).unwrap();
        assert!(drafter.is_at(&dir) && drafter.damaged_files(&dir).is_empty());
        let _ = fs::remove_file(dir.join("LICENSE"));
    }
    assert_eq!(mock.bytes_served(), 12);
    let copy = root.path().join("copy");
    drafter.copy(&dir, &copy).unwrap();
    assert!(drafter.is_at(&copy) && drafter.damaged_files(&copy).is_empty());
    fs::write(dir.join("model.safetensors"), "someone's own").unwrap();
    assert_eq!(drafter.damaged_files(&dir), [dir.join("model.safetensors")]);
    refused(drafter.install(&hub(&mock, 0), &dir, &|_, _| {}), &["move it away"]);
}

#[test]
fn a_trace_is_counted_up_to_an_unfinished_line_and_other_files_are_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let read = |text: &str| {
        fs::write(&file, text).unwrap();
        let mut usage = Usage::new(1..3, 4);
        read_trace(file.path(), &mut usage).map(|()| usage.count(2, 3))
    };
    let line = r#"{"step":0,"layer":2,"ids":[3,1,3],"w":[]}"#;
    assert_eq!(read(&format!("{line}\r\n\n{line}\n{}", &line[..20])).unwrap(), 4.0);
    assert_eq!((read(line).unwrap(), read("").unwrap()), (2.0, 0.0));
    for bad in
        [line.replace("2,", "7,"), line.replace("1,", "4,"), "text".into(), " x".repeat(1 << 20)]
    {
        refused(read(&format!("{line}\n{bad}")), &["line 2"]);
    }

    assert_eq!(read(&format!("\u{feff}{line}\n\u{feff}{line}")).unwrap(), 4.0);
    assert_eq!(read(&format!("{line}\r{line}\r")).unwrap(), 4.0);
    refused(read(&line.replace('"', "\"\0")), &["UTF-16"]);
    refused(read(&line.replace("2,", "2.0,")), &["`2.0`", "column 21"]);
}
