//! What a model remembers of one sequence.

use crate::memory::budget::Lease;
use crate::state::LayerState;
use crate::{Error, Model, Result};

/// The state of one sequence: all that a [`Pass`](crate::Pass) needs to continue it.
pub struct Sequence {
    pub(crate) model: Model,
    pub(crate) layers: Vec<Box<dyn LayerState>>,
    len: usize,
    pub(crate) staged: usize,
    /// The length at which the recurrent layers were copied; 0 needs no copy.
    rollback_point: usize,
    lease: Lease,
}

impl Sequence {
    pub(crate) fn new(model: Model) -> Self {
        let (layers, lease) = (model.0.graph.empty_state(), model.0.budgets.working.lease());
        Self { model, layers, len: 0, staged: 0, rollback_point: 0, lease }
    }

    /// How many positions it holds, not counting staged ones.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it is at its start.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Keeps the first `rows` of those that the last pass staged. The others leave no trace. If a GPU
    /// fails meanwhile, it falls back as after an [abandoned](crate::Pass::abandon) pass.
    pub fn commit(&mut self, rows: usize) -> Result<()> {
        if rows > self.staged {
            return Err(Error::Invalid(format!(
                "cannot commit {rows} rows, since {} are staged; commit fewer",
                self.staged
            )));
        }
        (self.len, self.staged) = (self.len + rows, 0);
        let (ops, len) = (&self.model.0.ops, self.len);
        let losses = ops.losses();
        let replayed = self.layers.iter_mut().try_for_each(|layer| layer.commit(ops, len, rows));
        replayed.and_then(|()| Ok(ops.confirm(losses)?)).inspect_err(|_| self.recover())?;
        self.reserve(0, 0)
    }

    /// Copies the recurrent state (465 MB in K3), so that [`rewind`](Self::rewind) can return to
    /// this length. It replaces any earlier rollback point.
    pub fn set_rollback_point(&mut self) {
        self.rollback_point = self.len;
        for layer in &mut self.layers {
            layer.set_rollback_point();
        }
    }

    /// Drops staged rows and goes back to at most `len` positions, and returns how many are left.
    /// K3 can only stay where it is or return to its rollback point or its start. Other models stop
    /// anywhere.
    pub fn rewind(&mut self, len: usize) -> usize {
        self.cut(len.min(self.len), len < self.len)
    }

    pub(crate) fn clear_rollback_point(&mut self) {
        self.rollback_point = 0;
        for layer in &mut self.layers {
            layer.clear_rollback_point();
        }
    }

    /// Undoes a pass that stopped between layers.
    pub(crate) fn recover(&mut self) {
        self.cut(self.len, true);
    }

    /// `must_roll_back` says that the recurrence has gone beyond `len`.
    fn cut(&mut self, len: usize, must_roll_back: bool) -> usize {
        if len < self.rollback_point {
            self.clear_rollback_point();
        }
        let is_recurrent = self.is_recurrent();
        self.shorten(if must_roll_back && is_recurrent { self.rollback_point } else { len });
        if must_roll_back {
            for layer in &mut self.layers {
                layer.roll_back();
            }
        }
        self.len
    }

    /// Drops staged rows and the positions beyond `len`, and leaves the recurrence as it is.
    pub(super) fn shorten(&mut self, len: usize) {
        (self.len, self.staged) = (self.len.min(len), 0);
        for layer in &mut self.layers {
            layer.truncate(self.len);
        }
        // A GPU's attention caches keep their room until the next pass.
        if self.len == 0 || self.model.0.ops.gpu().is_none() {
            self.lease.shrink(self.model.0.plan.costs.sequence(self.len, 0));
        }
    }

    pub(crate) fn is_recurrent(&self) -> bool {
        self.layers.iter().any(|layer| layer.sizes().recurrent > 0)
    }

    /// Claims the memory for `rows` more positions, of which `staged` are staged.
    pub(crate) fn reserve(&mut self, rows: usize, staged: usize) -> Result<()> {
        self.lease.resize(self.model.0.plan.costs.sequence(self.len + rows, staged))?;
        for layer in &mut self.layers {
            layer.expect(self.len + rows);
        }
        Ok(())
    }

    pub(crate) fn leased(&self) -> u64 {
        self.lease.bytes
    }

    /// Records a finished pass.
    pub(crate) fn grow(&mut self, rows: usize, staged: usize) {
        (self.len, self.staged) = (self.len + rows - staged, staged);
    }
}
