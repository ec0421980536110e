//! Where the tokens of `run` go.

use std::{
    fs::{File, OpenOptions},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow};
use deltafin_model::Model;
use deltafin_text::{AnswerParser, Decoder, StopStrings};

use super::prompt::Encoded;
use crate::{generate::ReplyView, terminal};

#[derive(Default)]
pub(super) struct Completion {
    /// Every generated id, a stop id included.
    pub(super) ids: Vec<u32>,
    pub(super) ends_in_stop: bool,
    /// Absent for a model without a tokenizer.
    pub(super) text: Option<String>,
    /// Present for a chat.
    pub(super) reasoning: Option<String>,
}

enum Reader {
    Ids,
    Raw(Decoder, StopStrings, String),
    Chat(AnswerParser, ReplyView),
}

/// Turns tokens into text, and streams it to the terminal if asked to.
pub(super) struct Output<'a> {
    stop_ids: &'a [u32],
    reader: Reader,
    stream: bool,
    completion: Completion,
}

impl<'a> Output<'a> {
    pub(super) fn new(
        model: &'a Model,
        prompt: &Encoded,
        stops: StopStrings,
        stream: bool,
    ) -> Self {
        let reader = match model.tokenizer() {
            Ok(tokenizer) if prompt.chat => Reader::Chat(
                AnswerParser::new(tokenizer.parser(&tokenizer.prompt(prompt.ids.clone())), stops),
                ReplyView::default(),
            ),
            Ok(tokenizer) => Reader::Raw(tokenizer.decoder(), stops, String::new()),
            Err(_) => Reader::Ids,
        };
        Self { stop_ids: model.stop_ids(), reader, stream, completion: Completion::default() }
    }

    pub(super) fn push(&mut self, id: u32) -> Result<()> {
        self.completion.ids.push(id);
        self.completion.ends_in_stop = self.stop_ids.contains(&id);
        let piece = match &mut self.reader {
            Reader::Chat(parser, view) => {
                let events = parser.push(id);
                return if self.stream { view.show(events) } else { Ok(()) };
            }
            Reader::Raw(..) if self.completion.ends_in_stop => return Ok(()),
            Reader::Raw(decoder, stops, text) => {
                let piece = stops.push(&decoder.push(id));
                text.push_str(&piece);
                piece
            }
            Reader::Ids if self.completion.ids.len() == 1 => id.to_string(),
            Reader::Ids => format!(",{id}"),
        };
        if self.stream { terminal::write_out(&piece) } else { Ok(()) }
    }

    /// Whether the text has met a stop string.
    pub(super) fn has_stopped(&self) -> bool {
        match &self.reader {
            Reader::Ids => false,
            Reader::Raw(_, stops, _) => stops.has_stopped(),
            Reader::Chat(parser, _) => parser.has_stopped(),
        }
    }

    pub(super) fn finish(self) -> Result<Completion> {
        let Self { reader, mut completion, .. } = self;
        let stream = self.stream && !completion.ids.is_empty();
        match reader {
            Reader::Ids if stream => outln!()?,
            Reader::Ids => {}
            Reader::Raw(decoder, mut stops, text) => {
                let rest = stops.push(&decoder.finish()) + &stops.finish();
                if stream {
                    outln!("{rest}")?;
                }
                completion.text = Some(text + &rest);
            }
            Reader::Chat(parser, mut view) => {
                let (rest, reply) = parser.finish();
                if stream {
                    view.show(rest)?;
                    view.finish()?;
                }
                (completion.text, completion.reasoning) =
                    (Some(reply.content), Some(reply.reasoning));
            }
        }
        Ok(completion)
    }
}

/// A file that a flag names. It is written without a buffer, so that it can be followed, and a new
/// one is private, since it reveals the prompt.
pub(super) struct OutputFile {
    path: PathBuf,
    file: File,
}

impl OutputFile {
    pub(super) fn create(path: &Path) -> Result<Self> {
        let file =
            OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(path);
        Ok(Self { file: file.map_err(|error| failure(path, error))?, path: path.to_owned() })
    }

    pub(super) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(|error| failure(&self.path, error))
    }
}

fn failure(path: &Path, error: io::Error) -> anyhow::Error {
    match error.kind() {
        io::ErrorKind::BrokenPipe => terminal::output_error(error),
        _ => anyhow!(
            "cannot write {}: {error}; name a file in a writable folder with free space",
            path.display()
        ),
    }
}
