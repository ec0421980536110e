//! An answer's tokens as text, cut at its stop strings.

use deltafin_text::{Decoder, Event, Prompt, Reply, StopStrings, TurnParser};

use crate::{Model, Result};

pub(crate) enum Detokenizer {
    Chat(Box<TurnParser>),
    Raw(Box<(Decoder, StopStrings)>),
    /// The model has no tokenizer.
    Ids,
}

impl Detokenizer {
    /// `chat` is the prompt, if it opens a chat turn.
    pub(crate) fn new(model: &Model, chat: Option<&Prompt>, stop: &[String]) -> Result<Self> {
        let stops = StopStrings::new(stop)?;
        Ok(match (chat, model.tokenizer()) {
            (None, Err(_)) if stop.is_empty() => Self::Ids,
            (None, tokenizer) => Self::Raw(Box::new((tokenizer?.decoder(), stops))),
            (Some(prompt), tokenizer) => {
                Self::Chat(Box::new(TurnParser::new(tokenizer?.parser(prompt), stops)))
            }
        })
    }

    pub(crate) fn is_thinking(&self) -> bool {
        matches!(self, Self::Chat(turn) if turn.parser().is_thinking())
    }

    pub(crate) fn has_begun_calls(&self) -> bool {
        matches!(self, Self::Chat(turn) if turn.parser().has_begun_calls())
    }

    /// The text that is now certain, and whether the token is content.
    pub(crate) fn push(&mut self, id: u32, is_stop_id: bool) -> (Vec<Event>, bool) {
        match self {
            Self::Chat(turn) => (turn.push(id), turn.parser().is_answering()),
            Self::Raw(raw) if !is_stop_id => {
                let (decoder, stops) = &mut **raw;
                (content(stops.push(&decoder.push(id))), true)
            }
            Self::Raw(_) | Self::Ids => (Vec::new(), !is_stop_id),
        }
    }

    pub(crate) fn has_met_stop_string(&self) -> bool {
        match self {
            Self::Chat(turn) => turn.has_stopped(),
            Self::Raw(raw) => raw.1.has_stopped(),
            Self::Ids => false,
        }
    }

    /// What was held back, and a chat's whole turn.
    pub(crate) fn finish(self) -> (Vec<Event>, Option<Reply>) {
        match self {
            Self::Chat(turn) => {
                let (rest, reply) = turn.finish();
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
    if text.is_empty() { Vec::new() } else { vec![Event::Content(text)] }
}
