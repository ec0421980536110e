//! An answer's tokens as text, cut at its stop strings.

use deltafin_model::Model;
use deltafin_model::text::{AnswerParser, Decoder, Event, Reply, StopStrings};

use crate::request::Input;

pub(crate) enum Reader {
    Chat(Box<AnswerParser>),
    Raw(Box<(Decoder, StopStrings)>),
    /// The model has no tokenizer.
    Ids,
}

impl Reader {
    pub(crate) fn new(
        model: &Model,
        input: &Input,
        stop: &[String],
    ) -> deltafin_model::Result<Self> {
        let stops = StopStrings::new(stop)?;
        Ok(match (input, model.tokenizer()) {
            (Input::Raw(_), Err(_)) if stop.is_empty() => Self::Ids,
            (Input::Raw(_), tokenizer) => Self::Raw(Box::new((tokenizer?.decoder(), stops))),
            (Input::Chat(prompt), tokenizer) => {
                Self::Chat(Box::new(AnswerParser::new(tokenizer?.parser(prompt), stops)))
            }
        })
    }

    pub(crate) fn is_thinking(&self) -> bool {
        matches!(self, Self::Chat(answer) if answer.parser().is_thinking())
    }

    /// The text that is now certain, and whether the token is content.
    pub(crate) fn push(&mut self, id: u32, is_stop_id: bool) -> (Vec<Event>, bool) {
        match self {
            Self::Chat(answer) => (answer.push(id), answer.parser().is_answering()),
            Self::Raw(raw) if !is_stop_id => {
                let (decoder, stops) = &mut **raw;
                (content(stops.push(&decoder.push(id))), true)
            }
            Self::Raw(_) | Self::Ids => (Vec::new(), !is_stop_id),
        }
    }

    pub(crate) fn has_met_stop_string(&self) -> bool {
        match self {
            Self::Chat(answer) => answer.has_stopped(),
            Self::Raw(raw) => raw.1.has_stopped(),
            Self::Ids => false,
        }
    }

    /// What was held back, and a chat's whole turn.
    pub(crate) fn finish(self) -> (Vec<Event>, Option<Reply>) {
        match self {
            Self::Chat(answer) => {
                let (rest, reply) = answer.finish();
                (rest, Some(reply))
            }
            Self::Raw(raw) => {
                let (decoder, mut stops) = *raw;
                (content(stops.push(&decoder.finish()) + &stops.finish()), None)
            }
            Self::Ids => (Vec::new(), None),
        }
    }
}

fn content(text: String) -> Vec<Event> {
    Vec::from_iter((!text.is_empty()).then_some(Event::Content(text)))
}
