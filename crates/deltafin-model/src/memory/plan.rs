//! Dividing memory between the spine, the reads in flight, sequences and the expert cache.

use std::cmp::Reverse;
use std::fmt;

use deltafin_storage::Encoding;
use deltafin_sys::size::binary;

use super::MatrixEntry;
use super::costs::{Costs, most};
use crate::{Device, Error, Result};

use super::budget::Division;
use super::vram::VramPlan;

/// What a plan provides for: layers' worth of read slots, tokens of context, and rows in a pass.
pub(super) type PlanTier = (f64, usize, usize);

/// From comfortable to the least that runs.
const TIERS: [PlanTier; 3] = [(2.0, 2048, 512), (1.0, 512, 64), (0.125, 64, 4)];

/// Room to grow is for this many tokens, in at most one part in `ROOM_ONE_IN` of the budget; or for a
/// pass over the context that was asked for, up to `ROOMY_ROWS`.
const ROOMY_CONTEXT: usize = 65_536;
const ROOM_ONE_IN: u64 = 16;
const ROOMY_ROWS: usize = 8192;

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
    /// Bytes of the spine that stay in memory.
    pub spine_resident: u64,
    /// Bytes of the spine that are read again for each pass.
    pub spine_streamed: u64,
    /// The most that the expert cache holds. It gives way to long prompts and contexts.
    pub expert_cache: u64,
    /// Bytes of all routed experts.
    pub expert_bytes: u64,
    /// The most tokens in a sequence.
    pub max_context: usize,
    /// Threads that compute.
    pub threads: usize,
    pub(crate) costs: Costs,
    pub(super) processor: String,
    pub(crate) read_slots: usize,
    pub(super) slot_bytes: u64,
    pub(super) all_cached: bool,
    /// The RAM for sequences, passes and the cache together.
    pub(crate) spare: u64,
    /// For each entry of the catalog.
    pub(crate) residency: Vec<Residency>,
}

/// Where a matrix of the spine stays between passes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Residency {
    /// Where it is computed on.
    Device,
    /// In RAM, from which a GPU uploads it.
    Ram,
    Disk,
}

impl Plan {
    pub(crate) fn ram(&self) -> Division {
        Division { is_vram: false, total: self.budget, spare: self.spare, cache: self.expert_cache }
    }

