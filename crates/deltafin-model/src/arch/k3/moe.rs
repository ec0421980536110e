//! The latent mixture of experts: routed experts work on a narrower copy of their input.

use candle_core::Tensor;
use deltafin_kernels::{Routing, Scoring, Vector};

use super::config::{Config, MoeConfig};
use crate::Result;
use crate::arch::catalog::{Catalog, Linear};
use crate::arch::graph::{Context, Mlp, Norm, RoutedExperts};

pub(super) struct Moe {
    config: MoeConfig,
    router: Linear,
    bias: Vector,
    down: Linear,
    norm: Norm,
    up: Linear,
    shared: Mlp,
}

impl Moe {
    pub(super) fn new(catalog: &mut Catalog, prefix: &str, config: &Config) -> Result<Self> {
        let MoeConfig { experts, latent, inner, shared_experts, .. } = config.moe;
        let (name, hidden) = (|part: &str| format!("{prefix}.{part}"), config.common.hidden);
        Ok(Self {
            config: config.moe,
            router: catalog.router(&name("gate"), experts, hidden)?,
            bias: catalog.vector(&name("gate.e_score_correction_bias"), &[experts])?.into(),
            down: catalog.linear(&name("routed_expert_down_proj"), latent, hidden)?,
            norm: Norm::new(catalog, &name("routed_expert_norm"), latent, config.common.eps)?,
            up: catalog.linear(&name("routed_expert_up_proj"), hidden, latent)?,
            shared: Mlp::new(
                catalog,
                &name("shared_experts"),
                (hidden, shared_experts * inner),
                config.activation,
            )?,
        })
    }

    /// The `top_k` largest of `σ(router·x) + bias`, weighted by `σ(router·x)` over their sum.
    pub(super) fn route(&self, cx: &Context<'_>, x: &Tensor) -> Result<Routing> {
        let scoring = Scoring::Sigmoid { bias: &self.bias, total: self.config.total_weight };
        Ok(cx.ops.start_routing(&cx.linear(x, self.router)?, scoring, self.config.top_k)?)
    }

    /// The two terms of `up · norm(Σₑ weightₑ · expertₑ(down·x)) + shared(x)`.
    pub(super) fn forward(
        &self,
        cx: &Context<'_>,
        x: &Tensor,
        experts: &mut dyn RoutedExperts,
    ) -> Result<[Tensor; 2]> {
        experts.request(self.route(cx, x)?)?;
        let shared = self.shared.forward(cx, x)?; // Runs while the drives are busy.
        let mixed = experts.mix(cx.linear(x, self.down)?, self.shared.activation)?;
        Ok([cx.linear(&self.norm.forward(cx, &mixed)?, self.up)?, shared])
    }
}
