//! Gated MLPs, and a layer's routed ones in a few launches for every sixteen.

use std::ops::Range;

use candle_core::{Result, Tensor, bail};

use super::Gpu;
use super::catalog::{ADD_EXPERTS, AddExperts, JOIN, Join, Matmul};
use super::driver::{Arg, Buffer};
use super::matmul::Task;
use crate::op::ensure;
use crate::{Activation, Mlp, Routes};

/// The most rows that go through MLPs at once. This bounds the scratch memory.
const BATCH: usize = 4096;

/// The (row, expert) pairs of one mixture, sorted by expert. Each pair's output is kept until the
/// end, so experts may come in any order and are still added in ascending id.
pub(crate) struct Pairs {
    /// Each pair's row. Then, row by row in ascending id, the place and the weight of its pairs.
    table: Buffer,
    /// Each pair's expert and row.
    chosen: Vec<(u32, usize)>,
    computed: Vec<bool>,
    outputs: Tensor,
    top_k: usize,
    operand: Operand,
}

/// The rows as [an operand](Gpu::operand), made when the first MLP needs it, and the format that it is for.
type Operand = Option<(Tensor, usize)>;

impl Pairs {
    /// The pairs of an expert that is about to be computed.
    pub(crate) fn claim(&mut self, id: u32) -> Result<Range<usize>> {
        let start = self.chosen.partition_point(|&(other, _)| other < id);
        let pairs = start..self.chosen.partition_point(|&(other, _)| other <= id);
        if pairs.clone().any(|pair| std::mem::replace(&mut self.computed[pair], true)) {
            bail!("expert {id} was added twice");
        }
        Ok(pairs)
    }

    pub(crate) fn row(&self, pair: usize) -> usize {
        self.chosen[pair].1
    }
}

impl Gpu {
    pub(crate) fn mlp(&self, x: &Tensor, mlp: Mlp<'_>, activation: Activation) -> Result<Tensor> {
        let out = self.tensor(x.dim(0)?, mlp.down.rows)?;
        // SAFETY: x and `out` have these rows.
        unsafe { self.mlps((x, &mut None), None, &[(mlp, 0..x.dim(0)?)], activation, &out) }?;
        Ok(out)
    }

    pub(crate) fn pairs(&self, x: &Tensor, routes: &Routes) -> Result<Pairs> {
        let (len, top_k) = (routes.ids.len(), routes.top_k);
        ensure!(routes.weights.len() == len);
        let outputs = self.tensor(len, x.dim(1)?)?;
        let mut order: Vec<_> = (0..len).collect();
        order.sort_by_key(|&entry| routes.ids[entry]);
        let (mut table, mut filled) = (vec![0; 3 * len], vec![0; x.dim(0)?]);
        for (pair, &entry) in order.iter().enumerate() {
            let row = entry / top_k;
            let term = len + 2 * (row * top_k + filled[row]);
            (table[pair], table[term]) = (row as u32, pair as u32);
            table[term + 1] = routes.weights[entry].to_bits();
            filled[row] += 1;
        }
        Ok(Pairs {
            table: self.with_room(0, || self.driver.table(&table))?,
            chosen: order.iter().map(|&entry| (routes.ids[entry], entry / top_k)).collect(),
            computed: vec![false; len],
            outputs,
            top_k,
            operand: None,
        })
    }

