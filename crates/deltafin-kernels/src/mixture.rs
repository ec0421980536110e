//! Gated MLPs, and the weighted sum of a layer's routed ones.

use std::collections::BTreeMap;

use candle_core::{Result, Tensor, bail};

use crate::gpu::Pairs;
use crate::math::Activation;
use crate::matmul::Matmul;
use crate::matrix::Matrix;
use crate::op::{self, Rows, ensure};
use crate::routing::Routes;
use crate::split::Work;
use crate::{Backend, Fence, Gpu};

/// The most (row, expert) pairs that are computed at once. This bounds the scratch memory.
const BATCH: usize = 256;

/// `down · act(gate·x, up·x)`
#[derive(Clone, Copy)]
pub struct Mlp<'a> {
    /// `[inner, width]`
    pub gate: Matrix<'a>,
    /// `[inner, width]`
    pub up: Matrix<'a>,
    /// `[width, inner]`
    pub down: Matrix<'a>,
}

/// An MLP, the rows that it is applied to, and where its outputs go.
struct Job<'a> {
    mlp: Mlp<'a>,
    rows: Vec<&'a [f32]>,
    out: &'a mut [f32],
}

impl Backend {
    /// Applies one MLP to every row.
    pub fn mlp(&self, x: &Tensor, mlp: Mlp<'_>, activation: Activation) -> Result<Tensor> {
        if let Some(gpu) = &self.gpu {
            if [mlp.gate, mlp.up, mlp.down].iter().all(|matrix| self.split_for(matrix).is_none()) {
                return gpu.mlp(x, mlp, activation);
            }
            let branches = self.join(&self.linears(x, [mlp.gate, mlp.up])?)?;
            return self.linear(&gpu.join(&branches, activation)?, mlp.down);
        }
        op::apply("mlp", x, mlp.down.rows, |x, out| {
            self.mlps(&mut [Job { mlp, rows: x.values.chunks(x.width).collect(), out }], activation)
        })
    }

    /// Each stage of all the jobs is one parallel job, which matters when experts are small.
    fn mlps(&self, jobs: &mut [Job<'_>], activation: Activation) -> Result<()> {
        let inner = jobs[0].mlp.gate.rows;
        ensure!(jobs.iter().all(|job| job.mlp.gate.rows == inner && job.mlp.up.rows == inner));

        let total: usize = jobs.iter().map(|job| job.rows.len()).sum();
        let (mut gates, mut ups) = (vec![0.0; total * inner], vec![0.0; total * inner]);
        let sets: Vec<_> = jobs.iter().map(|job| &job.rows[..]).collect();
        let inputs = self.pack(&sets, &jobs[0].mlp.gate);
        let (mut matmuls, mut rest) = (Vec::new(), [&mut gates[..], &mut ups[..]]);
        for (job, x) in jobs.iter().zip(&inputs) {
            for (matrix, rest) in [job.mlp.gate, job.mlp.up].into_iter().zip(&mut rest) {
                matmuls.extend(
                    rest.split_off_mut(..job.rows.len() * inner)
                        .map(|out| Matmul::new(matrix, x, out)),
                );
            }
        }
        self.multiply(&matmuls)?;
        drop(inputs);

        self.each_row(
            &mut gates,
            inner,
            #[inline(always)]
            |row, gate| activation.join(gate, Rows::new(&ups, inner).row(row)),
        );
        drop(ups);

        let joined: Vec<_> = gates.chunks(inner).collect();
        let mut rest = &joined[..];
        let sets: Vec<_> = jobs.iter().flat_map(|job| rest.split_off(..job.rows.len())).collect();
        let inputs = self.pack(&sets, &jobs[0].mlp.down);
        let matmuls =
            jobs.iter_mut().zip(&inputs).map(|(job, x)| Matmul::new(job.mlp.down, x, job.out));
        self.multiply(&matmuls.collect::<Vec<_>>())
    }
}

/// `Σₑ weightₑ · mlpₑ(x)` for each row. Experts may come in any order and are added in ascending id:
/// an early one's outputs wait for their turn.
pub struct Mixture<'a> {
    backend: &'a Backend,
    activation: Activation,
    x: Tensor,
    /// In the order in which they are added.
    shares: Vec<Share>,
    /// The outputs of shares that came before their turn.
    waiting: BTreeMap<usize, Vec<f32>>,
    added: usize,
    sums: Vec<f32>,
    /// In the place of all that on a GPU.
    on_gpu: Option<OnGpu<'a>>,
}

