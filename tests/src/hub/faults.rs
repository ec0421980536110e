use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

/// A way to spoil the answer to a request for a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Fault {
    /// 401 from the host that holds the file; from the CDN, an expired signature.
    Unauthorized,
    /// 403 from the host that holds the file, as from a CDN that throttles.
    Forbidden,
    /// 429, with this many seconds in `RateLimit`.
    QuotaUsedUp(u64),
    /// 416, though the range is valid.
    RangeNotSatisfiable,
    /// 429, with this many seconds in `Retry-After`.
    RateLimited(u64),
    /// 500, 502, 503 or 504.
    ServerError,
    /// 200 and the whole file.
    IgnoredRange,
    /// 206, with the right number of bytes from the wrong place.
    ShiftedRange,
    /// The connection closes in the middle of the body.
    CutBody,
    /// The body stops in the middle, and the connection stays open.
    Stall,
    /// One byte of the body is wrong.
    FlippedByte,
}

impl Fault {
    /// The faults that a client can survive on any request without hashing.
    pub const PASSING: [Self; 7] = [
        Self::RangeNotSatisfiable,
        Self::RateLimited(0),
        Self::ServerError,
        Self::IgnoredRange,
        Self::ShiftedRange,
        Self::CutBody,
        Self::Stall,
    ];
}

/// Seeded faults. Each depends on what is asked for and how often it has been, not on the order in
/// which a client's threads happen to ask.
pub(super) struct Dice {
    seed: u64,
    percent: u64,
    faults: Vec<Fault>,
    asked: HashMap<(String, u64), u64>,
}

impl Dice {
    pub(super) fn new(seed: u64, percent: u64, faults: &[Fault]) -> Self {
        Self { seed, percent, faults: faults.to_vec(), asked: HashMap::new() }
    }

    /// A resumed request has another start but the same `end`.
    pub(super) fn roll(&mut self, name: &str, end: u64) -> Option<Fault> {
        let asked = self.asked.entry((name.into(), end)).or_default();
        *asked += 1;
        let mut hasher = DefaultHasher::new();
        (self.seed, name, end, *asked).hash(&mut hasher);
        let roll = hasher.finish();
        let spoilt = !asked.is_multiple_of(3) && roll % 100 < self.percent;
        spoilt.then(|| self.faults[(roll >> 32) as usize % self.faults.len()])
    }
}
