//! What a model's graph is, and the parts that all graphs share. A graph knows no files or threads.

use candle_core::Tensor;
use deltafin_kernels::{Activation, Backend, Matrix, Routes, Vector};
use deltafin_storage::{ExpertSpec, Table};

use crate::Result;
use crate::batch::Batch;
use crate::catalog::{Catalog, Linear};
use crate::config::ConfigFile;
use crate::experts::LayerExperts;
use crate::sequence::LayerState;
use crate::spine::Stage;

/// A model's maths, a layer at a time.
pub(crate) trait Graph: Send + Sync {
    fn outline(&self) -> &Outline;

    fn embedding(&self) -> &Table;

    fn head(&self) -> Linear;

    /// Each layer's state before the first token.
    fn empty_state(&self) -> Vec<LayerState>;

    /// The first value of the running sum.
    fn enter(&self, embeddings: Tensor) -> Result<Tensor> {
        Ok(embeddings)
    }

    /// The routes that a layer would choose if `stream` were its router's input. Only a hint.
    fn guess(&self, cx: &Context<'_>, index: usize, stream: &Stream) -> Result<Option<Routes>>;

    fn layer(
        &self,
        cx: &Context<'_>,
        index: usize,
        stream: &mut Stream,
        batch: &mut Batch,
    ) -> Result<()>;

    fn logits(&self, cx: &Context<'_>, stream: &Stream) -> Result<Tensor>;
}

/// The settings that every family spells alike.
#[derive(Clone, Copy)]
pub(crate) struct Common {
    pub(crate) vocab: usize,
    pub(crate) hidden: usize,
    pub(crate) layers: usize,
    pub(crate) max_positions: usize,
    pub(crate) eps: f32,
}

impl Common {
    pub(crate) fn read(file: &ConfigFile) -> Result<Self> {
        Ok(Self {
            vocab: file.size("vocab_size")?,
            hidden: file.size("hidden_size")?,
            layers: file.within("num_hidden_layers", 1, 1024)?,
            max_positions: file.size("max_position_embeddings")?,
            eps: file.positive("rms_norm_eps")?,
        })
    }
}

/// What the code around a graph must know of it.
pub(crate) struct Outline {
    pub(crate) common: Common,
    pub(crate) experts: Option<ExpertSpec>,
    pub(crate) top_k: usize,
    /// The most floats that each row of a pass holds at once.
    pub(crate) row_floats: usize,
    /// The most floats that each row of one tile holds beyond that.
    pub(crate) tile_floats: usize,
}

/// What the rows of a pass carry from layer to layer, each `[rows, hidden]`.
pub(crate) struct Stream {
    /// K3's finished AttnRes blocks.
    pub(crate) blocks: Vec<Tensor>,
    pub(crate) sum: Tensor,
}

impl Stream {
    pub(crate) fn add(&mut self, cx: &Context<'_>, y: Tensor) -> Result<()> {
        self.sum = cx.ops.add(&self.sum, &y)?;
        Ok(())
    }

    pub(crate) fn select(&self, rows: &Tensor) -> Result<Self> {
        let blocks = self.blocks.iter().map(|block| block.index_select(rows, 0));
        Ok(Self { blocks: blocks.collect::<Result<_, _>>()?, sum: self.sum.index_select(rows, 0)? })
    }
}

/// What a layer computes with.
pub(crate) struct Context<'a> {
    pub(crate) ops: &'a Backend,
    pub(crate) stage: Stage<'a>,
    pub(crate) experts: LayerExperts<'a>,
}

impl Context<'_> {
    pub(crate) fn matrix(&self, linear: Linear) -> Result<Matrix<'_>> {
        self.stage.matrix(linear)
    }

    pub(crate) fn linear(&self, x: &Tensor, linear: Linear) -> Result<Tensor> {
        Ok(self.ops.linear(x, self.matrix(linear)?)?)
    }

    pub(crate) fn linears<const N: usize>(
        &self,
        x: &Tensor,
        linears: [Linear; N],
    ) -> Result<[Tensor; N]> {
        let mut matrices = [self.matrix(linears[0])?; N];
        for (matrix, linear) in matrices.iter_mut().zip(linears) {
            *matrix = self.matrix(linear)?;
        }
        Ok(self.ops.linears(x, matrices)?)
    }
}

/// `weight ⊙ x / sqrt(mean(x²) + eps)`
pub(crate) struct Norm {
    weight: Vector,
    pub(crate) eps: f32,
}

impl Norm {
    pub(crate) fn new(catalog: &mut Catalog, name: &str, width: usize, eps: f32) -> Result<Self> {
        Ok(Self { weight: catalog.vector(&format!("{name}.weight"), &[width])?.into(), eps })
    }

    pub(crate) fn forward(&self, cx: &Context<'_>, x: &Tensor) -> Result<Tensor> {
        Ok(cx.ops.rms_norm(x, &self.weight, self.eps)?)
    }
}

/// `down · activation(gate·x, up·x)`
pub(crate) struct Mlp {
    gate: Linear,
    up: Linear,
    down: Linear,
    pub(crate) activation: Activation,
}

impl Mlp {
    pub(crate) fn new(
        catalog: &mut Catalog,
        name: &str,
        (hidden, inner): (usize, usize),
        activation: Activation,
    ) -> Result<Self> {
        Ok(Self {
            gate: catalog.linear(&format!("{name}.gate_proj"), inner, hidden)?,
            up: catalog.linear(&format!("{name}.up_proj"), inner, hidden)?,
            down: catalog.linear(&format!("{name}.down_proj"), hidden, inner)?,
            activation,
        })
    }

    pub(crate) fn forward(&self, cx: &Context<'_>, x: &Tensor) -> Result<Tensor> {
        let (gate, up, down) = (cx.matrix(self.gate)?, cx.matrix(self.up)?, cx.matrix(self.down)?);
        Ok(cx.ops.mlp(x, deltafin_kernels::Mlp { gate, up, down }, self.activation)?)
    }
}
