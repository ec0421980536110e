//! A prompt as spans of tokens, of images and of embeddings.

use std::ops::Range;
use std::sync::Arc;

use deltafin_sys::size::binary;
use deltafin_text::{Prompt, PromptImage};
use sha2::{Digest, Sha256};

use crate::exec::feed::RowSpan;
use crate::{Error, Model, Result};

/// A prompt: spans of tokens, of images, and of embeddings that are given.
///
/// Every position has an id. Those of images and embeddings are placeholders, which drafters see. A
/// digest of the pixels or values tells such spans apart, so that a prefix is reused only if it is the same.
#[derive(Clone, Debug, Default)]
pub struct Input {
    ids: Vec<u32>,
    embedded: Vec<EmbeddedSpan>,
}

#[derive(Clone, Debug)]
struct EmbeddedSpan {
    positions: Range<usize>,
    source: Source,
    digest: [u8; 32],
}

#[derive(Clone, Debug)]
enum Source {
    Values(Arc<[f32]>),
    Image(PromptImage),
}

impl From<&Prompt> for Input {
    /// Its ids and its images.
    fn from(prompt: &Prompt) -> Self {
        let span = |image: &PromptImage| EmbeddedSpan {
            positions: image.positions(),
            source: Source::Image(image.clone()),
            digest: *image.digest(),
        };
        Self { ids: prompt.ids.clone(), embedded: prompt.images().iter().map(span).collect() }
    }
}

impl Model {
    /// Fails as a request with this prompt would at once, such as for its length or a large image.
    #[doc(hidden)]
    pub fn check_prompt(&self, prompt: &Prompt) -> Result<()> {
        Input::from(prompt).check(self)
    }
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
            source: Source::Values(values.into()),
            digest: hash.finalize().into(),
        });
        self
    }

    /// The id at each position.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// Where each image or span of embeddings starts, and its digest, in order.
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
        for EmbeddedSpan { positions, source, .. } in &self.embedded {
            if let Source::Values(values) = source
                && (positions.is_empty() || values.len() != positions.len() * hidden)
            {
                return Err(Error::Invalid(format!(
                    "a span of {} rows has {} values; give at least one row, and {hidden} values for each",
                    positions.len(),
                    values.len()
                )));
            }
        }
        model.check_ids(&self.ids)?;
        model.check_length(self.ids.len())?;
        self.images_in(0..usize::MAX).try_for_each(|image| self.check_image(model, image))
    }

    /// Refuses now what would otherwise fail after the passes before the image.
    fn check_image(&self, model: &Model, image: &PromptImage) -> Result<()> {
        let (model, end) = (&model.0, image.positions().end);
        model.tower()?;
        if end > self.ids.len() {
            return Err(Error::Invalid(
                "the prompt's ids end within an image; keep them whole".into(),
            ));
        }
        let need = model.tower_need([image].into_iter());
        if model.plan.costs.sequence(end, 0) + need.working > model.budgets.working.most()
            || need.ram > model.budgets.ram.most()
        {
            return Err(Error::Invalid(format!(
                "{} is an image of {} tokens, for which the vision tower needs another {}; scale it \
                 down, or allow more memory",
                image.scaled().image().name(),
                image.scaled().tokens(),
                binary(need.working + need.ram)
            )));
        }
        Ok(())
    }

    /// The images that have any of these positions.
    pub(super) fn images_in(&self, range: Range<usize>) -> impl Iterator<Item = &PromptImage> {
        let first = self.embedded.partition_point(|span| span.positions.end <= range.start);
        let spans =
            self.embedded[first..].iter().take_while(move |span| span.positions.start < range.end);
        spans.filter_map(|span| match &span.source {
            Source::Image(image) => Some(image),
            Source::Values(_) => None,
        })
    }

    /// The rows of a pass over `range`.
    pub(super) fn rows(&self, range: Range<usize>) -> Vec<RowSpan> {
        let (mut spans, mut at) = (Vec::new(), range.start);
        for EmbeddedSpan { positions, source, .. } in &self.embedded {
            let (start, end) = (positions.start.max(at), positions.end.min(range.end));
            if start >= end {
                continue;
            }
            if at < start {
                spans.push(RowSpan::Ids(self.ids[at..start].to_vec()));
            }
            let taken = start - positions.start..end - positions.start;
            spans.push(match source {
                Source::Image(image) => RowSpan::of_image(image.clone(), taken),
                Source::Values(values) => {
                    let width = values.len() / positions.len();
                    RowSpan::Embeddings(values[taken.start * width..taken.end * width].to_vec())
                }
            });
            at = end;
        }
        if at < range.end {
            spans.push(RowSpan::Ids(self.ids[at..range.end].to_vec()));
        }
        spans
    }
}
