//! Refusals, stops, interruptions and failures.

use std::fs;

use deltafin_engine::{Engine, Error, Event, Request};
use deltafin_model::text::{ChatRequest, FinishReason, Message};
use deltafin_model::{Model, Settings, StopReason};
use deltafin_tests::Sandbox;

use crate::*;

fn is_token(event: &Event) -> bool {
    matches!(event, Event::Token { .. })
}

#[test]
fn what_cannot_work_is_refused_before_the_queue() {
    let (model, engine) = (&MODELS[1], engine(&MODELS[1]));
    let refusal = |request| engine.submit(request, drop).unwrap_err();
    let long = refusal(Request::raw(vec![1; model.max_context() + 1]));
    assert!(matches!(long, Error::ContextExceeded { tokens, limit, .. } if tokens == limit + 1));
    let good = || Request::raw(vec![1]);
    for request in [
        Request::raw(vec![]),
        Request::raw(vec![9999]),
        good().choices(0),
        good().choices(17),
        good().logprobs(21),
        good().settings(Settings::default().stop([""])),
        good().settings(Settings::default().logit_bias(vec![(9999, 1.0)])),
    ] {
        assert!(matches!(refusal(request), Error::Invalid(_)));
    }
    assert_eq!(engine.status().requests, 0);
}

#[test]
fn a_full_queue_refuses_until_a_request_ends_or_is_given_up() {
    let model = &MODELS[1];
    let engine = Engine::builder(model).queue(1).start().unwrap();
    let request = || raw(model, ids(1, 5), 3);
    let (first, held) = ask_and_hold(&engine, request(), is_token);
    let second = ask(&engine, request());
    assert!(matches!(engine.submit(request(), drop), Err(Error::QueueFull { limit: 1 })));
    drop(second);
    let third = ask(&engine, request());
    drop(held);
    assert_same(&first.wait(), &third.wait());
}

#[test]
fn a_stop_string_inside_an_accepted_draft_cuts_the_text_and_the_state_exactly() {
    for model in &*MODELS {
        let request = raw(model, ids(4, 10), 24);
        let whole = cold(model, request.clone());
        let text = &whole.choices[0].content;
        let stop: String = text.chars().skip(text.chars().count() / 2).take(3).collect();
        let drafters = Drafters::default()
            .with(ContextDrafter::default())
            .draft_length(DraftLength::Fixed(30));
        let engine = Engine::builder(model).drafters(drafters).start().unwrap();
        let request = exactly(request, model, Settings::default().max_new(24).stop([&stop]));
        let cut = checked(&engine, request.prediction(whole.ids()));
        assert_eq!(cut.choices[0].content, text.split(&stop).next().unwrap());
        assert_eq!(
            (cut.outcome().reason, cut.outcome().stop),
            (FinishReason::Stop, Some(StopReason::StopString))
        );
        let so_far = [ids(4, 10), cut.ids()].concat();
        assert_eq!(checked(&engine, raw(model, so_far.clone(), 2)).cached, so_far.len() - 1);
    }
}

#[test]
fn a_constraint_starts_after_the_thinking_that_a_budget_ends() {
    let (model, tokenizer) = (&MODELS[0], MODELS[0].tokenizer().unwrap());
    let body = r#"{"messages": [{"role": "user", "content": "Hi"}], "response_format": {
        "type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": ["yes", "no"]}}}}"#;
    let chat = ChatRequest::from_json(body).unwrap();
    let prompt = tokenizer.encode_chat(&chat).unwrap();
    let constraint = tokenizer.constraint(&chat, &prompt).unwrap().unwrap();
    let settings = Settings::default().max_new(200).thinking_budget(3);
    let found =
        checked(&engine(model), Request::chat(prompt).constraint(constraint).settings(settings));
    let value: serde_json::Value = serde_json::from_str(&found.choices[0].content).unwrap();
    assert!(value == "yes" || value == "no");
    assert_eq!(found.outcome().stop, Some(StopReason::Eos));
    assert!((3..=4).contains(&found.outcome().reasoning_tokens));
}

#[test]
fn an_interrupted_answer_is_finished_where_it_is() {
    let (model, engine) = (&MODELS[0], engine(&MODELS[0]));
    let request = Request::chat(prompt(model, &[Message::user("Hi")]));
    let (asked, held) = ask_and_hold(&engine, request, is_token);
    asked.ticket.interrupt();
    drop(held);
    let found = asked.wait();
    assert_eq!((found.ids().len(), found.outcome().stop), (1, None));
    assert!(found.outcome().reply.is_some());
}

#[test]
fn a_failure_is_an_event_and_the_next_request_works() {
    let sandbox = Sandbox::new("");
    let dir = sandbox.copy_fixture("tiny-k3", "k3");
    let model = Model::builder(&dir).expert_cache(0).open().unwrap();
    let (engine, shard) = (engine(&model), dir.join("model-00005-of-000013.safetensors"));
    let bytes = fs::read(&shard).unwrap();
    fs::write(&shard, "").unwrap();
    for asked in ask_together(&engine, [3, 9, 99].map(|len| raw(&model, ids(1, len), 2).choices(2)))
    {
        let found = asked.wait();
        assert!(matches!(found.error, Some(Error::Model(_))) && found.choices.is_empty());
    }
    assert!(engine.status().last_error.unwrap().contains("model-00005"));

    fs::write(&shard, bytes).unwrap();
    let request = raw(&model, ids(1, 9), 2);
    assert_same(&ask(&engine, request.clone()).wait(), &cold(&MODELS[0], request));
    assert_eq!((engine.status().failures, engine.status().last_error), (3, None));
}

#[test]
fn a_sink_that_panics_does_not_end_the_engine() {
    let (model, engine) = (&MODELS[1], engine(&MODELS[1]));
    let _ticket = engine.submit(raw(model, ids(1, 4), 2), |_| panic!("on purpose")).unwrap();
    checked(&engine, raw(model, ids(2, 4), 2));
    assert_eq!(engine.status().failures, 1);
}

#[test]
fn shutting_down_fails_what_is_left_and_refuses_more() {
    let (model, engine) = (&MODELS[1], engine(&MODELS[1]));
    let asked = ask(&engine, raw(model, ids(1, 4), usize::MAX));
    engine.shutdown();
    assert!(matches!(asked.wait().error, Some(Error::Stopped)) && !engine.status().alive);
    assert!(matches!(engine.submit(Request::raw(vec![1]), drop), Err(Error::Stopped)));
}
