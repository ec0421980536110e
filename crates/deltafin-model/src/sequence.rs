//! What a model remembers of one sequence.

use std::sync::Arc;

use candle_core::Tensor;
use deltafin_kernels::{Backend, KdaInput, KdaState, KdaWeights, KvCache, Saved};

use crate::ledger::Lease;
use crate::{Error, Model, Result};

#[derive(Clone)]
pub(crate) enum LayerState {
    Recurrent(Recurrent),
    Cached(KvCache),
}

/// A KDA layer's state, which cannot be rewound.
#[derive(Clone)]
pub(crate) struct Recurrent {
    pub(crate) weights: Arc<KdaWeights>,
    state: KdaState,
    /// The state at the sequence's mark.
    marked: KdaState,
    /// The inputs of the staged rows, from which `commit` replays those that are kept.
    staged: Option<KdaInput>,
    /// The states that the latest pass was asked to keep.
    pub(crate) kept: Vec<Saved>,
}

impl Recurrent {
    pub(crate) fn new(weights: Arc<KdaWeights>) -> Self {
        let (state, marked, staged, kept) = Default::default();
        Self { weights, state, marked, staged, kept }
    }

    pub(crate) fn save(&self, ops: &Backend) -> Result<Saved> {
        Ok(self.state.save(ops, &self.weights)?)
    }

    pub(crate) fn restore(&mut self, ops: &Backend, saved: &Saved) -> Result<()> {
        self.state = KdaState::restore(ops, &self.weights, saved)?;
        Ok(())
    }

    pub(crate) fn advance(
        &mut self,
        ops: &Backend,
        input: KdaInput,
        staged: bool,
    ) -> Result<Tensor> {
        if !staged {
            return Ok(ops.kda(&input, &self.weights, &mut self.state)?);
        }
        // Copied, because a view would keep the whole tile alive.
        let input = self.staged.insert(input.map(Tensor::force_contiguous)?);
        Ok(ops.kda(input, &self.weights, &mut self.state.clone())?)
    }
}

/// The state of one sequence: all that a [`Pass`](crate::Pass) needs to continue it.
pub struct Sequence {
    pub(crate) model: Model,
    pub(crate) layers: Vec<LayerState>,
    len: usize,
    pub(crate) staged: usize,
    /// The length at which the recurrent layers were copied; 0 needs no copy.
    mark: usize,
    lease: Lease,
}

impl Sequence {
    pub(crate) fn new(model: Model) -> Self {
        let (layers, lease) = (model.0.graph.empty_state(), model.0.ledger.lease());
        Self { model, layers, len: 0, staged: 0, mark: 0, lease }
    }

    /// How many positions it holds, not counting staged ones.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it is at its start.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Keeps the first `rows` of those that the last pass staged. The others leave no trace.
    pub fn commit(&mut self, rows: usize) -> Result<()> {
        if rows > self.staged {
            return Err(Error::Invalid(format!(
                "cannot commit {rows} rows, since {} are staged; commit fewer",
                self.staged
            )));
        }
        (self.len, self.staged) = (self.len + rows, 0);
        for layer in &mut self.layers {
            match layer {
                LayerState::Cached(cache) => cache.truncate(self.len),
                LayerState::Recurrent(layer) => {
                    if let Some(input) = layer.staged.take().filter(|_| rows > 0) {
                        layer.advance(
                            &self.model.0.ops,
                            input.map(|all| all.narrow(0, 0, rows))?,
                            false,
                        )?;
                    }
                }
            }
        }
        self.reserve(0, 0)
    }

    /// Copies the recurrent state (465 MB in K3), so that [`rewind`](Self::rewind) can return to
    /// this length. It replaces any earlier mark.
    pub fn mark(&mut self) {
        self.mark = self.len;
        for layer in &mut self.layers {
            if let LayerState::Recurrent(layer) = layer {
                layer.marked.clone_from(&layer.state);
            }
        }
    }

    /// Drops staged rows and goes back to at most `len` positions, and returns how many are left.
    /// K3 can only stay where it is or return to its mark or its start. Other models stop anywhere.
    pub fn rewind(&mut self, len: usize) -> usize {
        self.cut(len.min(self.len), len < self.len)
    }

    pub(crate) fn drop_mark(&mut self) {
        self.mark = 0;
        for layer in &mut self.layers {
            if let LayerState::Recurrent(layer) = layer {
                layer.marked = KdaState::default();
            }
        }
    }

    /// Undoes a pass that stopped between layers.
    pub(crate) fn recover(&mut self) {
        self.cut(self.len, true);
    }

    fn cut(&mut self, len: usize, restore: bool) -> usize {
        let recurrent = self.layers.iter().any(|layer| matches!(layer, LayerState::Recurrent(_)));
        let forget = len < self.mark;
        self.mark = if forget { 0 } else { self.mark };
        (self.len, self.staged) = (if restore && recurrent { self.mark } else { len }, 0);
        for layer in &mut self.layers {
            match layer {
                LayerState::Cached(cache) => cache.truncate(self.len),
                LayerState::Recurrent(layer) if forget => {
                    *layer = Recurrent::new(Arc::clone(&layer.weights))
                }
                LayerState::Recurrent(layer) => {
                    (layer.staged, layer.kept) = (None, Vec::new());
                    if restore {
                        layer.state.clone_from(&layer.marked);
                    }
                }
            }
        }
        self.lease.shrink(self.model.0.plan.costs.sequence(self.len, 0));
        self.len
    }

    /// Claims the memory for `rows` more positions, of which `staged` are staged.
    pub(crate) fn reserve(&mut self, rows: usize, staged: usize) -> Result<()> {
        self.lease.resize(self.model.0.plan.costs.sequence(self.len + rows, staged))
    }

    pub(crate) fn leased(&self) -> u64 {
        self.lease.bytes
    }

    /// Records a finished pass.
    pub(crate) fn grow(&mut self, rows: usize, staged: usize) {
        (self.len, self.staged) = (self.len + rows - staged, staged);
    }
}
