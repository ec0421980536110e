//! Launching the operations in which each row stands alone.

use candle_core::{Result, Tensor, bail};

use super::catalog::{
    ADD, ADD_SUM, BANK_SIZE, Elementwise, GELU_ERF, GELU_TANH, Kernel, MIX_NORM, MOST_EXPERTS,
    MixNorm, RMS_NORM, ROUTE, RmsNorm, Route, SCALE, SHORT_RMS_NORM, SHORT_RUN, SIGMOID_GATE,
    Scale, ShortRmsNorm, TURN, Turn, WIDE,
};
use super::driver::Arg;
use super::{Fence, Gpu, with_bank};
use crate::op::ensure;
use crate::{Gelu, MixWeights, Routes, Scoring, Vector};

/// Routes that a GPU may still be working out: for each row, ids as floats and then weights.
pub(crate) struct Choice {
    gpu: Gpu,
    out: Tensor,
    done: Fence,
}

impl Choice {
    pub(crate) fn is_made(&self) -> bool {
        self.done.has_passed()
    }

    /// The one wait for the GPU within a layer, since the host must fetch the experts.
    pub(crate) fn wait(&self) -> Result<Routes> {
        let top_k = self.out.dim(1)? / 2;
        let mut routes = Routes { top_k, ..Routes::default() };
        for row in self.gpu.fetch(&self.out, &self.done)?.chunks(2 * top_k) {
            routes.ids.extend(row[..top_k].iter().map(|&id| id as u32));
            routes.weights.extend(&row[top_k..]);
        }
        Ok(routes)
    }
}

impl Gpu {
    fn like(&self, x: &Tensor) -> Result<Tensor> {
        let (rows, width) = x.dims2()?;
        self.tensor(rows, width)
    }

    /// With a `gate`, the result is then multiplied by `σ(gate)`.
    pub(crate) fn rms_norm(
        &self,
        x: &Tensor,
        weight: &Vector,
        eps: f32,
        gate: Option<&Tensor>,
    ) -> Result<Tensor> {
        ensure!(!weight.is_empty() && x.dim(1)?.is_multiple_of(weight.len()));
        ensure!(gate.is_none_or(|gate| gate.dims() == x.dims()));
        let (out, runs) = (self.like(x)?, (x.elem_count() / weight.len()) as u32);
        let (width, on_gpu) = (weight.len() as u32, weight.on(self)?);
        if weight.len() <= SHORT_RUN {
            let params = ShortRmsNorm { runs, width, eps, gated: gate.is_some().into() };
            let args = [x, on_gpu, gate.unwrap_or(x), &out].map(Arg::Tensor);
            // SAFETY: x, the gate and `out` are `runs` times as long as the weight.
            return unsafe { self.launch(SHORT_RMS_NORM, &args, params) }.map(|()| out);
        }
        let args = [x, on_gpu, &out].map(Arg::Tensor);
        // SAFETY: as above.
        unsafe { self.launch(RMS_NORM, &args, RmsNorm { runs, width, eps }) }?;
        gate.map_or(Ok(out.clone()), |gate| self.sigmoid_gate(&out, gate))
    }

    pub(crate) fn add(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        self.elementwise(ADD, &[a, b])
    }

    pub(crate) fn add_sum(&self, x: &Tensor, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        self.elementwise(ADD_SUM, &[x, a, b])
    }

    pub(crate) fn sigmoid_gate(&self, x: &Tensor, gate: &Tensor) -> Result<Tensor> {
        self.elementwise(SIGMOID_GATE, &[x, gate])
    }

    pub(crate) fn gelu(&self, x: &Tensor, form: Gelu) -> Result<Tensor> {
        self.elementwise(if form == Gelu::Tanh { GELU_TANH } else { GELU_ERF }, &[x])
    }

    fn elementwise(&self, kernel: &'static Kernel, inputs: &[&Tensor]) -> Result<Tensor> {
        ensure!(inputs.iter().all(|input| input.dims() == inputs[0].dims()));
        let out = self.like(inputs[0])?;
        let args: Vec<_> = inputs.iter().copied().chain([&out]).map(Arg::Tensor).collect();
        // SAFETY: all have this many values.
        unsafe { self.launch(kernel, &args, Elementwise { len: out.elem_count() as u32 }) }?;
        Ok(out)
    }

