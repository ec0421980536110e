//! Choosing each row's experts.

use candle_core::{Result, Tensor};

use crate::gpu::Choice;
use crate::math;
use crate::op::{self, Rows, ensure};
use crate::{Arithmetic, Backend, Fence, Gpu, Vector};

/// How router logits become a choice and its weights. The lower id wins a tie.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Scoring<'a> {
    /// Choose by `σ(logit) + bias`. Weigh by `σ(logit)`, scaled to add up to `total`.
    Sigmoid {
        /// One value for each expert.
        bias: &'a Vector,
        /// What a row's weights add up to.
        total: f32,
    },
    /// Choose by logit. Weigh by the softmax of the chosen.
    Softmax,
}

/// The chosen experts of some rows: `top_k` entries a row, best first.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Routes {
    /// Entries in a row.
    pub top_k: usize,
    /// The experts.
    pub ids: Vec<u32>,
    /// Their weights.
    pub weights: Vec<f32>,
}

/// [`Routes`] that a GPU may still be working out.
pub struct Routing(Progress);

enum Progress {
    Known(Routes),
    Queued(Choice),
    /// The CPU is to choose, once a GPU has the logits.
    Scoring(Logits),
}

struct Logits {
    gpu: Gpu,
    values: Tensor,
    done: Fence,
    /// Those of [`Scoring::Sigmoid`].
    bias_and_total: Option<(Vector, f32)>,
    top_k: usize,
}

impl Routing {
    /// Whether there is nothing to wait for. If there is, queue other work first.
    pub fn is_known(&self) -> bool {
        matches!(self.0, Progress::Known(_))
    }

    /// Whether a GPU has yet to get as far as the routes.
    pub fn is_pending(&self) -> bool {
        match &self.0 {
            Progress::Known(_) => false,
            Progress::Queued(choice) => !choice.is_made(),
            Progress::Scoring(logits) => !logits.done.has_passed(),
        }
    }

    /// Waits for the routes, and not for what has been queued since.
    pub fn wait(self, ops: &Backend) -> Result<Routes> {
        match self.0 {
            Progress::Known(routes) => Ok(routes),
            Progress::Queued(choice) => choice.wait(),
            Progress::Scoring(Logits { gpu, values, done, bias_and_total, top_k }) => {
                let scoring = match &bias_and_total {
                    Some((bias, total)) => Scoring::Sigmoid { bias, total: *total },
                    None => Scoring::Softmax,
                };
                ops.choose(Rows::new(&gpu.fetch(&values, &done)?, values.dim(1)?), scoring, top_k)
            }
        }
    }
}

impl Backend {
    /// Starts to [`route`](Self::route).
    pub fn start_routing(
        &self,
        logits: &Tensor,
        scoring: Scoring<'_>,
        top_k: usize,
    ) -> Result<Routing> {
        Ok(Routing(match &self.gpu {
            None => {
                Progress::Known(op::borrow(&[logits], |it| self.choose(it[0], scoring, top_k))?)
            }
            // The host waits here in any case, and can read the logits sooner than Apple's GPU
            // could run another kernel.
            Some(gpu) if gpu.arithmetic() == Arithmetic::Floats => Progress::Scoring(Logits {
                gpu: gpu.clone(),
                values: logits.clone(),
                done: gpu.fence()?,
                bias_and_total: match scoring {
                    Scoring::Sigmoid { bias, total } => Some((bias.clone(), total)),
                    Scoring::Softmax => None,
                },
                top_k,
            }),
            Some(gpu) => Progress::Queued(gpu.route(logits, scoring, top_k)?),
        }))
    }

    /// The `top_k` experts of each row of `logits`.
    pub fn route(&self, logits: &Tensor, scoring: Scoring<'_>, top_k: usize) -> Result<Routes> {
        self.start_routing(logits, scoring, top_k)?.wait(self)
    }

    fn choose(&self, logits: Rows<'_>, scoring: Scoring<'_>, top_k: usize) -> Result<Routes> {
        ensure!((1..=logits.width).contains(&top_k));
        if let Scoring::Sigmoid { bias, .. } = scoring {
            ensure!(bias.len() == logits.width);
        }
        let entries = logits.count * top_k;
        let mut routes = Routes { top_k, ids: vec![0; entries], weights: vec![0.0; entries] };
        let rows = routes.ids.chunks_mut(top_k).zip(routes.weights.chunks_mut(top_k));
        self.pool.each(rows.enumerate(), |(row, (ids, weights))| {
            self.isa.vectorise(
                #[inline(always)]
                || choose(logits.row(row), scoring, ids, weights),
            );
        });
        Ok(routes)
    }
}

#[inline(always)]
fn choose(logits: &[f32], scoring: Scoring<'_>, ids: &mut [u32], weights: &mut [f32]) {
    let mut scores = logits.to_vec();
    if let Scoring::Sigmoid { bias, .. } = scoring {
        for (score, bias) in scores.iter_mut().zip(bias.iter()) {
            *score = math::sigmoid(*score) + bias;
        }
    }
    let mut ranked: Vec<(f32, u32)> =
        scores.into_iter().map(|score| score + 0.0).zip(0..).collect();
    let better = |a: &(f32, u32), b: &(f32, u32)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
    ranked.select_nth_unstable_by(ids.len() - 1, better);
    ranked[..ids.len()].sort_unstable_by(better);
    for ((id, weight), (_, chosen)) in ids.iter_mut().zip(weights.iter_mut()).zip(ranked) {
        (*id, *weight) = (chosen, logits[chosen as usize]);
    }
    match scoring {
        Scoring::Softmax => math::softmax(weights),
        Scoring::Sigmoid { total, .. } => {
            weights.iter_mut().for_each(|weight| *weight = math::sigmoid(*weight));
            let sum = weights.iter().sum::<f32>() + 1e-20;
            weights.iter_mut().for_each(|weight| *weight = *weight / sum * total);
        }
    }
}
