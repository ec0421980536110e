//! A prompt as spans of tokens and of embeddings.

use std::ops::Range;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use crate::exec::feed::RowSpan;
use crate::{Error, Model, Result};

/// A prompt: spans of tokens, and spans whose embeddings are given, as an image's are.
///
/// Every position has an id. Those of given embeddings are placeholders, which drafters see. The
/// digest of the embeddings tells such spans apart, so that a prefix is reused only if it is the same.
#[derive(Clone, Debug, Default)]
pub struct Input {
    ids: Vec<u32>,
    embedded: Vec<EmbeddedSpan>,
}

#[derive(Clone, Debug)]
struct EmbeddedSpan {
    positions: Range<usize>,
    values: Arc<[f32]>,
    digest: [u8; 32],
}

impl From<Vec<u32>> for Input {
    fn from(ids: Vec<u32>) -> Self {
        Self { ids, embedded: Vec::new() }
    }
}

impl Input {
    /// Appends a span of tokens.
    #[must_use]
    pub fn tokens(mut self, ids: &[u32]) -> Self {
        self.ids.extend(ids);
        self
    }

    /// Appends `rows` positions whose embeddings lie one after another in `values`.
    #[must_use]
    pub fn embeddings(mut self, placeholder: u32, rows: usize, values: Vec<f32>) -> Self {
        let mut hash = Sha256::new();
        for value in &values {
            hash.update(value.to_le_bytes());
        }
        let positions = self.ids.len()..self.ids.len() + rows;
        self.ids.resize(positions.end, placeholder);
        self.embedded.push(EmbeddedSpan {
            positions,
            values: values.into(),
            digest: hash.finalize().into(),
        });
        self
    }

    /// The id at each position.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// Where each span of embeddings starts, and its digest, in order.
    pub fn digests(&self) -> impl Iterator<Item = (usize, &[u8; 32])> {
        self.embedded.iter().map(|span| (span.positions.start, &span.digest))
    }

    /// How many positions it has in common with `other`, from the start.
    pub fn shared_len(&self, other: &Self) -> usize {
        let shared = self.ids.iter().zip(&other.ids).take_while(|(a, b)| a == b).count();
        let same = self.digests().zip(other.digests()).take_while(|(a, b)| a == b).count();
        let first_different = [self, other].map(|input| input.digests().nth(same));
        first_different.into_iter().flatten().fold(shared, |shared, (start, _)| shared.min(start))
    }

    pub(super) fn push(&mut self, id: u32) {
        self.ids.push(id);
    }

    pub(super) fn check(&self, model: &Model) -> Result<()> {
        let hidden = model.0.common().hidden;
        for EmbeddedSpan { positions, values, .. } in &self.embedded {
            if positions.is_empty() || values.len() != positions.len() * hidden {
                return Err(Error::Invalid(format!(
                    "a span of {} rows has {} values; give at least one row, and {hidden} values for each",
                    positions.len(),
                    values.len()
                )));
            }
        }
        model.check_ids(&self.ids)?;
        model.check_length(self.ids.len())
    }

    /// The rows of a pass over `range`.
    pub(super) fn rows(&self, range: Range<usize>) -> Vec<RowSpan> {
        let (mut spans, mut at) = (Vec::new(), range.start);
        for EmbeddedSpan { positions, values, .. } in &self.embedded {
            let (start, end) = (positions.start.max(at), positions.end.min(range.end));
            if start >= end {
                continue;
            }
            if at < start {
                spans.push(RowSpan::Ids(self.ids[at..start].to_vec()));
            }
            let offset =
                |position: usize| (position - positions.start) * (values.len() / positions.len());
            spans.push(RowSpan::Embeddings(values[offset(start)..offset(end)].to_vec()));
            at = end;
        }
        if at < range.end {
            spans.push(RowSpan::Ids(self.ids[at..range.end].to_vec()));
        }
        spans
    }
}
