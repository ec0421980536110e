//! Drafting with a model that has another tokenizer: it continues the target's text, and the
//! target's tokenizer turns that continuation into draft tokens.

mod continuation;
mod history;
#[cfg(test)]
mod tests;
mod writer;

use std::path::Path;

use deltafin_model::text::Tokenizer;
use deltafin_model::{DraftModel, Model, Result};

use self::continuation::Continuation;
use self::history::{History, Reading};
use self::writer::{ModelWriter, Writer};
use crate::{DraftRequest, DraftToken, Drafter, Effort};

/// The most tokens that the drafter writes for each of the target's that is wanted. K3 has three
/// digits in a token where Qwen has one.
const TOKENS_PER_DRAFT_TOKEN: usize = 4;
/// The most that it writes in a round.
const MOST_WRITTEN: usize = 128;

/// Drafts with a small dense model, such as Qwen3 0.6B for Kimi K3.
pub struct TextDrafter {
    name: String,
    target: Tokenizer,
    own: Tokenizer,
    history: History,
    writer: Box<dyn Writer>,
    /// The most tokens that it writes in a round.
    spare: usize,
    /// The target's tokens that it has read.
    read: Vec<u32>,
}

impl TextDrafter {
    /// Loads the model in `dir` on the device of `target`, and out of its memory.
    pub fn open(target: &Model, dir: &Path) -> Result<Self> {
        let (tokenizer, draft_model) = (target.tokenizer()?, DraftModel::open(target, dir)?);
        let own = draft_model.model().tokenizer()?.clone();
        let context = draft_model.model().max_context().min(DraftModel::CONTEXT);
        Ok(Self::new(tokenizer.clone(), own, Box::new(ModelWriter::new(draft_model)?), context))
    }

    /// Tells it apart from other text drafters.
    #[must_use]
    pub fn named(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    fn new(target: Tokenizer, own: Tokenizer, writer: Box<dyn Writer>, context: usize) -> Self {
        let spare = MOST_WRITTEN.min(context / 4);
        let history = History::new(target.clone(), own.clone(), (context - spare).max(2));
        Self { name: "text".into(), target, own, history, writer, spare, read: Vec::new() }
    }

    /// The logits after `ids`, whose last token is first chosen again among those that start with
    /// it: the target may have stopped inside what is one token to the drafter.
    fn heal(
        &mut self,
        reading: Reading,
        written: &mut Continuation,
    ) -> Result<(Vec<u32>, Vec<f32>)> {
        let Reading { mut ids, ends_true } = reading;
        let rows = if ends_true { ids.len().min(2) } else { 1 };
        let mut logits = self.writer.logits(&ids, rows)?;
        let last = ids.len() - 1;
        if let ([before, _], Some(start)) = (&logits[..], self.own.text_bytes(ids[last])) {
            let extension =
                |id| self.own.text_bytes(id).and_then(|bytes| bytes.strip_prefix(start));
            let (id, probability) = likeliest(before, |id| extension(id).is_some());
            if let Some(rest) = extension(id).filter(|rest| !rest.is_empty()) {
                written.push(rest, probability);
                ids[last] = id;
                logits = self.writer.logits(&ids, 1)?;
            }
        }
        Ok((ids, logits.pop().unwrap_or_default()))
    }
}

impl Drafter for TextDrafter {
    fn name(&self) -> &str {
        &self.name
    }

    fn begin(&mut self, prompt: &[u32], _prediction: &[u32]) {
        self.history.restart();
        self.read
            .truncate(self.read.iter().zip(prompt).take_while(|(old, new)| old == new).count());
    }

    fn propose(&mut self, request: DraftRequest<'_>) -> Result<Vec<DraftToken>> {
        // Text that cannot be encoded costs this round only.
        let Ok(Some(reading)) = self.history.read(request.tokens) else { return Ok(Vec::new()) };
        self.read.extend(request.tokens.iter().skip(self.read.len()));
        let mut written = Continuation::default();
        let (mut ids, mut logits) = self.heal(reading, &mut written)?;
        let end = ids.len() + self.spare.min(TOKENS_PER_DRAFT_TOKEN * (request.limit + 1));
        loop {
            let (id, probability) = likeliest(&logits, |_| true);
            let Some(bytes) = self.own.text_bytes(id) else {
                // A control or padding id ends the text, so its last token is whole.
                return Ok(written.drafted(&self.target).unwrap_or_default());
            };
            written.push(bytes, probability);
            ids.push(id);
            let mut drafted = written.drafted_so_far(&self.target).unwrap_or_default();
            if ids.len() >= end || !request.wants_more(&drafted, self.writer.pace()[0]) {
                drafted.pop();
                return Ok(drafted);
            }
            logits = self.writer.logits(&ids, 1)?.pop().unwrap_or_default();
        }
    }

    fn effort(&self, tokens: &[u32]) -> Effort {
        let [one, each_of_many] = self.writer.pace();
        let unread = tokens.len().saturating_sub(self.read.len()).min(self.history.window());
        Effort { backlog: unread as f64 * each_of_many, draft: one }
    }

    fn holds_memory(&self) -> bool {
        true
    }
}

/// The best of the ids that are allowed, and its probability among them.
fn likeliest(logits: &[f32], is_allowed: impl Fn(u32) -> bool) -> (u32, f32) {
    let allowed: Vec<_> =
        (0..).zip(logits.iter().copied()).filter(|(id, _)| is_allowed(*id)).collect();
    let best =
        allowed.iter().copied().reduce(|best, next| if next.1 > best.1 { next } else { best });
    let (id, top) = best.unwrap_or_default();
    let near = allowed.iter().map(|(_, logit)| logit - top).filter(|&below| below > -16.0);
    (id, 1.0 / near.map(f32::exp).sum::<f32>())
}
