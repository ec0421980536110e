use deltafin_sys::file::symlink;

use super::*;
use crate::store::format::faults::failing_after;
use crate::store::{StorePlan, StoreWriter, status};
use crate::testing::{fixture, overwrite, refused};

#[test]
fn a_store_gives_the_bytes_of_its_checkpoint_and_so_does_a_store_of_that() {
    for model in ["tiny-k3", "tiny-granite-moe"] {
        let dir = TempDir::new().unwrap();
        let mut source = open(fixture(model)).unwrap();
        let expected = snapshot(&source).unwrap();
        for name in ["first", "second"] {
            let out = dir.path().join(name);
            let options =
                StoreOptions::new(&out).drive(DriveOptions::new(dir.path().join("shared")));
            Pack::new(&source, &options).unwrap().run(&|_, _| ()).unwrap();
            source = open(&out).unwrap();
            assert!(source.has_int8() && snapshot(&source).unwrap() == expected, "{model} {name}");
            assert!(crate::meta_dir(&out).unwrap().join("tokenizer_config.json").is_file());
        }
    }
}

#[test]
fn narrow_scales_are_read_at_half_their_size() {
    let bench = Bench::new();
    bench.pack(&bench.options(&[], 1)).unwrap();
    let (store, spec) = (open(bench.store()).unwrap(), spec_of(&bench.source));
    let source = store.experts(&spec).unwrap();
    let saved =
        |(l, e)| spec.expert_bytes() - source.locate(l, e).unwrap().unwrap().plan.payload_bytes();
    let savings: std::collections::BTreeSet<_> = spec.ids().map(saved).collect();
    assert!(savings.contains(&(3 * 512)) && savings.contains(&(2 * 512)), "{savings:?}");
}

#[test]
fn a_pack_that_dies_or_fills_the_disk_at_any_step_resumes_to_the_same_store() {
    let bench = Bench::new();
    for options in [bench.options(&[], 1), bench.options(&[3, 2, 1], 2)] {
        // Other drives' folders have random names, which the manifest records.
        let result = || match options.drives.len() {
            0 => files(&bench.store()).into_iter().collect::<Vec<_>>(),
            _ => bench
                .weight_files()
                .iter()
                .map(|f| (PathBuf::new(), fs::read(f).unwrap()))
                .collect(),
        };
        bench.clear();
        let (done, steps) = failing_after(&bench.root, i64::MAX, || bench.pack(&options));
        done.unwrap();
        let expected = result();
        for step in interruptions(steps, 1) {
            bench.clear();
            let (died, _) = failing_after(&bench.root, step, || bench.pack(&options));
            refused(died, &["free some space"]);
            match open(bench.store()) {
                Ok(_) => bench.assert_reads_right(),
                unfinished => refused(unfinished, &["unfinished", "deltafin pack"]),
            }
            bench.pack(&options).unwrap();
            assert!(result() == expected, "step {step} of {steps}");
        }
        bench.assert_sound();
    }
}

#[test]
fn a_resumed_pack_copies_only_what_is_missing() {
    let bench = Bench::new();
    let options = bench.options(&[], 1);
    failing_after(&bench.root, 50, || bench.pack(&options)).0.unwrap_err();
    let present = status(bench.store()).unwrap().experts_present;
    assert!((1..24).contains(&present));
    let pack = Pack::new(&bench.source, &options).unwrap();
    let (missing, total) = (pack.plan().missing_bytes(), AtomicU64::new(0));
    pack.run(&|done, _| total.store(done, Relaxed)).unwrap();
    assert_eq!(total.into_inner(), missing);
    assert!(missing < 24 * spec_of(&bench.source).expert_bytes() as u64);
}

#[test]
fn a_model_with_the_same_headers_is_neither_mixed_in_nor_taken_for_packed() {
    let bench = Bench::new();
    let options = bench.options(&[], 1);
    write_model(&bench.path("other"), 2, 12, [128, 256, 600]);
    let other = || Pack::new(&open(bench.path("other"))?, &options)?.run(&|_, _| ());
    failing_after(&bench.root, 50, || bench.pack(&options)).0.unwrap_err();
    refused(other(), &["other weights"]);
    bench.pack(&options).unwrap();
    refused(other(), &["other weights"]);
    write_model(&bench.path("other"), 1, 11, [128, 256, 600]);
    refused(other(), &["another model"]);
    refused(bench.pack(&bench.options(&[1, 1], 1)), &["other drives", "deltafin drives"]);
    bench.assert_sound();
}

#[test]
fn what_cannot_work_is_refused_before_anything_is_written() {
    let bench = Bench::new();
    let before = files(&bench.root);
    let small = |name| bench.drive(name, 1).limit(1_000_000);
    let tight = bench.options(&[], 1).drive(small("a")).drive(small("b"));
    refused(bench.pack(&tight), &["not enough space", "needs 2.", "b can take 1.0 MB"]);
    refused(bench.pack(&bench.options(&[1, 1], 3)), &["1 to 2 copies"]);
    refused(bench.pack(&bench.options(&[], 0)), &["copies here, not 0"]);
    refused(bench.pack(&StoreOptions::new(bench.path("source"))), &["is not a store"]);
    refused(bench.pack(&StoreOptions::new(bench.path("source/config.json"))), &["config.json"]);
    let twice = bench.options(&[], 2).drive(DriveOptions::new(bench.path("b/../a")));
    refused(bench.pack(&twice), &["there can be 1 to 1 copies"]);
    assert!(files(&bench.root) == before && !bench.store().exists());
}

