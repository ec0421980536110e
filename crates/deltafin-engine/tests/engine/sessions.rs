//! Long prompts and long sessions lose no work that was expensive, and spare the drive.

use std::fs;
use std::path::Path;
use std::process::Command;

use deltafin_engine::{Builder, Engine, Event, Request};
use deltafin_model::text::{ChatRequest, Message};
use deltafin_model::{Device, Model, Settings};
use deltafin_tests::random_k3;
use tempfile::TempDir;

use crate::*;

/// A K3 that is quick over thousands of tokens, and whose recurrence outweighs their pages.
fn small_k3(layers: usize) -> (TempDir, Model) {
    let dir = tempfile::tempdir().unwrap();
    let changes = [
        ("hidden_size", 32),
        ("num_attention_heads", 1),
        ("kv_lora_rank", 8),
        ("num_experts", 4),
        ("num_experts_per_token", 2),
    ];
    random_k3::write_like_tiny(dir.path(), layers, (2, 96), &changes).unwrap();
    let model = Model::builder(&dir).threads(1).open().unwrap();
    (dir, model)
}

/// About `tokens` tokens, of which each line differs from those of other seeds.
fn lines(seed: usize, tokens: usize) -> String {
    (0..tokens / 10).map(|line| format!("{seed} {line:04} the\n")).collect()
}

/// The tokens of the prompt that were computed.
fn computed(engine: &Engine, messages: &[Message]) -> usize {
    let found = ask(engine, chat(engine.model(), messages)).wait();
    found.outcome().stats.prompt_tokens - found.cached
}

fn with_room_for(model: &Model, states: u64, tokens: u64) -> Builder {
    let size = model.state_bytes();
    Engine::builder(model).prefix_cache(states * size.recurrence + tokens / 64 * size.page)
}

fn states_in(dir: &Path, model: &Model) -> usize {
    let sizes = fs::read_dir(dir).unwrap().map(|file| file.unwrap().metadata().unwrap().len());
    sizes.filter(|&bytes| bytes >= model.state_bytes().recurrence).count()
}

#[test]
fn a_system_prompt_outlasts_a_long_conversation_and_many_short_ones() {
    let (_dir, model) = small_k3(4);
    let engine = with_room_for(&model, 5, 3000).start().unwrap();
    let system = Message::system(lines(0, 1500));
    let mut messages = vec![system.clone(), Message::user("Begin.")];
    for turn in 0..12 {
        assert!(computed(&engine, &messages) < if turn == 0 { 2000 } else { 150 });
        messages.extend([Message::assistant("Done."), Message::user(lines(turn, 40))]);
    }
    for number in 0..16 {
        computed(&engine, &[Message::user(format!("What is {number} squared?"))]);
    }
    let other = [system, Message::user("Begin anew.")];
    assert!(computed(&engine, &other) < 50);
}

#[test]
fn a_side_request_that_extends_a_conversation_does_not_take_its_state() {
    let ((_dir, model), folder) = (small_k3(4), tempfile::tempdir().unwrap());
    let engine = with_room_for(&model, 0, 0).prefix_cache_disk(folder.path(), 1 << 30);
    let (engine, first) = (engine.start().unwrap(), Message::user(lines(1, 1000)));
    let then = |answer: &str, question: &str| {
        computed(&engine, &[first.clone(), Message::assistant(answer), Message::user(question)])
    };
    computed(&engine, std::slice::from_ref(&first));
    assert!(then(&lines(2, 100), &lines(3, 100)) < 300 && then("Done.", "Go on.") < 100);
}

#[test]
fn choices_share_their_prompt_even_if_no_tier_takes_it() {
    let ((_dir, model), folder) = (small_k3(4), tempfile::tempdir().unwrap());
    let engine = with_room_for(&model, 0, 0).prefix_cache_disk(folder.path(), 1 << 30);
    let engine = engine.prefix_cache_writes(0).start().unwrap();
    for choice in &checked(&engine, raw(&model, ids(1, 200), 3).choices(4)).choices[1..] {
        assert_eq!(choice.outcome.as_ref().unwrap().stats.cached_tokens, 200);
    }
}