    /// The memory that a pass over `rows` prompt tokens takes while it runs, in bytes.
    #[doc(hidden)]
    pub fn pass_bytes(&self, rows: usize) -> u64 {
        self.costs.pass(rows, 1)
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

#[derive(Clone, Copy, Default)]
pub(crate) struct ExpertSizes {
    pub(crate) count: u64,
    pub(crate) top_k: usize,
    pub(crate) bytes: u64,
    pub(crate) slot_bytes: u64,
}

/// A choice of matrices to stream.
struct Split {
    is_streamed: Vec<bool>,
    resident: u64,
    streamed: u64,
    /// The resident bytes, and room for the streamed part of two layers: one in use, one on its way.
    memory: u64,
}

impl Requirements<'_> {
    /// A spine byte in memory saves a read for every token, and a cached expert only for some. So
    /// the spine comes first, and the cache gets what is left.
    pub(crate) fn plan(&self) -> Result<Plan> {
        self.plan_among(&TIERS)
    }

    pub(super) fn plan_among(&self, tiers: &[PlanTier; 3]) -> Result<Plan> {
        let splits = self.splits();
        // First choice is room to grow: more context, or more rows in a pass, since each pass of a
        // long prompt reads nearly every expert. While nothing needs that room, the cache has it.
        let (asked, usual) = (self.context.min(self.max_positions), tiers[0].2);
        let longest = self.costs.sequence(ROOMY_CONTEXT.min(self.max_positions), 0);
        let for_context = (longest - self.costs.sequence(0, 0)).min(self.budget / ROOM_ONE_IN);
        let for_rows =
            self.costs.pass(asked.min(ROOMY_ROWS).max(usual), 1) - self.costs.pass(usual, 1);
        let rooms = [(&tiers[0], for_context.max(for_rows))].into_iter();
        let choices = rooms.chain(tiers.iter().map(|tier| (tier, 0)));
        let mut least = u64::MAX;
        for ((&(layers, context, rows), room), split) in
            choices.flat_map(|choice| splits.iter().map(move |split| (choice, split)))
        {
            let slots = (layers * self.experts.top_k as f64).ceil() as usize;
            let context = (asked + context).min(self.max_positions);
            let working = self.costs.sequence(context, 0) + self.costs.pass(rows.min(context), 1);
            let working = working + self.set_aside.min(u64::MAX / 2);
            let fixed = self.overhead
                + split.memory
                + (slots as u64 + REISSUE_SLOTS) * self.experts.slot_bytes;
            let needed =
                (fixed + working + room).max(self.overhead + split.resident + self.loading);
            if needed <= self.budget {
                return Ok(self.settle(split, slots, self.budget - fixed, working));
            }
            least = least.min(needed);
        }
        Err(Error::Memory { needed: least, allowed: self.budget })
    }

    fn settle(&self, split: &Split, read_slots: usize, spare: u64, working: u64) -> Plan {
        let ExpertSizes { count, bytes, slot_bytes, .. } = self.experts;
        let expert_cache = (spare - working).min(self.cache_limit).min(count * slot_bytes);
        let fits = |tokens| self.costs.sequence(tokens, 0) + self.costs.pass(1, 1) <= spare;
        let place = |&streamed| if streamed { Residency::Disk } else { Residency::Device };
        Plan {
            device: self.device,
            vram: None,
            spine: if self.encoding == Encoding::Bf16 { Spine::Bf16 } else { Spine::Int8 },
            budget: self.budget,
            beyond_gpu_limit: 0,
            spine_resident: split.resident,
            spine_streamed: split.streamed,
            expert_cache,
            expert_bytes: count * bytes,
            max_context: most(self.max_positions, fits),
            threads: self.threads,
            costs: self.costs,
            processor: self.processor.to_owned(),
            read_slots,
            slot_bytes,
            all_cached: expert_cache == count * slot_bytes,
            spare,

            residency: split.is_streamed.iter().map(place).collect(),
        }
    }

    /// From streaming nothing to streaming all. Every layer streams about as much, which keeps the
    /// drives evenly busy and the buffers small.
    fn splits(&self) -> Vec<Split> {
        const STEPS: u64 = 256;
        let layers = self.entries.chunk_by(|a, b| a.layer == b.layer);
        let sizes = layers.map(|layer| layer.iter().map(|entry| entry.bytes(self.encoding)).sum());
        let largest: u64 = sizes.max().unwrap_or(0);
        let mut order: Vec<_> =
            (0..self.entries.len()).filter(|&index| !self.entries[index].pinned).collect();
        order.sort_by_key(|&index| Reverse(self.entries[index].bytes(self.encoding)));
        (0..=STEPS).map(|step| self.split(&order, largest.div_ceil(STEPS) * step)).collect()
    }

    fn split(&self, largest_first: &[usize], per_layer: u64) -> Split {
        let mut is_streamed = vec![false; self.entries.len()];
        let mut layers = vec![0; self.entries.last().map_or(0, |entry| entry.layer + 1)];
        for &index in largest_first {
            let (entry, bytes) = (&self.entries[index], self.entries[index].bytes(self.encoding));
            if layers[entry.layer] + bytes <= per_layer {
                layers[entry.layer] += bytes;
                is_streamed[index] = true;
            }
        }
        let streamed = layers.iter().sum();
        let resident =
            self.entries.iter().map(|entry| entry.bytes(self.encoding)).sum::<u64>() - streamed;
        let buffers = layers
            .into_iter()
            .max()
            .filter(|&most| most > 0)
            .map_or(0, |most| 2 * most + self.loading);
        Split { is_streamed, resident, streamed, memory: resident + buffers }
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
            Some(vram) => {
                write!(f, "{} in VRAM and {resident} uploaded for every token", binary(vram.spine))?
            }
        }
        if self.spine_streamed > 0 {
            write!(f, " and {} read for every token", binary(self.spine_streamed))?;
        }
        if self.expert_bytes > 0 {
            let reads = binary(self.read_slots as u64 * self.slot_bytes);
            write!(
                f,
                "\nexperts: {} read from disk on demand, {reads} in flight, ",
                binary(self.expert_bytes)
            )?;
            match self.all_cached {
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
