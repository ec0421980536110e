//! How much memory sequences and passes take.

use deltafin_kernels::KvCache;

use crate::batch::{GPU_TILE_ROWS, TILE_ROWS};
use crate::graph::Graph;
use crate::sequence::LayerState;

const FLOAT: u64 = size_of::<f32>() as u64;

/// In bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Costs {
    /// The recurrent state, and its copy at the mark.
    fixed: u64,
    position: u64,
    staged_row: u64,
    row: u64,
    tile_row: u64,
    logit_row: u64,
    /// For a GPU's attention scores, which stop growing at `TILE_ROWS`.
    scores_row: u64,
    pub(crate) tile_rows: usize,
}

impl Costs {
    pub(crate) fn of(graph: &dyn Graph, on_gpu: bool) -> Self {
        let outline = graph.outline();
        let row = outline.row_floats as u64 * FLOAT;
        let mut costs = Self {
            row,
            tile_row: outline.tile_floats as u64 * FLOAT,
            // The row's copy of the stream, the head's output, and the caller's copy of that.
            logit_row: row + 2 * outline.common.vocab as u64 * FLOAT,
            tile_rows: TILE_ROWS,
            ..Self::default()
        };
        for layer in graph.empty_state() {
            match layer {
                LayerState::Cached(cache) => costs.position += cache.bytes_per_position() as u64,
                LayerState::Recurrent(layer) => {
                    costs.fixed += 2 * layer.weights.state_bytes() as u64;
                    costs.staged_row += layer.weights.input_bytes() as u64;
                }
            }
        }
        if on_gpu {
            // Each expert's output for a row is kept until the last has come.
            let width = outline.experts.as_ref().map_or(0, |spec| spec.width());
            costs.row += (outline.top_k * width) as u64 * FLOAT;
            costs.position += costs.position / KvCache::SLACK_ONE_IN as u64;
            (costs.scores_row, costs.tile_rows) = (4 * costs.tile_row, GPU_TILE_ROWS);
        }
        costs
    }

    /// A card's allocator leaves gaps between a pass's large tensors, as they come and go.
    pub(crate) fn with_gaps(self) -> Self {
        Self { row: self.row + self.row / 8, tile_row: self.tile_row + self.tile_row / 8, ..self }
    }

    pub(crate) fn sequence(&self, positions: usize, staged: usize) -> u64 {
        let positions = positions.next_multiple_of(KvCache::PAGE) as u64;
        self.fixed + positions * self.position + staged as u64 * self.staged_row
    }

    pub(crate) fn pass(&self, rows: usize, logits: usize) -> u64 {
        rows as u64 * self.row
            + rows.min(self.tile_rows) as u64 * self.tile_row
            + rows.min(TILE_ROWS) as u64 * self.scores_row
            + logits as u64 * self.logit_row
    }
}

/// The largest count up to `limit` that `fits`, or 0. Whatever is below a count that fits, fits.
pub(crate) fn most(limit: usize, fits: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut high) = (0, limit);
    while low < high {
        let middle = high - (high - low) / 2;
        (low, high) = if fits(middle) { (middle, high) } else { (low, middle - 1) };
    }
    low
}
