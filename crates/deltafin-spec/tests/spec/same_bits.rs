//! No drafter changes a bit, and every ending cuts an accepted block exactly.

use deltafin_model::text::{ChatRequest, Message};
use deltafin_model::{Model, Settings, StopReason};
use deltafin_spec::{ContextDrafter, DraftLength, DraftToken, Drafters, Session};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{MODELS, Oracle, all_knowing, assert_same, copy_of, drafted, plain};

fn lengths() -> impl Strategy<Value = DraftLength> {
    prop_oneof![1 => Just(DraftLength::Auto), 1 => Just(DraftLength::Eager), 3 => (0..9usize).prop_map(DraftLength::Fixed), 1 => (9..99usize).prop_map(DraftLength::Fixed)]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_drafter_from_perfect_to_hostile_at_any_length_gives_the_plain_bits(
        kind in 0..2usize,
        prompt in vec(1..500u32, 1..70),
        temperature in prop_oneof![Just(0.0f32), 0.3..1.5f32],
        seed: u64,
        max_new in 1..30usize,
        length in lengths(),
        right in prop_oneof![Just(256u16), Just(0), 100..256u16],
        noise in vec((0..256u16, prop_oneof![8 => 0..1030u32, 1 => Just(770), 1 => any::<u32>()], prop_oneof![0.0..1.0f32, proptest::num::f32::ANY]), 37),
    ) {
        let (model, settings) = (&MODELS[kind], Settings::default().max_new(max_new).temperature(temperature).seed(seed));
        let mut reference = model.session();
        let first = plain(&mut reference, &prompt, &settings);
        let next_turn = [&prompt, &first.ids, &[5][..]].concat();
        let second = plain(&mut reference, &next_turn, &settings);

        let (truth, mut noise) = ([&next_turn[..], &second.ids].concat(), noise.into_iter().cycle());
        let proposal = move |position| {
            let (luck, wrong, confidence) = noise.next().unwrap();
            DraftToken { id: truth.get(position).copied().filter(|_| luck < right).unwrap_or(wrong), confidence }
        };
        let drafters = Drafters::default().with(Oracle(proposal)).with(ContextDrafter::default());
        let mut session = Session::new(model, drafters.draft_length(length));
        assert_same(&drafted(&mut session, &prompt, &settings).0, &first);
        assert_same(&drafted(&mut session, &next_turn, &settings).0, &second);
    }

    #[test]
    fn an_interruption_at_any_step_leaves_the_session_sound(kind in 0..2usize, steps in 0..70usize, length in 1..9usize) {
        let (model, settings, prompt) = (&MODELS[kind], Settings::default().max_new(16), [3, 4, 5]);
        let expected = plain(&mut model.session(), &prompt, &settings);
        let whole = [&prompt[..], &expected.ids].concat();
        let mut session = all_knowing(model, whole.clone(), DraftLength::Fixed(length));
        let mut interrupted = session.generate(&prompt, &settings).unwrap();
        (0..steps).for_each(|_| _ = interrupted.step().unwrap());
        let given = interrupted.stats().generated.min(15);
        drop(interrupted);
        let rest = drafted(&mut session, &whole[..3 + given], &settings.max_new(16 - given)).0;
        prop_assert!(rest.logit_bits == expected.logit_bits[given..]);
    }
}

#[test]
fn a_perfect_draft_checks_192_rows_in_one_pass() {
    for model in &*MODELS {
        let never = model.stop_ids().iter().map(|&id| (id, -100.0)).collect();
        let settings = Settings::default().max_new(193).logit_bias(never);
        let expected = plain(&mut model.session(), &[375], &settings);
        assert_eq!(expected.ids.len(), 193);
        let mut session =
            all_knowing(model, [&[375], &expected.ids[..]].concat(), DraftLength::Fixed(250));
        let (answer, stats) = drafted(&mut session, &[375], &settings);
        assert_same(&answer, &expected);
        assert_eq!((stats.passes, stats.verify_passes, stats.committed_rows), (2, 1, 193));
        assert_eq!((stats.drafts_proposed, stats.drafts_accepted), (191, 191));
    }
}

