//! A chat turn's parser, with the stop strings applied to its answer and not to its thinking.

use crate::{Event, Parser, Reply, StopStrings};

/// A [`Parser`] whose content ends at a stop string.
#[derive(Debug)]
pub struct TurnParser {
    parser: Parser,
    stops: StopStrings,
    content: String,
}

impl TurnParser {
    /// For a turn that has no id yet.
    pub fn new(parser: Parser, stops: StopStrings) -> Self {
        Self { parser, stops, content: String::new() }
    }

    /// The parser, which tells where in its turn the model is.
    pub fn parser(&self) -> &Parser {
        &self.parser
    }

    /// As [`Parser::push`].
    pub fn push(&mut self, id: u32) -> Vec<Event> {
        cut(self.parser.push(id), &mut self.stops, &mut self.content)
    }

    /// Whether a stop string has come.
    pub fn has_stopped(&self) -> bool {
        self.stops.has_stopped()
    }

    /// As [`Parser::finish`].
    pub fn finish(self) -> (Vec<Event>, Reply) {
        let Self { parser, mut stops, mut content } = self;
        let (rest, mut reply) = parser.finish();
        let mut rest = cut(rest, &mut stops, &mut content);
        let held = stops.finish();
        reply.content = content + &held;
        reply.stop_string = stops.found().map(str::to_owned);
        rest.extend((!held.is_empty()).then_some(Event::Content(held)));
        (rest, reply)
    }
}

fn cut(events: Vec<Event>, stops: &mut StopStrings, content: &mut String) -> Vec<Event> {
    let mut kept = Vec::with_capacity(events.len());
    for event in events {
        let (text, other) = match event {
            Event::Content(text) => (stops.push(&text), None),
            // The text before a call has ended, so what was held back is no stop string.
            Event::CallStart(_) => (stops.finish(), Some(event)),
            _ => (String::new(), Some(event)),
        };
        content.push_str(&text);
        kept.extend((!text.is_empty()).then_some(Event::Content(text)));
        kept.extend(other);
    }
    kept
}
