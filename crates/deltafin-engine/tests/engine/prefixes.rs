//! No prefix is computed twice.

use deltafin_engine::{Engine, Event};
use deltafin_model::text::Message;

use crate::*;

#[test]
fn turns_regenerates_edits_and_shared_system_prompts_compute_only_what_is_new() {
    for model in &*MODELS {
        let engine = engine(model);
        let ask = |messages: &[Message]| {
            let found = checked(&engine, chat(model, messages));
            let stats = &found.outcome().stats;
            let computed = stats.committed_rows as usize + 1 - stats.generated;
            assert_eq!(computed, stats.prompt_tokens - found.cached);
            found.cached
        };
        let system = Message::system("Answer in the fewest words that are true. ".repeat(3));
        let first = [system.clone(), Message::user("Why is the sea blue?")];
        let other = [system, Message::user("What is a tide?")];
        let next = |start: &[Message], text: &str| {
            [start, &[Message::assistant("Light."), Message::user(text)]].concat()
        };
        let end_of = |messages: &[Message], back: usize| {
            *prompt(model, messages).boundaries().iter().rev().nth(back).unwrap()
        };

        assert_eq!(ask(&first), 0);
        assert_eq!(ask(&first), prompt(model, &first).ids.len());
        assert!(ask(&other) >= end_of(&other, 1));
        assert!(ask(&next(&first, "How?")) >= end_of(&first, 0));
        assert!(ask(&next(&other, "When?")) >= end_of(&other, 0));
        assert!(ask(&next(&first, "Who?")) >= end_of(&next(&first, "Who?"), 1));
    }
}

#[test]
fn a_text_goes_on_from_the_end_of_an_answer_and_from_before_the_end_of_a_prompt() {
    for model in &*MODELS {
        let engine = engine(model);
        let answer = checked(&engine, raw(model, ids(1, 126), 5)).ids();
        let longer = [ids(1, 126), answer, vec![9]].concat();
        assert_eq!(checked(&engine, raw(model, longer, 2)).cached, 130);
        let respelled = [ids(1, 125), vec![9, 9]].concat();
        assert_eq!(checked(&engine, raw(model, respelled, 2)).cached, 125);
    }
}

#[test]
fn k3_takes_a_snapshot_where_texts_have_parted_before() {
    let (model, engine) = (&MODELS[0], engine(&MODELS[0]));
    let cached = [2, 3, 4]
        .map(|seed| checked(&engine, raw(model, [ids(1, 140), ids(seed, 9)].concat(), 1)).cached);
    assert_eq!(cached, [0, 0, 128]);
}

#[test]
fn memory_keeps_to_its_budget_and_drops_the_least_recently_used() {
    for model in &*MODELS {
        let size = model.state_bytes();
        // Each request leaves the states at its last two tokens, and a row of logits.
        let budget = 2 * (2 * (size.page + size.recurrence) + 4096) + 1;
        let engine = Engine::builder(model).prefix_cache(budget).start().unwrap();
        let cached = [1, 2, 1, 3, 1, 2].map(|seed| {
            let cached = checked(&engine, raw(model, ids(seed, 30), 1)).cached;
            assert!(engine.status().prefix_memory_bytes <= budget);
            cached
        });
        assert_eq!(cached[..5], [0, 0, 30, 0, 30]);
        assert!(cached[5] < 30);
    }
}

#[test]
fn a_retry_goes_on_at_the_layer_where_its_prefill_stopped() {
    let model = &MODELS[0];
    // Alone, and out of a pass that it shared. Neither needs the cache.
    for neighbours in [0, 2] {
        let engine = Engine::builder(model).prefix_cache(0).start().unwrap();
        let requests: Vec<_> = (0..=neighbours).map(|seed| raw(model, ids(seed, 100), 3)).collect();
        let nothing = raw(model, vec![1], 0);
        let (_nothing, start) =
            ask_and_hold(&engine, nothing, |e| matches!(e, Event::Finished { .. }));
        let others: Vec<_> = requests[1..].iter().map(|one| ask(&engine, one.clone())).collect();
        let is_third = |event: &Event| matches!(event, Event::Prefill { done } if *done > 0.25);
        let (asked, held) = std::thread::scope(|scope| {
            let asked = scope.spawn(|| ask_and_hold(&engine, requests[0].clone(), is_third));
            while engine.status().requests < 2 + u64::from(neighbours) {
                std::thread::yield_now();
            }
            drop(start);
            asked.join().unwrap()
        });
        drop(asked.ticket);
        drop(held);
        assert_eq!(asked.events.iter().filter(is_third).count(), 1);
        for (other, request) in others.into_iter().zip(&requests[1..]) {
            assert_same(&other.wait(), &cold(model, request.clone()));
        }

        let retry = checked(&engine, requests[0].clone());
        assert_eq!(retry.progress[0], 0.4);
        assert_eq!(engine.status().cancelled, 1);
    }
}
