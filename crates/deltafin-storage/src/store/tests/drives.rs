use super::*;
use crate::store::format::disk;
use crate::store::format::faults::{failing_after, leave_free};
use crate::store::{measure_drive, relocate, status};
use crate::testing::refused;

impl Bench {
    fn copy(&self, from: &str, to: &str) {
        for (name, bytes) in files(&self.path(from)) {
            let path = self.path(to).join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, bytes).unwrap();
        }
    }

    fn used(&self) -> Vec<u64> {
        status(self.store()).unwrap().drives.iter().map(|drive| drive.used).collect()
    }
}

#[test]
fn adding_and_removing_a_drive_moves_only_that_drive_s_share() {
    let bench = Bench::new();
    bench.pack(&bench.options(&[2, 1], 1)).unwrap();
    let add = Changes::default().add_drive(bench.drive("c", 3));
    let written = bench.change(&add).unwrap();
    assert_eq!(
        written,
        24 * 2 * ALIGN as u64 + (64 << 10),
        "half of the experts, and a piece of the spine"
    );
    assert_eq!(bench.used()[2], written);
    for (file, used) in bench.weight_files().iter().zip(bench.used()) {
        // File systems count their own tables too.
        assert!(disk::allocated(file) <= used + (64 << 10), "what has moved is freed");
    }
    assert_eq!(bench.change(&add).unwrap(), 0);
    bench.assert_sound();

    let held = bench.used()[1];
    assert_eq!(bench.change(&Changes::default().remove_drive(bench.path("b"))).unwrap(), held);
    assert!(bench.used().len() == 2 && bench.path("b").read_dir().unwrap().count() == 0);
    bench.assert_sound();

    bench.change(&Changes::default().remove_drive(bench.store())).unwrap();
    assert_eq!(bench.used()[0], 0);
    bench.assert_sound();
}

#[test]
fn copies_and_spare_room_can_be_given_and_taken_back() {
    let bench = Bench::new();
    bench.pack(&bench.options(&[1, 1, 1], 1)).unwrap();
    let one: u64 = bench.used().iter().sum();
    for (copies, spare) in [(2, 0), (2, 20 * ALIGN as u64), (3, 0), (1, 0)] {
        bench.change(&Changes::default().copies(copies).spare(spare)).unwrap();
        assert_eq!(bench.used().iter().sum::<u64>(), copies as u64 * one + spare);
        assert_eq!(bench.change(&Changes::default()).unwrap(), 0);
        bench.assert_sound();
    }
}

#[test]
fn a_change_that_dies_at_any_step_loses_nothing_and_resumes_to_the_same_store() {
    let bench = Bench::new();
    let changes = Changes::default().add_drive(bench.drive("c", 4)).remove_drive(bench.path("b"));
    let fresh = || {
        bench.clear();
        bench.pack(&bench.options(&[1, 2], 1)).unwrap();
    };
    let result = || bench.weight_files().iter().map(|f| fs::read(f).unwrap()).collect::<Vec<_>>();
    fresh();
    let (done, steps) = failing_after(&bench.root, i64::MAX, || bench.change(&changes));
    done.unwrap();
    let expected = result();
    for step in interruptions(steps, 2) {
        fresh();
        let _ = failing_after(&bench.root, step, || bench.change(&changes));
        bench.assert_sound();
        let pending =
            status(bench.store()).unwrap().drives.iter().any(|d| d.dir == bench.path("b"));
        bench.change(&if pending { changes.clone() } else { Changes::default() }).unwrap();
        assert!(result() == expected, "step {step} of {steps}");
        assert_eq!(bench.path("c").read_dir().unwrap().count(), 1);
        bench.assert_sound();
    }
}

#[test]
fn an_interrupted_change_can_give_way_to_another() {
    let bench = Bench::new();
    bench.pack(&bench.options(&[1, 1], 1)).unwrap();
    let add = Changes::default().add_drive(bench.drive("c", 9));
    failing_after(&bench.root, 80, || bench.change(&add)).0.unwrap_err();
    assert!(status(bench.store()).unwrap().moving && bench.used()[2] > 0);
    bench.change(&Changes::default().remove_drive(bench.path("c"))).unwrap();
    assert_eq!(bench.used().len(), 2);
    bench.assert_sound();
}

