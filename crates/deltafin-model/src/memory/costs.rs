//! How much memory sequences and passes take.

use deltafin_kernels::{Gpu, KvCache};

const FLOAT: u64 = size_of::<f32>() as u64;

/// Attention's temporaries are many times wider than the trunk, so it takes this many rows at once.
pub(crate) const TILE_ROWS: usize = 192;

/// The same on a GPU, which needs more rows to keep all its processors busy.
pub(crate) const GPU_TILE_ROWS: usize = 1024;

/// The size of a layer's state, or of all layers', in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct StateSizes {
    /// The part that grows with each position.
    pub(crate) position: u64,
    /// The part that does not grow, and cannot be rewound.
    pub(crate) recurrent: u64,
    /// What is kept of each staged row.
    pub(crate) staged_row: u64,
}

impl std::iter::Sum for StateSizes {
    fn sum<I: Iterator<Item = Self>>(layers: I) -> Self {
        layers.fold(Self::default(), |all, layer| Self {
            position: all.position + layer.position,
            recurrent: all.recurrent + layer.recurrent,
            staged_row: all.staged_row + layer.staged_row,
        })
    }
}

/// The floats that each row of a pass holds.
pub(crate) struct RowFloats {
    /// At most, within a layer.
    pub(crate) in_layer: usize,
    /// Those among them that it carries from layer to layer.
    pub(crate) carried: usize,
    /// Beyond that, while it is in attention's tile.
    pub(crate) tile: usize,
    pub(crate) hidden: usize,
    pub(crate) vocab: usize,
    /// The outputs of all its experts.
    pub(crate) expert_outputs: usize,
}

/// In bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Costs {
    /// The recurrent state, and its copy at the rollback point.
    fixed: u64,
    position: u64,
    staged_row: u64,
    row: u64,
    pub(crate) carried_row: u64,
    /// For each layer whose hidden states are captured.
    pub(crate) hidden_row: u64,
    tile_row: u64,
    logit_row: u64,
    /// For a GPU's attention scores. Only one layer runs at a time, so a plan counts them once.
    pub(crate) scores: u64,
    pub(crate) tile_rows: usize,
    /// The most rows that go through a layer together.
    pub(crate) chunk_rows: usize,
    /// The cache that holds one layer's experts. `None` if the cache may not be that large.
    pub(crate) layer_experts: Option<u64>,
}

impl Costs {
    pub(crate) fn new(layers: &[StateSizes], floats: RowFloats, on_gpu: bool) -> Self {
        let state: StateSizes = layers.iter().copied().sum();
        let row = floats.in_layer as u64 * FLOAT;
        let mut costs = Self {
            fixed: 2 * state.recurrent,
            position: state.position,
            staged_row: state.staged_row,
            row,
            carried_row: floats.carried as u64 * FLOAT,
            hidden_row: floats.hidden as u64 * FLOAT,
            tile_row: floats.tile as u64 * FLOAT,
            // The row's copy of the residual stream, the head's output, and the caller's copy of that.
            logit_row: row + 2 * floats.vocab as u64 * FLOAT,
            scores: 0,
            tile_rows: TILE_ROWS,
            chunk_rows: usize::MAX,
            layer_experts: None,
        };
        if on_gpu {
            // Each expert's output for a row is kept until the last has come, and a matmul's input
            // is there as digits too.
            costs.row += (floats.expert_outputs + floats.hidden) as u64 * FLOAT;
            costs.chunk_rows = (Gpu::MOST_ELEMENTS - 1) / floats.expert_outputs.max(floats.hidden);
            // While a layer's entries move to a larger tensor, they are there twice.
            costs.position += layers.iter().map(|layer| layer.position).max().unwrap_or(0);
            costs.position += costs.position / KvCache::SLACK_ONE_IN as u64;
            (costs.scores, costs.tile_rows) =
                (4 * TILE_ROWS as u64 * costs.tile_row, GPU_TILE_ROWS);
        }
        costs
    }

    /// A GPU's allocator leaves gaps between a pass's large tensors, as they come and go.
    pub(crate) fn with_gaps(self) -> Self {
        Self { row: self.row + self.row / 8, tile_row: self.tile_row + self.tile_row / 8, ..self }
    }

    pub(crate) fn keeping(self, layer_experts: Option<u64>) -> Self {
        Self { layer_experts, ..self }
    }

    pub(crate) fn sequence(&self, positions: usize, staged: usize) -> u64 {
        let positions = positions.next_multiple_of(KvCache::PAGE) as u64;
        self.fixed + positions * self.position + staged as u64 * self.staged_row
    }

    pub(crate) fn pass(&self, rows: usize, logits: usize) -> u64 {
        rows as u64 * self.row
            + rows.min(self.tile_rows) as u64 * self.tile_row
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
