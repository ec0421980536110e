//! The fields that decide how tokens are chosen, and when that stops.

use deltafin_model::Settings;
use deltafin_model::text::StopStrings;
use deltafin_model::text::json::Kind;

use super::Fields;
use crate::core::error::ApiError;
use crate::core::request::Sampling;

pub(super) fn read(fields: &Fields) -> Result<Sampling, ApiError> {
    let temperature = fields.number("temperature", 0.0..=2.0)?.unwrap_or(0.0);
    let (seed, bias) = (seed(fields)?, logit_bias(fields)?);
    let largest_biased = bias.iter().map(|&(id, _)| id).max();
    // vLLM's clients send -1 for no limit.
    let top_k = match fields.source("top_k") {
        Some("-1") => None,
        _ => fields.count("top_k", 0..=usize::MAX)?,
    };
    let mut settings = Settings::default()
        .temperature(temperature)
        .top_p(fields.number("top_p", 0.0..=1.0)?.unwrap_or(1.0))
        .top_k(top_k.unwrap_or(0))
        .seed(seed.unwrap_or_else(deltafin_sys::random_u64))
        .presence_penalty(fields.number("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0))
        .frequency_penalty(fields.number("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0))
        .logit_bias(bias)
        .stop(stop(fields)?);
    if let Some(tokens) = thinking_budget(fields)? {
        settings = settings.thinking_budget(tokens);
    }
    let limit = |name| fields.count(name, 1..=usize::MAX);
    Ok(Sampling {
        settings,
        max_tokens: limit("max_completion_tokens")?.or(limit("max_tokens")?),

        largest_biased,
        is_deterministic: temperature == 0.0 || seed.is_some(),
    })
}

fn seed(fields: &Fields) -> Result<Option<u64>, ApiError> {
    let wanted = "a whole number of 64 bits";
    match fields.get::<i64>("seed", wanted) {
        Ok(seed) => Ok(seed.map(i64::cast_unsigned)),
        Err(_) => fields.get("seed", wanted),
    }
}

fn logit_bias(fields: &Fields) -> Result<Vec<(u32, f32)>, ApiError> {
    let biases = fields.object("logit_bias")?;
    let entry = |(key, _): (&str, &str)| match key.parse() {
        Ok(id) => Ok((id, biases.number(key, -100.0..=100.0)?.unwrap_or(0.0))),
        Err(_) => Err(biases.refuse(key, "is not a token id; use ids as the keys")),
    };
    biases.iter().map(entry).collect()
}

/// Clients have three names for it: ours, vLLM's and Anthropic's.
fn thinking_budget(fields: &Fields) -> Result<Option<usize>, ApiError> {
    let any = || 0..=usize::MAX;
    Ok(fields
        .count("thinking_budget", any())?
        .or(fields.count("thinking_token_budget", any())?)
        .or(fields.object("thinking")?.count("budget_tokens", any())?))
}

fn stop(fields: &Fields) -> Result<Vec<String>, ApiError> {
    let (count, bytes) = (StopStrings::MAX_COUNT, StopStrings::MAX_BYTES);
    let wanted = format!("a string or up to {count} strings, each of at most {bytes} bytes");
    let Some(stop) = fields.json("stop") else { return Ok(Vec::new()) };
    let single = (stop.kind() != Kind::Array).then_some(stop);
    let mut strings = Vec::new();
    for string in stop.items().chain(single) {
        match string.text() {
            // Forms send an empty string for none.
            Some(text) if text.is_empty() => {}
            Some(text) if strings.len() < count && text.len() <= bytes => strings.push(text.into()),
            _ => return Err(fields.expected("stop", &wanted)),
        }
    }
    Ok(strings)
}
