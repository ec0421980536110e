//! Requests to the engine: a second turn, many prompts in little memory, and several streams at once.

use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use deltafin_benches::status_bytes;
use deltafin_engine::{Engine, Event, Outcome, Request};
use deltafin_io::Emulation;
use deltafin_model::text::{ChatRequest, Message, Prompt};
use deltafin_model::{Device, Model, Settings, Spine};
use deltafin_spec::Drafters;
use serde_json::{Value, json};

const FIRST_TURN_TOKENS: usize = 2000;

const QUESTIONS: [&str; 8] = [
    "Why is the sky blue? Explain it at length.",
    "Write a Python class for a binary heap.",
    "Tell me a long story about a lighthouse keeper.",
    "Give me ten tips for a job interview.",
    "日本の四季について詳しく教えてください。",
    "Prove that there are infinitely many primes.",
    "How do I bake sourdough bread? Give every step.",
    "Raconte l'histoire de la tour Eiffel en détail.",
];

#[derive(clap::Args)]
pub(crate) struct Streams {
    model: PathBuf,
    /// How many of the eight questions are asked at once
    #[arg(long)]
    at_once: usize,
    #[arg(long)]
    max_new: usize,
    /// Rates in GB/s, with commas between them
    #[arg(long)]
    drives: Emulation,
    #[arg(long)]
    expert_cache: u64,
}

pub(crate) struct Answer {
    pub(crate) ids: Vec<u32>,
    pub(crate) outcome: Outcome,
}

/// The template's own system message has today's date in it.
fn prompt(model: &Model, turns: &[Message]) -> Result<Prompt> {
    let messages = [&[Message::system("You are a helpful assistant.")], turns].concat();
    Ok(model.tokenizer()?.encode_chat(&ChatRequest::new(messages))?)
}

pub(crate) fn ask(engine: &Engine, prompts: &[Prompt], max_new: usize) -> Result<Vec<Answer>> {
    let submit = |prompt: &Prompt| {
        let request = Request::chat(prompt.clone()).settings(Settings::default().max_new(max_new));
        let (sender, events) = mpsc::channel();
        Ok((engine.submit(request, move |event| _ = sender.send(event))?, events))
    };
    let asked = prompts.iter().map(submit).collect::<Result<Vec<_>>>()?;
    let collect = |(_ticket, events): (_, mpsc::Receiver<Event>)| {
        let (mut ids, mut last) = (Vec::new(), None);
        for event in events {
            match event {
                Event::Token { token, .. } => ids.push(token.id),
                Event::Finished { outcome, .. } => last = Some(*outcome),
                Event::Failed(error) => return Err(error.into()),
                _ => {}
            }
        }
        Ok(Answer { ids, outcome: last.context("an answer did not end")? })
    };
    asked.into_iter().map(collect).collect()
}

/// A question that makes a prompt of at least `tokens`.
fn weather_log(model: &Model, first_day: usize, tokens: usize) -> Result<String> {
    let mut log = "Here is a weather log. Describe it in a sentence.\n".to_owned();
    for day in first_day.. {
        if prompt(model, &[Message::user(&log)])?.ids.len() >= tokens {
            break;
        }
        log += &format!("Day {day}: {} degrees, wind of {} knots.\n", day * 7 % 23, day * 5 % 31);
    }
    Ok(log)
}

/// The peak memory after four prompts that take the room of the whole expert cache, and after the last
/// has been restored from disk. A short request after each lets the cache grow back.
pub(crate) fn prompts(dir: &Path, work: &Path, ram: u64) -> Result<Value> {
    let model = Model::builder(dir).device(Device::Cpu).spine(Spine::Int8).ram(ram).open()?;
    let snapshots = tempfile::tempdir_in(work)?;
    let start = || Engine::builder(&model).prefix_cache_disk(snapshots.path(), 4 << 30).start();
    let question =
        |day, tokens| prompt(&model, &[Message::user(weather_log(&model, day, tokens)?)]);
    let peak_mib = || status_bytes("VmHWM:").map(|bytes| bytes / f64::from(1 << 20));

    let engine = start()?;
    for day in 1..=4 {
        ask(&engine, &[question(100 * day, 1600)?], 4)?;
        ask(&engine, &[question(5000 + day, 20)?], 24)?;
    }
    let (prompts_mib, long) = (peak_mib(), [question(400, 1600)?]);
    engine.shutdown();
    let engine = start()?;
    let cached = ask(&engine, &long, 4)?[0].outcome.stats.cached_tokens;
    // A snapshot that would save fewer than 512 tokens is not written.
    ensure!(cached + 512 > long[0].ids.len(), "only {cached} tokens were restored");
    Ok(json!({ "stats": { "prompts_mib": prompts_mib, "restore_mib": peak_mib() } }))
}

/// The same second turn from memory, from disk in a new engine, and with no cache. The experts are
/// in memory for all three.
pub(crate) fn second_turn(dir: &Path, snapshots: &Path) -> Result<Value> {
    let model = Model::builder(dir).device(Device::Cpu).open()?;
    let log = weather_log(&model, 1, FIRST_TURN_TOKENS)?;
    let snapshots = tempfile::tempdir_in(snapshots)?;
    let on_disk =
        |name| Engine::builder(&model).prefix_cache_disk(snapshots.path().join(name), 4 << 30);

    let (engine, mut turns) = (on_disk("a").start()?, vec![Message::user(log)]);
    let first = ask(&engine, &[prompt(&model, &turns)?], 24)?.remove(0).outcome;
    turns
        .extend([first.reply.context("no reply")?.into(), Message::user("Which day was coldest?")]);
    let second = [prompt(&model, &turns)?];
    // The folder as an engine leaves it that ends between the turns.
    ask(&on_disk("b").start()?, &[prompt(&model, &turns[..1])?], 24)?;

    let (mut arms, mut expected) = (json!({}), None);
    let cold = Engine::builder(&model).prefix_cache(0);
    for (name, engine) in
        [("memory", engine), ("disk", on_disk("b").start()?), ("cold", cold.start()?)]
    {
        let Answer { ids, outcome } = ask(&engine, &second, 8)?.remove(0);
        ensure!(*expected.get_or_insert(ids.clone()) == ids, "the cache changed the tokens");
        arms[name] = json!({ "stats": outcome.stats });
    }
    Ok(arms)
}

/// The rate counts the whole time, prompts included.
pub(crate) fn streams(args: Streams) -> Result<Value> {
    let model = Model::builder(&args.model)
        .device(Device::Cpu)
        .expert_cache(args.expert_cache)
        .storage(deltafin_model::OpenOptions::default().emulate(args.drives))
        .open()?;
    let engine = Engine::builder(&model).drafters(Drafters::default()).start()?;
    let prompts = QUESTIONS.map(|question| prompt(&model, &[Message::user(question)]));
    let prompts = prompts.into_iter().collect::<Result<Vec<_>>>()?;

    let (began, mut ids) = (Instant::now(), Vec::new());
    for group in prompts.chunks(args.at_once.max(1)) {
        ids.extend(ask(&engine, group, args.max_new)?.into_iter().map(|answer| answer.ids));
    }
    let (tokens, status) = (ids.concat().len() as f64, engine.status());
    let read: u64 = status.drives.iter().map(|drive| drive.bytes).sum();
    let stats = json!({
        "tok_s": tokens / began.elapsed().as_secs_f64(),
        "mb_per_token": read as f64 / 1e6 / tokens,
        "passes": status.passes,
    });
    Ok(json!({ "output_ids": ids, "stats": stats }))
}
