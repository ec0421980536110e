//! Dividing memory between the spine, the reads in flight, sequences and the expert cache.

mod card;

use std::cmp::Reverse;
use std::fmt;

use deltafin_storage::Encoding;

pub use self::card::CardPlan;
use crate::catalog::Entry;
use crate::costs::{Costs, most};
use crate::{Device, Error, Result, Spine};

/// What a plan provides for: layers' worth of read slots, tokens of context, and rows in a pass.
type Comfort = (f64, usize, usize);

/// From comfortable to the least that runs.
const COMFORTS: [Comfort; 3] = [(2.0, 2048, 512), (1.0, 512, 64), (0.125, 64, 4)];

/// Room to grow is for this many tokens, in at most one part in `ROOM_ONE_IN` of the budget; or for a
/// pass over the context that was asked for, up to `ROOMY_ROWS`.
const ROOMY_CONTEXT: usize = 65_536;
const ROOM_ONE_IN: u64 = 16;
const ROOMY_ROWS: usize = 8192;

/// The slots in which the readers repeat a late read on another drive.
const REISSUE_SLOTS: u64 = 2;

/// How memory was divided. Its `Display` is a few lines for people.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// Where it computes: never [`Device::Auto`].
    pub device: Device,
    /// Present if that is a graphics card with memory of its own. The other sizes are of RAM.
    pub card: Option<CardPlan>,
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
    processor: String,
    pub(crate) read_slots: usize,
    slot_bytes: u64,
    all_cached: bool,
    /// For sequences, passes and the cache together.
    pub(crate) spare: u64,
    /// The same in RAM, where that is in a graphics card.
    spare_ram: u64,
    /// For each entry of the catalog.
    pub(crate) homes: Vec<Home>,
}

/// Where a matrix of the spine stays between passes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Home {
    /// Where it is computed on.
    Device,
    /// In RAM, from which a graphics card uploads it.
    Ram,
    Disk,
}

impl Plan {
    /// The plan for RAM alone, as if there were no graphics card.
    pub(crate) fn of_ram(&self) -> Self {
        Self { card: None, spare: self.spare_ram, ..self.clone() }
    }

    /// What is not [spare](Self::spare), of the memory that sequences and passes take from.
    pub(crate) fn fixed(&self) -> u64 {
        self.card.as_ref().map_or(self.budget, |card| card.budget) - self.spare
    }

    /// The memory that a pass over `rows` prompt tokens takes while it runs, in bytes.
    #[doc(hidden)]
    pub fn pass_bytes(&self, rows: usize) -> u64 {
        self.costs.pass(rows, 1)
    }
}

/// What a model asks of memory, and what the user allows.
#[derive(Clone, Copy)]
pub(crate) struct Demand<'a> {
    pub(crate) entries: &'a [Entry],
    pub(crate) encoding: Encoding,
    pub(crate) costs: Costs,
    /// The program itself, the tokenizer and the small weights.
    pub(crate) overhead: u64,
    /// What the loaders hold while they read, which is for good if the spine streams.
    pub(crate) loading: u64,
    pub(crate) experts: ExpertDemand,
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
pub(crate) struct ExpertDemand {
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
    /// The resident bytes, and room for the streamed part of two stages: one in use, one on its way.
    memory: u64,
}

