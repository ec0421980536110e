//! A scripted agent's session, on a small K3 whose state has K3's proportions.

use std::path::Path;

use anyhow::{Context, Result};
use deltafin_engine::Engine;
use deltafin_model::text::{ChatRequest, Message};
use deltafin_model::{Device, Model};
use deltafin_tests::random_k3;
use serde_json::{Value, json};

use crate::serving::ask;

const TURNS: usize = 40;
const RESTART_AT: usize = 20;
/// From here on, a second session takes turns with the first.
const SECOND_SESSION_AT: usize = 34;
const SIDE_REQUEST_EVERY: usize = 3;
const ANSWER_TOKENS: usize = 80;

/// K3's recurrent state. The prefix cache's sizes are scaled by the small model's over this.
const K3_STATE_BYTES: f64 = 465e6;
const K3_DISK_BYTES: f64 = 20.0 * (1u64 << 30) as f64;

/// Text of about `tokens` tokens, which differs for each seed.
fn text(seed: usize, tokens: usize) -> String {
    const WORDS: [&str; 8] = ["the", "file", "and", "test", "of", "line", "in", "code"];
    let word = |at: usize| WORDS[(at * at + seed * (at + 3)) % 1009 % WORDS.len()];
    format!("{seed}: {}", (0..tokens * 2 / 3).map(word).collect::<Vec<_>>().join(" "))
}

/// The tokens that requests have brought, and those that the engine has computed for them.
#[derive(Default)]
struct Tally {
    texts: Vec<Vec<u32>>,
    new: usize,
    computed: usize,
}

impl Tally {
    /// A token is new if no earlier prompt or answer has led up to it.
    fn ask(&mut self, engine: &Engine, messages: &[Message]) -> Result<()> {
        let prompt = engine.model().tokenizer()?.encode_chat(&ChatRequest::new(messages.into()))?;
        let shared =
            |text: &Vec<u32>| text.iter().zip(&prompt.ids).take_while(|(a, b)| a == b).count();
        self.new += prompt.ids.len() - self.texts.iter().map(shared).max().unwrap_or(0);
        let answer = ask(engine, std::slice::from_ref(&prompt), ANSWER_TOKENS)?.remove(0);
        self.computed += prompt.ids.len() - answer.outcome.stats.cached_tokens;
        self.texts.push([prompt.ids, answer.ids].concat());
        Ok(())
    }
}

/// `k3_memory` is the size of the prefix cache in memory, as it would be for K3. The client sends
/// every answer back in other words, which is the harder case.
pub(crate) fn run(work: &Path, k3_memory: f64) -> Result<Value> {
    let dir = tempfile::tempdir_in(work)?;
    let changes = [
        ("hidden_size", 32),
        ("num_attention_heads", 1),
        ("kv_lora_rank", 48),
        ("qk_rope_head_dim", 16),
        ("num_experts", 8),
        ("num_experts_per_token", 2),
    ];
    random_k3::write_like_tiny(dir.path(), 4, (10, 128), &changes)?;
    let model = Model::builder(&dir).device(Device::Cpu).open()?;
    let state_bytes = model.state_bytes().recurrence as f64;
    let scaled = |bytes: f64| (bytes * state_bytes / K3_STATE_BYTES) as u64;
    let start = || {
        let engine = Engine::builder(&model).prefix_cache(scaled(k3_memory));
        engine.prefix_cache_disk(dir.path().join("snapshots"), scaled(K3_DISK_BYTES)).start()
    };
    let session = |day: usize| {
        let system = format!("{}\nToday is day {day}.", text(0, 12_000));
        vec![Message::system(system), Message::user(text(day, 150))]
    };

    let (mut sessions, mut tally) = ([session(1), session(2)], Tally::default());
    let (before, mut engine) = (bytes_written()?, start()?);
    for turn in 0..TURNS {
        if turn == RESTART_AT {
            engine.shutdown();
            engine = start()?;
        }
        let count = if turn < SECOND_SESSION_AT { 1 } else { 2 };
        for (index, messages) in sessions.iter_mut().enumerate().take(count) {
            tally.ask(&engine, messages)?;
            let seed = 100 * (turn + 1) + 10 * index;
            let result = text(seed + 1, [150, 1200, 300, 60, 700][turn % 5]);
            messages.extend([Message::assistant(text(seed, ANSWER_TOKENS)), Message::user(result)]);
        }
        if turn % SIDE_REQUEST_EVERY == 0 {
            let title = [Message::system(text(3, 150)), Message::user(text(turn + 7, 100))];
            tally.ask(&engine, &title)?;
        }
    }
    engine.shutdown();
    let written = (bytes_written()? - before) as f64;
    Ok(json!({ "stats": {
        "requests": tally.texts.len(),
        "new_tokens": tally.new,
        "computed_over_new": tally.computed as f64 / tally.new as f64,
        "k3_written_gb": written * K3_STATE_BYTES / state_bytes / 1e9,
        "tokens_in_a_state": state_bytes * 64.0 / model.state_bytes().page as f64,
    }}))
}

/// By this process so far, as Linux counts them.
fn bytes_written() -> Result<u64> {
    let counts = std::fs::read_to_string("/proc/self/io")?;
    let count = counts.lines().find_map(|line| line.strip_prefix("wchar:"));
    Ok(count.context("the system does not count writes")?.trim().parse()?)
}