    pub(crate) fn scale(&self, x: &Tensor, factor: f32) -> Result<Tensor> {
        let (out, len) = (self.like(x)?, x.elem_count() as u32);
        // SAFETY: both have `len` values.
        unsafe { self.launch(SCALE, &[x, &out].map(Arg::Tensor), Scale { len, factor }) }?;
        Ok(out)
    }

    pub(crate) fn mix_and_norm(
        &self,
        blocks: &[Tensor],
        last: &mut Tensor,
        addend: Option<&Tensor>,
        MixWeights { query, norm, eps }: &MixWeights,
    ) -> Result<Tensor> {
        if blocks.len() >= BANK_SIZE {
            bail!("a GPU mixes fewer than {BANK_SIZE} AttnRes blocks; use the CPU");
        }
        let (rows, width) = last.dims2()?;
        ensure!(width == query.len() && width == norm.len());
        ensure!(blocks.iter().chain(addend).all(|input| input.dims() == last.dims()));
        let (sum, out) = (addend.map(|_| self.like(last)).transpose()?, self.like(last)?);
        let bank: Vec<_> = blocks.iter().chain([&*last]).map(Arg::Tensor).collect();
        let (query, norm) = (query.on(self)?, norm.on(self)?);
        let rest = [addend.unwrap_or(last), query, norm, sum.as_ref().unwrap_or(&out), &out];
        let params = MixNorm {
            rows: rows as u32,
            inputs: bank.len() as u32,
            width: width as u32,
            eps: *eps,
            adds: addend.is_some().into(),
        };
        // SAFETY: the inputs, the sum and `out` have one shape, and the weights its width.
        unsafe { self.launch(MIX_NORM, &with_bank(&bank, &rest.map(Arg::Tensor)), params) }?;
        if let Some(sum) = sum {
            *last = sum;
        }
        Ok(out)
    }

    /// Turns the end of each head: `adjacent` pairs, or those that lie half the turned part apart.
    pub(crate) fn turn(
        &self,
        x: &Tensor,
        turns: &Tensor,
        head: usize,
        adjacent: bool,
    ) -> Result<Tensor> {
        let ((rows, width), (turned_rows, turned)) = (x.dims2()?, turns.dims2()?);
        ensure!(rows == turned_rows && (1..=head).contains(&turned) && turned.is_multiple_of(2));
        ensure!(width.is_multiple_of(head));
        let out = self.like(x)?;
        let params = Turn {
            len: x.elem_count() as u32,
            width: width as u32,
            head: head as u32,
            pairs: turned as u32 / 2,
            adjacent: adjacent.into(),
        };
        // SAFETY: each row is whole heads, and has its turns.
        unsafe { self.launch(TURN, &[x, turns, &out].map(Arg::Tensor), params) }?;
        Ok(out)
    }

    pub(crate) fn route(
        &self,
        logits: &Tensor,
        scoring: Scoring<'_>,
        top_k: usize,
    ) -> Result<Choice> {
        let (rows, experts) = logits.dims2()?;
        if experts > MOST_EXPERTS || top_k > WIDE {
            bail!("a GPU chooses up to {WIDE} of {MOST_EXPERTS} experts; use the CPU");
        }
        let (bias, sigmoid, total) = match scoring {
            Scoring::Sigmoid { bias, total } => (bias.on(self)?, 1, total),
            Scoring::Softmax => (logits, 0, 1.0),
        };
        ensure!((1..=experts).contains(&top_k) && bias.dim(1)? == experts);
        let out = self.tensor(rows, 2 * top_k)?;
        let params = Route {
            rows: rows as u32,
            experts: experts as u32,
            top_k: top_k as u32,
            sigmoid,
            total,
        };
        // SAFETY: the shapes agree, and the kernel's threadgroup memory holds this many experts.
        unsafe { self.launch(ROUTE, &[logits, bias, &out].map(Arg::Tensor), params) }?;
        Ok(Choice { gpu: self.clone(), out, done: self.fence()? })
    }
}