struct OnGpu<'a> {
    gpu: &'a Gpu,
    pairs: Pairs,
    /// If the CPU may need x: where the GPU has finished it. It is fetched when first needed.
    has_x: Option<Fence>,
    x_in_ram: Vec<f32>,
}

/// At most [`BATCH`] of the rows that chose one expert, with their weights.
struct Share {
    expert: u32,
    rows: Vec<(usize, f32)>,
}

impl<'a> Mixture<'a> {
    /// Starts the sum for the rows of `x`, which chose `routes`.
    pub fn new(
        backend: &'a Backend,
        x: Tensor,
        routes: &Routes,
        activation: Activation,
    ) -> Result<Self> {
        ensure!(routes.ids.len() == x.dim(0)? * routes.top_k);
        if let Some(gpu) = &backend.gpu {
            let has_x = backend.split().map(|_| gpu.fence()).transpose()?;
            let on_gpu =
                Some(OnGpu { gpu, pairs: gpu.pairs(&x, routes)?, has_x, x_in_ram: Vec::new() });
            let (shares, waiting, added, sums) = Default::default();
            return Ok(Self { backend, activation, x, shares, waiting, added, sums, on_gpu });
        }
        let mut by_expert = BTreeMap::<u32, Vec<_>>::new();
        for (entry, (&id, &weight)) in routes.ids.iter().zip(&routes.weights).enumerate() {
            by_expert.entry(id).or_default().push((entry / routes.top_k, weight));
        }
        let shares = by_expert.iter().flat_map(|(&expert, rows)| {
            let even = rows.len().div_ceil(rows.len().div_ceil(BATCH));
            rows.chunks(even).map(move |rows| Share { expert, rows: rows.to_vec() })
        });
        let (shares, sums) = (shares.collect(), vec![0.0; x.elem_count()]);
        Ok(Self {
            backend,
            activation,
            x,
            shares,
            waiting: BTreeMap::new(),
            added: 0,
            sums,
            on_gpu: None,
        })
    }

