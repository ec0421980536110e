//! Turns a grammar into llguidance's matcher, within bounds.

use std::{
    panic::AssertUnwindSafe,
    sync::{Arc, OnceLock},
    thread,
};

use llguidance::{
    Matcher, ParserFactory,
    api::{GrammarWithLexer, TopLevelGrammar},
    panic_utils::catch_unwind,
    toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie},
};
use serde_json::json;

use super::{
    failure,
    grammar::Grammar,
    relax,
    rules::{Answer, Rules, Schema, Tool, refusal},
    summary,
};
use crate::{Error, Result, Tokenizer};

/// llguidance recurses once for each property of an object and each link in a chain of `$ref`s.
/// This is address space, and only what a schema needs is touched.
const STACK_BYTES: usize = 256 << 20;
/// The trie holds no longer tokens.
const MAX_TOKEN_BYTES: usize = 1000;
/// So many doubtful rules are compiled one by one. Any further ones are left to the model untried.
const MAX_TRIALS: usize = 256;
/// Enough for indentation. Without a bound, a model can write spaces until its limit.
const WHITESPACE: &str = r"[\x20\x0A\x0D\x09]{1,40}";

/// A vocabulary's trie, built when it is first needed.
#[derive(Default)]
pub(crate) struct Compiler(OnceLock<Result<ParserFactory, String>>);

impl Compiler {
    /// Compiles the grammar that `spell` makes of `rules`, which may be loosened for that.
    pub(super) fn compile(
        &self,
        tokenizer: &Tokenizer,
        mut rules: Rules,
        spell: impl Fn(&Rules) -> Grammar + Send,
    ) -> Result<Matcher> {
        let factory = self.0.get_or_init(|| factory(tokenizer)).as_ref().map_err(failure)?;
        let work = move || {
            let compile = |rules: &Rules| compile(factory, &spell(rules));
            let mut result = compile(&rules);
            if result.is_err() && loosen(factory, &mut rules, |rules| compile(rules).is_ok()) {
                result = compile(&rules);
            }
            if result.is_err() && rules.lenient_tools().next().is_some() {
                // Schemas that compile one by one can be too much together.
                rules.lenient_tools().for_each(Tool::allow_any_arguments);
                result = compile(&rules);
            }
            result
        };
        thread::scope(|scope| {
            let thread = thread::Builder::new().name("grammar".into()).stack_size(STACK_BYTES);
            let work = thread.spawn_scoped(scope, work).map_err(failure)?;
            work.join().unwrap_or_else(|_| Err(failure("the grammar's compiler failed")))
        })
    }
}

/// Takes out of the lenient tools' schemas what llguidance refuses. Returns whether there was any.
fn loosen(factory: &ParserFactory, rules: &mut Rules, compiles: impl Fn(&Rules) -> bool) -> bool {
    let is_sound = |tool: &Tool| {
        compiles(&Rules { answer: Answer::Forbidden, tools: vec![tool.clone()], parallel: false })
    };
    let (mut has_changed, mut trials) = (false, 0);
    for tool in rules.lenient_tools().filter(|tool| !is_sound(tool)) {
        let Schema { origin, value } = &mut tool.parameters;
        relax::remove_unenforceable_rules(value, &mut |value| {
            trials += 1;
            let rule = Schema { origin: origin.clone(), value };
            trials <= MAX_TRIALS && matcher(factory, vec![part(0, &rule)]).is_ok()
        });
        if !is_sound(tool) {
            tool.allow_any_arguments();
        }
        has_changed = true;
    }
    has_changed
}

fn factory(tokenizer: &Tokenizer) -> Result<ParserFactory, String> {
    const CONTROL: u8 = TokTrie::SPECIAL_TOKEN_MARKER;
    let size = tokenizer.vocab_size() as u32;
    let stop_ids: Vec<u32> = tokenizer.stop_ids().iter().copied().filter(|&id| id < size).collect();
    let &first_stop = stop_ids.first().ok_or("the tokenizer has no token that ends a turn")?;

    // An empty word is never allowed. No UTF-8 holds the byte that marks a control token.
    let word = |id| match tokenizer.text_bytes(id).filter(|_| !stop_ids.contains(&id)) {
        Some(bytes) if bytes.contains(&CONTROL) || bytes.len() > MAX_TOKEN_BYTES => Vec::new(),
        Some(bytes) => bytes.to_vec(),
        None if tokenizer.token_bytes(id).is_none() => Vec::new(),
        None => [&[CONTROL], format!("<{id}>").as_bytes()].concat(),
    };
    let words: Vec<_> = (0..size).map(word).collect();
    let mut factory = catch_unwind(|| {
        let trie = TokTrie::from(&TokRxInfo::new(size, first_stop), &words);
        // This kind of environment leaves it to the model how to cut fixed text into tokens.
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&stop_ids)));
        ParserFactory::new_simple(&tokens)
    })
    .map_err(summary)?;

    let limits = factory.quiet().limits_mut();
    limits.verbose_errors = false;
    // The defaults suit a thousand tokens a second. We would rather wait than fail in mid-answer.
    limits.max_items_in_row *= 10;
    limits.step_max_items *= 10;
    limits.step_lexer_fuel *= 10;
    Ok(factory)
}

fn compile(factory: &ParserFactory, grammar: &Grammar) -> Result<Matcher> {
    let schemas = grammar.schemas.iter().enumerate().map(|(place, schema)| part(place, schema));
    let parts = [GrammarWithLexer::from_lark(grammar.lark.clone())].into_iter().chain(schemas);
    matcher(factory, parts.collect()).map_err(|reason| {
        // llguidance does not say which schema it refused.
        let alone = |schema| Some((schema, matcher(factory, vec![part(0, schema)]).err()?));
        match grammar.schemas.iter().find_map(alone) {
            // Its own message recommends an option that would waive the guarantee.
            Some((schema, reason)) if reason.contains("coerce_one_of") => refusal(
                &schema.origin,
                "the alternatives of a oneOf may overlap, as only anyOf's may",
            ),
            Some((schema, reason)) => refusal(&schema.origin, reason),
            None => Error::request(format!(
                "the request's schemas cannot be guaranteed together: {reason}; declare fewer \
                 tools, or simplify their schemas"
            )),
        }
    })
}

fn part(place: usize, schema: &Schema) -> GrammarWithLexer {
    let mut value = schema.value.clone();
    // This replaces the client's own options, some of which would waive the guarantee. A lenient
    // compiler passes over the keywords that it lacks, and reads `oneOf` as `anyOf`.
    value["x-guidance"] = json!({
        "whitespace_pattern": WHITESPACE,
        "json_allow_general_unicode_escapes": true,
        "lenient": schema.origin.is_lenient,
    });
    GrammarWithLexer {
        name: Some(format!("schema_{place}")),
        ..GrammarWithLexer::from_json_schema(value)
    }
}

fn matcher(factory: &ParserFactory, grammars: Vec<GrammarWithLexer>) -> Result<Matcher, String> {
    catch_unwind(AssertUnwindSafe(|| {
        let parser = factory.create_parser(TopLevelGrammar { grammars, max_tokens: None })?;
        let mut matcher = Matcher::new(Ok(parser));
        // Some faults show only now, and are better met before the prompt is computed.
        matcher.compute_mask()?;
        Ok(matcher)
    }))
    .map_err(summary)
}
