//! Memory: what sequences and passes cost, how it is divided at start, and who holds it now.

pub(crate) mod budget;
pub(crate) mod costs;
pub(crate) mod forecast;
pub(crate) mod ladder;
pub(crate) mod plan;
pub(crate) mod prompt;
pub(crate) mod vram;

use deltafin_storage::Encoding;

/// A matrix of the spine.
#[derive(Clone)]
pub(crate) struct MatrixEntry {
    pub(crate) name: String,
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    /// The layer that uses it. The head counts as the layer after the last.
    pub(crate) layer: usize,
    /// Never streamed.
    pub(crate) pinned: bool,
    /// Multiplied by head, which the CPU does not do for a GPU.
    pub(crate) by_head: bool,
    /// BF16 whatever the spine's format. Such a matrix is pinned, since a streamed layer has one format.
    pub(crate) as_released: bool,
}

impl MatrixEntry {
    /// Its own encoding, in a spine of this one.
    pub(crate) fn encoding(&self, spine: Encoding) -> Encoding {
        if self.as_released { Encoding::Bf16 } else { spine }
    }

    pub(crate) fn bytes(&self, encoding: Encoding) -> u64 {
        let row = match self.encoding(encoding) {
            Encoding::Bf16 => 2 * self.cols,
            Encoding::RowInt8 => self.cols + size_of::<f32>(),
        };
        (self.rows * row) as u64
    }
}
