//! Requests that share passes.

use deltafin_engine::{Engine, Event, Request};
use deltafin_model::{Error, Model, Settings};
use deltafin_tests::fixture;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::*;

#[test]
fn a_request_gets_what_a_session_gives() {
    for model in &*MODELS {
        let settings = Settings::default().max_new(12).temperature(0.8).frequency_penalty(1.0);
        let mut session = model.session();
        let expected: Result<Vec<_>, _> =
            session.generate(&ids(1, 70), &settings).unwrap().collect();
        let found = ask(&engine(model), Request::raw(ids(1, 70)).settings(settings)).wait();
        assert_eq!(found.ids(), expected.unwrap());
        assert!(found.progress.is_sorted() && found.progress.last() == Some(&1.0));
    }
}

proptest! {
    #![proptest_config(Config {
        cases: 10, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default()
    })]

    #[test]
    fn neighbours_drafts_caches_and_cancellations_change_no_bit(
        which in 0..3usize,
        cache in prop_oneof![Just(0), Just(1 << 20), Just(1 << 30)],
        asks in prop::collection::vec((0..3u32, 1..170usize, 1..9usize, 0..40usize), 2..7),
    ) {
        let model = &MODELS[which % 2];
        let builder = Engine::builder(model).prefix_cache(cache);
        let builder = if which == 2 { builder.drafters(eager_dspark(model)) } else { builder };
        let engine = builder.start().unwrap();
        let requests = asks.iter().map(|&(seed, len, max_new, _)| {
            let settings = Settings::default().max_new(max_new).temperature(seed as f32 / 2.0);
            exactly(Request::raw(ids(seed, len)), model, settings)
        });
        let mut kept = Vec::new();
        let asked = ask_together(&engine, requests.clone()).into_iter().zip(requests);
        for ((asked, request), &(.., events)) in asked.zip(&asks) {
            if events < 14 {
                asked.events.iter().take(events).for_each(drop);
                drop(asked);
                kept.push((ask(&engine, request.clone()), request));
            } else {
                kept.push((asked, request));
            }
        }
        for (asked, request) in kept {
            assert_same(&asked.wait(), &cold(model, request));
        }
    }
}

#[test]
fn eight_streams_take_the_passes_of_one() {
    let model = &MODELS[0];
    let engine = Engine::builder(model).drafters(Default::default()).start().unwrap();
    let asked = ask_together(&engine, (0..8).map(|seed| raw(model, ids(seed, 20), 6)));
    asked.into_iter().for_each(|asked| assert_eq!(asked.wait().ids().len(), 6));
    assert_eq!((engine.status().passes, engine.status().generated_tokens), (6, 48));
}

#[test]
fn dspark_drafts_for_every_answer_of_a_batch() {
    let model = &MODELS[0];
    let engine = Engine::builder(model).drafters(eager_dspark(model)).start().unwrap();
    let requests = (0..3).map(|seed| raw(model, ids(seed, 9), 6));
    for (asked, request) in ask_together(&engine, requests.clone()).into_iter().zip(requests) {
        let found = asked.wait();
        assert_same(&found, &cold(model, request));
        assert!(found.outcome().drafters[1].proposed > 0);
    }
}

#[test]
fn a_short_request_gets_tokens_while_a_long_prompt_is_computed() {
    let (model, engine) = (&MODELS[0], engine(&MODELS[0]));
    let is_prefill = |event: &Event| matches!(event, Event::Prefill { .. });
    let (long, held) = ask_and_hold(&engine, raw(model, ids(1, 400), 1), is_prefill);
    let is_token = |event: &Event| matches!(event, Event::Token { .. });
    let (short, _held) = std::thread::scope(|scope| {
        let short = scope.spawn(|| ask_and_hold(&engine, raw(model, ids(2, 5), 1), is_token));
        while engine.status().requests < 2 {
            std::thread::yield_now();
        }
        drop(held);
        short.join().unwrap()
    });
    assert_eq!(long.events.try_iter().filter(is_prefill).count(), 1);
    drop((short, _held));
    assert_eq!(long.wait().ids().len(), 1);
}