#[test]
fn conversations_that_take_turns_and_do_not_all_fit_do_not_all_miss() {
    let (_dir, model) = small_k3(4);
    for (count, least_hits) in [(2, 2), (4, 2)] {
        let engine = with_room_for(&model, 2, 2000).start().unwrap();
        let mut chats: Vec<_> = (0..count).map(|at| vec![Message::user(lines(at, 600))]).collect();
        for turn in 0..4 {
            let hits = chats.iter().filter(|messages| computed(&engine, messages) < 200).count();
            assert!(turn == 0 || hits >= least_hits, "{hits} of {count} in turn {turn}");
            for messages in &mut chats {
                messages.extend([Message::assistant("Done."), Message::user("Go on.")]);
            }
        }
    }
}

#[test]
fn a_change_in_a_long_system_prompt_computes_little_of_what_comes_before_it() {
    let (_dir, model) = small_k3(4);
    let (engine, [start, end]) = (engine(&model), [lines(1, 4500), lines(2, 2000)]);
    let messages = |middle: &str, day: usize| {
        [Message::system(format!("{start}{middle}{end}Day {day}")), Message::user("Hi")]
    };
    let (first, ids) = (messages("", 1), |messages: &[Message]| prompt(&model, messages).ids);
    computed(&engine, &first);
    for (changed, most_lost) in [(messages("", 2), 600), (messages("Also.", 1), 2048)] {
        let shared = ids(&first).iter().zip(ids(&changed)).take_while(|(a, b)| *a == b).count();
        let cached = checked(&engine, chat(&model, &changed)).cached;
        assert!(shared > 3000 && cached + most_lost >= shared, "{cached} of {shared}");
    }
}

#[test]
fn an_answer_whose_tool_call_is_rewritten_is_kept_up_to_the_call() {
    let (model, tokenizer) = (&MODELS[0], MODELS[0].tokenizer().unwrap());
    let body = r#"{"messages": [{"role": "user", "content": "Hi"}], "tool_choice": "required",
        "parallel_tool_calls": false, "tools": [{"type": "function", "function": {"name": "clock",
        "parameters": {"type": "object", "properties": {}, "additionalProperties": false}}}]}"#;
    let chat = ChatRequest::from_json(body).unwrap();
    let prompt = tokenizer.encode_chat(&chat).unwrap();
    let constraint = tokenizer.constraint(&chat, &prompt).unwrap().unwrap();
    let settings = Settings::default().max_new(200).thinking_budget(30);
    let request = Request::chat(prompt.clone()).constraint(constraint).settings(settings);
    let engine = Engine::builder(model).drafters(eager_dspark(model)).start().unwrap();
    let answer = checked(&engine, request);
    assert_eq!(answer.outcome().reply.as_ref().unwrap().tool_calls.len(), 1);

    let rewritten = [&prompt.ids[..], &answer.ids()[..answer.ids().len() - 6], &[9, 9]].concat();
    assert!(checked(&engine, raw(model, rewritten, 2)).cached > prompt.ids.len() + 30);
}

#[test]
fn a_prefill_that_is_stopped_and_reworded_keeps_the_layers_of_the_shared_part() {
    let (_dir, model) = small_k3(8);
    let (engine, start) = (engine(&model), lines(1, 1500));
    let settings = Settings::default().max_new(2).trace_routes(true);
    let request = |end: &str| {
        let prompt = prompt(&model, &[Message::user(format!("{start}{end}"))]);
        exactly(Request::chat(prompt), &model, settings.clone())
    };
    let is_half = |event: &Event| matches!(event, Event::Prefill { done } if *done >= 0.5);
    let (asked, held) = ask_and_hold(&engine, request("Sum it up."), is_half);
    drop((asked.ticket, held));
    asked.events.iter().for_each(drop);
    computed(&engine, &[Message::user("A title, please.")]);

    let reworded = request("Tell me what is wrong with it, please.");
    let (sender, events) = mpsc::channel();
    let sink = move |event| _ = sender.send(event);
    let _ticket = engine.submit(reworded.clone().watch_layers(true), sink).unwrap();
    let (layers, others): (Vec<_>, Vec<_>) =
        events.iter().partition(|event| matches!(event, Event::Layer { .. }));
    let routes = layers.into_iter().flat_map(|event| match event {
        Event::Layer { routes, .. } => routes,
        _ => Vec::new(),
    });
    let over_all_rows = routes.filter(|routes| routes.ids.len() > 1000).map(|routes| routes.layer);
    assert_eq!(over_all_rows.collect::<Vec<_>>(), [4, 5, 6, 7]);
    assert_same(&Answered::from_events(others), &cold(&model, reworded));
}

