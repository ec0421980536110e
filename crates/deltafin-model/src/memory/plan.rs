//! Dividing memory between the spine, the reads in flight, sequences and the expert cache.

use std::fmt;

use deltafin_storage::Encoding;
use deltafin_sys::size::binary;

use super::MatrixEntry;
use super::budget::Division;
use super::costs::{Costs, most};
use super::ladder::{self, Step};
use super::vram::VramPlan;
use crate::{Device, Error, Result};

/// What a plan provides for: layers' worth of read slots, tokens of context, and rows in a pass.
pub(super) type PlanTier = (f64, usize, usize);

/// From comfortable to the least that runs.
const TIERS: [PlanTier; 3] = [(2.0, 2048, 512), (1.0, 512, 64), (0.125, 64, 4)];

/// A long pass may have the cache hold this many layers' experts: its own, and the next.
const LAYERS_AHEAD: u64 = 2;

/// The slots in which the readers repeat a late read on another drive.
const REISSUE_SLOTS: u64 = 2;

/// The format of the *spine*: the weights that every token uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Spine {
    /// Row-int8 if the released spine exceeds 4 GiB, as K3's does. The choice depends on the model
    /// alone, so that neither free memory nor the layout on disk can change the text.
    #[default]
    Auto,
    /// A signed byte for each weight and a scale for each row: half the size, and lossy.
    Int8,
    /// As released.
    Bf16,
}

/// How memory was divided. Its `Display` is a few lines for people.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// Where it computes: never [`Device::Auto`].
    pub device: Device,
    /// Present if that is a GPU with memory of its own. The other sizes are of RAM.
    pub vram: Option<VramPlan>,
    /// The spine's format: never [`Spine::Auto`].
    pub spine: Spine,
    /// The most memory that will be used, in bytes.
    pub budget: u64,
    /// RAM that the budget leaves out only because the GPU may not keep so much resident. On a Mac,
    /// the system's `iogpu.wired_limit_mb` sets that limit.
    pub beyond_gpu_limit: u64,
    /// Bytes of the spine that stay in memory, unless a long prompt or context needs their room.
    pub spine_resident: u64,
    /// Bytes of the spine that are read again for each pass.
    pub spine_streamed: u64,
    /// The size of the expert cache. It gives way to long prompts and contexts, before the spine does.
    pub expert_cache: u64,
    /// Bytes of all routed experts.
    pub expert_bytes: u64,
    /// The most tokens in a sequence.
    pub max_context: usize,
    /// Threads that compute.
    pub threads: usize,
    /// The arithmetic operations of attention for one row and one earlier position, in all layers.
    #[doc(hidden)]
    pub attention_flops: u64,
    pub(crate) costs: Costs,
    pub(super) processor: String,
    pub(crate) read_slots: usize,
    pub(super) experts: ExpertSizes,
    /// The matrices of the spine, in the order in which they give way.
    pub(crate) order: Vec<usize>,
    pub(crate) ram: Division,
    /// The most that the cache in RAM ever holds.
    pub(crate) largest_cache: u64,
}

#[doc(hidden)]
impl Plan {
    /// The memory that a pass over `rows` prompt tokens takes while it runs, in bytes.
    pub fn pass_bytes(&self, rows: usize) -> u64 {
        self.costs.pass(rows, 1)
    }

    /// In one layer.
    pub(crate) fn expert_bytes_of_a_row(&self) -> u64 {
        self.experts.top_k as u64 * self.experts.bytes
    }

    /// The most rows that go through a layer together.
    pub fn chunk_rows(&self) -> usize {
        self.costs.chunk_rows
    }

