//! Choosing each row's experts.

use candle_core::{Result, Tensor};

use crate::gpu::Choice;
use crate::math;
use crate::op::{self, ensure};
use crate::{Backend, Vector};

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
}

impl Routing {
    /// Whether there is nothing to wait for. If there is, queue other work first.
    pub fn is_known(&self) -> bool {
        matches!(self.0, Progress::Known(_))
    }

    /// Whether a GPU has yet to get as far as the routes.
    pub fn is_pending(&self) -> bool {
        matches!(&self.0, Progress::Queued(choice) if !choice.is_made())
    }

    /// Waits for the routes, and not for what has been queued since.
    pub fn wait(self) -> Result<Routes> {
        match self.0 {
            Progress::Known(routes) => Ok(routes),
            Progress::Queued(choice) => choice.wait(),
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
        Ok(Routing(match self.gpu.as_ref().filter(|gpu| !gpu.shares_memory()) {
            Some(gpu) => Progress::Queued(gpu.route(logits, scoring, top_k)?),
            None => Progress::Known(self.route(logits, scoring, top_k)?),
        }))
    }

    /// The `top_k` experts of each row of `logits`.
    pub fn route(&self, logits: &Tensor, scoring: Scoring<'_>, top_k: usize) -> Result<Routes> {
        if let Some(gpu) = &self.gpu {
            return gpu.route(logits, scoring, top_k)?.wait();
        }
        op::borrow(&[logits], |logits| {
            let logits = logits[0];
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
        })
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