#[test]
fn short_requests_write_only_the_latest_and_only_at_the_end() {
    let ((_dir, model), folder) = (small_k3(4), tempfile::tempdir().unwrap());
    let start = || with_room_for(&model, 0, 0).prefix_cache_disk(folder.path(), 1 << 30).start();
    let (engine, hi) = (start().unwrap(), [Message::user("Hi")]);
    for number in 0..5 {
        computed(&engine, &[Message::user(format!("What is {number} squared?"))]);
    }
    let sampled = Settings::default().max_new(5).temperature(1.0);
    ask(&engine, exactly(chat(&model, &hi), &model, sampled).choices(16)).wait();
    assert_eq!(engine.status().prefix_disk_bytes, 0);
    engine.shutdown();
    assert_eq!(states_in(folder.path(), &model), 1);
    assert_eq!(computed(&start().unwrap(), &hi), 0);
}

#[test]
fn a_long_prefix_is_written_at_once_unless_the_days_writes_are_used_up() {
    let (_dir, model) = small_k3(4);
    let messages = |seed| [Message::system(lines(seed, 700)), Message::user("Hi")];
    let (size, folder) = (model.state_bytes(), tempfile::tempdir().unwrap());
    let start = || {
        let engine = Engine::builder(&model).prefix_cache_disk(folder.path(), 1 << 30);
        engine.prefix_cache_writes(size.recurrence + 20 * size.page).start().unwrap()
    };
    let engine = start();
    computed(&engine, &messages(1));
    assert!(engine.status().prefix_disk_bytes > size.recurrence);
    computed(&engine, &messages(2));
    engine.shutdown();
    computed(&start(), &messages(3));
    assert_eq!(states_in(folder.path(), &model), 1);
    assert!(computed(&start(), &messages(1)) < 50);
}

#[test]
fn a_slow_read_of_a_snapshot_holds_no_other_request_back() {
    let ((_dir, model), folder) = (small_k3(4), tempfile::tempdir().unwrap());
    let start = || with_room_for(&model, 0, 0).prefix_cache_disk(folder.path(), 1 << 30).start();
    let (engine, saved) = (start().unwrap(), raw(&model, ids(1, 200), 2));
    ask(&engine, saved.clone()).wait();
    engine.shutdown();

    // Reading a pipe lasts until its other end has been opened.
    let (engine, files) = (start().unwrap(), fs::read_dir(folder.path()).unwrap().flatten());
    let state = files.max_by_key(|file| file.metadata().unwrap().len()).unwrap().path();
    fs::remove_file(&state).unwrap();
    assert!(Command::new("mkfifo").arg(&state).status().unwrap().success());
    let restoring = ask(&engine, saved.clone());
    checked(&engine, raw(&model, ids(2, 20), 2));
    assert!(restoring.events.try_recv().is_err());
    fs::write(&state, "").unwrap();
    assert_same(&restoring.wait(), &cold(&model, saved));
}

#[test]
fn a_long_prompt_takes_one_pass_even_if_that_leaves_nothing_for_snapshots_and_newcomers() {
    let (dir, _) = small_k3(4);
    let model = Model::builder(&dir).threads(1).device(Device::Cpu).open().unwrap();
    let (engine, request) = (engine(&model), raw(&model, ids(1, 2500), 1));
    let mut hog = model.lease_ram();
    hog.resize(model.free_memory() - model.memory_for(2500, 2500)).unwrap();
    let found = ask(&engine, request.clone()).wait();
    assert_eq!(engine.status().passes, 1);
    drop(hog);
    assert_same(&found, &cold(&model, request));
}

#[test]
fn a_second_prompt_waits_for_memory_rather_than_take_many_passes() {
    let (dir, _) = small_k3(4);
    let model = Model::builder(&dir).threads(1).device(Device::Cpu).expert_cache(0).open().unwrap();
    let engine = Engine::builder(&model).prefix_cache(0).start().unwrap();
    let mut hog = model.lease_ram();
    let left = model.memory_for(2500, 2500) + model.memory_for(1100, 100);
    hog.resize(model.free_memory() - left).unwrap();
    let is_prefill = |event: &Event| matches!(event, Event::Prefill { .. });
    let (first, held) = ask_and_hold(&engine, raw(&model, ids(1, 2500), 1), is_prefill);
    let second = ask(&engine, raw(&model, ids(2, 1000), 1));
    drop(held);
    assert_eq!([first, second].map(|asked| asked.wait().outcome().stats.passes), [1, 1]);
}
