//! Launching the operations in which each row stands alone.

use candle_core::{Result, Tensor, bail};

use super::catalog::{
    ADD, BANK_SIZE, COPY_RUNS, CopyRuns, Elementwise, Kernel, MIX_INPUTS, MIX_SCORES, MOST_EXPERTS,
    MixInputs, MixScores, RMS_NORM, ROUTE, RmsNorm, Route, SHORT_RMS_NORM, SHORT_RUN, SIGMOID_GATE,
    ShortRmsNorm, TURN, Turn, WIDE,
};
use super::driver::Arg;
use super::{Fence, Gpu, with_bank};
use crate::op::ensure;
use crate::{Routes, Scoring, Vector};

/// Routes that a GPU may still be working out: for each row, ids as floats and then weights.
pub(crate) struct Choice {
    gpu: Gpu,
    out: Tensor,
    done: Fence,
}

impl Choice {
    pub(crate) fn is_made(&self) -> bool {
        self.done.0.has_passed()
    }

    /// The one wait for the GPU within a layer, since the host must fetch the experts.
    pub(crate) fn wait(&self) -> Result<Routes> {
        self.done.wait()?;
        let top_k = self.out.dim(1)? / 2;
        let mut routes = Routes { top_k, ..Routes::default() };
        for row in self.gpu.driver.download(&self.out)?.chunks(2 * top_k) {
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

    pub(crate) fn rms_norm(&self, x: &Tensor, weight: &Vector, eps: f32) -> Result<Tensor> {
        ensure!(!weight.is_empty() && x.dim(1)?.is_multiple_of(weight.len()));
        let (out, runs) = (self.like(x)?, (x.elem_count() / weight.len()) as u32);
        let (width, args) = (weight.len() as u32, [x, weight.on(self)?, &out].map(Arg::Tensor));
        // SAFETY: x and `out` are `runs` times as long as the weight.
        unsafe {
            match weight.len() <= SHORT_RUN {
                true => self.launch(SHORT_RMS_NORM, &args, ShortRmsNorm { runs, width, eps })?,
                false => self.launch(RMS_NORM, &args, RmsNorm { runs, width, eps })?,
            }
        }
        Ok(out)
    }

    pub(crate) fn add(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        self.elementwise(ADD, a, b)
    }

    pub(crate) fn sigmoid_gate(&self, x: &Tensor, gate: &Tensor) -> Result<Tensor> {
        self.elementwise(SIGMOID_GATE, x, gate)
    }

    fn elementwise(&self, kernel: &Kernel, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        ensure!(a.dims() == b.dims());
        let (out, len) = (self.like(a)?, a.elem_count() as u32);
        // SAFETY: all three have `len` values.
        unsafe { self.launch(kernel, &[a, b, &out].map(Arg::Tensor), Elementwise { len }) }?;
        Ok(out)
    }

    pub(crate) fn residual_mix(
        &self,
        blocks: &[Tensor],
        last: &Tensor,
        query: &Vector,
        eps: f32,
    ) -> Result<Tensor> {
        if blocks.len() >= BANK_SIZE {
            bail!("a GPU mixes fewer than {BANK_SIZE} AttnRes blocks; use the CPU");
        }
        let (rows, width) = last.dims2()?;
        ensure!(width == query.len() && blocks.iter().all(|block| block.dims() == last.dims()));
        let bank: Vec<_> = blocks.iter().chain([last]).map(Arg::Tensor).collect();
        let (scores, out) = (self.tensor(rows, bank.len())?, self.like(last)?);
        let (rows, inputs, width) = (rows as u32, bank.len() as u32, width as u32);
        // SAFETY: the inputs and `out` have one shape, and there is a score for each row of each.
        unsafe {
            let args = with_bank(&bank, &[query.on(self)?, &scores].map(Arg::Tensor));
            self.launch(MIX_SCORES, &args, MixScores { rows, inputs, width, eps })?;
            let args = with_bank(&bank, &[&scores, &out].map(Arg::Tensor));
            self.launch(MIX_INPUTS, &args, MixInputs { len: rows * width, inputs, width })?;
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

    /// Copies `runs` runs of `width`. Each side is a tensor, its first run's start and its stride.
    ///
    /// # Safety
    /// The runs must exist on both sides, and nothing else may be using those that are written.
    pub(super) unsafe fn copy_runs(
        &self,
        runs: usize,
        width: usize,
        (from, from_at, from_stride): (&Tensor, usize, usize),
        (to, to_at, to_stride): (&Tensor, usize, usize),
    ) -> Result<()> {
        let [len, width, from_at, from_stride, to_at, to_stride] =
            [runs * width, width, from_at, from_stride, to_at, to_stride].map(|n| n as u32);
        if len == 0 {
            return Ok(());
        }
        let params = CopyRuns { len, width, from_at, from_stride, to_at, to_stride };
        // SAFETY: the caller's promise.
        unsafe { self.launch(COPY_RUNS, &[from, to].map(Arg::Tensor), params) }
    }
}
