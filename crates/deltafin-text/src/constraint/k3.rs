//! The grammar of a turn in K3's markup, from the end of the thinking on.

use super::{
    arguments::{self, Form},
    grammar::{Grammar, TEXT, literal, token},
    rules::{Answer, MAX_SCHEMA_BYTES, Origin, Rules, Schema, Tool},
};
use crate::k3::{Markers, tags::escape};

/// llguidance remembers which arguments it has seen in the bits of one word.
const MAX_ARGUMENTS: usize = 64;

pub(super) fn grammar(markers: Markers, thinking: bool, rules: &Rules) -> Grammar {
    let mut out = Writer { markers, grammar: Grammar::default(), room: 4 * MAX_SCHEMA_BYTES };
    let end_response = out.close("response");
    let calls = (!rules.tools.is_empty()).then(|| {
        let calls: Vec<_> = rules.tools.iter().map(|tool| out.call(tool)).collect();
        let repeat = if rules.parallel { "+" } else { "" };
        format!("{} ({}){repeat} {}", out.open("\"tools\""), calls.join(" | "), out.close("tools"))
    });

    let mut bodies = Vec::from_iter(calls.iter().map(|calls| format!("{end_response} {calls}")));
    match &rules.answer {
        Answer::Forbidden => {}
        Answer::Json(Schema { origin, value }) => {
            // Properties must come in the schema's order, and the prompt shows them sorted.
            let mut sorted = value.clone();
            sorted.sort_all_objects();
            bodies.push(format!("{} {end_response}", out.grammar.json(origin, &sorted)));
        }
        Answer::Text => {
            let calls = calls.map(|calls| format!("({calls})?")).unwrap_or_default();
            bodies = vec![format!("{TEXT}? {end_response} {calls}")];
        }
    }
    let start = match thinking {
        true => format!("{} {}", out.close("think"), out.open("\"response\"")),
        false => String::new(),
    };
    let turn = format!("{start} ({}) {}", bodies.join(" | "), out.close("message"));
    out.grammar.define("start", &turn);
    out.grammar
}

struct Writer {
    markers: Markers,
    grammar: Grammar,
    /// The bytes of schema that may still be copied into single arguments.
    room: usize,
}

impl Writer {
    /// `tag` is an expression of the grammar.
    fn open(&self, tag: &str) -> String {
        format!("{} {tag} {}", token(self.markers.open), token(self.markers.sep))
    }

    fn close(&self, name: &str) -> String {
        format!("{} {} {}", token(self.markers.close), literal(name), token(self.markers.sep))
    }

    fn call(&mut self, Tool { name, parameters }: &Tool) -> String {
        let start = literal(&format!("call tool=\"{}\" index=\"", escape(name)));
        let tag = self.grammar.terminal(&format!(r#"{start} /[1-9][0-9]{{0,3}}/ "\"""#));
        let arguments = self.arguments(parameters);
        self.grammar.rule(&format!("{} {arguments} {}", self.open(&tag), self.close("call")))
    }

    fn arguments(&mut self, Schema { origin, value }: &Schema) -> String {
        if arguments::allows_any_object(value) {
            return self.any_arguments(origin);
        }
        let Some(mut arguments) = arguments::of(value, MAX_ARGUMENTS, &mut self.room) else {
            // K3's markup has a block of plain JSON for what does not go into arguments.
            let json = self.grammar.json(origin, value);
            let open = self.open(&literal("json type=\"object\""));
            return format!("{open} {json} {}", self.close("json"));
        };
        if arguments.is_empty() {
            return String::new();
        }

        // Any order, each at most once: bit n of the rule's parameter says that argument n has come.
        arguments.sort_by_key(|argument| !argument.required);
        let rest = self.grammar.name("rest");
        let mut options = vec![match arguments.partition_point(|argument| argument.required) {
            0 => "\"\"".to_owned(),
            required => format!("\"\" %if is_ones([0:{required}])"),
        }];
        for (bit, argument) in arguments.iter().enumerate() {
            let element = self.argument(origin, &literal(&escape(argument.key)), &argument.forms);
            options.push(format!("{element} {rest}::set_bit({bit}) %if bit_clear({bit})"));
        }
        self.grammar.define(&format!("{rest}::_"), &options.join(" | "));
        format!("{rest}::0x0")
    }

    fn any_arguments(&mut self, origin: &Origin) -> String {
        format!("{}*", self.argument(origin, "/[^\"]+/", &arguments::any_forms()))
    }

    /// `key` is an expression of the grammar.
    fn argument(&mut self, origin: &Origin, key: &str, forms: &[Form]) -> String {
        let mut options = Vec::with_capacity(forms.len());
        for form in forms {
            let (kind, body) = match form {
                Form::Json { kind, schema } => (*kind, self.grammar.json(origin, schema)),
                Form::Choice(texts) => ("string", self.choice(texts)),
                Form::Text { min, max } => ("string", text(*min, *max)),
            };
            let (before, after) = ("argument key=\"", format!("\" type=\"{kind}\""));
            let tag = format!("{} {key} {}", literal(before), literal(&after));
            let tag = self.grammar.terminal(&tag);
            options.push(format!("{} {body}", self.open(&tag)));
        }
        self.grammar.rule(&format!("({}) {}", options.join(" | "), self.close("argument")))
    }

    fn choice(&mut self, texts: &[&str]) -> String {
        let filled: Vec<_> = texts.iter().filter(|t| !t.is_empty()).map(|t| literal(t)).collect();
        if filled.is_empty() {
            return String::new();
        }
        let optional = if filled.len() < texts.len() { "?" } else { "" };
        self.grammar.terminal(&filled.join(" | ")) + optional
    }
}

fn text(min: u64, max: Option<u64>) -> String {
    let optional = if min == 0 { "?" } else { "" };
    match max {
        Some(0) => String::new(),
        Some(max) => format!("/(?s:.){{{},{max}}}/{optional}", min.max(1)),
        None => format!("/(?s:.){{{},}}/{optional}", min.max(1)),
    }
}
