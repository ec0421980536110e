//! How much a request asks the model to think. Every server has its own fields for that, and clients
//! send those of the server that they were written for.

use super::ReasoningEffort;
use crate::Result;
use crate::field::Field;

/// Of two fields that disagree, the later in its list counts.
const LEVELS: [&[&str]; 5] = [
    &["chat_template_kwargs", "reasoning_effort"],
    &["chat_template_kwargs", "thinking_effort"],
    &["reasoning", "effort"],
    &["reasoning_effort"],
    &["thinking", "effort"],
];
const SWITCHES: [&[&str]; 4] = [
    &["enable_thinking"],
    &["reasoning", "enabled"],
    &["chat_template_kwargs", "enable_thinking"],
    &["chat_template_kwargs", "thinking"],
];

/// What a request says about thinking.
#[derive(Clone, Copy, Debug, Default)]
pub struct Thinking {
    is_on: Option<bool>,
    level: Option<ReasoningEffort>,
    /// Anthropic's level, which comes with requests that want no thinking too.
    level_if_on: Option<ReasoningEffort>,
}

impl Thinking {
    /// Reads the fields of every server that we know.
    pub fn read(request: &Field) -> Result<Self> {
        let level_if_on = level(request, &["output_config", "effort"])?;
        let mut thinking = Self { level_if_on, ..Self::default() };
        // Ollama's field is a switch or a level.
        match request.get("think")? {
            Some(think) if think.value.text().is_none() => thinking.is_on = Some(think.flag()?),
            _ => thinking.level = level(request, &["think"])?,
        }
        for path in LEVELS {
            thinking.level = level(request, path)?.or(thinking.level);
        }
        for path in SWITCHES {
            if let Some(field) = find(request, path)? {
                thinking.is_on = Some(field.flag()?);
            }
        }
        if let Some(kind) = find(request, &["thinking", "type"])? {
            thinking.is_on = match &*kind.text()? {
                "enabled" | "adaptive" | "between_tools" => Some(true),
                "disabled" => Some(false),
                _ => return Err(kind.expected("enabled, adaptive or disabled")),
            };
        }
        Ok(thinking)
    }

    /// Whether a switch or a level turns the thinking on.
    pub fn is_on(self) -> bool {
        self.is_on.unwrap_or(self.level.is_some_and(|level| level != ReasoningEffort::None))
    }

    /// The effort, unless the request leaves it open.
    pub(super) fn effort(self) -> Option<ReasoningEffort> {
        match (self.is_on, self.level) {
            (Some(false), _) => Some(ReasoningEffort::None),
            (Some(true), None | Some(ReasoningEffort::None)) => self.level_if_on,
            (_, level) => level,
        }
    }
}

fn level(request: &Field, path: &[&str]) -> Result<Option<ReasoningEffort>> {
    let Some(field) = find(request, path)? else { return Ok(None) };
    field.text()?.parse().map(Some).map_err(|_| field.expected("none, low, high or max"))
}

fn find<'a>(request: &Field<'a>, path: &[&str]) -> Result<Option<Field<'a>>> {
    let mut field = request.clone();
    for key in path {
        let Some(inner) = field.get(key)? else { return Ok(None) };
        field = inner;
    }
    Ok(Some(field))
}
