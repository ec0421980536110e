//! Sessions reuse their state, survive interruptions, and end for the right reason.

use std::sync::LazyLock;

use deltafin_model::text::{ChatRequest, Message};
use deltafin_model::{Model, Settings, Step, StopReason};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::{assert_same_bits, cases, edited_k3, fixture, generate};

static MODELS: LazyLock<[Model; 2]> = LazyLock::new(|| {
    ["tiny-k3", "tiny-granite-moe"].map(|name| Model::open(fixture(name)).unwrap())
});

proptest! {
    #![proptest_config(cases(24))]

    #[test]
    fn whatever_a_session_did_before_it_gives_the_bits_of_a_fresh_one(
        kind in 0..2usize, seed: u64, turns in vec((0..12usize, vec(1..500u32, 0..6), 0..60usize), 1..5),
    ) {
        let settings = Settings::default().max_new(4).temperature(0.8).seed(seed);
        let (mut session, mut history) = (MODELS[kind].session(), vec![1]);
        for (taken_back, added, steps) in turns {
            history.truncate(history.len().saturating_sub(taken_back.saturating_sub(4)).max(1));
            history.extend(added);
            let mut interrupted = session.generate(&history, &settings).unwrap();
            (0..steps).for_each(|_| _ = interrupted.step().unwrap());
            drop(interrupted);

            let (ids, logits) = generate(&mut session, &history, &settings);
            let fresh = generate(&mut MODELS[kind].session(), &history, &settings);
            assert_eq!(ids, fresh.0);
            assert_same_bits(&logits, &fresh.1);
            history.extend(ids);
        }
    }
}

#[test]
fn a_later_turn_computes_only_what_it_must() {
    for (model, after_rewording) in MODELS.iter().zip([5, 7]) {
        let (mut session, settings) = (model.session(), Settings::default().max_new(4));
        let mut answer = |prompt: &[u32]| {
            let mut generation = session.generate(prompt, &settings).unwrap();
            let ids: Vec<_> = generation.by_ref().map(Result::unwrap).collect();
            ([prompt, &ids].concat(), generation.stats().cached_tokens)
        };
        let (first, cached) = answer(&[1, 2, 3, 4, 5]);
        assert_eq!(cached, 0);
        assert_eq!(answer(&first[..5]), (first.clone(), 5), "the same prompt again");
        let (second, cached) = answer(&[&first[..7], &[9, 9]].concat());
        assert_eq!(cached, after_rewording, "an answer that was encoded another way");
        assert_eq!(answer(&[&second[..], &[9]].concat()).1, second.len() - 1, "the next turn");
    }
}

#[test]
fn a_prefill_reads_each_chosen_expert_once_and_reports_steady_progress() {
    let model = Model::builder(fixture("tiny-k3")).expert_cache(0).open().unwrap();
    let (mut session, prompt) = (model.session(), (0..400).collect::<Vec<_>>());
    let mut generation =
        session.generate(&prompt, &Settings::default().max_new(1).trace_routes(true)).unwrap();
    let mut progress = Vec::new();
    while let Step::Working { done } = generation.step().unwrap() {
        progress.push(done);
    }
    assert!(
        progress.is_sorted() && progress[0] > 0.0 && progress.last() == Some(&1.0),
        "{progress:?}"
    );

    let routes = generation.take_routes();
    let distinct =
        routes.iter().map(|layer| layer.ids.iter().collect::<std::collections::HashSet<_>>().len());
    let (distinct, stats) = (distinct.sum::<usize>() as u64, generation.stats());
    assert_eq!((routes.len(), stats.passes, stats.cache_misses), (9, 1, distinct));
    assert!((distinct * 4896..=9 * 48 * 4896).contains(&stats.prefill_expert_bytes));
}

#[test]
fn a_thinking_budget_closes_the_thinking_and_the_answer_follows() {
    let tokenizer = MODELS[0].tokenizer().unwrap();
    let prompt = tokenizer.encode_chat(&ChatRequest::new(vec![Message::user("Hi")])).unwrap();
    let (closing, settings) = (tokenizer.end_thinking_ids(), Settings::default().max_new(20));
    let free = generate(&mut MODELS[0].session(), &prompt.ids, &settings).0;
    for budget in [0, 3] {
        let ids = generate(
            &mut MODELS[0].session(),
            &prompt.ids,
            &settings.clone().thinking_budget(budget),
        )
        .0;
        assert!(ids.starts_with(&[&free[..budget], closing].concat()), "{ids:?}");
        let mut parser = tokenizer.parser(&prompt);
        ids.iter().for_each(|&id| _ = parser.push(id));
        assert!(!parser.finish().1.content.is_empty());
    }
    let raw = |settings| generate(&mut MODELS[0].session(), &[1, 2], &settings).0;
    assert_eq!(
        raw(settings.clone().thinking_budget(0)),
        raw(settings),
        "a prompt that is not thinking"
    );
}

#[test]
fn generation_ends_at_a_stop_id_the_limit_or_a_full_context() {
    let end = |model: &Model, max_new| {
        let mut session = model.session();
        let mut generation =
            session.generate(&[375], &Settings::default().max_new(max_new)).unwrap();
        (generation.by_ref().count(), generation.step().unwrap())
    };
    assert_eq!(end(&MODELS[0], 0), (0, Step::Done(StopReason::MaxNew)));
    assert_eq!(end(&MODELS[0], 2), (2, Step::Done(StopReason::MaxNew)));
    let stops_at_the_third = edited_k3(|config| config["eos_token_id"] = 87.into());
    assert_eq!(
        end(&Model::open(&stops_at_the_third).unwrap(), 9),
        (3, Step::Done(StopReason::Eos))
    );
    let short = edited_k3(|config| config["text_config"]["max_position_embeddings"] = 4.into());
    assert_eq!(end(&Model::open(&short).unwrap(), 9), (4, Step::Done(StopReason::ContextFull)));
}

#[test]
fn what_prefetch_read_is_never_counted_as_a_hit() {
    for token in 0..8 {
        let mut session = Model::open(fixture("tiny-k3")).unwrap().session();
        let mut generation = session.generate(&[token], &Settings::default().max_new(1)).unwrap();
        generation.next().unwrap().unwrap();
        assert_eq!((generation.stats().cache_hits, generation.stats().cache_misses), (0, 9 * 16));
    }
}
