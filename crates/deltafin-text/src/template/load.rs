//! Reads a byte-level BPE from `tokenizer.json`.
//!
//! The `tokenizers` crate can read that file too, but it panics on some damaged ones, and it would
//! match the added tokens inside users' text. So we check the parts and hand it only those.

use std::{collections::HashMap, path::Path};

use serde::Deserialize;
use serde_json::Value;
use tokenizers::{
    PreTokenizerWrapper,
    models::bpe::{BPE, Vocab},
    normalizers::NFC,
};

use super::escape::MARK;
use crate::{
    Error, Result, files,
    segments::Encoder,
    vocabulary::{Vocabulary, alphabet},
};

/// Ids index a table. The largest published vocabularies are a sixteenth of this.
const MAX_ID: u32 = 1 << 22;
/// The `tokenizers` crate takes over a hundred bytes of memory for each byte that it is given.
const SLICE_BYTES: usize = 8 << 10;
/// A text without a gap between words is cut after this many bytes all the same.
const LONGEST_SLICE: usize = 512 << 10;

#[derive(Deserialize)]
struct File {
    #[serde(default)]
    added_tokens: Vec<Added>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    model: Model,
}

#[derive(Deserialize)]
struct Added {
    id: u32,
    content: String,
    #[serde(default)]
    single_word: bool,
    #[serde(default)]
    lstrip: bool,
    #[serde(default)]
    rstrip: bool,
}

#[derive(Deserialize)]
struct Model {
    #[serde(rename = "type")]
    kind: Option<String>,
    /// Read once the kind is known, since other kinds lay it out differently.
    vocab: Box<serde_json::value::RawValue>,
    #[serde(default)]
    merges: Vec<Merge>,
    #[serde(default)]
    ignore_merges: bool,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Pair(String, String),
    Spaced(String),
}

pub(super) fn tokenizer(path: &Path) -> Result<(Vocabulary, Encoder)> {
    let file: File = files::read_json(path)?;
    match unsupported_feature(&file) {
        Some(feature) => Err(Error::Unsupported { path: path.to_owned(), feature }),
        None => build(file).map_err(|reason| Error::damaged(path, reason)),
    }
}

fn unsupported_feature(
    File { added_tokens, normalizer, pre_tokenizer, model }: &File,
) -> Option<String> {
    let steps = pre_tokenizer["pretokenizers"].as_array();
    let steps = steps.map_or(std::slice::from_ref(pre_tokenizer), Vec::as_slice);
    let splits_bytes = steps.split_last().is_some_and(|(last, earlier)| {
        last["type"] == "ByteLevel"
            && earlier.iter().all(|step| step["type"] == "Split" || step["type"] == "Digits")
    });
    let affixes = [&model.continuing_subword_prefix, &model.end_of_word_suffix];
    let is_odd = |added: &&Added| {
        let plain =
            (2..=256).contains(&added.content.chars().count()) && !added.content.contains(MARK);
        !plain || added.single_word || added.lstrip || added.rstrip
    };

    if let Some(kind) = model.kind.as_ref().filter(|kind| *kind != "BPE") {
        Some(format!("a {kind:?} model"))
    } else if affixes.into_iter().flatten().any(|affix| !affix.is_empty()) {
        Some("subword prefixes or suffixes".into())
    } else if !normalizer.is_null() && normalizer["type"] != "NFC" {
        Some(format!("the normalizer {}", normalizer["type"]))
    } else if !splits_bytes {
        Some(format!("this {} pre-tokenizer", pre_tokenizer["type"]))
    } else {
        let odd = added_tokens.iter().find(is_odd)?;
        Some(format!("an unusual spelling or matching rule for added token {}", odd.id))
    }
}

fn build(file: File) -> tokenizers::Result<(Vocabulary, Encoder)> {
    let vocab: HashMap<String, u32> = serde_json::from_str(file.model.vocab.get())?;
    let controls: Vec<_> = file.added_tokens.into_iter().map(|t| (t.id, t.content)).collect();
    if let Some(id) =
        vocab.values().chain(controls.iter().map(|(id, _)| id)).find(|id| **id > MAX_ID)
    {
        return Err(format!("id {id} is above the limit of {MAX_ID}").into());
    }
    let ordinary = vocab.iter().filter_map(|(token, &id)| Some((id, alphabet::read(token)?)));
    let vocabulary = Vocabulary::new(ordinary.collect(), controls)?;

    let mut merges = Vec::with_capacity(file.model.merges.len());
    for (index, merge) in file.model.merges.into_iter().enumerate() {
        let pair = match merge {
            Merge::Pair(left, right) => Some((left, right)),
            Merge::Spaced(both) => both.split_once(' ').map(|(l, r)| (l.to_owned(), r.to_owned())),
        };
        let pair = pair.filter(|(left, right)| vocab.contains_key(&format!("{left}{right}")));
        merges.push(pair.ok_or_else(|| format!("merge {index} does not make a token"))?);
    }
    let bpe = BPE::builder()
        .vocab_and_merges(vocab.into_iter().collect::<Vocab>(), merges)
        .ignore_merges(file.model.ignore_merges)
        .build()?;

    let mut tokenizer = tokenizers::Tokenizer::new(bpe);
    tokenizer.with_normalizer((!file.normalizer.is_null()).then_some(NFC))?;
    tokenizer.with_pre_tokenizer(Some(PreTokenizerWrapper::deserialize(file.pre_tokenizer)?));
    Ok((vocabulary, Encoder::Pipeline { tokenizer: tokenizer.into(), cut: cut_between_words }))
}

/// Cuts a long text after a letter or digit, before punctuation or a lone space and a letter. GPT-2's
/// pattern and its descendants start a new piece there in any case, so the ids do not change. A cut
/// that is forced may change the ids beside it.
fn cut_between_words(mut text: &str) -> Vec<&str> {
    let is_gap = |w: &[u8]| {
        let is_space = w[1] == b' ' && w[2].is_ascii_alphabetic();
        w[0].is_ascii_alphanumeric() && (is_space || b",:;\"".contains(&w[1]))
    };
    let mut slices = Vec::new();
    while let Some(tail) = text.as_bytes().get(SLICE_BYTES..) {
        let end = match tail.windows(3).take(LONGEST_SLICE - SLICE_BYTES).position(is_gap) {
            Some(at) => SLICE_BYTES + at + 1,
            None if text.len() > LONGEST_SLICE => text.ceil_char_boundary(LONGEST_SLICE),
            None => break,
        };
        let (slice, rest) = text.split_at(end);
        slices.push(slice);
        text = rest;
    }
    slices.push(text);
    slices
}
