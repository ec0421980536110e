//! What the engine is doing, which its thread writes and any other may read.

use std::time::Instant;

use deltafin_model::DriveStats;
use parking_lot::Mutex;

/// What the engine is doing, and its counts since it started.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Status {
    /// Whether it takes requests.
    pub alive: bool,
    /// The latest failure, until a pass succeeds.
    pub last_error: Option<String>,
    /// Seconds in the present layer. It keeps growing if a drive hangs.
    pub step_s: f64,
    /// Answers that have not started.
    pub waiting: usize,
    /// Answers whose prompt is being computed.
    pub prefilling: usize,
    /// Answers that are being written.
    pub decoding: usize,
    /// Requests accepted.
    pub requests: u64,
    /// Those among them that failed.
    pub failures: u64,
    /// Those among them that were given up.
    pub cancelled: u64,
    /// Passes through the model, each for any number of answers.
    pub passes: u64,
    /// Tokens in the prompts of the requests that started.
    pub prompt_tokens: u64,
    /// Those among them that were not computed again.
    pub cached_tokens: u64,
    /// Tokens chosen.
    pub generated_tokens: u64,
    /// Draft tokens verified.
    pub drafts_proposed: u64,
    /// Draft tokens accepted.
    pub drafts_accepted: u64,
    /// Requests for an expert that was in memory.
    pub cache_hits: u64,
    /// Requests for one that had to be read.
    pub cache_misses: u64,
    /// Bytes of experts that the drives have delivered.
    pub expert_bytes: u64,
    /// Bytes of the spine that they have delivered, its loading included.
    pub spine_bytes: u64,
    /// The size of the prefix cache in memory.
    pub prefix_memory_bytes: u64,
    /// Its size on disk.
    pub prefix_disk_bytes: u64,
    /// What each drive has done since the model was opened.
    pub drives: Vec<DriveStats>,
}

#[derive(Default)]
pub(crate) struct SharedStatus {
    pub(crate) state: Mutex<State>,
}

/// Dropping a job locks this, so none is dropped under the lock.
#[derive(Default)]
pub(crate) struct State {
    /// Requests that have a place, running or not.
    pub(crate) held: usize,
    pub(crate) step_began: Option<Instant>,
    pub(crate) status: Status,
}

impl SharedStatus {
    pub(crate) fn count(&self, change: impl FnOnce(&mut Status)) {
        change(&mut self.state.lock().status);
    }
}
