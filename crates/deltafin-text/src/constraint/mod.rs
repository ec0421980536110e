//! Constrained decoding: keeps a turn within what the request demands of it.
//!
//! [`rules`] reads those demands, [`k3`] and [`template`] spell them as a grammar in the model's own
//! markup, and llguidance follows that grammar token by token.

mod arguments;
mod compile;
mod grammar;
mod k3;
mod recursion;
mod relax;
mod rules;
mod template;
mod weight;

use std::fmt;

use llguidance::Matcher;

pub(crate) use self::compile::Compiler;
use self::rules::Rules;
use crate::{ChatRequest, Controls, Error, Prompt, Result, Tokenizer, tokenizer::Format};

/// Which tokens may come next in one turn. Made by [`Tokenizer::constraint`].
///
/// Call [`mask`](Self::mask) before choosing a token, and [`push`](Self::push) with every token of
/// the turn, forced ones such as [`Tokenizer::end_thinking_ids`] included.
pub struct Constraint {
    tokenizer: Tokenizer,
    matcher: Matcher,
    /// While the model thinks, the id that leads out of the thought and into the grammar.
    way_out: Option<u32>,
}

impl Tokenizer {
    /// The constraint for the turn that `prompt` opens, or `None` if any output would do.
    ///
    /// It guarantees `response_format`, `tool_choice`, `parallel_tool_calls: false`, and that the
    /// arguments of a forced call, or of a call to a `strict` tool, fit the tool's schema. The
    /// thinking is free, but the turn cannot end in it. Only a token limit can cut the rest short.
    ///
    /// A schema that cannot be guaranteed is an [`Error::Request`]. So are more than 512 tools,
    /// schemas of more than 256 KiB in all, and an object of 1,000 properties. Only in a tool that is
    /// not `strict` is such a rule left to the model. A call may take a second, and the first also
    /// indexes the vocabulary.
    pub fn constraint(&self, request: &ChatRequest, prompt: &Prompt) -> Result<Option<Constraint>> {
        let writes_calls = match self.format() {
            Format::K3(_) => true,
            Format::Template(format) => format.call_id.is_some(),
        };
        let Some(rules) = Rules::of(request, writes_calls)? else { return Ok(None) };
        let spell = |rules: &Rules| match self.format() {
            Format::K3(format) => k3::grammar(format.markers, prompt.thinking, rules),
            Format::Template(format) => template::grammar(format.call_id, rules),
        };
        let way_out = match self.format() {
            Format::K3(format) if prompt.thinking => Some(format.markers.close),
            _ => None,
        };
        let mut matcher = self.compiler().compile(self, rules, spell)?;
        if let (_, Some(partial)) = request.history_and_partial() {
            let begun = self.encode_with(&partial.text(), Controls::AsText)?;
            if begun.into_iter().any(|id| matcher.consume_token(id).is_err()) {
                return Err(Error::request(
                    "the partial message is not the start of a reply that the format and \
                     tool_choice allow; change it, or leave it out",
                ));
            }
        }
        Ok(Some(Constraint { tokenizer: self.clone(), matcher, way_out }))
    }
}

impl Constraint {
    /// Sets the logits of the ids that may not come next to negative infinity.
    pub fn mask(&mut self, logits: &mut [f32]) -> Result<()> {
        if self.way_out.is_some() {
            keep(logits, |id| self.is_thought(id) || self.way_out == Some(id));
        } else {
            let allowed = self.matcher.compute_mask_or_eos().map_err(failure)?;
            let size = self.tokenizer.vocab_size();
            keep(logits, |id| (id as usize) < size && allowed.is_allowed(id));
        }
        Ok(())
    }

    /// Takes the next id. One that [`mask`](Self::mask) forbids is an error.
    pub fn push(&mut self, id: u32) -> Result<()> {
        if self.way_out.is_some() && self.is_thought(id) {
            return Ok(());
        }
        self.way_out = None;
        let is_complete = self.matcher.is_stopped() && !self.matcher.is_error();
        if is_complete && self.tokenizer.stop_ids().contains(&id) {
            return Ok(());
        }
        self.matcher.consume_token(id).map_err(failure)
    }

    fn is_thought(&self, id: u32) -> bool {
        self.tokenizer.text_bytes(id).is_some()
    }
}

impl Clone for Constraint {
    /// The clone shares no lexer states, so whether it meets a limit depends on its own ids alone.
    fn clone(&self) -> Self {
        Self { tokenizer: self.tokenizer.clone(), matcher: self.matcher.deep_clone(), ..*self }
    }
}

impl fmt::Debug for Constraint {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("Constraint").finish_non_exhaustive()
    }
}

fn keep(logits: &mut [f32], is_allowed: impl Fn(u32) -> bool) {
    for (id, logit) in (0..).zip(logits) {
        if !is_allowed(id) {
            *logit = f32::NEG_INFINITY;
        }
    }
}

fn failure(error: impl fmt::Display) -> Error {
    Error::Constraint(summary(error))
}

/// llguidance's messages go on with its state, and may quote much of a schema.
fn summary(error: impl fmt::Display) -> String {
    let text = format!("{error:#}");
    let lines = text.lines().take_while(|line| !line.starts_with('<')).map(str::trim);
    lines.collect::<Vec<_>>().join(" ").chars().take(300).collect()
}
