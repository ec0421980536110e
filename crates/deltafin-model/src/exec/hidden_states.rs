//! A model's inner states, for a drafter that reads them.

use std::ops::Range;

use candle_core::Tensor;
use deltafin_kernels::Backend;

use crate::memory::budget::Lease;
use crate::{Model, Result};

/// The running sums of one feed's rows, staged ones included, after each
/// [captured](crate::Feed::capture_hidden) layer.
pub struct HiddenStates {
    /// The position of the first row.
    pub(crate) start: usize,
    pub(crate) rows: usize,
    /// For each layer, its rows in the pieces in which they were computed.
    pub(crate) sums: Vec<Vec<Tensor>>,
    row_bytes: u64,
    memory: Lease,
}

impl HiddenStates {
    /// It has no rows yet. They will be `in_ram`, or else where the model computes.
    pub(crate) fn new(model: &Model, start: usize, layers: usize, in_ram: bool) -> Self {
        let budgets = &model.0.budgets;
        let memory = if in_ram { budgets.ram.lease() } else { budgets.working.lease() };
        let row_bytes = layers as u64 * model.0.plan.costs.hidden_row;
        Self { start, rows: 0, sums: vec![Vec::new(); layers], row_bytes, memory }
    }

    /// Claims the memory for `rows`.
    pub(crate) fn reserve(&mut self, rows: usize) -> Result<()> {
        self.memory.resize(rows as u64 * self.row_bytes)?;
        self.rows = rows;
        Ok(())
    }

    /// Drops what has been captured beyond the first `rows`.
    pub(crate) fn truncate(&mut self, rows: usize) -> Result<()> {
        for pieces in &mut self.sums {
            *pieces = within(pieces, 0..rows)?;
        }
        Ok(())
    }

    /// These rows of every layer, side by side on the device.
    pub(crate) fn joined(&self, ops: &Backend, rows: Range<usize>) -> Result<Tensor> {
        let layers = self.sums.iter().map(|pieces| ops.join(&within(pieces, rows.clone())?));
        Ok(ops.to_device(&ops.join_columns(&layers.collect::<Result<Vec<_>, _>>()?)?)?)
    }
}

/// The parts of consecutive `pieces` that lie in `rows`.
fn within(pieces: &[Tensor], rows: Range<usize>) -> candle_core::Result<Vec<Tensor>> {
    let (mut start, mut parts) = (0, Vec::new());
    for piece in pieces {
        let end = start + piece.dim(0)?;
        let part = rows.start.max(start)..rows.end.min(end);
        if !part.is_empty() {
            parts.push(piece.narrow(0, part.start - start, part.len())?);
        }
        start = end;
    }
    Ok(parts)
}
