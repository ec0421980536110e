//! Changing the rows of a pass between two layers.

use super::{Chunk, Pass};
use crate::exec::feed::{Feed, RowSpan};
use crate::memory::prompt::Need;
use crate::{Error, Result};

/// What takes the place of a pass's last rows.
pub(crate) struct NewEnd {
    /// The length of the sequence up to which the rows stay.
    pub(crate) shared: usize,
    pub(crate) spans: Vec<RowSpan>,
    pub(crate) rows: usize,
    pub(crate) logits: usize,
    /// The snapshot positions among the new rows, ascending.
    pub(crate) snapshots: Vec<usize>,
}

impl Pass {
    fn is_under_way(&self) -> bool {
        self.has_begun() && !self.failed && !self.is_done()
    }

    /// Moves one of several feeds into a pass of its own, at the same layer. This pass must have
    /// begun, and not be done. After an error it is as it was.
    #[doc(hidden)]
    pub fn split_off(&mut self, feed: usize) -> Result<Self> {
        if !self.is_under_way() || self.is_chunked || self.feeds.len() <= 1.max(feed) {
            return Err(Error::Invalid("this pass cannot be split; abandon it".into()));
        }
        let leaving = self.rows_of(feed);
        let select = |leaves: bool| -> Result<Chunk> {
            let rows = (0..self.rows()).filter(|row| leaving.contains(row) == leaves);
            let rows: Vec<_> = rows.map(|row| row as u32).collect();
            let residual = self.select(&self.chunks[0].residual, &rows)?;
            Ok(Chunk { rows: 0..rows.len(), layer: self.layer(), residual })
        };
        let (mut left, mut taken) = (Vec::new(), Vec::new());
        if !self.is_in_tower() {
            (left, taken) = (vec![select(false)?], vec![select(true)?]);
        }

        let (sequence, rows) = (self.sequences.remove(feed), self.feeds.remove(feed));
        let mut other = Self::new(self.model.clone(), vec![Feed { sequence, rows }]);
        (self.chunks, self.routes, other.chunks) = (left, None, taken);
        (other.losses, other.has_begun, other.tower_share) = (self.losses, true, self.tower_share);
        for pass in [&mut *self, &mut other] {
            pass.tower = pass.tower_need(pass.feeds.iter().flat_map(|rows| &rows.spans));
        }
        other.lease =
            self.lease.split_off(self.lease.bytes.saturating_sub(self.bytes(self.rows())));
        _ = other.claim(other.rows());
        Ok(other)
    }

    /// The longest sequence of at most `len` positions to which its one feed can be cut back without
    /// losing the layers that have run. `None` if that would leave no row.
    #[doc(hidden)]
    pub fn last_cut(&self, len: usize) -> Option<usize> {
        let ([rows], [sequence]) = (&self.feeds[..], &self.sequences[..]) else { return None };
        let end = sequence.len() + rows.count;
        let cut = match len >= end || !sequence.is_recurrent() {
            true => len.min(end),
            false => *rows.snapshots.iter().rfind(|&&at| at <= len)?,
        };
        let has_rows = self.is_under_way() && !self.is_in_tower();
        (has_rows && rows.staged == 0 && cut > sequence.len()).then_some(cut)
    }

    /// Cuts its one feed back to a length that [`last_cut`](Self::last_cut) has given, and goes on
    /// with other rows. Those run alone until they have caught up. If there is no memory for them,
    /// it stays as it was.
    pub(crate) fn reword(&mut self, end: NewEnd) -> Result<()> {
        let (start, before) = (self.sequences[0].len(), self.rows());
        let (kept, logits) = (end.shared - start, self.feeds[0].logits);
        (self.feeds[0].logits, self.tower) = (end.logits, self.tower_need(&end.spans));
        if let Err(error) = self.reserve(kept + end.rows) {
            (self.feeds[0].logits, self.tower) = (logits, Need::default());
            _ = self.reserve(before);
            return Err(error);
        }

        self.failed = true;
        self.cut_back(kept)?;
        let has_images = end.spans.iter().any(|span| span.image().is_some());
        self.feeds[0].spans = end.spans;
        if !has_images {
            self.embed_spans()?;
        }
        self.feeds[0].count = kept + end.rows;
        self.feeds[0].snapshots.extend(end.snapshots);
        self.reserve(self.rows())?;
        (self.failed, self.routes) = (false, None);
        Ok(())
    }

    fn reserve(&mut self, rows: usize) -> Result<()> {
        self.sequences[0].reserve(rows, 0)?;
        if let Some(hidden) = &mut self.feeds[0].hidden {
            hidden.reserve(rows)?;
        }
        self.claim(rows)
    }

    fn cut_back(&mut self, rows: usize) -> Result<()> {
        let ops = &self.model.0.ops;
        let (feed, sequence) = (&mut self.feeds[0], &mut self.sequences[0]);
        let len = sequence.len() + rows;
        feed.snapshots.retain(|&at| at <= len);
        // These layers have taken in rows that go.
        let beyond = self.chunks.iter().find(|chunk| chunk.rows.end > rows);
        for layer in sequence.layers.iter_mut().take(beyond.map_or(0, |chunk| chunk.layer)) {
            layer.return_to_snapshot(ops, len, feed.snapshots.len())?;
        }
        if let Some(hidden) = &mut feed.hidden {
            hidden.truncate(rows)?;
        }
        self.chunks.retain(|chunk| chunk.rows.start < rows);
        if let Some(last) = self.chunks.last_mut().filter(|last| last.rows.end > rows) {
            last.rows.end = rows;
            // Copied one at a time, because a view would keep the other rows alive.
            for tensor in last.residual.blocks.iter_mut().chain([&mut last.residual.sum]) {
                *tensor = ops.copy(&tensor.narrow(0, 0, last.rows.len())?)?;
            }
        }
        Ok(())
    }

    /// Joins the neighbours that have reached the same layer, as far as a chunk may be long.
    pub(super) fn join_chunks(&mut self) -> Result<()> {
        let ops = &self.model.0.ops;
        let fit = |pair: &[Chunk]| {
            pair[0].layer == pair[1].layer
                && pair[1].rows.end - pair[0].rows.start <= self.chunk_rows
        };
        while let Some(first) = self.chunks.windows(2).position(fit) {
            let Chunk { rows, residual: more, .. } = self.chunks.remove(first + 1);
            let Chunk { rows: all, residual, .. } = &mut self.chunks[first];
            all.end = rows.end;
            let tensors = residual.blocks.iter_mut().chain([&mut residual.sum]);
            for (tensor, more) in tensors.zip(more.blocks.into_iter().chain([more.sum])) {
                *tensor = ops.join(&[tensor.clone(), more])?;
            }
        }
        Ok(())
    }
}