    /// The cache in RAM with which a pass over `rows` reads far enough ahead, if `free` bytes of RAM
    /// are left beside it and the spine.
    pub fn cache_for_pass(&self, rows: usize, free: u64) -> u64 {
        let ExpertSizes { count, per_layer, top_k, slot_bytes, .. } = self.experts;
        let missed = libm::pow(1.0 - top_k as f64 / per_layer.max(1) as f64, rows as f64);
        let used = |experts: u64| ((experts * slot_bytes) as f64 * (1.0 - missed)) as u64;
        // What the spine gives up for it is read twice, which must stay a small part of all reads.
        // And in the time of a row's attention on a CPU, a drive reads about half an expert.
        let lent = self.ram.freed_by((used(count) / 64).min(rows as u64 * slot_bytes / 2));
        (used(per_layer) * 3 / 2).min(free.saturating_add(lent)).min(self.largest_cache)
    }
}

/// What a model asks of memory, and what the user allows.
#[derive(Clone, Copy)]
pub(crate) struct Requirements<'a> {
    pub(crate) entries: &'a [MatrixEntry],
    pub(crate) encoding: Encoding,
    pub(crate) costs: Costs,
    /// The program itself, the tokenizer and the small weights.
    pub(crate) overhead: u64,
    /// What the loaders hold while they read, which is for good if the spine streams.
    pub(crate) loading: u64,
    pub(crate) experts: ExpertSizes,
    pub(crate) attention_flops: u64,
    pub(crate) max_positions: usize,
    pub(crate) context: usize,
    /// For drafters, which lease it like working memory.
    pub(crate) set_aside: u64,
    pub(crate) budget: u64,
    pub(crate) cache_limit: u64,
    pub(crate) threads: usize,
    pub(crate) device: Device,
    /// The device, for people.
    pub(crate) processor: &'a str,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ExpertSizes {
    pub(crate) count: u64,
    pub(crate) per_layer: u64,
    pub(crate) top_k: usize,
    pub(crate) bytes: u64,
    pub(crate) slot_bytes: u64,
}

