//! A long prompt takes one pass: in chunks if need be, and in the room of the spine.

use deltafin_model::{Device, Feed, Model, Settings};
use deltafin_tests::random_k3;
use tempfile::TempDir;

use crate::{all_logits, assert_same_bits, fixture, run};

pub(crate) fn prompt(len: u32) -> Vec<u32> {
    (0..len).map(|index| index * 37 % 500).collect()
}

/// Chunks that cut feeds anywhere give the logits and the snapshots of a whole pass.
pub(crate) fn check_chunks(device: Device) {
    let ids = prompt(70);
    for (name, chunks) in [("tiny-k3", 3), ("tiny-granite-moe", 2), ("tiny-granite-moe", 7)] {
        let model = Model::builder(fixture(name)).device(device).open().unwrap();
        let expected = all_logits(&model, &ids);
        let long = Feed::ids(model.sequence(), &ids[..68]).logits(50).snapshot_at(&[20, 64]);
        let feeds = [Feed::ids(model.sequence(), &ids[..5]).logits(5), long.in_chunks(chunks)];
        let mut outputs = model.pass(feeds).finish().unwrap();
        assert_same_bits(&outputs[0].logits, &expected[..5]);
        assert_same_bits(&outputs[1].logits, &expected[18..68]);

        let mut sequence = outputs.remove(1).sequence;
        let state = sequence.take_snapshots().pop().unwrap_or_default();
        let restored = model.restore(64, &[&sequence.save_page(0).unwrap()], &state).unwrap();
        for sequence in [restored, sequence] {
            let len = sequence.len();
            let found = run(&model, Feed::ids(sequence, &ids[len..]).logits(70 - len)).1;
            assert_same_bits(&found, &expected[len..]);
        }
    }
}

#[test]
fn chunks_never_change_a_bit() {
    check_chunks(Device::Cpu);
}

#[test]
fn chunks_read_each_expert_once_through_a_cache_of_one_layer() {
    let open = |cache| Model::builder(fixture("tiny-k3")).expert_cache(cache).open().unwrap();
    let (all, layers) = (open(u64::MAX).plan().expert_cache, 9);
    let model = open(all / layers);
    run(&model, Feed::ids(model.sequence(), &prompt(400)).in_chunks(4));
    let (read, experts) = (model.counters().expert_bytes, model.plan().expert_bytes);
    assert!((experts * 9 / 10..=experts).contains(&read), "{read} of {experts}");
}

/// A K3 whose spine is larger than a pass over a few hundred rows.
pub(crate) fn heavy_spine(layers: usize) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    let changes = [
        ("hidden_size", 64),
        ("attn_res_block_size", 12),
        ("num_experts", 8),
        ("num_experts_per_token", 2),
        ("num_shared_experts", 16),
        ("routed_expert_hidden_size", 32),
    ];
    random_k3::write_like_tiny(dir.path(), layers, (2, 16), &changes).unwrap();
    dir
}

#[test]
fn the_spine_gives_way_to_a_prompt_and_a_context_and_comes_back() {
    let dir = heavy_spine(32);
    let model = Model::builder(&dir).device(Device::Cpu).threads(2).ram(256 << 20).open().unwrap();
    // The logits, the passes, and the bytes of the spine that were read, which embedding rows are too.
    let answer = |tokens| {
        let (before, settings) = (model.counters().spine_bytes, Settings::default().max_new(4));
        let (mut session, mut logits) = (model.session(), Vec::new());
        let mut generation = session.generate(&prompt(tokens), &settings).unwrap();
        while generation.next().transpose().unwrap().is_some() {
            logits.push(generation.logits().to_vec());
        }
        (logits, generation.stats().passes, model.counters().spine_bytes - before)
    };
    let (long, short) = (answer(200), answer(1));

    let mut hog = model.lease_ram();
    hog.resize(model.free_beside_spine()).unwrap();
    let crowded = answer(200);
    assert_same_bits(&crowded.0, &long.0);
    assert!(crowded.1 == long.1 && crowded.2 > long.2 + (1 << 20), "{}", crowded.2);
    drop(hog);
    assert!((0..12).any(|_| answer(1).2 == short.2), "the spine is still streamed");
}
