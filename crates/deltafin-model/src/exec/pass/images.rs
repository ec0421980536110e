//! The images among a pass's rows, which go through the vision tower before its first layer.
//!
//! Until the last has its rows, the feeds keep their spans, and the tower uses the memory that the pass has
//! claimed for its layers.

use super::Pass;
use crate::Result;
use crate::exec::feed::{ImageSpan, RowSpan};
use crate::memory::prompt::Need;

impl Pass {
    fn images(&self) -> impl Iterator<Item = &ImageSpan> {
        self.feeds.iter().flat_map(|rows| &rows.spans).filter_map(RowSpan::image)
    }

    /// Whether some rows have yet to be embedded.
    pub(super) fn has_spans(&self) -> bool {
        self.feeds.iter().any(|rows| !rows.spans.is_empty())
    }

    /// Whether the latest step ran a layer of the vision tower, and none of the language model.
    pub fn is_in_tower(&self) -> bool {
        self.has_begun() && self.has_spans()
    }

    /// How much of its work is done, from 0 to 1.
    pub(crate) fn share_done(&self) -> f64 {
        let layers = self.layers_done() as f64 / self.model.layers() as f64;
        if self.tower_share == 0.0 {
            return layers;
        }
        if !self.has_spans() {
            return 1.0 - (1.0 - self.tower_share) * (1.0 - layers);
        }
        let (left, rows) = (self.tower_flops_left(), self.rows() as f64 * self.model.0.row_flops);
        (self.tower_share - (1.0 - self.tower_share) * left / rows).max(0.0)
    }

    fn tower_flops_left(&self) -> f64 {
        let Ok(tower) = &self.model.0.tower else { return 0.0 };
        let left = |span: &ImageSpan| {
            let done = span.pass.as_ref().map_or(0, |pass| pass.layers_done());
            tower.flops(span.image.scaled()) * (1.0 - done as f64 / tower.layers() as f64)
        };
        self.images().filter(|span| span.rows.is_none()).map(left).sum()
    }

    /// What the tower needs for the largest image among `spans`, and the rows of them all.
    pub(super) fn tower_need<'a>(&self, spans: impl IntoIterator<Item = &'a RowSpan>) -> Need {
        let images = spans.into_iter().filter_map(RowSpan::image);
        self.model.0.tower_need(images.map(|span| &span.image))
    }

    /// Runs a layer of the tower if an image lacks its rows. Returns whether one did.
    pub(super) fn run_tower(&mut self) -> Result<bool> {
        let model = &self.model.0;
        // All are looked for first, since a new image's rows may push an earlier one's out.
        for span in self.feeds.iter_mut().flat_map(|rows| &mut rows.spans) {
            let RowSpan::Image(span) = span else { continue };
            span.rows = span.rows.take().or_else(|| model.recall_image(span.image.digest()));
            if span.rows.is_some() {
                span.pass = None;
            }
        }
        if self.tower_share == 0.0 {
            let flops = self.tower_flops_left();
            self.tower_share = flops / (flops + self.rows() as f64 * model.row_flops);
        }
        let next =
            self.feeds.iter_mut().flat_map(|rows| &mut rows.spans).find_map(|span| match span {
                RowSpan::Image(span) if span.rows.is_none() => Some(span),
                _ => None,
            });
        let Some(span) = next else { return Ok(false) };
        let (tower, ops) = (model.tower()?, &model.ops);
        let pass = span.pass.get_or_insert_with(|| tower.start(ops, span.image.scaled()));
        ops.limit_threads(model.plan.threads);
        if let Some(rows) = pass.advance(tower, ops)? {
            model.remember_image(span.image.digest(), span.rows.insert(rows.into()));
            span.pass = None;
            if let Some(gpu) = ops.gpu() {
                // What the tower has left for reuse has other sizes than the layers need.
                gpu.trim()?;
            }
        }
        Ok(true)
    }
}
