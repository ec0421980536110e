//! What a model's graph is, and the parts that all graphs share. A graph knows no files or threads.

use candle_core::Tensor;
use deltafin_kernels::{Activation, Backend, Matrix, Routing, Vector};
use deltafin_storage::{ExpertSpec, Table};

use super::catalog::{Catalog, Linear};
use super::config::ConfigFile;
use crate::Result;
use crate::memory::costs::{Costs, RowFloats, StateSizes};
use crate::state::LayerState;
use crate::state::batch::Batch;

/// A model's maths, a layer at a time.
pub(crate) trait Graph: Send + Sync {
    fn shape(&self) -> &ModelShape;

    fn embedding(&self) -> &Table;

    fn head(&self) -> Linear;

    /// Each layer's state before the first token.
    fn empty_state(&self) -> Vec<Box<dyn LayerState>>;

    /// The first value of the running sum.
    fn enter(&self, _ops: &Backend, embeddings: Tensor) -> Result<Tensor> {
        Ok(embeddings)
    }

    /// The routes that a layer would choose if `residual` were its router's input. Only prefetch uses it.
    fn predict_routes(
        &self,
        cx: &Context<'_>,
        index: usize,
        residual: &Residual,
    ) -> Result<Option<Routing>>;

    fn layer(
        &self,
        cx: &Context<'_>,
        index: usize,
        residual: &mut Residual,
        batch: &mut Batch<'_>,
        experts: &mut dyn RoutedExperts,
    ) -> Result<()>;

    fn logits(&self, cx: &Context<'_>, residual: &Residual) -> Result<Tensor>;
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
pub(crate) struct ModelShape {
    pub(crate) common: Common,
    pub(crate) experts: Option<ExpertSpec>,
    pub(crate) top_k: usize,
    /// The most floats that each row of a pass holds at once.
    pub(crate) row_floats: usize,
    /// Those among them that are in its [`Residual`].
    pub(crate) residual_floats: usize,
    /// The most floats that each row of one tile holds beyond that.
    pub(crate) tile_floats: usize,
    /// The arithmetic operations of attention for one row and one earlier position, in all layers.
    pub(crate) attention_flops: usize,
}

impl dyn Graph {
    /// The sizes of all layers' states together.
    pub(crate) fn state_sizes(&self) -> StateSizes {
        self.empty_state().iter().map(|layer| layer.sizes()).sum()
    }

    pub(crate) fn costs(&self, on_gpu: bool) -> Costs {
        let ModelShape { common, experts, top_k, row_floats, residual_floats, tile_floats, .. } =
            self.shape();
        let floats = RowFloats {
            in_layer: *row_floats,
            carried: *residual_floats,
            hidden: common.hidden,
            tile: *tile_floats,
            vocab: common.vocab,
            expert_outputs: top_k * experts.as_ref().map_or(0, ExpertSpec::width),
        };
        let layers: Vec<_> = self.empty_state().iter().map(|layer| layer.sizes()).collect();
        Costs::new(&layers, floats, on_gpu)
    }
}

/// What the rows of a pass carry from layer to layer, each `[rows, hidden]`.
pub(crate) struct Residual {
    /// K3's finished AttnRes blocks.
    pub(crate) blocks: Vec<Tensor>,
    pub(crate) sum: Tensor,
}

impl Residual {
    pub(crate) fn add(&mut self, cx: &Context<'_>, y: Tensor) -> Result<()> {
        self.sum = cx.ops.add(&self.sum, &y)?;
        Ok(())
    }

    /// Applies `change` to each of its tensors.
    pub(crate) fn map(
        &self,
        change: impl Fn(&Tensor) -> candle_core::Result<Tensor>,
    ) -> Result<Self> {
        let blocks = self.blocks.iter().map(&change).collect::<Result<_, _>>()?;
        Ok(Self { blocks, sum: change(&self.sum)? })
    }
}

/// The matrices of the layer that is running, wherever they are.
pub(crate) trait Matrices {
    fn matrix(&self, linear: Linear) -> Result<Matrix<'_>>;

    /// Whether a GPU leaves any of them to the CPU.
    fn is_split(&self) -> bool;
}

/// The routed experts of the layer that is running, wherever they are.
pub(crate) trait RoutedExperts {
    /// Starts reading each chosen expert, once however many rows chose it.
    fn request(&mut self, routing: Routing) -> Result<()>;

    /// `Σₑ weightₑ · expertₑ(x)` for each row, over the experts that were requested.
    fn mix(&mut self, x: Tensor, activation: Activation) -> Result<Tensor>;
}

/// What a layer computes with.
pub(crate) struct Context<'a> {
    pub(crate) ops: &'a Backend,
    pub(crate) weights: &'a dyn Matrices,
}

impl Context<'_> {
    pub(crate) fn matrix(&self, linear: Linear) -> Result<Matrix<'_>> {
        self.weights.matrix(linear)
    }

    pub(crate) fn linear(&self, x: &Tensor, linear: Linear) -> Result<Tensor> {
        Ok(self.ops.linear(x, self.matrix(linear)?)?)
    }

    pub(crate) fn scaled(&self, x: &Tensor, factor: f64) -> Result<Tensor> {
        Ok(self.ops.scale(x, factor)?)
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
    eps: f32,
}

impl Norm {
    pub(crate) fn new(catalog: &mut Catalog, name: &str, width: usize, eps: f32) -> Result<Self> {
        Ok(Self { weight: catalog.vector(&format!("{name}.weight"), &[width])?.into(), eps })
    }

    pub(crate) fn forward(&self, cx: &Context<'_>, x: &Tensor) -> Result<Tensor> {
        Ok(cx.ops.rms_norm(x, &self.weight, self.eps)?)
    }

    /// `norm(x) ⊙ σ(gate)`
    pub(crate) fn gated(&self, cx: &Context<'_>, x: &Tensor, gate: &Tensor) -> Result<Tensor> {
        Ok(cx.ops.gated_norm(x, &self.weight, self.eps, gate)?)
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
