use super::*;
use crate::store::format::faults::failing_after;
use crate::store::format::{index, manifest};
use crate::testing::{overwrite, refused, truncate};

/// Zeroes, scrambles, cuts or deletes a file.
fn damage(path: &Path, random: &mut Random) {
    let mut bytes = fs::read(path).unwrap();
    let len = bytes.len() as u64;
    match random.below(4) {
        0 => fs::write(path, vec![0; bytes.len()]).unwrap(),
        1 => {
            (0..100).for_each(|_| bytes[random.below(len) as usize] ^= 1 << random.below(8));
            fs::write(path, bytes).unwrap();
        }
        2 => truncate(path, random.below(len / 2)),
        _ => fs::remove_file(path).unwrap(),
    }
}

#[test]
fn any_damage_to_one_of_two_copies_changes_no_byte_and_is_repaired_from_the_other() {
    let bench = Bench::new();
    bench.pack(&bench.options(&[3, 2, 2], 2)).unwrap();
    for seed in 0..12 {
        let mut random = Random(seed);
        let victim = bench.weight_files().remove(seed as usize % 3);
        let opened_before = open(bench.store()).unwrap();
        damage(&victim, &mut random);
        assert!(snapshot(&opened_before).unwrap() == bench.expected, "seed {seed}");
        bench.assert_reads_right();

        let before = files(&bench.root);
        let report = bench.verify(None);
        assert!(files(&bench.root) == before, "checking writes nothing");
        assert_eq!(report.damaged.keys().collect::<Vec<_>>(), [&victim], "seed {seed}");
        assert!(report.lost.is_empty() && report.problem.unwrap().contains("verify --repair"));
        assert_eq!(bench.verify(Some(&Repair::default())).problem, None, "seed {seed}");
        bench.assert_sound();
    }
}

#[test]
fn copies_with_damage_in_different_blocks_add_up_to_a_sound_tensor() {
    let bench = Bench::new();
    bench.pack(&bench.options(&[1, 1], 2)).unwrap();
    let catalog = bench.catalog();
    let places = catalog.placement.of(catalog.geometry.tensor(HEAD).start);
    for (place, at) in places.iter().zip([5, 70_000]) {
        overwrite(&catalog.drives[&place.drive()].weights(), place.offset() + at, b"damage");
    }
    bench.assert_reads_right();
    assert_eq!(bench.verify(Some(&Repair::default())).damaged.len(), 2);
    bench.assert_sound();
}

#[test]
fn without_a_sound_copy_no_byte_is_given_and_the_error_names_file_and_repair() {
    let bench = Bench::new();
    bench.pack(&bench.options(&[], 1)).unwrap();
    let file = bench.weight_files().remove(0);
    fs::write(&file, vec![0; file.metadata().unwrap().len() as usize]).unwrap();
    let store = open(bench.store()).unwrap();
    let words = [file.to_str().unwrap(), "checksum", "verify --repair"];
    for encoding in [Encoding::Bf16, Encoding::RowInt8] {
        refused(store.matrix(HEAD, 600, 130, encoding), &words);
    }
    refused(store.vector(HEAD, &[600, 130]), &words);
    refused(store.table(EMBEDDING, 600, 130).unwrap().read_rows(&[599], &mut Vec::new()), &words);
    refused(read_experts(&store.experts(&spec_of(&store)).unwrap(), &[(1, 0)]), &words);

    let report = bench.verify(Some(&Repair::default()));
    assert!(report.lost.contains("expert 11 of layer 2") && report.lost.contains(HEAD));
    assert!(report.problem.unwrap().contains("--from"));
    write_model(&bench.path("other"), 2, 12, [128, 256, 600]);
    let wrong = Repair::default().source(open(bench.path("other")).unwrap());
    assert!(bench.verify(Some(&wrong)).problem.unwrap().contains("other weights"));
    assert_eq!(bench.verify(Some(&Repair::default().source(bench.source.clone()))).problem, None);
    bench.assert_sound();
}

#[test]
fn a_repair_downloads_only_what_the_store_cannot_make_itself() {
    let bench = Bench::new();
    bench.pack(&bench.options(&[], 1).origin(origin())).unwrap();
    let (catalog, hub) = (bench.catalog(), bench.hub());
    let geometry = &catalog.geometry;
    let expert = geometry.pieces(geometry.expert(2, 5).unwrap()).start;
    let head_int8 = geometry.tensor(HEAD).start + 1;
    for piece in [expert, head_int8, geometry.tensor(EMBEDDING).start] {
        overwrite(&bench.weight_files()[0], catalog.placement.of(piece)[0].offset(), b"damage");
    }
    assert_eq!(bench.verify(None).lost.len(), 3);
    let report = bench.verify(Some(&Repair::default().fetch(hub.clone())));
    assert!(report.lost.is_empty() && report.problem.is_none(), "{report}");
    assert_eq!(hub.take_count(), (ALIGN + 600 * 130 * 2) as u64);
    bench.assert_sound();
}

