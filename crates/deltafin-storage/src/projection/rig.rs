//! The machine that a projection is for.

use deltafin_io::MAX_DRIVES;

use crate::{Error, Result};

/// The weights of one of K3's MoE layers, on average, in the three phases of [`Compute`].
const K3_ATTENTION_WEIGHTS: f64 = 422e6;
const K3_SHARED_WEIGHTS: f64 = 158e6;
const K3_EXPERT_WEIGHTS: f64 = 33e6;
const K3_EXPERT_BYTES: f64 = 17.55e6;
/// For one row and one earlier position: 96 heads over a latent of 512 and 64 more, in 24 of 92 layers.
const K3_CONTEXT_FLOPS: f64 = 2.0 * 96.0 * (576.0 + 512.0) * 24.0 / 92.0;
const K3_CONTEXT_BYTES: f64 = 55_296.0 / 92.0;
/// Up to this many rows take the kernel for few rows, whose time grows with each.
const FEW_ROWS: f64 = 12.0;
/// The most rows of a pass in which a CPU beside a GPU takes a share of the spine, and of the experts.
const MOST_SPLIT_ROWS: [f64; 2] = [64.0, 512.0];
/// The most draft tokens in a pass.
const MOST_DRAFTED: usize = 191;
const LONGEST_PHASE: f64 = 3600.0;

/// The seconds that one row takes in one layer, in the order in which the work is done.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Compute {
    /// Attention and all else that is done while the layer's experts are not yet known.
    pub attention: f64,
    /// The shared experts and all else that is done while they are being read.
    pub shared: f64,
    /// One routed expert.
    pub expert: f64,
    /// What attention takes beyond its weights, for each earlier position.
    pub context: f64,
}

impl Compute {
    /// K3's decode with the row-int8 spine, on a device that reads its memory at this rate.
    pub fn k3_decode(bytes_per_second: f64) -> Self {
        Self {
            attention: K3_ATTENTION_WEIGHTS / bytes_per_second,
            shared: K3_SHARED_WEIGHTS / bytes_per_second,
            expert: K3_EXPERT_BYTES / bytes_per_second,
            context: K3_CONTEXT_BYTES / bytes_per_second,
        }
    }

    /// K3's prefill, on a device that does this many floating-point operations a second.
    pub fn k3_prefill(flops: f64) -> Self {
        Self {
            attention: 2.0 * K3_ATTENTION_WEIGHTS / flops,
            shared: 2.0 * K3_SHARED_WEIGHTS / flops,
            expert: 2.0 * K3_EXPERT_WEIGHTS / flops,
            context: K3_CONTEXT_FLOPS / flops,
        }
    }
}

/// What every decoding pass checks and yields. The default is plain decoding.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Drafts {
    /// The draft tokens in a pass, up to 191.
    pub length: usize,
    /// The tokens that a pass gives on average, the model's own included.
    pub tokens_per_pass: f64,
    /// The time that the drafter takes before each pass.
    pub seconds: f64,
}

impl Default for Drafts {
    fn default() -> Self {
        Self { length: 0, tokens_per_pass: 1.0, seconds: 0.0 }
    }
}

impl Drafts {
    /// DSpark at each width from 1 to 7, with the acceptance that the InferenceX benchmark reports,
    /// as row-int8 on a device that reads its memory at this rate.
    pub fn dspark(bytes_per_second: f64) -> [Self; 7] {
        const TOKENS_PER_PASS: [f64; 7] = [1.85, 2.51, 3.00, 3.36, 3.62, 3.75, 3.84];
        // Its own weights, and K3's head.
        const BYTES: f64 = 2.35e9 + 1.17e9;
        std::array::from_fn(|index| Self {
            length: index + 1,
            tokens_per_pass: TOKENS_PER_PASS[index],
            seconds: BYTES / bytes_per_second,
        })
    }
}

/// Drives, memory and compute. It starts with one copy, no cache, 32 read slots, prefetch, the
/// whole spine in memory, and compute that takes no time.
#[derive(Clone, Debug)]
pub struct Rig {
    pub(super) rates: Vec<f64>,
    pub(super) copies: usize,
    pub(super) cache_bytes: u64,
    pub(super) read_slots: usize,
    pub(super) prefetch: bool,
    pub(super) streamed_spine: u64,
    pub(super) decode: Compute,
    pub(super) prefill: Compute,
    pub(super) further_row: f64,
    pub(super) bus: Option<Bus>,
    pub(super) beside: Option<(f64, f64)>,
    pub(super) context: usize,
    pub(super) drafts: Drafts,
}

/// The way to a GPU with memory of its own.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bus {
    pub(super) bytes_per_second: f64,
    pub(super) spine: u64,
}

impl Rig {
    /// Drives that read this many bytes a second.
    pub fn new(rates: &[f64]) -> Self {
        Self {
            rates: rates.to_vec(),
            copies: 1,
            cache_bytes: 0,
            read_slots: 32,
            prefetch: true,
            streamed_spine: 0,
            decode: Compute::default(),
            prefill: Compute::default(),
            further_row: 0.0,
            bus: None,
            beside: None,
            context: 0,
            drafts: Drafts::default(),
        }
    }

    /// The copies of every piece, up to one on each drive.
    #[must_use]
    pub fn copies(self, copies: usize) -> Self {
        Self { copies, ..self }
    }

    /// The size of the expert cache.
    #[must_use]
    pub fn cache_bytes(self, cache_bytes: u64) -> Self {
        Self { cache_bytes, ..self }
    }

