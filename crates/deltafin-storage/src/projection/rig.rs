//! The machine that a projection is for.

use deltafin_io::MAX_DRIVES;

use crate::{Error, Result};

/// The weights of one of K3's MoE layers, on average, in the three phases of [`Compute`].
const K3_ATTENTION_WEIGHTS: f64 = 422e6;
const K3_SHARED_WEIGHTS: f64 = 158e6;
const K3_EXPERT_WEIGHTS: f64 = 33e6;
const K3_EXPERT_BYTES: f64 = 17.55e6;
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
}

impl Compute {
    /// K3's decode with the row-int8 spine, on a device that reads its memory at this rate.
    pub fn k3_decode(bytes_per_second: f64) -> Self {
        Self {
            attention: K3_ATTENTION_WEIGHTS / bytes_per_second,
            shared: K3_SHARED_WEIGHTS / bytes_per_second,
            expert: K3_EXPERT_BYTES / bytes_per_second,
        }
    }

    /// K3's prefill, on a device that does this many floating-point operations a second.
    pub fn k3_prefill(flops: f64) -> Self {
        Self {
            attention: 2.0 * K3_ATTENTION_WEIGHTS / flops,
            shared: 2.0 * K3_SHARED_WEIGHTS / flops,
            expert: 2.0 * K3_EXPERT_WEIGHTS / flops,
        }
    }
}

/// What every decoding pass checks and yields. The default is plain decoding.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Drafts {
    /// The draft tokens in a pass, up to 63.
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
    pub(super) drafts: Drafts,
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

    /// Checks drafts in every decoding pass. The drafter's memory is not taken from the cache here.
    #[must_use]
    pub fn drafts(self, drafts: Drafts) -> Self {
        Self { drafts, ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        let Drafts { length, tokens_per_pass, seconds } = self.drafts;
        let mut phases =
            [self.decode, self.prefill].into_iter().flat_map(|c| [c.attention, c.shared, c.expert]);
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
        } else if length > 63 || !(1.0..=length as f64 + 1.0).contains(&tokens_per_pass) {
            "up to 63 draft tokens, and between 1 token a pass and one more than its draft tokens"
                .into()
        } else if !(0.0..=LONGEST_PHASE).contains(&seconds) {
            "a drafting time between 0 and an hour".into()
        } else {
            return Ok(());
        };
        Err(Error::Invalid(format!("a projection needs {needs}")))
    }
}
