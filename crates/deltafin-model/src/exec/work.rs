//! Where the time of a pass goes.

use std::ops::AddAssign;
use std::time::Duration;

/// What passes have done.
#[derive(Clone, Copy, Default)]
pub(crate) struct Work {
    pub(crate) total: Duration,
    pub(crate) spine_wait: Duration,
    pub(crate) experts: Duration,
    pub(crate) expert_wait: Duration,
    pub(crate) layers: u64,
    pub(crate) expert_rows: u64,
    pub(crate) expert_batches: u64,
}

impl AddAssign for Work {
    fn add_assign(&mut self, other: Self) {
        self.total += other.total;
        self.spine_wait += other.spine_wait;
        self.experts += other.experts;
        self.expert_wait += other.expert_wait;
        self.layers += other.layers;
        self.expert_rows += other.expert_rows;
        self.expert_batches += other.expert_batches;
    }
}
