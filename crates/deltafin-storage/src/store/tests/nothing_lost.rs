//! Whatever had a sound copy before a command has one after it.

use std::collections::BTreeSet;

use super::*;
use crate::store::format::faults::{failing_after, leave_free, make_read_only};
use crate::store::format::index;
use crate::store::status;
use crate::testing::{overwrite, refused, truncate};

const DRIVES: [&str; 4] = ["a", "b", "c", "d"];

impl Bench {
    /// Each (piece, block) of which a listed copy is sound. This uses none of the store's readers.
    fn sound_blocks(&self) -> BTreeSet<(usize, usize)> {
        let catalog = self.catalog();
        let read = |(&id, found): (&usize, &crate::store::format::drive::Found)| {
            (id, fs::read(found.weights()).unwrap_or_default())
        };
        let files: BTreeMap<_, _> = catalog.drives.iter().map(read).collect();
        let mut sound = BTreeSet::new();
        for stored in catalog.geometry.entries().flat_map(|entry| catalog.pieces(entry)) {
            for place in catalog.placement.of(stored.piece) {
                let bytes =
                    files[&place.drive()].get(place.offset() as usize..).unwrap_or_default();
                let blocks = bytes[..bytes.len().min(stored.len as usize)].chunks(stored.block);
                for (index, block) in blocks.enumerate() {
                    if deltafin_io::checksum(block) == stored.sums[index] {
                        sound.insert((stored.piece, index));
                    }
                }
            }
        }
        sound
    }

    fn remove(&self, name: &str) -> Changes {
        Changes::default().remove_drive(self.path(name))
    }

    fn add(&self, name: &str) -> Changes {
        Changes::default().add_drive(self.drive(name, 1))
    }

    fn zero(&self, drive: usize, bytes: usize) {
        overwrite(&self.weight_files()[drive], 0, &vec![0; bytes]);
    }

    /// What a repair without a source or a hub leaves to be done.
    fn repair(&self) -> Result<(), String> {
        self.verify(Some(&Repair::default())).problem.map_or(Ok(()), Err)
    }
}

fn damage(bench: &Bench, random: &mut Random) {
    let files = bench.weight_files();
    let file = &files[random.below(files.len() as u64) as usize];
    let Some(len) = crate::files::file_len(file).filter(|&len| len > 0) else { return };
    match random.below(8) {
        0 => truncate(file, random.below(len)),
        1 => fs::remove_file(file).unwrap(),
        2..5 => overwrite(file, random.below(len), &vec![0; random.below(300_000) as usize]),
        _ => (0..20).for_each(|_| overwrite(file, random.below(len), b"damage")),
    }
}

fn any_change(bench: &Bench, random: &mut Random) -> Changes {
    let name = DRIVES[random.below(4) as usize];
    let mut changes = match random.below(5) {
        0 | 1 => bench.remove(name).force(random.below(2) == 0),
        2 | 3 => {
            Changes::default().add_drive(bench.drive(name, 1 + random.below(5)).limit(1 << 30))
        }
        _ => Changes::default(),
    };
    if random.below(2) == 0 {
        changes = changes.copies(1 + random.below(2) as usize);
    }
    if random.below(2) == 0 {
        changes = changes.spare(random.below(2) * random.below(1 << 20));
    }
    changes
}

#[test]
fn no_sequence_of_damage_and_changes_loses_a_block_that_had_a_sound_copy() {
    let bench = Bench::new();
    let mut completed = 0;
    for seed in 0..16 {
        let mut random = Random(seed);
        bench.clear();
        let speeds = &[3, 1, 2][..2 + random.below(2) as usize];
        let options = bench.options(speeds, 1 + random.below(2) as usize);
        bench.pack(&options.spare(random.below(1 << 20))).unwrap();
        for step in 0..6 {
            damage(&bench, &mut random);
            let (before, changes) = (bench.sound_blocks(), any_change(&bench, &mut random));
            let writes = if random.below(4) == 0 { random.below(100) as i64 } else { i64::MAX };
            let (done, _) = failing_after(&bench.root, writes, || match random.below(6) {
                0 => verify(bench.store(), Some(&Repair::default()), &|_, _| ()).map(drop),
                _ => bench.change(&changes).map(drop),
            });
            completed += usize::from(done.is_ok());
            let lost = before.difference(&bench.sound_blocks()).count();
            assert_eq!(lost, 0, "seed {seed}, step {step}: {changes:?} gave {done:?}");
        }
        let repair = Repair::default().source(bench.source.clone());
        assert_eq!(bench.verify(Some(&repair)).problem, None, "seed {seed}");
        bench.change(&Changes::default()).unwrap();
        bench.assert_sound();
    }
    assert!(completed >= 24, "only {completed} commands got as far as freeing anything");
}

