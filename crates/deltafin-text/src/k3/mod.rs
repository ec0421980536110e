//! Kimi K3's tokenizer, and its chat format of nested elements.

mod cuts;
mod parse;
mod ranks;
mod render;
pub(crate) mod tags;
mod tools;

use std::{collections::BTreeMap, path::Path};

use serde::Deserialize;
use tokenizers::{
    SplitDelimiterBehavior,
    models::bpe::BPE,
    pre_tokenizers::{
        byte_level::ByteLevel,
        sequence::Sequence,
        split::{Split, SplitPattern},
    },
};

use self::render::Writer;
pub(crate) use self::{cuts::cut, parse::Turn};
use crate::{
    ChatRequest, Error, Result, files,
    segments::{Encoder, Segment},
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
    pub(crate) stop_ids: Vec<u32>,
    /// How a prompt ends when the model is to think.
    pub(crate) start_thinking: Vec<u32>,
    pub(crate) end_thinking: Vec<u32>,
}

impl Format {
    pub(crate) fn render<'a>(&self, request: &'a ChatRequest) -> Result<Vec<Segment<'a>>> {
        render::prompt(self.markers, request)
    }
}

pub(crate) fn open(dir: &Path) -> Result<(Vocabulary, Encoder, Format)> {
    let ranks_path = dir.join(RANKS_FILE);
    let ranks = ranks::read(&ranks_path)?;
    let bpe = pipeline(ranks.bpe).map_err(|error| Error::damaged(&ranks_path, error))?;
    let encoder = Encoder::new(bpe, cut);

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
    let format = Format {
        markers,
        stop_ids: vec![markers.end_of_message, id("[EOS]")?],
        start_thinking: encoder.encode(Writer::new(markers).open("think", &[]).segments())?,
        end_thinking: encoder
            .encode(Writer::new(markers).close("think").open("response", &[]).segments())?,
    };
    Ok((vocabulary, encoder, format))
}

fn pipeline(bpe: BPE) -> tokenizers::Result<tokenizers::Tokenizer> {
    let pieces =
        Split::new(SplitPattern::Regex(PIECES.into()), SplitDelimiterBehavior::Isolated, false)?;
    // `ByteLevel::default()` would add a space and split again by GPT-2's pattern.
    let bytes = ByteLevel::new(false, false, false);
    let mut tokenizer = tokenizers::Tokenizer::new(bpe);
    tokenizer.with_pre_tokenizer(Some(Sequence::new(vec![pieces.into(), bytes.into()])));
    Ok(tokenizer)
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
