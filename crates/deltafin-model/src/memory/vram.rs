//! Planning for a GPU with memory of its own: first the GPU, then the rest in RAM.

use super::budget::Division;
use super::costs::Costs;
use super::plan::{Plan, PlanTier, Requirements, Residency};
use crate::{Error, Result};

/// Each pass of a long prompt reads nearly every expert and uploads all that is not on the GPU,
/// so room for long passes is worth more than the spine that it displaces.
const TIERS: [PlanTier; 3] = [(2.0, 4096, 4096), (2.0, 1024, 512), (2.0, 64, 4)];

/// The context and the rows in a pass up to which the GPU's expert cache keeps its size.
const AT_REST: (usize, usize) = (2048, 64);

/// Bytes left to the driver and to small gaps in its pool. The cache pays for large ones.
const MARGIN: u64 = 512 << 20;

/// How a GPU's own memory was divided.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct VramPlan {
    /// The most of it that will be used, in bytes.
    pub budget: u64,
    /// Bytes of the spine that stay on the GPU. The rest is uploaded for each pass.
    pub spine: u64,
    /// The most that the first tier of the expert cache holds. It gives way to long prompts and
    /// contexts.
    pub expert_cache: u64,
    /// For sequences, passes and the cache together.
    spare: u64,
}

impl VramPlan {
    pub(crate) fn division(&self) -> Division {
        Division { is_vram: true, total: self.budget, spare: self.spare, cache: self.expert_cache }
    }
}

impl Requirements<'_> {
    /// `vectors` is the bytes of the small weights, and `layer_experts` the experts in a layer.
    pub(crate) fn plan_with_vram(
        &self,
        budget: u64,
        vectors: u64,
        layer_experts: u64,
    ) -> Result<Plan> {
        let (overhead, costs) = (vectors + MARGIN, self.costs.with_gaps());
        let vram =
            Requirements { overhead, costs, loading: 0, budget, cache_limit: u64::MAX, ..*self };
        let vram = vram.plan_among(&TIERS).map_err(|error| match error {
            Error::Memory { needed, allowed } => Error::Vram { needed, allowed },
            other => other,
        })?;
        let context = AT_REST.0.min(self.max_positions);
        let resting = costs.sequence(context, 0) + costs.pass(AT_REST.1, 1);
        let experts = self.experts;
        let expert_cache = (vram.spare.saturating_sub(resting.saturating_add(self.set_aside)))
            .max(vram.expert_cache)
            .min(experts.count * experts.slot_bytes)
            .min(self.cache_limit);

        let rest = self
            .entries
            .iter()
            .zip(&vram.residency)
            .filter(|(_, place)| **place == Residency::Disk);
        let rest: Vec<_> = rest.map(|(entry, _)| entry.clone()).collect();
        let host = Requirements { entries: &rest, costs: Costs::default(), set_aside: 0, ..*self };
        let mut plan = host.plan()?;

        // The GPU computes a long pass's attention for about as long as its experts take to read,
        // so the drives need slots to read much of a layer ahead.
        let more = layer_experts.min((plan.spare / 4).checked_div(experts.slot_bytes).unwrap_or(0));
        let more = more.saturating_sub(plan.read_slots as u64);
        plan.read_slots += more as usize;
        plan.expert_cache = plan.expert_cache.min(plan.spare - more * experts.slot_bytes);
        plan.all_cached = plan.expert_cache == experts.count * experts.slot_bytes;

        let mut in_host = plan.residency.iter();
        let residency = vram.residency.iter().map(|place| match place {
            Residency::Disk if in_host.next() == Some(&Residency::Device) => Residency::Ram,
            place => *place,
        });
        Ok(Plan {
            residency: residency.collect(),
            vram: Some(VramPlan {
                budget,
                spine: vram.spine_resident,
                expert_cache,
                spare: vram.spare,
            }),
            max_context: vram.max_context,
            costs: vram.costs,
            spare: plan.spare - more * experts.slot_bytes,
            ..plan
        })
    }
}