#[test]
fn the_copy_that_stays_is_mended_before_the_other_is_freed() {
    let bench = Bench::new();
    let spare = bench.options(&[1, 1], 1).spare(1 << 30).drive(bench.drive("b", 1).limit(1 << 30));
    for (options, changes) in [
        (bench.options(&[1, 1], 2), bench.remove("b").copies(1)),
        (bench.options(&[1, 1], 2), Changes::default().copies(1)),
        (spare.clone(), bench.remove("b")),
        (spare, Changes::default().spare(0)),
    ] {
        bench.clear();
        bench.pack(&options).unwrap();
        let catalog = bench.catalog();
        for piece in catalog.geometry.spine_pieces().end..catalog.geometry.piece_count() {
            let home = catalog.placement.of(piece).iter().find(|place| place.drive() == 0);
            overwrite(&catalog.drives[&0].weights(), home.unwrap().offset(), b"damage");
        }
        bench.change(&changes).unwrap();
        bench.assert_sound();
    }
}

#[test]
fn an_unplugged_drive_with_the_only_sound_copy_is_given_up_only_by_force() {
    let bench = Bench::new();
    bench.pack(&bench.options(&[1, 1], 2)).unwrap();
    bench.zero(0, 1 << 20);
    fs::rename(bench.path("b"), bench.path("unplugged")).unwrap();
    refused(bench.change(&bench.remove("b").copies(1)), &["reconnect", "remove --force"]);
    fs::rename(bench.path("unplugged"), bench.path("b")).unwrap();
    bench.change(&bench.remove("b").copies(1)).unwrap();
    bench.assert_sound();
}

#[test]
fn the_only_sound_small_files_are_taken_off_a_drive_that_is_removed() {
    let bench = Bench::new();
    for step in [0, 2, 3, 4, 5, i64::MAX] {
        bench.clear();
        bench.pack(&bench.options(&[1, 1], 1)).unwrap();
        for name in ["config.json", "origin.bin", index::FILE] {
            fs::remove_file(bench.store().join(name)).unwrap();
            fs::remove_file(bench.store().join("backup").join(name)).unwrap();
        }
        if failing_after(&bench.root, step, || bench.change(&bench.remove("b"))).0.is_err() {
            bench.change(&bench.remove("b")).unwrap();
        }
        bench.assert_sound();
    }
}

#[test]
fn a_dead_drive_of_two_is_replaced_in_another_folder_or_its_own() {
    let bench = Bench::new();
    for replacement in ["c", "b"] {
        bench.clear();
        bench.pack(&bench.options(&[1, 1], 2)).unwrap();
        fs::remove_dir_all(bench.path("b")).unwrap();
        refused(bench.repair(), &["b is missing", "drives add FOLDER", "drives remove"]);
        refused(bench.change(&bench.remove("b")), &["drives add FOLDER"]);
        assert_eq!(bench.change(&bench.add(replacement)).unwrap(), 0);
        bench.change(&bench.remove("b")).unwrap();
        assert_eq!(status(bench.store()).unwrap().drives[1].dir, bench.path(replacement));
        bench.zero(0, 1 << 20);
        bench.repair().unwrap();
        bench.assert_sound();
    }
}

