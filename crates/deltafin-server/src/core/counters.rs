//! What the engine does not count.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;

#[derive(Default)]
pub(crate) struct Counters(Mutex<Counts>);

#[derive(Clone, Default)]
pub(crate) struct Counts {
    pub(crate) by_status: BTreeMap<u16, u64>,
    /// Requests that were not refused.
    requests: u64,
    pub(crate) cached_responses: u64,
    pub(crate) first_tokens: u64,
    pub(crate) first_token_time: Duration,
}

impl Counters {
    pub(crate) fn get(&self) -> Counts {
        self.0.lock().clone()
    }

    pub(crate) fn response(&self, status: u16) {
        *self.0.lock().by_status.entry(status).or_default() += 1;
    }

    /// A number for the log, from 1.
    pub(crate) fn next_request(&self) -> u64 {
        let mut counts = self.0.lock();
        counts.requests += 1;
        counts.requests
    }

    pub(crate) fn cached_response(&self) {
        self.0.lock().cached_responses += 1;
    }

    pub(crate) fn first_token(&self, after: Duration) {
        let mut counts = self.0.lock();
        counts.first_tokens += 1;
        counts.first_token_time += after;
    }
}