#[test]
fn choices_share_one_prefill_and_take_consecutive_seeds() {
    for model in &*MODELS {
        let settings = |seed| Settings::default().max_new(5).temperature(1.0).seed(seed);
        let request = |seed| exactly(Request::raw(ids(3, 90)), model, settings(seed));
        let found = ask(&engine(model), request(10).choices(3)).wait();
        for (choice, seed) in found.choices.iter().zip(10..) {
            assert_eq!(choice.tokens, cold(model, request(seed)).choices[0].tokens);
            let cached = choice.outcome.as_ref().unwrap().stats.cached_tokens;
            assert_eq!(cached, if seed == 10 { 0 } else { 90 });
        }
        assert_eq!((found.choices.len(), found.cached), (3, 0));
    }
}

#[test]
fn a_small_request_does_not_wait_for_requests_of_many_choices() {
    let (model, engine) = (&MODELS[1], engine(&MODELS[1]));
    let many = |seed| raw(model, ids(seed, 9), 40).choices(16);
    let mut started = std::collections::HashSet::new();
    let are_all_going = move |event: &Event| matches!(event, Event::Token { choice, .. } if started.insert(*choice) && started.len() == 16);
    let first = ask(&engine, many(1));
    let (second, held) = ask_and_hold(&engine, many(2), are_all_going);
    let is_finished = |event: &Event| matches!(event, Event::Finished { .. });
    let (small, _held) = std::thread::scope(|scope| {
        let small = scope.spawn(|| ask_and_hold(&engine, raw(model, ids(3, 5), 2), is_finished));
        while engine.status().requests < 3 {
            std::thread::yield_now();
        }
        drop(held);
        small.join().unwrap()
    });
    assert!(engine.status().generated_tokens < 16 * 40, "it came after a whole request");
    drop((small, _held));
    for (asked, seed) in [(first, 1), (second, 2)] {
        assert_same(&asked.wait(), &cold(model, many(seed)));
    }
}

#[test]
fn answers_that_outgrow_the_memory_take_turns() {
    let model = Model::builder(fixture("tiny-k3")).threads(1).open().unwrap();
    let engine = Engine::builder(&model).prefix_cache(0).drafters(Default::default());
    let (engine, request) = (engine.start().unwrap(), raw(&model, ids(1, 60), 9).choices(2));
    let is_second = |event: &Event| matches!(event, Event::Token { choice: 1, .. });
    let (asked, held) = ask_and_hold(&engine, request.clone(), is_second);
    // What is left is enough for a pass, and not for either answer's second page.
    let left = model.memory_for(0, 1) - model.memory_for(0, 0) + model.state_bytes().page / 2;
    let mut hog = model.lease_ram();
    hog.resize(model.free_memory() - left).unwrap();
    drop(held);
    let found = asked.wait();
    assert_same(&found, &cold(&MODELS[0], request));
    let rows = |choice: usize| found.choices[choice].outcome.as_ref().unwrap().stats.committed_rows;
    assert!(rows(0) == 68 && rows(1) > 68, "the younger answer was not computed again");
}

#[test]
fn the_longest_prompt_is_answered_in_the_least_memory() {
    let builder = || Model::builder(fixture("tiny-k3")).threads(1);
    let Err(Error::Memory { needed, .. }) = builder().plan_for(0) else { panic!() };
    let model = builder().ram(needed).open().unwrap();
    let engine = Engine::builder(&model).prefix_cache(1 << 30).start().unwrap();
    let requests = [1, 2].map(|seed| raw(&model, ids(seed, model.max_context() - 1), 2));
    for (asked, request) in ask_together(&engine, requests.clone()).into_iter().zip(requests) {
        assert_same(&asked.wait(), &cold(&MODELS[0], request));
    }
}