#[test]
fn a_change_that_cannot_work_changes_nothing() {
    let bench = Bench::new();
    bench.pack(&bench.options(&[1, 1], 1).drive(bench.drive("a", 1).limit(3 << 19))).unwrap();
    let before = files(&bench.root);
    let remove = |name| bench.change(&Changes::default().remove_drive(bench.path(name)));
    refused(remove("b"), &["not enough space"]);
    refused(remove("c"), &["not a drive of this store"]);
    refused(bench.change(&Changes::default().copies(3)), &["1 to 2 copies"]);
    let table = open(bench.store()).unwrap().table(EMBEDDING, 600, 130);
    refused(bench.change(&Changes::default()), &["has the model open"]);
    drop(table);
    refused(change(bench.path("source"), &Changes::default()), &["not a store"]);
    assert!(files(&bench.root) == before);
}

#[test]
fn a_dead_drive_is_replaced_from_the_other_copies() {
    let bench = Bench::new();
    bench.pack(&bench.options(&[1, 1, 1], 2)).unwrap();
    fs::remove_dir_all(bench.path("b")).unwrap();
    assert!(status(bench.store()).unwrap().to_string().contains("b (missing)"));
    refused(bench.change(&Changes::default()), &["is missing"]);
    bench.change(&Changes::default().remove_drive(bench.path("b"))).unwrap();
    bench.assert_sound();
}

#[test]
fn the_only_copy_is_given_up_only_by_force_and_then_repaired() {
    let bench = Bench::new();
    bench.pack(&bench.options(&[1, 1], 1).origin(origin())).unwrap();
    fs::remove_dir_all(bench.path("b")).unwrap();
    let remove = Changes::default().remove_drive(bench.path("b"));
    refused(bench.change(&remove), &["only copy", "--force"]);
    bench.change(&remove.force(true)).unwrap();
    refused(snapshot(&open(bench.store()).unwrap()), &["verify --repair"]);
    assert_eq!(bench.verify(Some(&Repair::default().fetch(bench.hub()))).problem, None);
    bench.assert_sound();
}

#[test]
fn a_store_can_move_alone_or_with_its_drives_and_a_drive_can_be_pointed_to() {
    let bench = Bench::new();
    bench.pack(&bench.options(&[1, 1], 1)).unwrap();
    let reads_right = |dir| snapshot(&open(bench.path(dir)).unwrap()).unwrap() == bench.expected;
    let rename = |from, to| fs::rename(bench.path(from), bench.path(to)).unwrap();
    fs::create_dir(bench.path("new")).unwrap();
    rename("a", "new/a");
    assert!(reads_right("new/a"));
    rename("b", "new/b");
    assert!(reads_right("new/a"));

    rename("new/a", "a");
    refused(snapshot(&open(bench.store()).unwrap()), &["weights.bin", "deltafin drives"]);
    refused(relocate(bench.store(), bench.path("source")), &["holds no drive"]);
    assert_eq!(relocate(bench.store(), bench.path("new/b")).unwrap(), bench.path("b"));
    bench.assert_sound();
}

