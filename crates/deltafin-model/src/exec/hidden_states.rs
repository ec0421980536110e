//! A model's inner states, for a drafter that reads them.

use candle_core::Tensor;

use crate::memory::budget::Lease;
use crate::{Model, Result};

/// The running sums of one feed's rows, staged ones included, after each
/// [captured](crate::Feed::capture_hidden) layer.
pub struct HiddenStates {
    /// The position of the first row.
    pub(crate) start: usize,
    pub(crate) rows: usize,
    pub(crate) sums: Vec<Tensor>,
    _memory: Lease,
}

impl HiddenStates {
    /// Claims the memory for `layers` sums.
    pub(crate) fn new(model: &Model, start: usize, rows: usize, layers: usize) -> Result<Self> {
        let mut memory = model.0.working.lease();
        memory.resize(Self::bytes(model, rows, layers))?;
        Ok(Self { start, rows, sums: Vec::new(), _memory: memory })
    }

    pub(crate) fn bytes(model: &Model, rows: usize, layers: usize) -> u64 {
        (rows * layers * model.0.common().hidden * size_of::<f32>()) as u64
    }
}
