//! The fields that decide how tokens are chosen, and when that stops. Every route takes all of them,
//! under any protocol's name.

use deltafin_model::Settings;
use deltafin_model::text::StopStrings;
use deltafin_model::text::json::Kind;

use super::fields::Fields;
use crate::Options;
use crate::core::error::ApiError;
use crate::core::request::Sampling;

/// The temperature and top-p with which Moonshot evaluates K3.
pub const MOONSHOT_SAMPLING: (f32, f32) = (1.0, 0.95);
/// How far back llama.cpp's `repeat_penalty` looks, unless `repeat_last_n` says.
const REPEAT_WINDOW: usize = 64;

/// What a route does if neither the request nor the server has set a temperature.
#[derive(Clone, Copy)]
pub(super) enum Unset {
    Greedy,
    Sampled,
}

pub(super) fn read(fields: &Fields, options: &Options, unset: Unset) -> Result<Sampling, ApiError> {
    let (temperature, usual_top_p) =
        match (fields.number("temperature", 0.0..=2.0)?.or(options.temperature), unset) {
            (Some(temperature), _) => (temperature, 1.0),
            (None, Unset::Greedy) => (0.0, 1.0),
            (None, Unset::Sampled) => MOONSHOT_SAMPLING,
        };
    let top_p = fields.number("top_p", 0.0..=1.0)?.or(options.top_p).unwrap_or(usual_top_p);
    let (seed, bias) = (seed(fields)?, logit_bias(fields)?);
    let largest_biased = bias.iter().map(|&(id, _)| id).max();
    let (repetition_penalty, window) = repetition(fields)?;
    let mut settings = Settings::default()
        .temperature(temperature)
        .top_p(top_p)
        .top_k(fields.limit("top_k", 0)?.unwrap_or(0))
        .min_p(fields.number("min_p", 0.0..=1.0)?.unwrap_or(0.0))
        .seed(seed.unwrap_or_else(deltafin_sys::random_u64))
        .presence_penalty(fields.number("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0))
        .frequency_penalty(fields.number("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0))
        .repetition_penalty(repetition_penalty)
        .repetition_window(window)
        .logit_bias(bias)
        .stop(stop(fields)?);
    if let Some(tokens) = thinking_budget(fields)?.or(options.thinking_budget) {
        settings = settings.thinking_budget(tokens);
    }
    let mut max_tokens = None;
    for name in ["max_completion_tokens", "max_output_tokens", "max_tokens", "n_predict"] {
        max_tokens = max_tokens.or(fields.limit(name, 1)?);
    }
    let is_deterministic = temperature == 0.0 || seed.is_some();
    Ok(Sampling { settings, max_tokens, largest_biased, is_deterministic })
}

/// The penalty, and the number of latest tokens that it applies to: vLLM's, or else llama.cpp's.
fn repetition(fields: &Fields) -> Result<(f32, usize), ApiError> {
    let penalty = |name| fields.number(name, 0.1..=10.0);
    let window = fields.limit("repeat_last_n", 0)?;
    Ok(match (penalty("repetition_penalty")?, penalty("repeat_penalty")?) {
        (Some(penalty), _) if penalty != 1.0 => (penalty, window.unwrap_or(usize::MAX)),
        (_, penalty) => (penalty.unwrap_or(1.0), window.unwrap_or(REPEAT_WINDOW)),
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

/// Clients have six names for it: ours, vLLM's, Anthropic's, OpenRouter's, llama.cpp's and that of some
/// chat templates.
fn thinking_budget(fields: &Fields) -> Result<Option<usize>, ApiError> {
    let any = || 0..=usize::MAX;
    Ok(fields
        .count("thinking_budget", any())?
        .or(fields.count("thinking_token_budget", any())?)
        .or(fields.object("thinking")?.count("budget_tokens", any())?)
        .or(fields.object("reasoning")?.count("max_tokens", any())?)
        .or(fields.limit("reasoning_budget", 0)?)
        .or(fields.object("chat_template_kwargs")?.limit("thinking_budget", 0)?))
}

fn stop(fields: &Fields) -> Result<Vec<String>, ApiError> {
    let (count, bytes) = (StopStrings::MAX_COUNT, StopStrings::MAX_BYTES);
    let wanted = format!("a string or up to {count} strings, each of at most {bytes} bytes");
    let mut strings = Vec::new();
    for name in ["stop", "stop_sequences"] {
        let Some(stop) = fields.json(name) else { continue };
        let single = (stop.kind() != Kind::Array).then_some(stop);
        for string in stop.items().chain(single) {
            match string.text() {
                // Forms send an empty string for none.
                Some(text) if text.is_empty() => {}
                Some(text) if strings.len() < count && text.len() <= bytes => {
                    strings.push(text.into())
                }
                _ => return Err(fields.expected(name, &wanted)),
            }
        }
    }
    Ok(strings)
}
