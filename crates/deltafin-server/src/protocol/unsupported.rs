//! Fields that would change the answer in ways that are not implemented.

use serde_json::Value;

use super::fields::Fields;
use crate::core::error::ApiError;

const USE_TOOLS: &str = "use tools and tool_choice";
const USE_FORMAT: &str = "use the route's own field for a JSON schema";
const USE_SAMPLERS: &str = "use top_p, top_k or min_p";
const USE_CHAT: &str = "use /v1/chat/completions";
const USE_SYSTEM: &str = "send a system message in a conversation";
const LEAVE_OUT: &str = "leave it out";

/// A field's path, the JSON of the values that ask for nothing with `|` between them, and the remedy.
pub(super) type Rule = (&'static str, &'static str, &'static str);

const EVERYWHERE: &[Rule] = &[
    ("audio", "null", LEAVE_OUT),
    ("modalities", r#"["text"]"#, "ask for text only"),
    ("moderation", "null", LEAVE_OUT),
    ("web_search_options", "null", "offer a search tool in tools"),
    ("functions", "[]", USE_TOOLS),
    ("function_call", r#""none""#, USE_TOOLS),
    ("echo", "false", LEAVE_OUT),
    ("suffix", r#""""#, LEAVE_OUT),
    ("best_of", "1", "use n"),
    // Other servers' extensions.
    ("typical_p", "1", USE_SAMPLERS),
    ("top_a", "0", USE_SAMPLERS),
    ("mirostat", "0", USE_SAMPLERS),
    ("xtc_probability", "0", USE_SAMPLERS),
    ("top_n_sigma", "-1|0", USE_SAMPLERS),
    ("dynatemp_range", "0", "use temperature"),
    ("truncate_prompt_tokens", "-1", "shorten the prompt"),
    ("include_stop_str_in_output", "false", LEAVE_OUT),
    ("dry_multiplier", "0", "use repetition_penalty"),
    ("use_beam_search", "false", LEAVE_OUT),
    ("min_tokens", "0", LEAVE_OUT),
    ("ignore_eos", "false", LEAVE_OUT),
    ("stop_token_ids", "[]", "use stop"),
    ("bad_words", "[]", "use logit_bias"),
    ("allowed_token_ids", "null", "use logit_bias"),
    ("chat_template", "null", "use /v1/completions"),
    ("add_generation_prompt", "true", "mark the last message as partial"),
    ("continue_final_message", "false", "mark the last message as partial"),
    ("grammar", r#""""#, USE_FORMAT),
    ("json_schema", "null", USE_FORMAT),
    ("regex", "null", USE_FORMAT),
    ("ebnf", "null", USE_FORMAT),
    ("guided_choice", "null", USE_FORMAT),
    ("guided_grammar", "null", USE_FORMAT),
    ("guided_json", "null", USE_FORMAT),
    ("guided_regex", "null", USE_FORMAT),
    ("structured_outputs", "null", USE_FORMAT),
];

pub(super) const IN_TEXT: &[Rule] =
    &[("tools", "[]", USE_CHAT), ("response_format", r#"{"type":"text"}"#, USE_CHAT)];

/// In both Messages and Responses.
pub(super) const IN_BLOCKS: &[Rule] = &[
    ("n", "1", USE_CHAT),
    ("logprobs", "false", USE_CHAT),
    ("top_logprobs", "0", USE_CHAT),
    ("response_format", r#"{"type":"text"}"#, USE_FORMAT),
];

pub(super) const IN_MESSAGES: &[Rule] =
    &[("mcp_servers", "[]", USE_TOOLS), ("container", "null", USE_TOOLS)];

pub(super) const IN_RESPONSES: &[Rule] = &[
    ("background", "false", "use stream"),
    ("conversation", "null", "use previous_response_id"),
    ("prompt", "null", "use instructions"),
    ("messages", "null", "use input"),
];

/// Fields of Messages, on the other routes.
pub(super) const OF_MESSAGES: &[Rule] = &[
    ("system", r#"""|[]"#, USE_SYSTEM),
    ("output_config.format", r#"{"type":"text"}"#, USE_FORMAT),
    ("output_format", r#"{"type":"text"}"#, USE_FORMAT),
];

/// Fields of Responses, on the other routes.
pub(super) const OF_RESPONSES: &[Rule] = &[
    ("instructions", r#""""#, USE_SYSTEM),
    ("text.format", r#"{"type":"text"}"#, USE_FORMAT),
    ("previous_response_id", r#""""#, "use /v1/responses"),
];

/// Applies the rules for every route, and then the route's `own`.
pub(super) fn check(fields: &Fields, own: &[&[Rule]]) -> Result<(), ApiError> {
    for (name, neutral, remedy) in EVERYWHERE.iter().chain(own.iter().copied().flatten()) {
        let value = match name.split_once('.') {
            Some((outer, inner)) => fields.json(outer).and_then(|outer| outer.get(inner)),
            None => fields.json(name),
        };
        if value.is_some_and(|value| !neutral.split('|').any(|one| is_same(value.source(), one))) {
            return Err(fields.refuse(name, &format!("is not supported here; {remedy}")));
        }
    }
    Ok(())
}

fn is_same(source: &str, neutral: &str) -> bool {
    let read = |text| serde_json::from_str::<Value>(text).ok();
    let is_equal = |(value, neutral): (Value, Value)| {
        value == neutral || (value.is_number() && value.as_f64() == neutral.as_f64())
    };
    source.len() < 256 && read(source).zip(read(neutral)).is_some_and(is_equal)
}