#[test]
fn an_interrupted_repair_loses_nothing() {
    let bench = Bench::new();
    bench.pack(&bench.options(&[1, 1], 2)).unwrap();
    for step in [0, 3, 20, 60] {
        fs::remove_file(&bench.weight_files()[1]).unwrap();
        let repair = || verify(bench.store(), Some(&Repair::default()), &|_, _| ());
        let (died, _) = failing_after(&bench.root, step, repair);
        assert!(died.map_or(true, |report| report.problem.is_some()));
        bench.assert_reads_right();
        assert_eq!(repair().unwrap().problem, None);
        bench.assert_sound();
    }
}

#[test]
fn any_damaged_small_file_is_taken_from_its_backup_and_repaired() {
    let bench = Bench::new();
    bench.pack(&bench.options(&[], 1)).unwrap();
    let sound = files(&bench.store());
    let names = [manifest::FILE, index::FILE, "placement-1.bin", "origin.bin", "config.json"];
    for (seed, name) in (0..).zip(names.repeat(4)) {
        let path = bench.store().join(name);
        damage(&path, &mut Random(seed));
        bench.assert_reads_right();
        assert_eq!(bench.verify(None).damaged.keys().collect::<Vec<_>>(), [&path], "seed {seed}");
        assert_eq!(bench.verify(Some(&Repair::default())).problem, None);
        let _ = fs::remove_file(bench.store().join("config.json.changed-1"));
        assert!(files(&bench.store()) == sound, "seed {seed}");
    }
}

#[test]
fn a_store_whose_own_drive_died_comes_back_from_another() {
    let bench = Bench::new();
    bench.pack(&bench.options(&[1, 1], 2)).unwrap();
    let backup = bench.weight_files()[1].with_file_name("backup");
    fs::remove_dir_all(bench.store()).unwrap();
    fs::create_dir(bench.store()).unwrap();
    for (name, bytes) in files(&backup) {
        fs::write(bench.store().join(name), bytes).unwrap();
    }
    bench.assert_reads_right();
    assert_eq!(bench.verify(Some(&Repair::default())).problem, None);
    bench.assert_sound();
}

#[test]
fn a_repair_does_not_write_where_an_unplugged_drive_was() {
    let bench = Bench::new();
    bench.pack(&bench.options(&[1, 1], 2)).unwrap();
    fs::rename(bench.path("b"), bench.path("unplugged")).unwrap();
    bench.assert_reads_right();
    let problem = bench.verify(Some(&Repair::default())).problem.unwrap();
    assert!(problem.contains("is missing") && problem.contains("deltafin drives"), "{problem}");
    assert!(!bench.path("b").exists());
}

#[test]
fn a_repair_of_any_piece_of_an_expert_downloads_that_piece_alone() {
    let bench = Bench::new();
    bench.pack(&bench.options(&[], 1).origin(origin())).unwrap();
    let (catalog, hub) = (bench.catalog(), bench.hub());
    let (spec, file) = (&catalog.geometry.spec, bench.weight_files().remove(0));
    let mut expected = 0;
    for (number, entry) in catalog.geometry.expert_entries().enumerate() {
        // Three pieces of weights, then one with the scales.
        let piece = catalog.geometry.pieces(entry).start + number % 4;
        overwrite(&file, catalog.placement.of(piece)[0].offset(), b"damage");
        expected += if number % 4 < 3 { ALIGN } else { 3 * spec.scale_bytes() };
    }
    assert_eq!(bench.verify(Some(&Repair::default().fetch(hub.clone()))).problem, None);
    assert_eq!(hub.take_count(), expected as u64);
    bench.assert_sound();
}

#[test]
fn a_drive_s_folder_is_not_taken_for_the_store() {
    let bench = Bench::new();
    bench.pack(&bench.options(&[1, 1], 1)).unwrap();
    let folder = bench.catalog().drives[&1].folder.clone();
    for dir in [folder.join("backup"), folder] {
        let repair = verify(dir, Some(&Repair::default()), &|_, _| ());
        refused(repair, &["one drive of a store", "new folder"]);
    }
    bench.assert_sound();
}

#[test]
fn a_repair_does_not_refill_the_folder_that_a_remounted_drive_left() {
    let bench = Bench::new();
    bench.pack(&bench.options(&[1, 1], 2)).unwrap();
    fs::rename(bench.path("b"), bench.path("remounted")).unwrap();
    fs::create_dir(bench.path("b")).unwrap();
    let problem = bench.verify(Some(&Repair::default())).problem;
    refused(problem.map_or(Ok(()), Err), &["drives relocate", "drives add", "drives remove"]);
    assert_eq!(bench.path("b").read_dir().unwrap().count(), 0);
}
