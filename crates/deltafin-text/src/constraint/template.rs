//! The grammar of a turn of a model with a chat template: an answer, or the starter's list of calls.

use super::{
    grammar::{Grammar, TEXT, literal, token},
    rules::{Answer, Rules, Schema, Tool},
};
use crate::template::calls::{CALL_START, OPENER, call_end};

pub(super) fn grammar(call_id: Option<u32>, rules: &Rules) -> Grammar {
    let mut grammar = Grammar::default();
    let mut turns = Vec::new();
    match &rules.answer {
        Answer::Forbidden => {}
        Answer::Json(Schema { origin, value }) => turns.push(grammar.json(origin, value)),
        Answer::Text => {
            let call = format!(r"/\s*/ {} /(?s:.)*/", literal(OPENER));
            turns.push(grammar.terminal(&format!("{TEXT} & ~({call})")) + "?");
        }
    }
    if let Some(call_id) = call_id.filter(|_| !rules.tools.is_empty()) {
        let calls =
            rules.tools.iter().map(|Tool { name, parameters: Schema { origin, value } }| {
                format!("{} {}", grammar.json(origin, value), literal(&call_end(name)))
            });
        let calls = calls.collect::<Vec<_>>().join(" | ");
        let call = grammar.rule(&format!("{} ({calls})", literal(CALL_START)));
        let more = if rules.parallel { format!("(\", \" {call})*") } else { String::new() };
        turns.push(format!(r#"({} | {}) "[" {call} {more} "]""#, token(call_id), literal(OPENER)));
    }
    grammar.define("start", &turns.join(" | "));
    grammar
}
