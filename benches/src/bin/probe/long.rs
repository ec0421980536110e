//! A long answer and a long prompt.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use deltafin_benches::status_bytes;
use deltafin_model::{Device, Feed, Model, Sequence};
use serde_json::{Value, json};

/// Greedy decoding by passes, which go on past a stop id.
struct Decoder<'a> {
    model: &'a Model,
    sequence: Option<Sequence>,
    next: u32,
}

impl Decoder<'_> {
    /// Feeds `ids`, and returns the rate in tokens a second.
    fn feed(&mut self, ids: &[u32]) -> Result<f64> {
        let (start, sequence) =
            (Instant::now(), self.sequence.take().unwrap_or_else(|| self.model.sequence()));
        for output in self.model.pass([Feed::ids(sequence, ids)]).finish()? {
            let best = output.logits[0].iter().zip(0..).max_by(|a, b| a.0.total_cmp(b.0));
            (self.next, self.sequence) = (best.map_or(0, |(_, id)| id), Some(output.sequence));
        }
        Ok(ids.len() as f64 / start.elapsed().as_secs_f64())
    }

    fn decode(&mut self, tokens: usize) -> Result<f64> {
        let start = Instant::now();
        (0..tokens).try_for_each(|_| self.feed(&[self.next]).map(drop))?;
        Ok(tokens as f64 / start.elapsed().as_secs_f64())
    }
}

pub(crate) fn run(model: &Path, tokens: usize) -> Result<Value> {
    const WINDOW: usize = 64;
    let model = Model::builder(model).device(Device::Cpu).open()?;
    let prompt: Vec<u32> =
        (0..tokens).map(|index| (index * 7919 % model.vocab_size()) as u32).collect();
    let run = || Decoder { model: &model, sequence: None, next: 1 };
    // Fills the expert cache, so that it neither slows the start nor counts as growth.
    run().feed(&prompt[..tokens / 10])?;
    let short_prefill = run().feed(&prompt[..tokens / 10])?;

    let (before, mut generated) = (status_bytes("VmRSS:"), run());
    let early = generated.decode(WINDOW)?;
    generated.decode(tokens.saturating_sub(WINDOW))?;
    let growth = status_bytes("VmRSS:").zip(before).map(|(after, before)| (after - before) / 1e6);

    let mut prompted = run();
    let long_prefill = prompted.feed(&prompt)?;
    Ok(json!({ "stats": {
        "early_tok_s": early, "late_tok_s": generated.decode(WINDOW)?, "prompted_tok_s": prompted.decode(WINDOW)?,
        "short_prefill_tok_s": short_prefill, "long_prefill_tok_s": long_prefill, "growth_mb": growth,
    }}))
}