#[test]
fn measuring_a_drive_leaves_nothing_behind() {
    let dir = TempDir::new().unwrap();
    assert!(measure_drive(dir.path().join("not/yet")).unwrap() > 0);
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_copy_of_the_store_s_folder_cannot_write_to_the_original_s_drives() {
    let bench = Bench::new();
    bench.pack(&bench.options(&[1, 1], 1)).unwrap();
    for (from, to) in [("a", "twin"), ("a", "all/a"), ("b", "all/b")] {
        bench.copy(from, to);
    }
    let remove =
        |home, drive| change(bench.path(home), &Changes::default().remove_drive(bench.path(drive)));
    let before = files(&bench.path("b"));
    refused(remove("twin", "b"), &["is a copy of the store"]);
    refused(verify(bench.path("twin"), Some(&Repair::default()), &|_, _| ()), &["is a copy"]);
    remove("all/a", "all/b").unwrap();
    assert!(files(&bench.path("b")) == before);

    bench.change(&Changes::default().copies(2)).unwrap();
    fs::rename(bench.store(), bench.path("moved")).unwrap();
    refused(remove("twin", "b"), &["out of date"]);
    change(bench.path("moved"), &Changes::default().copies(1)).unwrap();
    assert!(snapshot(&open(bench.path("moved")).unwrap()).unwrap() == bench.expected);
}

#[test]
fn dropped_spare_copies_are_freed_before_anything_is_copied() {
    let bench = Bench::new();
    bench.pack(&bench.options(&[1, 1, 1], 1).spare(100 << 20)).unwrap();
    let file = bench.weight_files().remove(1);
    let (before, peak) = (disk::allocated(&file), AtomicU64::new(0));
    let changes = Changes::default().add_drive(bench.drive("d", 1)).spare(0);
    let watch = |_: u64, _: u64| _ = peak.fetch_max(disk::allocated(&file), Relaxed);
    rebalance(bench.store(), &changes, &|_, _| (), &watch).unwrap();
    assert!((1..before * 3 / 4).contains(&peak.load(Relaxed)), "{peak:?} of {before}");
    bench.assert_sound();
}

#[test]
fn two_drives_that_are_now_in_one_folder_are_both_found() {
    let bench = Bench::new();
    bench.pack(&bench.options(&[1, 1, 1], 1)).unwrap();
    for name in ["b", "c"] {
        bench.copy(name, "both");
        fs::remove_dir_all(bench.path(name)).unwrap();
    }
    relocate(bench.store(), bench.path("both")).unwrap();
    bench.assert_sound();
    bench.change(&Changes::default().remove_drive(bench.path("both"))).unwrap();
    assert_eq!(bench.used().len(), 1);

    fs::remove_file(&bench.weight_files()[0]).unwrap();
    let advice = status(bench.store()).unwrap().to_string();
    assert!(advice.contains("verify --repair") && !advice.contains("relocate"), "{advice}");
}

#[test]
fn a_copy_of_a_folder_that_has_moved_cannot_rearrange_the_drives_until_it_claims_them() {
    let bench = Bench::new();
    bench.pack(&bench.options(&[1, 1], 1)).unwrap();
    fs::rename(bench.store(), bench.path("moved")).unwrap();
    bench.copy("moved", "twin");
    let remove = Changes::default().remove_drive(bench.path("b"));
    let repair = verify(bench.path("twin"), Some(&Repair::default()), &|_, _| ());
    assert_eq!(repair.unwrap().problem, None);
    refused(change(bench.path("twin"), &remove), &["is a copy", "drives relocate"]);
    assert!(snapshot(&open(bench.path("moved")).unwrap()).unwrap() == bench.expected);

    // To the drive, this is what a move to another file system looks like.
    fs::remove_dir_all(bench.path("moved")).unwrap();
    relocate(bench.path("twin"), bench.path("b")).unwrap();
    change(bench.path("twin"), &remove).unwrap();
    assert!(snapshot(&open(bench.path("twin")).unwrap()).unwrap() == bench.expected);
}

#[test]
fn a_full_drive_gives_pieces_away_before_it_takes_others() {
    let bench = Bench::new();
    // All the spine and a few experts are on b, which only a can relieve of the spine.
    bench.pack(&bench.options(&[1, 9], 1).drive(bench.drive("a", 1).limit(0))).unwrap();
    let shift = Changes::default().add_drive(bench.drive("a", 50).limit(1_500_000));
    bench.change(&shift).unwrap();
    leave_free(&bench.store(), 60_000);
    let swap = Changes::default()
        .remove_drive(bench.path("b"))
        .add_drive(bench.drive("a", 1))
        .add_drive(bench.drive("c", 50).limit(1_600_000));
    bench.change(&swap).unwrap();
    assert!(!status(bench.store()).unwrap().moving && bench.used().len() == 2);
    bench.assert_sound();
}

#[test]
fn a_drive_that_others_fill_during_a_move_gets_its_room_back_and_a_smaller_share() {
    let bench = Bench::new();
    bench.pack(&bench.options(&[1], 1)).unwrap();
    let (drive, once) = (bench.path("b"), std::sync::Once::new());
    leave_free(&drive, 1 << 30);
    let add = Changes::default().add_drive(bench.drive("b", 9));
    // Once the batch has begun, so that it cannot be cut to fit.
    let fill = |done, total| {
        if done > total / 2 {
            once.call_once(|| leave_free(&drive, 0));
        }
    };
    refused(rebalance(bench.store(), &add, &|_, _| (), &fill), &["free some space"]);
    bench.assert_reads_right();
    assert!(disk::allocated(&bench.weight_files()[1]) <= bench.used()[1] + ALIGN as u64);

    bench.change(&add).unwrap();
    assert!(!status(bench.store()).unwrap().moving && bench.used()[1] > 0);
    bench.assert_sound();
}

#[test]
fn another_folder_on_a_drive_does_not_make_it_faster() {
    let bench = Bench::new();
    bench.pack(&bench.options(&[300, 300], 1)).unwrap();
    bench.change(&Changes::default().add_drive(DriveOptions::new(bench.path("c")))).unwrap();
    let drives = status(bench.store()).unwrap().drives;
    assert_eq!(drives.iter().map(|drive| drive.speed).collect::<Vec<_>>(), [Some(200); 3]);
}
