//! A row's logits depend on its sequence's tokens and on nothing else.

use std::sync::LazyLock;

use deltafin_model::{Device, Error, Feed, Model, Spine};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::{all_logits, assert_same_bits, cases, fixture, run};

const KINDS: [(&str, Spine); 3] =
    [("tiny-k3", Spine::Bf16), ("tiny-k3", Spine::Int8), ("tiny-granite-moe", Spine::Bf16)];

static PLAIN: LazyLock<[Model; 3]> = LazyLock::new(|| {
    KINDS.map(|(name, spine)| Model::builder(fixture(name)).spine(spine).threads(1).open().unwrap())
});

fn tokens(len: std::ops::Range<usize>) -> impl Strategy<Value = Vec<u32>> {
    vec(0..500u32, len)
}

proptest! {
    #![proptest_config(cases(18))]

    #[test]
    fn threads_cache_size_and_cuts_never_change_a_bit(
        kind in 0..3usize,
        threads in 1..6usize,
        cache in prop_oneof![Just(0), 0..300_000u64, Just(u64::MAX)],
        ids in prop_oneof![tokens(1..80), tokens(193..260)],
        step in prop_oneof![Just(1), 2..70usize],
    ) {
        let (name, spine) = KINDS[kind];
        let model = Model::builder(fixture(name)).spine(spine).threads(threads).expert_cache(cache).open().unwrap();
        let (mut sequence, mut found) = (model.sequence(), Vec::new());
        for ids in ids.chunks(step) {
            let logits;
            (sequence, logits) = run(&model, Feed::ids(sequence, ids).logits(ids.len()));
            found.extend(logits);
        }
        assert_same_bits(&found, &all_logits(&PLAIN[kind], &ids));
    }

    #[test]
    fn other_sequences_in_the_pass_or_between_its_layers_never_change_a_bit(
        kind in 0..3usize, prompts in vec(tokens(1..120), 2..5), parked_at in 0..4usize,
    ) {
        let model = &PLAIN[kind];
        let mut pass = model.pass(prompts.iter().map(|ids| Feed::ids(model.sequence(), ids).logits(ids.len())));
        (0..parked_at).for_each(|_| pass.advance().unwrap());
        let alone: Vec<_> = prompts.iter().map(|ids| all_logits(model, ids)).collect();
        for (output, alone) in pass.finish().unwrap().iter().zip(alone) {
            assert_same_bits(&output.logits, &alone);
        }
    }

    #[test]
    fn staged_rows_that_are_not_committed_leave_no_trace(
        kind in 0..3usize, before in prop_oneof![tokens(0..10), tokens(180..200)], draft in tokens(1..20),
        kept in any::<prop::sample::Index>(), after in tokens(1..4),
    ) {
        let (model, kept) = (&PLAIN[kind], kept.index(draft.len() + 1));
        let whole = [&before[..], &draft].concat();
        let (mut sequence, drafted) = run(model, Feed::ids(model.sequence(), &whole).logits(draft.len()).stage(draft.len()));
        assert_same_bits(&drafted, &all_logits(model, &whole)[before.len()..]);

        sequence.commit(kept).unwrap();
        assert_eq!(sequence.len(), before.len() + kept);
        let (_, found) = run(model, Feed::ids(sequence, &after).logits(after.len()));
        assert_same_bits(&found, &all_logits(model, &[&before, &draft[..kept], &after].concat())[before.len() + kept..]);
    }
}

#[test]
fn the_least_memory_that_an_error_names_works_and_streams_the_spine_without_changing_a_bit() {
    let dir = crate::shapes::deep_checkpoint();
    let open = |ram| Model::builder(dir.path()).device(Device::Cpu).threads(2).ram(ram).open();
    let Err(Error::Memory { needed, .. }) = open(1000) else { panic!("a kilobyte was enough") };
    assert!(matches!(open(needed - 1), Err(Error::Memory { .. })));

    let (tight, roomy) = (open(needed).unwrap(), open(u64::MAX).unwrap());
    assert!(tight.plan().spine_streamed > 0 && roomy.plan().spine_streamed == 0);
    let (prompt, settings) =
        ((0..40).collect::<Vec<_>>(), deltafin_model::Settings::default().max_new(3));
    let mut parked = tight.pass([Feed::ids(tight.sequence(), &[1])]);
    parked.advance().unwrap();
    drop(parked);
    let [found, expected] =
        [tight, roomy].map(|model| crate::generate(&mut model.session(), &prompt, &settings).1);
    assert_same_bits(&found, &expected);
}

#[test]
fn embeddings_stand_in_for_ids() {
    let bytes = std::fs::read(fixture("tiny-k3/model-00011-of-000013.safetensors")).unwrap();
    let table = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let table = table.tensor("language_model.model.embed_tokens.weight").unwrap().data();
    let rows = table.as_chunks().0[5 * 128..8 * 128]
        .iter()
        .map(|&[a, b]| f32::from_le_bytes([0, 0, a, b]));
    let (_, found) =
        run(&PLAIN[0], Feed::embeddings(PLAIN[0].sequence(), rows.collect()).logits(3));
    assert_same_bits(&found, &all_logits(&PLAIN[0], &[5, 6, 7]));
}
