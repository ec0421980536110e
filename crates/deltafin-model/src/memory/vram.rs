//! Planning for a GPU with memory of its own: first the GPU, then the rest in RAM.

use deltafin_kernels::VramSlots;

use super::MatrixEntry;
use super::budget::Division;
use super::costs::Costs;
use super::ladder::{self, Step};
use super::plan::{ExpertSizes, Plan, PlanTier, Requirements};
use crate::{Error, Result};

/// Experts are launched a token's worth at a time, while the next as many are uploaded.
const TIERS: [PlanTier; 3] = [(2.0, 2048, 64), (2.0, 512, 16), (2.0, 64, 4)];

/// Experts in a slab, which are enough to fill its last page nearly to the end.
const SLAB_SLOTS: usize = 8;

/// What a plan must know of a GPU's own memory, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Vram {
    /// What may be used of it.
    pub bytes: u64,
    /// See [`Gpu::granule`](deltafin_kernels::Gpu::granule).
    pub granule: u64,
    /// See [`Gpu::margin`](deltafin_kernels::Gpu::margin).
    pub margin: u64,
}

impl Vram {
    fn taken_by(&self, bytes: u64) -> u64 {
        if 2 * bytes < self.granule { bytes } else { bytes.next_multiple_of(self.granule) }
    }
}

/// How a GPU's own memory was divided.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct VramPlan {
    /// The most of it that will be used, in bytes.
    pub budget: u64,
    /// Bytes of the spine that stay on the GPU, unless a long prompt or context needs their room. The
    /// rest is uploaded for each pass, or multiplied on the CPU.
    pub spine: u64,
    /// The size of the first tier of the expert cache. It gives way before the spine does.
    pub expert_cache: u64,
    pub(crate) division: Division,
    pub(crate) slots: ExpertSlots,
}

/// The slots that experts are uploaded to, whether they are then cached or not.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ExpertSlots {
    pub(crate) bytes: u64,
    pub(crate) per_slab: usize,
    /// A slot's share of its slab's pages.
    pub(crate) cost: u64,
    /// Those that the cache never has.
    pub(crate) in_flight: usize,
}

impl Requirements<'_> {
    /// `vectors` is the bytes of the small weights.
    pub(crate) fn plan_with_vram(&self, vram: Vram, vectors: u64) -> Result<Plan> {
        let order = ladder::order(self.entries, self.encoding);
        let per_slab = self.experts.top_k.clamp(1, SLAB_SLOTS);
        let bytes = VramSlots::slot_bytes(self.experts.bytes, 3);
        let cost = vram.taken_by(per_slab as u64 * bytes).div_ceil(per_slab as u64);
        let on_gpu = Requirements {
            overhead: vectors + self.costs.scores + vram.margin,
            costs: self.costs.with_gaps(),
            loading: 0,
            budget: vram.bytes,
            experts: ExpertSizes { slot_bytes: cost, ..self.experts },
            ..*self
        };
        let divided = on_gpu.divide(self.vram_steps(&order, vram), &TIERS);
        let (division, in_flight) = divided.map_err(|error| match error {
            Error::Memory { needed, allowed } => Error::Vram { needed, allowed },
            other => other,
        })?;

        let (before, off_gpu) = (self.bytes_before(&order), division.steps[0].cut);
        let in_ram = Requirements { costs: Costs::default(), set_aside: 0, loading: 0, ..*self };
        let mut plan = in_ram.plan_ram(self.ram_steps(&order, &division), order)?;
        plan.spine_resident = before[plan.ram.steps[0].cut];
        plan.spine_streamed = before[off_gpu] - plan.spine_resident;
        plan.max_context = on_gpu.max_context(&division);
        plan.costs = on_gpu.costs.keeping(plan.costs.layer_experts);
        plan.vram = Some(VramPlan {
            budget: vram.bytes,
            spine: self.spine_bytes() - before[off_gpu],
            expert_cache: division.cache.min(self.experts.count * cost).min(self.cache_limit),
            division: Division { is_vram: true, ..division },
            slots: ExpertSlots { bytes, per_slab, cost, in_flight },
        });
        Ok(plan)
    }

    /// The GPU holds the matrices after the cut, and has two slots for a layer's others.
    fn vram_steps(&self, order: &[usize], vram: Vram) -> Vec<Step> {
        let in_slot = |entry: &MatrixEntry| VramSlots::slot_bytes(entry.bytes(self.encoding), 1);
        let resident = |entry: &MatrixEntry| vram.taken_by(in_slot(entry));
        let all: u64 = self.entries.iter().map(resident).sum();
        let gone = ladder::bytes_before(self.entries, order, resident);
        let widest = ladder::widest_layers(self.entries, order, in_slot);
        let memory = |cut: usize| all - gone[cut] + 2 * vram.taken_by(widest[cut]);
        let before = self.bytes_before(order);
        (0..=order.len())
            .map(|cut| Step { cut, memory: memory(cut), absent: before[cut] })
            .collect()
    }

    /// RAM holds the matrices before the cut. Its buffers serve the most that may ever be streamed,
    /// or else the loaders, through which each matrix passes whole on its way to the GPU.
    fn ram_steps(&self, order: &[usize], vram: &Division) -> Vec<Step> {
        let ever_off_gpu = &order[..vram.steps[vram.steps.len() - 1].cut];
        let widest = ladder::widest_layers(self.entries, ever_off_gpu, |e| e.bytes(self.encoding));
        let (buffers, before) =
            (self.loading.max(2 * widest[ever_off_gpu.len()]), self.bytes_before(order));
        let Step { cut: off_gpu, absent, .. } = vram.steps[0];
        let step = |cut| Step { cut, memory: before[cut] + buffers, absent: absent - before[cut] };
        (0..=off_gpu).rev().map(step).collect()
    }
}