    pub(crate) fn add_experts(
        &self,
        pairs: &mut Pairs,
        x: &Tensor,
        experts: &[(u32, Mlp<'_>)],
        activation: Activation,
    ) -> Result<()> {
        let mut jobs = Vec::new();
        for &(id, mlp) in experts {
            jobs.push((mlp, pairs.claim(id)?));
        }
        // SAFETY: the table has a row of x for each pair, and `outputs` a row. No pair is repeated.
        unsafe {
            self.mlps(
                (x, &mut pairs.operand),
                Some(&pairs.table),
                &jobs,
                activation,
                &pairs.outputs,
            )
        }
    }

    /// Takes the outputs of these runs of pairs, which the CPU has computed one after another.
    pub(crate) fn set_outputs(
        &self,
        pairs: &mut Pairs,
        runs: impl Iterator<Item = Range<usize>>,
        values: &[f32],
    ) -> Result<()> {
        let ((count, width), sent, mut from) = (pairs.outputs.dims2()?, self.send(values, 1)?, 0);
        for run in runs {
            ensure!(run.end <= count && from + run.len() * width <= values.len());
            let to = (&pairs.outputs, run.start * width, width);
            // SAFETY: the runs exist on both sides, and no kernel has these pairs.
            unsafe { self.copy_runs(run.len(), width, (&sent, from, width), to) }?;
            from += run.len() * width;
        }
        Ok(())
    }

    pub(crate) fn sum_experts(&self, pairs: Pairs) -> Result<Tensor> {
        if let Some(pair) = pairs.computed.iter().position(|computed| !computed) {
            bail!("expert {} was chosen and never added", pairs.chosen[pair].0);
        }
        let (count, width) = pairs.outputs.dims2()?;
        let out = self.tensor(count / pairs.top_k, width)?;
        let params = AddExperts {
            len: out.elem_count() as u32,
            width: width as u32,
            top_k: pairs.top_k as u32,
            terms_at: count as u32,
        };
        let args = [Arg::Tensor(&pairs.outputs), Arg::Buffer(&pairs.table), Arg::Tensor(&out)];
        // SAFETY: the table has `top_k` terms for each row of `out`, and each names an output.
        unsafe { self.launch(ADD_EXPERTS, &args, params) }?;
        Ok(out)
    }

    /// Applies each MLP to its rows of x, or of `gather`, and writes the same rows of `out`.
    ///
    /// # Safety
    /// Those rows must exist, and none may be in two jobs.
    unsafe fn mlps(
        &self,
        (x, operand): (&Tensor, &mut Operand),
        gather: Option<&Buffer>,
        jobs: &[(Mlp<'_>, Range<usize>)],
        activation: Activation,
        out: &Tensor,
    ) -> Result<()> {
        let mut placed = Vec::new();
        for (mlp, rows) in jobs.iter().filter(|(_, rows)| !rows.is_empty()) {
            placed.push((
                [self.locate(mlp.gate)?, self.locate(mlp.up)?, self.locate(mlp.down)?],
                rows,
            ));
        }
        let Some(([first, _, last], _)) = placed.first() else { return Ok(()) };
        let (width, inner, out_width) = (x.dim(1)?, first.rows, out.dim(1)?);
        let wide = (inner, width, first.format);
        let expected = [wide, wide, (out_width, inner, last.format)];
        ensure!(placed.iter().all(|(mlp, _)| {
            mlp.each_ref().map(|place| (place.rows, place.cols, place.format)) == expected
        }));
        let (x, _) = match operand {
            Some(made) if made.1 == first.format => made,
            _ => operand.insert((self.operand(x, first.format)?, first.format)),
        };

        // A wide MLP takes fewer rows, so that its scratch memory is no larger than an expert's.
        let most = (BATCH * 3072 / inner).clamp(64, BATCH);
        let mut pieces = placed
            .iter()
            .flat_map(|(mlp, rows)| {
                let piece = move |start| (mlp, start..rows.end.min(start + most));
                (rows.start..rows.end).step_by(most).map(piece)
            })
            .peekable();
        while pieces.peek().is_some() {
            let (mut batch, mut total) = (Vec::new(), 0);
            while let Some((mlp, rows)) = pieces.next_if(|(_, rows)| total + rows.len() <= most) {
                batch.push((mlp, total, rows.clone()));
                total += rows.len();
            }
            let (mut ups, mut downs) = (Vec::new(), Vec::new());
            for ([gate, up, down], at, rows) in batch {
                ups.push(gate.task(rows.clone(), at * inner));
                ups.push(up.task(rows.clone(), (total + at) * inner));
                downs.push(down.task(at..at + rows.len(), rows.start * out_width));
            }
            // SAFETY: the shapes agree, each piece has its own rows of the scratch tensors, and the
            // caller vouches for those of x and `out`.
            unsafe {
                let joined = self.gate(first.matmul(x), &ups, (x, gather), total, activation)?;
                let joined = self.operand(&joined, last.format)?;
                self.multiply(last.matmul(&joined), &downs, &joined, None, out)?;
            }
        }
        Ok(())
    }

    /// The `rows` of `act(gate·x, up·x)`.
    ///
    /// # Safety
    /// As for [`multiply`](Self::multiply). The tasks must be each gate's and then its up matrix's, whose
    /// outputs lie `rows` further down.
    unsafe fn gate(
        &self,
        matmul: Matmul,
        tasks: &[Task<'_>],
        (x, gather): (&Tensor, Option<&Buffer>),
        rows: usize,
        activation: Activation,
    ) -> Result<Tensor> {
        let (is_gated, (gate_cap, up_cap)) = (self.can_gate(matmul, tasks, x), caps(activation));
        let out = self.tensor(if is_gated { rows } else { 2 * rows }, tasks[0].outputs)?;
        let matmul = Matmul { gated: is_gated.into(), gate_cap, up_cap, ..matmul };
        // SAFETY: the caller's promise. A gated launch writes only where the gates' outputs lie.
        unsafe { self.multiply(matmul, tasks, x, gather, &out) }?;
        if is_gated { Ok(out) } else { self.join(&out, activation) }
    }

    /// Joins the gate's rows with the up rows that follow them.
    pub(crate) fn join(&self, branches: &Tensor, activation: Activation) -> Result<Tensor> {
        let (gate_cap, up_cap) = caps(activation);
        let joined = self.tensor(branches.dim(0)? / 2, branches.dim(1)?)?;
        let params = Join { len: joined.elem_count() as u32, gate_cap, up_cap };
        // SAFETY: `joined` has a value for each two of `branches`.
        unsafe { self.launch(JOIN, &[branches, &joined].map(Arg::Tensor), params) }?;
        Ok(joined)
    }
}

/// As the kernels take an activation.
fn caps(activation: Activation) -> (f32, f32) {
    match activation {
        Activation::Silu => (0.0, 0.0),
        Activation::Situ { gate_cap, up_cap } => (gate_cap, up_cap),
    }
}