impl Requirements<'_> {
    /// For a device that computes in RAM.
    pub(crate) fn plan(&self) -> Result<Plan> {
        let order = ladder::order(self.entries, self.encoding);
        let (all, gone) = (self.spine_bytes(), self.bytes_before(&order));
        let widest =
            ladder::widest_layers(self.entries, &order, |entry| entry.bytes(self.encoding));
        // Two layers' streamed parts are in memory: one in use, and one on its way.
        let buffers = |cut: usize| if cut > 0 { 2 * widest[cut] + self.loading } else { 0 };
        let step = |cut| Step { cut, memory: all - gone[cut] + buffers(cut), absent: gone[cut] };
        let mut plan = self.plan_ram((0..=order.len()).map(step).collect(), order)?;
        plan.spine_streamed = gone[plan.ram.steps[0].cut];
        plan.spine_resident = all - plan.spine_streamed;
        Ok(plan)
    }

    pub(super) fn spine_bytes(&self) -> u64 {
        self.entries.iter().map(|entry| entry.bytes(self.encoding)).sum()
    }

    pub(super) fn bytes_before(&self, order: &[usize]) -> Vec<u64> {
        ladder::bytes_before(self.entries, order, |entry| entry.bytes(self.encoding))
    }

    /// All of a plan but the sizes of the spine.
    pub(super) fn plan_ram(&self, steps: Vec<Step>, order: Vec<usize>) -> Result<Plan> {
        let ExpertSizes { count, per_layer, bytes, slot_bytes, .. } = self.experts;
        let (mut ram, read_slots) = self.divide(steps, &TIERS)?;
        let limit = self.cache_limit.min(count * slot_bytes);
        ram.cache = ram.cache.min(limit);
        let layer = per_layer * slot_bytes;
        Ok(Plan {
            device: self.device,
            vram: None,
            spine: if self.encoding == Encoding::Bf16 { Spine::Bf16 } else { Spine::Int8 },
            budget: self.budget,
            beyond_gpu_limit: 0,
            spine_resident: 0,
            spine_streamed: 0,
            expert_cache: ram.cache,
            expert_bytes: count * bytes,
            max_context: self.max_context(&ram),
            threads: self.threads,
            attention_flops: self.attention_flops,
            costs: self.costs.keeping((layer <= limit).then_some(layer)),
            processor: self.processor.to_owned(),
            read_slots,
            experts: self.experts,
            order,
            largest_cache: (LAYERS_AHEAD * layer).min(limit).min(ram.most()).max(ram.cache),
            ram,
        })
    }

    pub(super) fn max_context(&self, division: &Division) -> usize {
        let need = |tokens| self.costs.sequence(tokens, 0) + self.costs.pass(1, 1);
        most(self.max_positions, |tokens| need(tokens) <= division.most())
    }

    /// A spine byte in memory saves a read for every token, and a cached expert only for some. So
    /// the spine comes first, and the cache gets what is left. Also returns the read slots.
    pub(super) fn divide(&self, steps: Vec<Step>, tiers: &[PlanTier]) -> Result<(Division, usize)> {
        let (steps, mut least) = (ladder::thinned(&steps), u64::MAX);
        for &(layers, context, rows) in tiers {
            let slots = (layers * self.experts.top_k as f64).ceil() as usize;
            let context = self.context.saturating_add(context).min(self.max_positions);
            let working = self.costs.sequence(context, 0) + self.costs.pass(rows.min(context), 1);
            let working = working + self.set_aside.min(u64::MAX / 2);
            let reads = (slots as u64 + REISSUE_SLOTS) * self.experts.slot_bytes;
            for (index, step) in steps.iter().enumerate() {
                // A spine that is whole has no buffers, but loading it takes some for a while.
                let loading = if index == 0 { self.loading } else { 0 };
                let needed = self.overhead + step.memory + (reads + working).max(loading);
                if needed <= self.budget {
                    let spare = self.budget - self.overhead - step.memory - reads;
                    let lower = steps[index..].iter().filter(|lower| lower.memory < step.memory);
                    let steps = [step].into_iter().chain(lower).copied().collect();
                    let (total, cache) = (self.budget, spare - working);
                    return Ok((Division { is_vram: false, total, spare, cache, steps }, slots));
                }
                least = least.min(needed);
            }
        }
        Err(Error::Memory { needed: least, allowed: self.budget })
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "compute: {}", self.processor)?;
        write!(f, "memory:  at most {}", binary(self.budget))?;
        if let Some(vram) = &self.vram {
            write!(f, " and {} of VRAM", binary(vram.budget))?;
        }
        writeln!(f, ", for up to {} tokens of context", self.max_context)?;
        let format = match self.spine {
            Spine::Int8 => "row-int8 (lossy)",
            Spine::Auto | Spine::Bf16 => "BF16 as released",
        };
        write!(f, "spine:   {format}, ")?;
        let resident = binary(self.spine_resident);
        match &self.vram {
            None => write!(f, "{resident} in memory")?,
            Some(vram) if self.spine_resident == 0 => write!(f, "{} in VRAM", binary(vram.spine))?,
            Some(vram) if self.spine == Spine::Int8 => write!(
                f,
                "{} in VRAM and {resident} in RAM, where the CPU shares the work",
                binary(vram.spine)
            )?,
            Some(vram) => {
                write!(f, "{} in VRAM and {resident} uploaded for every token", binary(vram.spine))?
            }
        }
        if self.spine_streamed > 0 {
            write!(f, " and {} read for every token", binary(self.spine_streamed))?;
        }
        if self.expert_bytes > 0 {
            let reads = binary(self.read_slots as u64 * self.experts.slot_bytes);
            write!(
                f,
                "\nexperts: {} read from disk on demand, {reads} in flight, ",
                binary(self.expert_bytes)
            )?;
            match self.expert_cache == self.experts.count * self.experts.slot_bytes {
                true => write!(f, "room to cache them all")?,
                false => write!(f, "{} of cache", binary(self.expert_cache))?,
            }
            if let Some(vram) = &self.vram {
                write!(f, ", and {} of cache in VRAM", binary(vram.expert_cache))?;
            }
        }
        Ok(())
    }
}