    /// Computes these experts for the rows that chose them. Their weights are not needed afterwards,
    /// except that a GPU must [let go](crate::DeviceWeights::wait) of those that it reads in place.
    pub fn add(&mut self, experts: &[(u32, Mlp<'_>)]) -> Result<()> {
        if let Some(on_gpu) = &mut self.on_gpu {
            return on_gpu.add(self.backend, &self.x, experts, self.activation);
        }
        let (mut batch, mut rows) = (Vec::new(), 0);
        for &(id, mlp) in experts {
            let first = self.shares.partition_point(|share| share.expert < id);
            for index in first..self.shares.partition_point(|share| share.expert <= id) {
                if rows + self.shares[index].rows.len() > BATCH {
                    self.compute(&std::mem::take(&mut batch))?;
                    rows = 0;
                }
                rows += self.shares[index].rows.len();
                batch.push((index, mlp));
            }
        }
        if batch.is_empty() { Ok(()) } else { self.compute(&batch) }
    }

    fn compute(&mut self, batch: &[(usize, Mlp<'_>)]) -> Result<()> {
        let width = self.x.dim(1)?;
        ensure!(batch.iter().all(|(_, mlp)| mlp.down.rows == width));
        let size = |index: usize| self.shares[index].rows.len() * width;
        let mut outs: Vec<_> = batch.iter().map(|&(index, _)| vec![0.0; size(index)]).collect();
        op::borrow(&[&self.x], |x| {
            let jobs = batch.iter().zip(&mut outs).map(|(&(index, mlp), out)| {
                let rows = self.shares[index].rows.iter().map(|&(row, _)| x[0].row(row)).collect();
                Job { mlp, rows, out }
            });
            self.backend.mlps(&mut jobs.collect::<Vec<_>>(), self.activation)
        })?;
        self.waiting.extend(batch.iter().map(|&(index, _)| index).zip(outs));

        while let Some(outs) = self.waiting.remove(&self.added) {
            let (rows, sums) = (&self.shares[self.added].rows, &mut self.sums);
            self.backend.isa.vectorise(
                #[inline(always)]
                || {
                    for (&(row, weight), out) in rows.iter().zip(outs.chunks(width)) {
                        for (sum, out) in sums[row * width..][..width].iter_mut().zip(out) {
                            *sum = weight.mul_add(*out, *sum);
                        }
                    }
                },
            );
            self.added += 1;
        }
        Ok(())
    }

    /// The sums, once every chosen expert has been added.
    pub fn finish(self) -> Result<Tensor> {
        if let Some(OnGpu { gpu, pairs, .. }) = self.on_gpu {
            return gpu.sum_experts(pairs);
        }
        if let Some(share) = self.shares.get(self.added) {
            bail!("expert {} was chosen and never added", share.expert);
        }
        Tensor::from_vec(self.sums, self.x.shape(), self.backend.device())
    }
}

impl OnGpu<'_> {
    /// Each expert is computed where it lies.
    fn add(
        &mut self,
        backend: &Backend,
        x: &Tensor,
        experts: &[(u32, Mlp<'_>)],
        activation: Activation,
    ) -> Result<()> {
        let (ours, theirs): (Vec<_>, Vec<_>) =
            experts.iter().copied().partition(|(_, mlp)| backend.split_for(&mlp.gate).is_some());
        self.gpu.add_experts(&mut self.pairs, x, &theirs, activation)?;
        let Some(split) = backend.split() else { return Ok(()) };
        let (rows, width) = x.dims2()?;
        let mut left = Vec::new();
        for (id, mlp) in ours {
            ensure!(mlp.down.rows == width);
            left.extend(Some((mlp, self.pairs.claim(id)?)).filter(|(_, pairs)| !pairs.is_empty()));
        }
        let mut left = left.into_iter().peekable();
        while let Some(first) = left.next() {
            if let Some(has_x) = self.has_x.take() {
                self.x_in_ram = self.gpu.fetch(x, &has_x)?;
            }
            let (mut total, mut batch) = (first.1.len(), vec![first]);
            while let Some(next) = left.next_if(|(_, pairs)| total + pairs.len() <= BATCH) {
                total += next.1.len();
                batch.push(next);
            }
            let matrices: Vec<_> =
                batch.iter().flat_map(|(mlp, _)| [mlp.gate, mlp.up, mlp.down]).collect();
            split.timed((Work::Experts, rows), &matrices, || {
                let (mut outs, x) = (vec![0.0; total * width], Rows::new(&self.x_in_ram, width));
                let mut rest = &mut outs[..];
                let jobs = batch.iter().flat_map(|(mlp, pairs)| {
                    let rows = pairs.clone().map(|pair| x.row(self.pairs.row(pair))).collect();
                    Some(Job { mlp: *mlp, rows, out: rest.split_off_mut(..pairs.len() * width)? })
                });
                backend.mlps(&mut jobs.collect::<Vec<_>>(), activation)?;
                self.gpu.set_outputs(
                    &mut self.pairs,
                    batch.into_iter().map(|(_, pairs)| pairs),
                    &outs,
                )
            })?;
        }
        Ok(())
    }
}
