//! The rows that one sequence brings to a pass.

use std::ops::Range;
use std::sync::Arc;

use deltafin_text::PromptImage;

use super::images::recent::ImageRows;
use super::images::tower::TowerPass;
use crate::memory::costs::TILE_ROWS;
use crate::{Error, HiddenStates, Model, Result, Sequence};

/// Rows that continue one sequence.
pub struct Feed {
    pub(super) sequence: Sequence,
    pub(super) rows: Rows,
}

pub(super) struct Rows {
    pub(super) spans: Vec<RowSpan>,
    pub(super) count: usize,
    pub(super) logits: usize,
    pub(super) staged: usize,
    pub(super) chunks: usize,
    pub(super) snapshots: Vec<usize>,
    pub(super) hidden_layers: Vec<usize>,
    pub(super) hidden: Option<HiddenStates>,
}

/// Consecutive rows of one kind.
pub(crate) enum RowSpan {
    Ids(Vec<u32>),
    Embeddings(Vec<f32>),
    Image(Box<ImageSpan>),
}

/// Some of an image's rows. The tower computes them all, even if a pass ends within the image.
pub(crate) struct ImageSpan {
    pub(super) image: PromptImage,
    pub(super) taken: Range<usize>,
    /// Present while it is in the tower.
    pub(super) pass: Option<TowerPass>,
    /// Present after that.
    pub(super) rows: Option<ImageRows>,
}

impl RowSpan {
    pub(crate) fn of_image(image: PromptImage, taken: Range<usize>) -> Self {
        Self::Image(Box::new(ImageSpan { image, taken, pass: None, rows: None }))
    }

    pub(super) fn image(&self) -> Option<&ImageSpan> {
        match self {
            Self::Image(span) => Some(span),
            _ => None,
        }
    }

    /// In a model of this width.
    pub(super) fn rows(&self, hidden: usize) -> usize {
        match self {
            Self::Ids(ids) => ids.len(),
            Self::Embeddings(values) => values.len() / hidden,
            Self::Image(span) => span.taken.len(),
        }
    }
}

impl Feed {
    /// The most rows that a feed can [stage](Self::stage).
    pub const MAX_STAGED: usize = TILE_ROWS;

    /// A row for each token.
    pub fn ids(sequence: Sequence, ids: &[u32]) -> Self {
        Self::of_spans(sequence, vec![RowSpan::Ids(ids.to_vec())])
    }

    /// A row for each embedding, which stands in for a token's. They lie one after another.
    pub fn embeddings(sequence: Sequence, values: Vec<f32>) -> Self {
        Self::of_spans(sequence, vec![RowSpan::Embeddings(values)])
    }

    pub(crate) fn of_spans(sequence: Sequence, spans: Vec<RowSpan>) -> Self {
        let hidden = sequence.model.0.common().hidden;
        let rows = Rows {
            count: spans.iter().map(|span| span.rows(hidden)).sum(),
            spans,
            logits: 1,
            staged: 0,
            chunks: 1,
            snapshots: Vec::new(),
            hidden_layers: Vec::new(),
            hidden: None,
        };
        Self { sequence, rows }
    }

    /// Asks for the logits of the last `rows` rows, instead of the last one.
    pub fn logits(mut self, rows: usize) -> Self {
        self.rows.logits = rows;
        self
    }

    /// Computes the last `rows` rows without keeping them, until [`Sequence::commit`] says how many.
    pub fn stage(mut self, rows: usize) -> Self {
        self.rows.staged = rows;
        self
    }

    /// Saves the recurrent state at these lengths, for [`Sequence::take_snapshots`]. They ascend, and lie
    /// among its rows that are not staged.
    #[doc(hidden)]
    pub fn snapshot_at(mut self, lengths: &[usize]) -> Self {
        self.rows.snapshots = lengths.to_vec();
        self
    }

    /// Has the pass take its rows through each layer in this many chunks, which needs less memory. A
    /// pass with staged rows does not.
    #[doc(hidden)]
    pub fn in_chunks(mut self, chunks: usize) -> Self {
        self.rows.chunks = chunks.max(1);
        self
    }

    /// Keeps every row's running sum after each of these layers, in [`Output::hidden`](crate::Output::hidden).
    pub fn capture_hidden(mut self, layers: &[usize]) -> Self {
        self.rows.hidden_layers = layers.to_vec();
        self.rows.hidden_layers.sort_unstable();
        self
    }
}

impl Rows {
    pub(super) fn check(&self, model: &Model, sequence: &Sequence) -> Result<()> {
        let refuse = |reason: String| Err(Error::Invalid(reason));
        let Self { count, logits, staged, .. } = *self;
        let hidden = model.0.common().hidden;
        for span in &self.spans {
            match span {
                RowSpan::Ids(ids) => model.check_ids(ids)?,
                RowSpan::Image(_) => {}
                RowSpan::Embeddings(values) if !values.is_empty() && values.len() % hidden == 0 => {
                }
                RowSpan::Embeddings(_) => {
                    return refuse(format!(
                        "the embeddings are not whole rows; give {hidden} values for each"
                    ));
                }
            }
        }
        if !Arc::ptr_eq(&model.0, &sequence.model.0) {
            return refuse(
                "the sequence belongs to another model; start one with `Model::sequence`".into(),
            );
        }
        if sequence.staged > 0 {
            return refuse(
                "the sequence has staged rows; call `commit` before the next pass".into(),
            );
        }
        if logits > count || staged > count.min(Feed::MAX_STAGED) {
            return refuse(format!(
                "a feed of {count} rows cannot give {logits} rows of logits and stage {staged}; \
                 neither may exceed its rows, and at most {} can be staged",
                Feed::MAX_STAGED
            ));
        }
        let bounds = [sequence.len()].into_iter().chain(self.snapshots.iter().copied());
        if !bounds.chain([sequence.len() + count - staged + 1]).is_sorted_by(|a, b| a < b) {
            return refuse("a snapshot position is not among the feed's rows; leave it out".into());
        }
        model.check_length(sequence.len() + count)
    }
}
