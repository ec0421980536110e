//! A chat turn's parser, with the stop strings applied to its answer and not to its thinking.

use deltafin_text::{Event, Parser, Reply, StopStrings};

pub(crate) struct AnswerParser {
    parser: Parser,
    stops: StopStrings,
    content: String,
}

impl AnswerParser {
    pub(crate) fn new(parser: Parser, stops: StopStrings) -> Self {
        Self { parser, stops, content: String::new() }
    }

    pub(crate) fn push(&mut self, id: u32) -> Vec<Event> {
        cut(self.parser.push(id), &mut self.stops, &mut self.content)
    }

    pub(crate) fn has_stopped(&self) -> bool {
        self.stops.has_stopped()
    }

    pub(crate) fn finish(self) -> (Vec<Event>, Reply) {
        let Self { parser, mut stops, mut content } = self;
        let (rest, mut reply) = parser.finish();
        let mut rest = cut(rest, &mut stops, &mut content);
        let held = stops.finish();
        reply.content = content + &held;
        rest.extend((!held.is_empty()).then_some(Event::Content(held)));
        (rest, reply)
    }
}

fn cut(events: Vec<Event>, stops: &mut StopStrings, content: &mut String) -> Vec<Event> {
    let filter = |event| match event {
        Event::Content(text) => {
            let text = stops.push(&text);
            content.push_str(&text);
            (!text.is_empty()).then_some(Event::Content(text))
        }
        other => Some(other),
    };
    events.into_iter().filter_map(filter).collect()
}
