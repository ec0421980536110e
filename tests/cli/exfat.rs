//! Stores on exFAT, which has no holes, links or permissions, and keeps times to the second.
//!
//! `DELTAFIN_TEST_EXFAT` names a folder on such a file system, of 1 GB at most, which these tests
//! may fill. They must run one at a time.

use std::fs::{self, File};
use std::path::Path;

use deltafin_tests::{Sandbox, assert_contains, fixture};
use tempfile::TempDir;

use crate::sandbox;
use crate::setup::{finish, mock, online};
use crate::store::{SAME_DISK, assert_sound, kill_until_done, weights};

fn exfat() -> TempDir {
    let folder = std::env::var("DELTAFIN_TEST_EXFAT").expect("DELTAFIN_TEST_EXFAT is not set");
    TempDir::new_in(folder).unwrap()
}

fn name(dir: &TempDir, name: &str) -> String {
    dir.path().join(name).to_str().unwrap().to_owned()
}

fn answer(sandbox: &Sandbox, model: &str) -> String {
    let args = ["run", "--model", model, "--prompt", "The river", "--max-new", "8"];
    sandbox.run(&args).success().stdout
}

#[test]
#[ignore = "needs exFAT"]
fn exfat_holds_a_store_that_is_packed_moved_damaged_and_mended() {
    let (sandbox, exfat, k3) = (sandbox(), exfat(), fixture("tiny-k3"));
    let (a, b) = (name(&exfat, "a"), name(&exfat, "b"));
    let drives = |more: &[&str]| sandbox.run(&[&["drives", "--model", &a], more].concat());
    let expected = answer(&sandbox, &k3);
    kill_until_done(&sandbox, &["pack", &k3, "--out", &a], || ());
    assert_eq!(answer(&sandbox, &a), expected);

    kill_until_done(&sandbox, &["drives", "add", &b, "--model", &a], || {
        assert_contains(&sandbox.run(&["verify", "--model", &a]).stdout, "the store is sound");
    });
    drives(&["add", "elsewhere", "--copies=2", SAME_DISK]).success();
    let len = weights(Path::new(&b)).metadata().unwrap().len();
    fs::write(weights(Path::new(&b)), vec![7; len as usize]).unwrap();
    assert_eq!(answer(&sandbox, &a), expected);
    sandbox.run(&["verify", "--repair", "--model", &a]).success();

    drives(&["remove", "elsewhere"]).success();
    drives(&["remove", &b, "--copies=1"]).success();
    assert_sound(&sandbox, &a);
    assert_eq!(answer(&sandbox, &a), expected);
}

#[test]
#[ignore = "needs exFAT"]
fn exfat_takes_a_whole_download_and_no_part_of_a_streamed_one() {
    let (sandbox, exfat, mock) = (sandbox(), exfat(), mock("test/tiny"));
    let (a, b) = (name(&exfat, "a"), name(&exfat, "b"));
    let setup = |model: &str, extent: &str| {
        let args = ["setup", "--repo=test/tiny", extent, "--model", model];
        finish(&mut online(&sandbox, &mock, &[&args]))
    };
    assert_contains(&setup(&a, "--stream").error(), "no sparse files");
    setup(&a, "--full").success();
    assert_eq!(answer(&sandbox, &a), answer(&sandbox, &fixture("tiny-k3")));

    setup("streamed", "--stream").success();
    let error = sandbox.run(&["drives", "add", &b, "--model", "streamed"]).error();
    assert_contains(&error, "no sparse files");
    assert_sound(&sandbox, "streamed");
}

#[test]
#[ignore = "needs exFAT"]
fn exfat_lets_one_process_write_at_a_time() {
    let (sandbox, exfat) = (sandbox(), exfat());
    let a = name(&exfat, "a");
    sandbox.run(&["pack", &fixture("tiny-k3"), "--out", &a]).success();
    for locked in [format!("{a}/deltafin.lock"), a.clone()] {
        let lock = File::open(locked).unwrap();
        lock.lock_shared().unwrap();
        let error = sandbox.run(&["drives", "add", "b", "--model", &a]).error();
        assert_contains(&error, "another process");
    }
    assert_sound(&sandbox, &a);
}

#[test]
#[ignore = "needs exFAT"]
fn exfat_that_is_full_refuses_a_store_and_takes_it_once_there_is_room() {
    let (sandbox, exfat, k3) = (sandbox(), exfat(), fixture("tiny-k3"));
    let (a, ballast) = (name(&exfat, "a"), name(&exfat, "ballast"));
    let free = deltafin_sys::disk::free_space(exfat.path()).unwrap().unwrap();
    assert!(free < 1 << 30, "this file system is too large to be filled");
    let leave = |bytes| File::create(&ballast).unwrap().set_len(free - bytes).unwrap();
    leave(1 << 20);
    assert_contains(&sandbox.run(&["pack", &k3, "--out", &a]).error(), "not enough space");
    leave(24 << 20);
    sandbox.run(&["pack", &k3, "--out", &a, "--drive=b", "--copies=2", SAME_DISK]).success();

    fs::remove_file(weights(Path::new(&a))).unwrap();
    leave(4 << 20);
    let repair = || sandbox.run(&["verify", "--repair", "--model", &a]);
    let refused = repair();
    assert_eq!(refused.code, Some(1));
    assert_contains(&(refused.stdout + &refused.stderr), "no sparse files");
    leave(24 << 20);
    repair().success();
    assert_sound(&sandbox, &a);
}
