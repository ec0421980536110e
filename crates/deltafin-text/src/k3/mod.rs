//! Kimi K3's tokenizer, and its chat format of nested elements.

mod call;
mod cuts;
mod media;
mod parse;
mod ranks;
mod render;
pub(crate) mod tags;
mod tools;

use std::{collections::BTreeMap, path::Path};

use serde::Deserialize;
use tokenizers::utils::SysRegex;

use self::render::Writer;
pub(crate) use self::{cuts::cut, media::MediaMarkers, parse::Turn};
use crate::{
    ChatRequest, Error, ImageLimits, Result, ScaledImage, files,
    segments::{Encoder, Encoding},
    vocabulary::Vocabulary,
};

pub(crate) const RANKS_FILE: &str = "tiktoken.model";

/// This many control ids follow the ranks, whether or not the configuration names them.
const CONTROL_COUNT: u32 = 256;

/// Splits text into the pieces within which bytes are merged.
const PIECES: &str = concat!(
    r"[\p{Han}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"|\s*[\r\n]+",
    r"|\s+(?!\S)",
    r"|\s+",
);

/// The only control ids in a conversation without images.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Markers {
    pub(crate) open: u32,
    pub(crate) close: u32,
    pub(crate) sep: u32,
    end_of_message: u32,
}

pub(crate) struct Format {
    pub(crate) markers: Markers,
    /// Absent if the vocabulary has no tokens for images.
    pub(crate) media: Option<MediaMarkers>,
    pub(crate) stop_ids: Vec<u32>,
    /// How a prompt ends when the model is to think.
    pub(crate) start_thinking: Vec<u32>,
    pub(crate) end_thinking: Vec<u32>,
}

impl Format {
    /// The ids, in which the frames of images are still empty, and those images in order. Without
    /// `limits`, a line of text stands for each.
    pub(crate) fn encode<'a>(
        &self,
        request: &'a ChatRequest,
        encoding: Encoding<'a>,
        limits: Option<ImageLimits>,
    ) -> Result<(Vec<u32>, Vec<ScaledImage>)> {
        let mut out = Writer::new(self.markers, encoding);
        out.media = self.media.zip(limits);
        let ids = render::prompt(&mut out, request)?;
        Ok((ids, out.images?))
    }
}

pub(crate) fn open(dir: &Path) -> Result<(Vocabulary, Encoder, Format)> {
    let ranks_path = dir.join(RANKS_FILE);
    let ranks = ranks::read(&ranks_path)?;
    let pieces = SysRegex::new(PIECES).expect("a fixed pattern");
    let encoder = Encoder::Pieces { bpe: Box::new(ranks.bpe), pieces, cut };

    let config_path = dir.join("tokenizer_config.json");
    let controls = read_controls(&config_path, ranks.tokens.len() as u32)?;
    let vocabulary = Vocabulary::new(ranks.tokens, controls)
        .map_err(|error| Error::damaged(&config_path, error))?;
    let id = |spelling| {
        vocabulary.control_id(spelling).ok_or_else(|| {
            Error::damaged(&config_path, format_args!("it lacks Kimi K3's {spelling} token"))
        })
    };
    let markers = Markers {
        open: id("<|open|>")?,
        close: id("<|close|>")?,
        sep: id("<|sep|>")?,
        end_of_message: id("<|end_of_msg|>")?,
    };
    let writer = || Writer::new(markers, encoder.begin(usize::MAX));
    let format = Format {
        markers,
        media: MediaMarkers::of(&vocabulary),
        stop_ids: vec![markers.end_of_message, id("[EOS]")?],
        start_thinking: writer().open("think", &[]).finish()?,
        end_thinking: writer().close("think").open("response", &[]).finish()?,
    };
    Ok((vocabulary, encoder, format))
}

fn read_controls(path: &Path, first: u32) -> Result<Vec<(u32, String)>> {
    #[derive(Deserialize)]
    struct Config {
        added_tokens_decoder: BTreeMap<u32, Added>,
    }
    #[derive(Deserialize)]
    struct Added {
        content: String,
    }

    let ids = first..first + CONTROL_COUNT;
    let mut named = files::read_json::<Config>(path)?.added_tokens_decoder;
    // A rank file that was cut at a line's end is well formed, and shows only here.
    if named.keys().next() != Some(&first) || named.keys().any(|id| !ids.contains(id)) {
        let reason = format!(
            "it has {first} tokens, but the control ids in tokenizer_config.json do not follow \
             them, so it is cut short or belongs to another model"
        );
        return Err(Error::damaged(&path.with_file_name(RANKS_FILE), reason));
    }
    if let Some((id, _)) = named.iter().find(|(_, added)| !(1..=256).contains(&added.content.len()))
    {
        return Err(Error::damaged(path, format_args!("token {id} is not 1 to 256 bytes long")));
    }
    let spelled = ids.map(|id| match named.remove(&id) {
        Some(added) => (id, added.content),
        None => (id, format!("<|reserved_token_{id}|>")),
    });
    Ok(spelled.collect())
}