#[test]
fn two_dead_drives_are_named_together() {
    let bench = Bench::new();
    bench.pack(&bench.options(&[1, 1, 1], 3)).unwrap();
    ["b", "c"].iter().for_each(|name| fs::remove_dir_all(bench.path(name)).unwrap());
    let both = format!("remove {} {}", bench.path("b").display(), bench.path("c").display());
    refused(bench.change(&bench.remove("b").copies(1)), &["add FOLDER FOLDER", &both]);
    bench.change(&bench.remove("b").remove_drive(bench.path("c")).copies(1)).unwrap();
    bench.assert_sound();
}

#[test]
fn a_read_only_drive_stops_neither_the_repair_of_the_others_nor_its_replacement() {
    let bench = Bench::new();
    bench.pack(&bench.options(&[1, 1], 2)).unwrap();
    let damaged = bench.weight_files().remove(1);
    overwrite(&damaged, 1_200_000, b"damage");
    make_read_only(&bench.path("b"));
    bench.zero(0, 1 << 20);
    refused(bench.repair(), &["b cannot be written", "drives add FOLDER", "drives remove"]);
    assert_eq!(bench.verify(None).damaged.keys().collect::<Vec<_>>(), [&damaged]);
    bench.change(&bench.add("c")).unwrap();
    bench.change(&bench.remove("b")).unwrap();
    bench.assert_sound();
}

#[test]
fn the_others_are_repaired_even_if_the_store_s_own_folder_is_read_only() {
    let bench = Bench::new();
    bench.pack(&bench.options(&[1, 1], 2)).unwrap();
    bench.zero(1, 1 << 20);
    make_read_only(&bench.store());
    bench.repair().unwrap();
    bench.assert_sound();
    refused(bench.change(&bench.add("c")), &["cannot be written", "copy it to another drive"]);
}

#[test]
fn copies_share_a_disk_only_if_that_is_allowed_or_was_so_already() {
    let bench = Bench::new();
    let strict = |copies| bench.options(&[1, 1], copies).allow_same_disk(false);
    refused(bench.pack(&strict(2)), &["same disk"]);
    assert!(!bench.store().exists());
    bench.pack(&strict(1)).unwrap();
    refused(bench.change(&Changes::default().copies(2)), &["same disk"]);
    bench.change(&Changes::default().copies(2).allow_same_disk(true)).unwrap();
    assert!(status(bench.store()).unwrap().to_string().contains("are on one disk"));
    for copies in [1, 2] {
        bench.change(&Changes::default().copies(copies)).unwrap();
    }

    // An earlier release did not ask.
    let mut home = bench.catalog().home;
    home.manifest.allow_same_disk = false;
    home.save().unwrap();
    bench.change(&Changes::default()).unwrap();
    bench.assert_sound();
    assert!(!bench.catalog().manifest.allow_same_disk);
    refused(bench.change(&bench.add("c")), &["same disk"]);

    let bench = Bench::new();
    fs::create_dir(bench.path("b")).unwrap();
    leave_free(&bench.path("b"), 1 << 30);
    bench.pack(&bench.options(&[1, 1], 2).allow_same_disk(false)).unwrap();
    refused(bench.change(&bench.add("c")), &["same disk"]);
}

#[test]
fn an_edited_file_survives_every_writer_and_a_repair_keeps_it_beside_the_original() {
    let bench = Bench::new();
    let [source, path] = ["source", "a"].map(|dir| bench.path(dir).join("generation_config.json"));
    fs::write(source, "{}").unwrap();
    bench.pack(&bench.options(&[1], 1)).unwrap();
    for (number, edit) in [(1, r#"{"eos_token_id": 5}"#), (2, r#"{"eos_token_id": 6}"#)] {
        fs::write(&path, edit).unwrap();
        bench.change(&bench.add("b")).unwrap();
        bench.pack(&StoreOptions::new(bench.store())).unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), edit);
        bench.repair().unwrap();
        let kept = path.with_added_extension(format!("changed-{number}"));
        assert_eq!([&path, &kept].map(|path| fs::read_to_string(path).unwrap()), ["{}", edit]);
        bench.assert_sound();
    }
}
