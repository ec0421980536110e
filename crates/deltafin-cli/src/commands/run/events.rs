//! `--events-jsonl`: timed events in upstream's format, which benchmarks read.

use std::mem;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use deltafin_engine::TokenDetail;
use deltafin_model::Round;
use serde_json::{Value, json};

use super::output::{Completion, OutputFile};
use super::prompt::Encoded;
use crate::generate::{EndReason, Generated};
use crate::terminal;

const SCHEMA: &str = "deltafin.run_event.v1";

pub(super) struct Events {
    file: Option<OutputFile>,
    phase: &'static str,
    /// The zero of `monotonic_ns`.
    created: Instant,
    started: Instant,
    latest_token: Instant,
    steps: u64,
    /// The tokens so far of the pass under way, and what it checked.
    pending: (Vec<u32>, Round),
}

fn nanos(duration: Duration) -> u64 {
    duration.as_nanos() as u64
}

impl Events {
    /// Without a path, events go nowhere.
    pub(super) fn create(path: Option<&Path>) -> Result<Self> {
        let (file, now) = (path.map(OutputFile::create).transpose()?, Instant::now());
        Ok(Self {
            file,
            phase: "prompt",
            created: now,
            started: now,
            latest_token: now,
            steps: 0,
            pending: Default::default(),
        })
    }

    pub(super) fn loading(&mut self) {
        self.phase = "load";
    }

    pub(super) fn started(
        &mut self,
        prompt: &Encoded,
        max_new: Option<usize>,
        config: Value,
    ) -> Result<()> {
        let fields = json!({
            "prompt": prompt.text,
            "chat": prompt.chat.is_some(),
            "max_new": max_new,
            "input_token_ids": prompt.ids,
            "config": config,
        });
        self.emit("run_start", fields)?;
        let now = Instant::now();
        (self.phase, self.started, self.latest_token) = ("prefill", now, now);
        Ok(())
    }

    /// A pass gets one event, after its last token.
    pub(super) fn token(&mut self, token: &TokenDetail) -> Result<()> {
        self.pending.0.push(token.id);
        self.pending.1 = token.round;
        if token.ends_pass { self.end_pass() } else { Ok(()) }
    }

    fn end_pass(&mut self) -> Result<()> {
        let (ids, round) = mem::take(&mut self.pending);
        if ids.is_empty() {
            return Ok(());
        }
        let now = Instant::now();
        let duration = nanos(now - mem::replace(&mut self.latest_token, now));
        (self.phase, self.steps) = ("decode", self.steps + 1);
        if self.steps == 1 {
            return self
                .emit("prefill_done", json!({"duration_ns": duration, "emitted_token_ids": ids}));
        }
        let fields = json!({
            "step": self.steps - 1,
            "duration_ns": duration,
            "emitted_token_ids": ids,
            "proposal_candidate_count": round.candidates,
            "proposed_token_count": round.proposed,
            "accepted_token_count": round.accepted,
            "proposal_memory_rejected": round.short_of_memory,
        });
        self.emit("decode_step", fields)
    }

    pub(super) fn ended(
        &mut self,
        prompt: &Encoded,
        completion: &Completion,
        outcome: &Generated,
    ) -> Result<()> {
        self.end_pass()?;
        let without_stop = completion.ids.len() - usize::from(completion.ends_in_stop);
        let fields = json!({
            "status": if outcome.ending == EndReason::Interrupted { "interrupted" } else { "ok" },
            "duration_ns": nanos(self.started.elapsed()),
            "prompt_token_ids": prompt.ids,
            "emitted_token_ids": completion.ids,
            "completion_token_ids": completion.ids[..without_stop],
            "completion_text": completion.text,
            "stop_reason": outcome.ending.name(),
            "runtime": outcome.stats,
        });
        self.emit("run_end", fields)
    }

    pub(super) fn failed(&mut self, error: &anyhow::Error) {
        let kind = if error.is::<deltafin_model::Error>()
            || error.is::<deltafin_engine::Error>()
            || error.is::<deltafin_storage::Error>()
        {
            "model"
        } else if error.is::<deltafin_text::Error>() {
            "tokenizer"
        } else {
            "other"
        };
        let fields = json!({
            "phase": self.phase,
            "error_type": kind,
            "message": terminal::describe(error),
            "duration_ns": nanos(self.started.elapsed()),
        });
        // The first error is the one to report.
        _ = self.emit("run_error", fields);
    }

    fn emit(&mut self, event: &str, fields: Value) -> Result<()> {
        let Some(file) = &mut self.file else { return Ok(()) };
        let head = json!({
            "schema": SCHEMA,
            "event": event,
            "wall_time_ns": nanos(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()),
            "monotonic_ns": nanos(self.created.elapsed()),
        });
        let members = [&head, &fields].into_iter().filter_map(Value::as_object).flatten();
        let line: Value = members.map(|(key, value)| (key, value.clone())).collect();
        file.write(format!("{line}\n").as_bytes())
    }
}