    /// The size of the ring of read slots.
    #[must_use]
    pub fn read_slots(self, read_slots: usize) -> Self {
        Self { read_slots, ..self }
    }

    /// Whether the next layer's picks are prefetched, as precisely as K3's are reported to be.
    #[must_use]
    pub fn prefetch(self, prefetch: bool) -> Self {
        Self { prefetch, ..self }
    }

    /// The bytes of spine that do not fit in memory. Each pass reads them from the same drives, an
    /// equal share for each layer, one layer ahead.
    #[must_use]
    pub fn streamed_spine(self, bytes: u64) -> Self {
        Self { streamed_spine: bytes, ..self }
    }

    /// What a generated token takes, and what each row of a prompt does.
    #[must_use]
    pub fn compute(self, decode: Compute, prefill: Compute) -> Self {
        Self { decode, prefill, ..self }
    }

    /// What each further row of a pass of a few adds to a matmul, as a share of the first one's time.
    #[must_use]
    pub fn further_row(self, share: f64) -> Self {
        Self { further_row: share, ..self }
    }

    /// Has every pass upload its experts and `spine` bytes to a GPU, at this rate.
    #[must_use]
    pub fn uploads(self, bytes_per_second: f64, spine: u64) -> Self {
        Self { bus: Some(Bus { bytes_per_second, spine }), ..self }
    }

    /// Has a CPU take its share of what a pass of few rows would upload. It reads its memory at this rate,
    /// and does this many operations a second.
    #[must_use]
    pub fn beside(self, bytes_per_second: f64, flops: f64) -> Self {
        Self { beside: Some((bytes_per_second, flops)), ..self }
    }

    /// The positions that come before those of the routes.
    #[must_use]
    pub fn context(self, context: usize) -> Self {
        Self { context, ..self }
    }

    /// Checks drafts in every decoding pass. The drafter's memory is not taken from the cache here.
    #[must_use]
    pub fn drafts(self, drafts: Drafts) -> Self {
        Self { drafts, ..self }
    }

    /// The seconds that one `phase` takes for `rows`. A few take as long as reading the weights does and
    /// a share more for each, and many as long as their arithmetic.
    pub(super) fn seconds(&self, phase: fn(&Compute) -> f64, rows: f64) -> f64 {
        let few =
            phase(&self.decode) * (1.0 + self.further_row * (rows.clamp(1.0, FEW_ROWS) - 1.0));
        if rows > 1.0 { few.max(phase(&self.prefill) * rows) } else { few }
    }

    /// The seconds in which the bus, and the CPU beside it, deal with `bytes` of the spine for `rows`.
    pub(super) fn spine_upload(&self, bytes: f64, rows: f64) -> f64 {
        self.upload(bytes, (rows <= MOST_SPLIT_ROWS[0]).then_some(2.0 * bytes * rows))
    }

    /// The same for an expert that was chosen by `chose` of the `rows` of a pass.
    pub(super) fn expert_upload(&self, bytes: f64, chose: f64, rows: f64) -> f64 {
        let flops = 2.0 * bytes * K3_EXPERT_WEIGHTS / K3_EXPERT_BYTES * chose;
        self.upload(bytes, (rows <= MOST_SPLIT_ROWS[1]).then_some(flops))
    }

    /// Without `flops` the CPU takes no share.
    fn upload(&self, bytes: f64, flops: Option<f64>) -> f64 {
        let Some(bus) = self.bus.filter(|_| bytes > 0.0) else { return 0.0 };
        let cpu =
            self.beside.zip(flops).map(|((reads, does), flops)| reads.min(does * bytes / flops));
        bytes / (bus.bytes_per_second + cpu.unwrap_or(0.0))
    }

    pub(super) fn check(&self) -> Result<()> {
        let Drafts { length, tokens_per_pass, seconds } = self.drafts;
        let phases = |c: Compute| [c.attention, c.shared, c.expert, c.context];
        let mut phases =
            [self.decode, self.prefill].into_iter().flat_map(phases).chain([self.further_row]);
        let needs = if !(1..=MAX_DRIVES).contains(&self.rates.len()) {
            format!("1 to {MAX_DRIVES} drives")
        } else if !self.rates.iter().all(|rate| (1e3..=1e15).contains(rate)) {
            "drives that read between 1 kB and 1 PB a second".into()
        } else if !(1..=self.rates.len()).contains(&self.copies) {
            "at least one copy, and no more copies than drives".into()
        } else if self.read_slots == 0 {
            "at least one read slot".into()
        } else if !phases.all(|seconds| (0.0..=LONGEST_PHASE).contains(&seconds)) {
            "compute times between 0 and an hour".into()
        } else if self.bus.is_some_and(|bus| !(1e3..=1e15).contains(&bus.bytes_per_second)) {
            "uploads of between 1 kB and 1 PB a second".into()
        } else if self.beside.is_some_and(|(reads, does)| !(reads >= 0.0 && does >= 0.0)) {
            "a CPU whose rates are not negative".into()
        } else if length > MOST_DRAFTED || !(1.0..=length as f64 + 1.0).contains(&tokens_per_pass) {
            format!(
                "up to {MOST_DRAFTED} draft tokens, and between 1 token a pass and one more than those"
            )
        } else if !(0.0..=LONGEST_PHASE).contains(&seconds) {
            "a drafting time between 0 and an hour".into()
        } else {
            return Ok(());
        };
        Err(Error::Invalid(format!("a projection needs {needs}")))
    }
}