impl Demand<'_> {
    /// A spine byte in memory saves a read for every token, and a cached expert only for some. So
    /// the spine comes first, and the cache gets what is left.
    pub(crate) fn plan(&self) -> Result<Plan> {
        self.plan_among(&COMFORTS)
    }

    fn plan_among(&self, comforts: &[Comfort; 3]) -> Result<Plan> {
        let splits = self.splits();
        // First choice is room to grow: more context, or more rows in a pass, since each pass of a
        // long prompt reads nearly every expert. While nothing needs that room, the cache has it.
        let (asked, usual) = (self.context.min(self.max_positions), comforts[0].2);
        let longest = self.costs.sequence(ROOMY_CONTEXT.min(self.max_positions), 0);
        let for_context = (longest - self.costs.sequence(0, 0)).min(self.budget / ROOM_ONE_IN);
        let for_rows =
            self.costs.pass(asked.min(ROOMY_ROWS).max(usual), 1) - self.costs.pass(usual, 1);
        let rooms = [(&comforts[0], for_context.max(for_rows))].into_iter();
        let choices = rooms.chain(comforts.iter().map(|comfort| (comfort, 0)));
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
        let ExpertDemand { count, bytes, slot_bytes, .. } = self.experts;
        let expert_cache = (spare - working).min(self.cache_limit).min(count * slot_bytes);
        let fits = |tokens| self.costs.sequence(tokens, 0) + self.costs.pass(1, 1) <= spare;
        let home = |&streamed| if streamed { Home::Disk } else { Home::Device };
        Plan {
            device: self.device,
            card: None,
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
            spare_ram: spare,
            homes: split.is_streamed.iter().map(home).collect(),
        }
    }

    /// From streaming nothing to streaming all. Every stage streams about as much, which keeps the
    /// drives evenly busy and the buffers small.
    fn splits(&self) -> Vec<Split> {
        const STEPS: u64 = 256;
        let stages = self.entries.chunk_by(|a, b| a.stage == b.stage);
        let sizes = stages.map(|stage| stage.iter().map(|entry| entry.bytes(self.encoding)).sum());
        let largest: u64 = sizes.max().unwrap_or(0);
        let mut order: Vec<_> =
            (0..self.entries.len()).filter(|&index| !self.entries[index].pinned).collect();
        order.sort_by_key(|&index| Reverse(self.entries[index].bytes(self.encoding)));
        (0..=STEPS).map(|step| self.split(&order, largest.div_ceil(STEPS) * step)).collect()
    }

    fn split(&self, largest_first: &[usize], per_stage: u64) -> Split {
        let mut is_streamed = vec![false; self.entries.len()];
        let mut stages = vec![0; self.entries.last().map_or(0, |entry| entry.stage + 1)];
        for &index in largest_first {
            let (entry, bytes) = (&self.entries[index], self.entries[index].bytes(self.encoding));
            if stages[entry.stage] + bytes <= per_stage {
                stages[entry.stage] += bytes;
                is_streamed[index] = true;
            }
        }
        let streamed = stages.iter().sum();
        let resident =
            self.entries.iter().map(|entry| entry.bytes(self.encoding)).sum::<u64>() - streamed;
        let buffers = stages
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
        write!(f, "memory:  at most {}", Size(self.budget))?;
        if let Some(card) = &self.card {
            write!(f, " and {} on the card", Size(card.budget))?;
        }
        writeln!(f, ", for up to {} tokens of context", self.max_context)?;
        let format = match self.spine {
            Spine::Int8 => "row-int8 (lossy; `--spine bf16` keeps the released weights)",
            Spine::Auto | Spine::Bf16 => "BF16 as released",
        };
        write!(f, "spine:   {format}, ")?;
        match (&self.card, Size(self.spine_resident)) {
            (None, resident) => write!(f, "{resident} in memory")?,
            (Some(card), Size(0)) => write!(f, "{} on the card", Size(card.spine))?,
            (Some(card), rest) => {
                write!(f, "{} on the card and {rest} uploaded for every token", Size(card.spine))?;
            }
        }
        if self.spine_streamed > 0 {
            write!(f, " and {} read for every token", Size(self.spine_streamed))?;
        }
        if self.expert_bytes > 0 {
            let reads = Size(self.read_slots as u64 * self.slot_bytes);
            write!(
                f,
                "\nexperts: {} read from disk on demand, {reads} in flight, ",
                Size(self.expert_bytes)
            )?;
            match self.all_cached {
                true => write!(f, "room to cache them all")?,
                false => write!(f, "{} of cache", Size(self.expert_cache))?,
            }
            if let Some(card) = &self.card {
                write!(f, ", and {} of cache on the card", Size(card.expert_cache))?;
            }
        }
        Ok(())
    }
}

/// Bytes for people, in the binary units that `--ram` takes.
pub(crate) struct Size(pub(crate) u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
        match units.into_iter().find(|(shift, _)| self.0 >> shift > 0) {
            Some((shift, unit)) => {
                write!(f, "{:.2} {unit}", self.0 as f64 / (1u64 << shift) as f64)
            }
            None => write!(f, "{} bytes", self.0),
        }
    }
}
