//! A prompt is a list of control ids and texts. Each text is encoded on its own, by a tokenizer that
//! knows no control tokens, so no text can produce one and no token spans two segments.
//!
//! Segments are encoded a batch at a time, so a prompt that is too long is never held whole.

use std::{borrow::Cow, mem};

use rayon::prelude::*;
use tokenizers::{Model, models::bpe::BPE, utils::SysRegex};

use crate::{Error, Result, vocabulary::alphabet};

/// Below this many bytes, waking other threads costs more than it saves.
const PARALLEL_BYTES: usize = 16 << 10;
/// Up to this many, a text is encoded whole whatever the limit, so that its length can be told.
const ALWAYS_COUNTED_BYTES: usize = 1 << 20;
const BATCH_SEGMENTS: usize = 4096;

pub(crate) enum Segment<'a> {
    Control(u32),
    Text(Cow<'a, str>),
}

/// Turns plain text into ordinary tokens. `cut` cuts a long text into slices that are encoded
/// separately.
pub(crate) enum Encoder {
    /// Merges the bytes of each match of `pieces`.
    Pieces { bpe: Box<BPE>, pieces: SysRegex, cut: fn(&str) -> Vec<&str> },
    /// The steps of a `tokenizer.json`.
    Pipeline { tokenizer: Box<tokenizers::Tokenizer>, cut: fn(&str) -> Vec<&str> },
}

#[derive(Clone, Copy)]
enum Slice<'a> {
    Control(u32),
    Text(&'a str),
}

impl Encoder {
    /// Begins a prompt. A large one is given up once it has made more than `limit` ids.
    pub(crate) fn begin(&self, limit: usize) -> Encoding<'_> {
        let (pending, ids) = (Vec::new(), Ok(Vec::new()));
        Encoding { encoder: self, limit, bytes: 0, pending, pending_bytes: 0, ids }
    }

    /// The bytes that are encoded at once. A pipeline takes over a hundred times as much memory.
    fn batch_bytes(&self) -> usize {
        match self {
            Self::Pieces { .. } => 1 << 20,
            Self::Pipeline { .. } => 64 << 10,
        }
    }

    fn encode(&self, slice: &Slice) -> Result<Vec<u32>> {
        let failure = |error: tokenizers::Error| Error::Encode(error.to_string());
        match (*slice, self) {
            (Slice::Control(id), _) => Ok(vec![id]),
            (Slice::Text(""), _) => Ok(Vec::new()),
            (Slice::Text(text), Self::Pipeline { tokenizer, .. }) => {
                Ok(tokenizer.encode_fast(text, false).map_err(failure)?.get_ids().to_vec())
            }
            (Slice::Text(text), Self::Pieces { bpe, pieces, .. }) => {
                let (mut ids, mut done) = (Vec::new(), 0);
                let edges = pieces.find_iter(text).flat_map(|(start, end)| [start, end]);
                for edge in edges.chain([text.len()]) {
                    let piece =
                        alphabet::spell(&text.as_bytes()[mem::replace(&mut done, edge)..edge]);
                    ids.extend(bpe.tokenize(&piece).map_err(failure)?.iter().map(|token| token.id));
                }
                Ok(ids)
            }
        }
    }
}

/// A prompt that is being encoded.
pub(crate) struct Encoding<'a> {
    encoder: &'a Encoder,
    limit: usize,
    /// Of all texts so far.
    bytes: usize,
    pending: Vec<Segment<'a>>,
    pending_bytes: usize,
    /// After a failure, further segments are dropped.
    ids: Result<Vec<u32>>,
}

impl<'a> Encoding<'a> {
    pub(crate) fn push(&mut self, segment: Segment<'a>) {
        if let Segment::Text(text) = &segment {
            self.bytes += text.len();
            self.pending_bytes += text.len();
        }
        self.pending.push(segment);
        if self.pending.len() == BATCH_SEGMENTS || self.pending_bytes >= self.encoder.batch_bytes()
        {
            self.flush();
        }
    }

    /// Fails if these texts alone are far beyond the limit. They are counted where they lie, whereas
    /// a template copies them many times.
    pub(crate) fn refuse_far_too_long(&self, texts: &[&str]) -> Result<()> {
        if texts.iter().map(|text| text.len()).sum::<usize>() <= ALWAYS_COUNTED_BYTES
            || self.limit == usize::MAX
        {
            return Ok(());
        }
        // A template may leave some of them out.
        let mut count = self.encoder.begin(self.limit.saturating_mul(2));
        for &text in texts {
            count.push(Segment::Text(text.into()));
        }
        match count.finish() {
            Err(Error::TooLong(_)) => Err(Error::TooLong(self.limit)),
            other => other.map(drop),
        }
    }

    /// The segments' ids, in the segments' order however many threads have shared the work.
    pub(crate) fn finish(&mut self) -> Result<Vec<u32>> {
        self.flush();
        mem::replace(&mut self.ids, Ok(Vec::new()))
    }

    fn flush(&mut self) {
        let ids = mem::replace(&mut self.ids, Ok(Vec::new()));
        self.ids = ids.and_then(|ids| self.encode_pending(ids));
        self.pending.clear();
        self.pending_bytes = 0;
    }

    fn encode_pending(&self, mut ids: Vec<u32>) -> Result<Vec<u32>> {
        let encoder @ (Encoder::Pieces { cut, .. } | Encoder::Pipeline { cut, .. }) = self.encoder;
        let mut slices = Vec::with_capacity(self.pending.len());
        for segment in &self.pending {
            match segment {
                Segment::Control(id) => slices.push(Slice::Control(*id)),
                Segment::Text(text) => slices.extend(cut(text).into_iter().map(Slice::Text)),
            }
        }
        let mut rest = &slices[..];
        while !rest.is_empty() {
            let (mut count, mut bytes) = (0, 0);
            while count < rest.len() && bytes < encoder.batch_bytes() {
                if let Slice::Text(text) = rest[count] {
                    bytes += text.len();
                }
                count += 1;
            }
            let (batch, later) = rest.split_at(count);
            let parts: Result<Vec<Vec<u32>>> = match bytes < PARALLEL_BYTES {
                true => batch.iter().map(|slice| encoder.encode(slice)).collect(),
                false => batch.par_iter().map(|slice| encoder.encode(slice)).collect(),
            };
            for part in parts? {
                if ids.len() + part.len() > self.limit && self.bytes > ALWAYS_COUNTED_BYTES {
                    return Err(Error::TooLong(self.limit));
                }
                ids.extend(part);
            }
            rest = later;
        }
        Ok(ids)
    }
}
