//! A prompt is a list of control ids and texts. Each text is encoded on its own, by a tokenizer that
//! knows no control tokens, so no text can produce one and no token spans two segments.

use std::{
    borrow::Cow,
    sync::atomic::{AtomicUsize, Ordering},
};

use rayon::prelude::*;

use crate::{Error, Result};

/// Below this many bytes, waking other threads costs more than it saves.
const PARALLEL_BYTES: usize = 16 << 10;
/// Up to this many, a text is encoded whole whatever the limit, so that its length can be told.
const ALWAYS_COUNTED_BYTES: usize = 1 << 20;

pub(crate) enum Segment<'a> {
    Control(u32),
    Text(Cow<'a, str>),
}

/// Turns plain text into ordinary tokens.
pub(crate) struct Encoder {
    bpe: tokenizers::Tokenizer,
    /// Cuts a long text into slices that are encoded separately.
    cut: fn(&str) -> Vec<&str>,
}

enum Job<'a> {
    Control(u32),
    Slice(&'a str),
}

impl Encoder {
    pub(crate) fn new(bpe: tokenizers::Tokenizer, cut: fn(&str) -> Vec<&str>) -> Self {
        Self { bpe, cut }
    }

    /// The segments' ids, in the segments' order however many threads share the work.
    pub(crate) fn encode(&self, segments: &[Segment]) -> Result<Vec<u32>> {
        self.encode_within(segments, usize::MAX)
    }

    /// The same, but a large text is given up once it has made more than `limit` ids.
    pub(crate) fn encode_within(&self, segments: &[Segment], limit: usize) -> Result<Vec<u32>> {
        let mut jobs = Vec::with_capacity(segments.len());
        let mut bytes = 0;
        for segment in segments {
            match segment {
                Segment::Control(id) => jobs.push(Job::Control(*id)),
                Segment::Text(text) => {
                    bytes += text.len();
                    jobs.extend((self.cut)(text).into_iter().map(Job::Slice));
                }
            }
        }
        let count = AtomicUsize::new(0);
        let run = |job| {
            let ids = self.run(job)?;
            let total = count.fetch_add(ids.len(), Ordering::Relaxed) + ids.len();
            if total > limit && bytes > ALWAYS_COUNTED_BYTES {
                return Err(Error::TooLong(limit));
            }
            Ok(ids)
        };
        let parts: Result<Vec<Vec<u32>>> = if bytes < PARALLEL_BYTES {
            jobs.iter().map(run).collect()
        } else {
            jobs.par_iter().map(run).collect()
        };
        Ok(parts?.concat())
    }

    fn run(&self, job: &Job) -> Result<Vec<u32>> {
        match *job {
            Job::Control(id) => Ok(vec![id]),
            Job::Slice("") => Ok(Vec::new()),
            Job::Slice(text) => match self.bpe.encode_fast(text, false) {
                Ok(encoding) => Ok(encoding.get_ids().to_vec()),
                Err(error) => Err(Error::Encode(error.to_string())),
            },
        }
    }
}
