//! A spine that is read again for every pass: from several drives, faulty ones too.

use std::path::{Path, PathBuf};
use std::time::Duration;

use deltafin_io::{EmulatedDrive, Emulation};
use deltafin_model::{Device, Error, Feed, Model, OpenOptions, Settings, Spine};
use deltafin_storage::Weights;
use deltafin_storage::store::{DriveOptions, Pack, StoreOptions};

use crate::shapes::deep_checkpoint;
use crate::{all_logits, assert_same_bits, generate};

const PROMPT: [u32; 3] = [5, 6, 7];

/// A store on three drives.
fn pack(source: &Path, copies: usize) -> PathBuf {
    let mut options = StoreOptions::new(source.join("0")).copies(copies).allow_same_disk(true);
    for drive in ["0", "1", "2"] {
        options = options.drive(DriveOptions::new(source.join(drive)).speed(1 << 30));
    }
    let weights = Weights::open(source, &OpenOptions::default()).unwrap();
    Pack::new(&weights, &options).unwrap().run(&|_, _| ()).unwrap();
    source.join("0")
}

/// The model in the least memory that it runs a few short sequences in.
fn streaming(dir: &Path, spine: Spine, drives: [EmulatedDrive; 3]) -> Model {
    let storage = OpenOptions::default().emulate(Emulation::new(drives).unwrap());
    let builder = || {
        Model::builder(dir)
            .device(Device::Cpu)
            .threads(2)
            .spine(spine)
            .storage(storage.clone())
            .context(1024)
    };
    let Err(Error::Memory { needed, .. }) = builder().plan_for(1) else {
        panic!("a byte was enough")
    };
    let model = builder().ram(needed).open().unwrap();
    assert!(model.plan().spine_streamed > 0);
    model
}

fn resident(dir: &Path, spine: Spine) -> Model {
    Model::builder(dir).device(Device::Cpu).spine(spine).open().unwrap()
}

fn answer(model: &Model) -> Vec<Vec<f32>> {
    generate(&mut model.session(), &PROMPT, &Settings::default().max_new(3)).1
}

#[test]
fn it_comes_from_every_drive_and_is_counted() {
    // A drive that looked slow over the tiny reads of opening is tried again only after a second or two.
    const ANSWERS: u64 = 6;
    let dir = deep_checkpoint();
    let store = pack(dir.path(), 1);
    for (layout, spine) in
        [(dir.path(), Spine::Bf16), (dir.path(), Spine::Int8), (&store, Spine::Int8)]
    {
        let model = streaming(layout, spine, [(); 3].map(|()| EmulatedDrive::new().paced(1e7)));
        let (before, expected) = (model.counters(), answer(&resident(dir.path(), spine)));
        for _ in 0..ANSWERS {
            assert_same_bits(&answer(&model), &expected);
        }
        let (after, streamed) = (model.counters(), ANSWERS * model.plan().spine_streamed);
        assert!(after.spine_bytes - before.spine_bytes >= 2 * streamed);
        let read: Vec<_> =
            after.drives.iter().zip(&before.drives).map(|(a, b)| a.bytes - b.bytes).collect();
        let total: u64 = read.iter().sum();
        assert!(read.len() == 3 && read.iter().all(|&bytes| bytes > total / 20), "{read:?}");
        assert!(total > after.expert_bytes + streamed);
    }
}

#[test]
fn a_drive_that_spoils_reads_and_one_that_stalls_change_no_bit() {
    let dir = deep_checkpoint();
    let store = pack(dir.path(), 3);
    for (seed, spine) in [(1, Spine::Bf16), (2, Spine::Int8)] {
        let drive = || EmulatedDrive::new().seed(seed);
        let drives =
            [drive().faulty(0.4), drive().stalling(0.05, Duration::from_millis(80)), drive()];
        assert_same_bits(
            &answer(&streaming(&store, spine, drives)),
            &answer(&resident(&store, spine)),
        );
    }
}

#[test]
fn passes_that_take_turns_or_run_on_two_threads_change_no_bit() {
    let dir = deep_checkpoint();
    let model =
        streaming(&pack(dir.path(), 2), Spine::Int8, [(); 3].map(|()| EmulatedDrive::new()));
    let expected = all_logits(&resident(dir.path(), Spine::Int8), &PROMPT[..1]);
    let start = || model.pass([Feed::ids(model.sequence(), &PROMPT[..1])]);
    let (mut ahead, mut behind) = (start(), start());
    while !ahead.is_done() {
        for _ in 0..3 {
            ahead.advance().unwrap();
        }
        behind.advance().unwrap();
    }
    std::thread::scope(|scope| {
        for pass in [behind, start()] {
            scope.spawn(|| assert_same_bits(&pass.finish().unwrap()[0].logits, &expected));
        }
    });
    assert_same_bits(&ahead.finish().unwrap()[0].logits, &expected);
}

#[test]
fn a_read_that_fails_on_every_copy_is_an_error_and_the_next_pass_tries_again() {
    let dir = deep_checkpoint();
    let model = streaming(dir.path(), Spine::Bf16, [(); 3].map(|()| EmulatedDrive::new()));
    let (expected, shard) = (answer(&model), dir.path().join("model-00001-of-000001.safetensors"));
    let bytes = std::fs::read(&shard).unwrap();
    let mut pass = model.pass([Feed::ids(model.sequence(), &PROMPT)]);
    pass.advance().unwrap();
    std::fs::write(&shard, "").unwrap();
    let error = pass.finish().err().unwrap().to_string();
    assert!(error.contains("model-00001-of-000001.safetensors"), "{error}");

    std::fs::write(&shard, bytes).unwrap();
    assert_same_bits(&answer(&model), &expected);
}
