//! The rows with which a pass starts.

use candle_core::Tensor;

use super::{Chunk, Pass};
use crate::arch::graph::Residual;
use crate::exec::feed::RowSpan;
use crate::memory::prompt::Need;
use crate::{Error, Result};

/// Embeddings are read this many at a time, so that they reach a GPU through a buffer that stays in
/// the processor's cache.
const ROWS_AT_ONCE: usize = 256;

impl Pass {
    /// Turns the feeds' spans into chunks, after any that it has.
    pub(super) fn embed_spans(&mut self) -> Result<()> {
        let spans =
            self.feeds.iter_mut().flat_map(|rows| std::mem::take(&mut rows.spans)).collect();
        let chunks = self.embed(self.chunks.last().map_or(0, |chunk| chunk.rows.end), spans)?;
        self.chunks.extend(chunks);
        self.tower = Need::default();
        Ok(())
    }

    /// The chunks for `spans`, whose first row is row `start` of the pass.
    fn embed(&self, mut start: usize, spans: Vec<RowSpan>) -> Result<Vec<Chunk>> {
        let (model, width) = (&self.model.0, self.model.0.common().hidden);
        let (mut chunks, mut parts, mut rows) = (Vec::new(), Vec::new(), 0);
        let mut left: usize = spans.iter().map(|span| span.rows(width)).sum();
        for span in &spans {
            let mut done = 0;
            while done < span.rows(width) {
                let count = (span.rows(width) - done).min(self.chunk_rows - rows);
                let upload = |all: &[f32], first: usize| {
                    model.ops.upload(all[(first + done) * width..][..count * width].to_vec(), width)
                };
                parts.push(match span {
                    RowSpan::Ids(ids) => self.look_up(&ids[done..][..count])?,
                    RowSpan::Embeddings(all) => upload(all, 0)?,
                    RowSpan::Image(span) => match &span.rows {
                        Some(all) => upload(all, span.taken.start)?,
                        None => return Err(Error::Internal("an image has no rows".into())),
                    },
                });
                (done, rows, left) = (done + count, rows + count, left - count);
                if rows == self.chunk_rows || left == 0 {
                    let mut sum = model
                        .graph
                        .enter(&model.ops, model.ops.join(&std::mem::take(&mut parts))?)?;
                    if self.spills() {
                        sum = model.ops.to_ram(&sum)?;
                    }
                    let residual = Residual { blocks: Vec::new(), sum };
                    chunks.push(Chunk { rows: start..start + rows, layer: 0, residual });
                    (start, rows) = (start + rows, 0);
                }
            }
        }
        Ok(chunks)
    }

    /// Each embedding is read once, however often its token occurs.
    fn look_up(&self, ids: &[u32]) -> Result<Tensor> {
        let (model, mut distinct) = (&self.model.0, ids.to_vec());
        distinct.sort_unstable();
        distinct.dedup();
        let read = |ids: &[u32]| -> Result<Tensor> {
            let mut values = Vec::with_capacity(ids.len() * model.common().hidden);
            model.graph.embedding().read_rows(ids, &mut values)?;
            Ok(model.ops.upload(values, model.common().hidden)?)
        };
        let table = model
            .ops
            .join(&distinct.chunks(ROWS_AT_ONCE).map(read).collect::<Result<Vec<_>>>()?)?;
        let place = |id: &u32| distinct.partition_point(|other| other < id) as u32;
        let places: Vec<_> = ids.iter().map(place).collect();
        Ok(model.ops.select(&table, &places)?)
    }
}