#[test]
fn a_stop_id_a_limit_or_a_full_context_inside_a_block_cuts_it_exactly() {
    let free = plain(&mut MODELS[0].session(), &[375], &Settings::default().max_new(20)).ids;
    let edited = |pointer: &str, value: u32| {
        let dir = copy_of("tiny-k3");
        let path = dir.path().join("config.json");
        let mut config: serde_json::Value =
            serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        *config.pointer_mut(pointer).unwrap() = value.into();
        std::fs::write(path, config.to_string()).unwrap();
        dir
    };
    for (dir, max_new, reason) in [
        (edited("/eos_token_id", free[6]), 20, StopReason::Eos),
        (copy_of("tiny-k3"), 7, StopReason::MaxNew),
        (edited("/text_config/max_position_embeddings", 7), 20, StopReason::ContextFull),
    ] {
        let (model, settings) = (Model::open(&dir).unwrap(), Settings::default().max_new(max_new));
        let mut session = all_knowing(&model, [&[375], &free[..]].concat(), DraftLength::Fixed(16));
        let (answer, stats) = drafted(&mut session, &[375], &settings);
        assert_same(&answer, &plain(&mut model.session(), &[375], &settings));
        assert_eq!((&answer.ids[..], answer.reason, stats.passes), (&free[..7], reason, 2));
    }
}

#[test]
fn a_caller_that_stops_inside_a_block_keeps_exactly_the_tokens_that_it_took() {
    let (model, settings) = (&MODELS[0], Settings::default().max_new(20));
    let mut reference = model.session();
    let whole = [&[375], &plain(&mut model.session(), &[375], &settings).ids[..]].concat();
    let mut session = all_knowing(model, whole.clone(), DraftLength::Fixed(16));
    assert_eq!(reference.generate(&[375], &settings).unwrap().take(6).count(), 6);
    assert_eq!(session.generate(&[375], &settings).unwrap().take(6).count(), 6);
    let next_turn = [&whole[..7], &[9, 9]].concat();
    let answer = drafted(&mut session, &next_turn, &settings).0;
    assert_same(&answer, &plain(&mut reference, &next_turn, &settings));
    assert_eq!(answer.cached_tokens, 6);
}

#[test]
fn a_thinking_budget_interrupts_a_block_of_free_thought() {
    let (model, settings) = (&MODELS[0], Settings::default().max_new(24));
    let request = ChatRequest::new(vec![Message::user("Hi")]);
    let prompt = model.tokenizer().unwrap().encode_chat(&request).unwrap().ids;
    let free = plain(&mut model.session(), &prompt, &settings).ids;
    let settings = settings.thinking_budget(5);
    let mut session = all_knowing(model, [&prompt[..], &free].concat(), DraftLength::Fixed(12));
    let (answer, stats) = drafted(&mut session, &prompt, &settings);
    assert_same(&answer, &plain(&mut model.session(), &prompt, &settings));
    assert!(answer.ids != free && stats.drafts_accepted >= 4);
}

#[test]
fn a_draft_token_that_the_model_cannot_compute_does_not_end_the_answer() {
    let (dir, settings, bad_id) = (copy_of("tiny-k3"), Settings::default().max_new(6), 2);
    let shard = dir.path().join("model-00011-of-000013.safetensors");
    crate::models::spoil(&shard, "language_model.model.embed_tokens.weight", bad_id * 128);
    let model = Model::open(&dir).unwrap();
    let expected = plain(&mut model.session(), &[375], &settings);
    assert!(
        model.session().generate(&[bad_id as u32], &settings).unwrap().next().unwrap().is_err()
    );
    let mut session = all_knowing(&model, vec![bad_id as u32; 9], DraftLength::Fixed(3));
    assert_same(&drafted(&mut session, &[375], &settings).0, &expected);
}