#[test]
fn invalid_weights_never_enter_a_store() {
    let bench = Bench::new();
    let (options, shard) = (bench.options(&[], 1), bench.path("source").join(SHARD));
    let contents = bench.source.layout.contents(&spec_of(&bench.source)).unwrap();
    let range = contents.expert_ranges(2, 7).unwrap()[0];
    let sound = fs::read(&shard).unwrap();
    overwrite(&shard, range.offset + range.len - 1, &[255]);
    refused(bench.pack(&options), &[SHARD, "expert 7 of layer 2", "255"]);
    bench.clear();
    fs::write(&shard, &sound).unwrap();
    overwrite(&shard, contents.spine[HEAD].range.offset + 1000, &bf16::INFINITY.to_le_bytes());
    refused(bench.pack(&options), &[SHARD, HEAD]);
    fs::write(&shard, &sound).unwrap();
    bench.pack(&options).unwrap();
    bench.assert_sound();
}

#[test]
fn a_writer_takes_entries_in_any_order_and_can_read_back_and_forget_them() {
    let bench = Bench::new();
    let file = bench.hub().file.clone();
    let contents = bench.source.layout.contents(&spec_of(&bench.source)).unwrap();
    let small = BTreeMap::from([("config.json".to_owned(), bench.expected["config"].clone())]);
    let options = bench.options(&[2, 1], 1).origin(origin());
    let start = || StorePlan::new(contents.clone(), small.clone(), &options)?.start();
    let released = |range: &crate::ShardRange| &file[range.offset as usize..][..range.len as usize];
    let expert = |(l, e)| released(&contents.expert_ranges(l, e).unwrap()[0]);
    let fill = |writer: &StoreWriter| {
        std::thread::scope(|scope| {
            for (name, info) in contents.spine.iter().filter(|t| !writer.has_tensor(t.0)) {
                scope.spawn(|| {
                    let mut tensor = writer.tensor(name).unwrap();
                    released(&info.range).chunks(77).for_each(|part| tensor.write(part).unwrap());
                    tensor.finish().unwrap();
                });
            }
            for (l, e) in contents.spec.ids().filter(|&(l, e)| !writer.has_expert(l, e)) {
                scope.spawn(move || writer.write_expert(l, e, expert((l, e))).unwrap());
            }
        });
    };

    let writer = start().unwrap();
    refused(start(), &["in use", "writing"]);
    refused(writer.write_expert(1, 0, &[0; 5]), &["not 5"]);
    refused(writer.tensor(HEAD).unwrap().finish(), &["not 0"]);
    fill(&writer);
    let mut head = Vec::new();
    writer.read_tensor(HEAD, |bytes| head.extend_from_slice(bytes)).unwrap();
    assert!(head == released(&contents.spine[HEAD].range));
    assert!(contents.spec.ids().all(|(l, e)| writer.read_expert(l, e).unwrap() == expert((l, e))));
    refused(writer.write_expert(1, 0, expert((1, 1))), &["expert 0 of layer 1 differs"]);

    writer.forget([HEAD], [(2, 3)]).unwrap();
    refused(writer.finish(), &["cannot be finished", HEAD]);
    refused(open(bench.store()), &["unfinished", "deltafin setup"]);
    let writer = start().unwrap();
    assert!(!writer.has_tensor(HEAD) && !writer.has_expert(2, 3) && writer.has_expert(2, 4));
    fill(&writer);
    writer.finish().unwrap();
    bench.assert_sound();
}

#[test]
fn entries_that_a_power_cut_kept_from_the_drive_are_written_again() {
    let bench = Bench::new();
    let options = bench.options(&[], 1);
    failing_after(&bench.root, 50, || bench.pack(&options)).0.unwrap_err();
    overwrite(&bench.weight_files()[0], 0, &vec![0; 1 << 20]);
    bench.pack(&options).unwrap();
    bench.assert_sound();
}

#[test]
fn two_packs_at_once_leave_one_sound_store() {
    let bench = Bench::new();
    let options = bench.options(&[2, 1], 2);
    let results = std::thread::scope(|scope| {
        [(); 2].map(|()| scope.spawn(|| bench.pack(&options))).map(|pack| pack.join().unwrap())
    });
    assert!(results.iter().any(Result::is_ok), "{results:?}");
    bench.assert_sound();
    assert_eq!(bench.path("b").read_dir().unwrap().count(), 1);
}

#[test]
fn a_writer_does_not_follow_links_out_of_the_store() {
    let bench = Bench::new();
    bench.pack(&bench.options(&[], 1)).unwrap();
    let (weights, victim) = (bench.weight_files().remove(0), bench.path("victim"));
    fs::write(&victim, "mine").unwrap();
    fs::remove_file(&weights).unwrap();
    symlink(&victim, &weights).unwrap();
    refused(StoreWriter::open(bench.store()), &["cannot write", "weights.bin"]);
    assert_eq!(fs::read(victim).unwrap(), b"mine");
}
