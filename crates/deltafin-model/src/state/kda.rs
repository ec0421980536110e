//! KDA's state: a recurrence, which cannot be rewound.

use std::sync::Arc;

use candle_core::Tensor;
use deltafin_kernels::{Backend, KdaInput, KdaState, KdaWeights, Saved};

use super::batch::Tile;
use super::{LayerState, SavedLayers};
use crate::memory::costs::StateSizes;
use crate::{Error, Result};

pub(crate) struct Recurrent {
    weights: Arc<KdaWeights>,
    state: KdaState,
    rollback_point: KdaState,
    /// The inputs of the staged rows, from which `commit` replays those that are kept.
    staged: Option<KdaInput>,
    /// The states at the latest pass's snapshot positions.
    snapshots: Vec<Saved>,
}

impl Recurrent {
    pub(crate) fn new(weights: Arc<KdaWeights>) -> Self {
        Self {
            weights,
            state: KdaState::default(),
            rollback_point: KdaState::default(),
            staged: None,
            snapshots: Vec::new(),
        }
    }

    fn advance(&mut self, ops: &Backend, input: KdaInput, is_staged: bool) -> Result<Tensor> {
        if !is_staged {
            return Ok(ops.kda(&input, &self.weights, &mut self.state)?);
        }
        // Copied, because a view would keep the whole tile alive.
        let input = self.staged.insert(input.map(|view| ops.copy(view))?);
        Ok(ops.kda(input, &self.weights, &mut self.state.clone())?)
    }
}

impl LayerState for Recurrent {
    fn sizes(&self) -> StateSizes {
        StateSizes {
            position: 0,
            recurrent: self.weights.state_bytes() as u64,
            staged_row: self.weights.input_bytes() as u64,
        }
    }

    fn commit(&mut self, ops: &Backend, _: usize, rows: usize) -> Result<()> {
        if let Some(input) = self.staged.take()
            && rows > 0
        {
            self.advance(ops, input.map(|all| all.narrow(0, 0, rows))?, false)?;
        }
        Ok(())
    }

    fn truncate(&mut self, _: usize) {
        self.staged = None;
        self.snapshots.clear();
    }

    fn set_rollback_point(&mut self) {
        self.rollback_point.clone_from(&self.state);
    }

    fn clear_rollback_point(&mut self) {
        self.rollback_point = KdaState::default();
    }

    fn roll_back(&mut self) {
        self.state.clone_from(&self.rollback_point);
    }

    fn save_recurrence(&self, ops: &Backend) -> Result<Option<Saved>> {
        Ok(Some(self.state.save(ops, &self.weights)?))
    }

    fn take_snapshots(&mut self) -> Vec<Saved> {
        std::mem::take(&mut self.snapshots)
    }

    fn return_to_snapshot(&mut self, ops: &Backend, _: usize, snapshots: usize) -> Result<()> {
        self.snapshots.truncate(snapshots);
        let missing =
            || Error::Internal("a layer lacks the snapshot that it is to return to".into());
        self.state =
            KdaState::restore(ops, &self.weights, self.snapshots.last().ok_or_else(missing)?)?;
        Ok(())
    }

    fn restore_recurrence(&mut self, ops: &Backend, saved: &mut SavedLayers<'_>) -> Result<()> {
        self.restore(ops, saved)
    }

    fn restore(&mut self, ops: &Backend, saved: &mut SavedLayers<'_>) -> Result<()> {
        self.state = KdaState::restore(ops, &self.weights, saved.next_recurrence()?)?;
        Ok(())
    }
}

impl Tile<'_> {
    /// Runs the KDA recurrence of each row's sequence.
    pub(crate) fn recur(&mut self, ops: &Backend, input: KdaInput) -> Result<Tensor> {
        self.by_segment(ops, |layer: &mut Recurrent, segment| {
            let out = layer.advance(ops, input.map(|rows| segment.of(rows))?, segment.is_staged)?;
            if segment.ends_at_snapshot {
                layer.snapshots.push(layer.state.save(ops, &layer.weights)?);
            }
            Ok(out)
        })
    }
}
