//! Counts and times of one generation.

use std::ops::AddAssign;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use deltafin_storage::cache::CacheStats;
use serde::Serialize;

use crate::Model;

/// What a generation has done so far. The cache's and the drives' figures include the work of
/// anything else that used the model meanwhile.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Tokens in the prompt.
    pub prompt_tokens: usize,
    /// Those among them that had been computed before.
    pub cached_tokens: usize,
    /// Tokens chosen, a stop id included.
    pub generated: usize,
    /// Seconds since the generation began, up to its latest token.
    pub elapsed_s: f64,
    /// Seconds until the first token.
    pub first_token_s: f64,
    /// Prompt tokens computed, over `first_token_s`.
    pub prefill_tok_s: f64,
    /// Tokens after the first, over the time after the first.
    pub decode_tok_s: f64,
    /// Bytes of experts that the drives delivered before the first token, without padding.
    pub prefill_expert_bytes: u64,
    /// The same after the first token.
    pub decode_expert_bytes: u64,
    /// Requests for an expert that was in memory from an earlier use.
    pub cache_hits: u64,
    /// Requests for one that had to be read, early or not.
    pub cache_misses: u64,
    /// Experts that lookahead asked for.
    pub guesses: u64,
    /// Those among them that the router then chose.
    pub guesses_used: u64,
    /// Draft tokens checked.
    pub drafts_proposed: u64,
    /// Draft tokens kept.
    pub drafts_accepted: u64,
    /// Passes through the model.
    pub passes: u64,
    /// Those among them that checked a draft.
    pub verify_passes: u64,
    /// Positions computed and kept.
    pub committed_rows: u64,
    /// Layers run.
    pub layer_passes: u64,
    /// Pairs of a position and a layer with routed experts.
    pub expert_rows: u64,
    /// Batches in which experts became ready.
    pub expert_tiles: u64,
    /// Where the time went.
    pub time: Times,
    /// What each drive did.
    pub drives: Vec<DriveStats>,
}

/// Seconds spent, by cause.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Times {
    /// Computing attention, routers, shared experts and the head.
    pub spine_s: f64,
    /// Waiting for the streamed part of the spine.
    pub spine_wait_s: f64,
    /// Computing routed experts.
    pub experts_s: f64,
    /// Waiting for routed experts.
    pub expert_wait_s: f64,
    /// Drafting, between the passes.
    pub drafting_s: f64,
}

/// One drive's expert reads.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DriveStats {
    /// A folder on it.
    #[serde(serialize_with = "lossy")]
    pub path: PathBuf,
    /// The bytes that it delivered.
    pub bytes: u64,
    /// Seconds in which it had a read in flight.
    pub busy_s: f64,
}

fn lossy<S: serde::Serializer>(path: &std::path::Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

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

/// Keeps a generation's [`Stats`].
pub(crate) struct Recorder {
    model: Model,
    began: Instant,
    before: CacheStats,
    counted: Stats,
    pub(crate) work: Work,
}

impl Recorder {
    pub(crate) fn new(model: Model, prompt_tokens: usize) -> Self {
        let counted = Stats { prompt_tokens, ..Stats::default() };
        Self {
            before: cache_stats(&model),
            model,
            began: Instant::now(),
            counted,
            work: Work::default(),
        }
    }

    pub(crate) fn passes(&self) -> u64 {
        self.counted.passes
    }

    /// What it finds again after a pass of its own does not count.
    pub(crate) fn found_cached(&mut self, tokens: usize) {
        if self.counted.passes == 0 && self.counted.generated == 0 {
            self.counted.cached_tokens = tokens;
        }
    }

    pub(crate) fn pass_ended(&mut self, tokens: usize, drafts: usize) {
        self.counted.passes += 1;
        self.counted.committed_rows += tokens as u64;
        self.counted.verify_passes += u64::from(drafts > 0);
        self.counted.drafts_proposed += drafts as u64;
    }

    pub(crate) fn draft_accepted(&mut self) {
        self.counted.committed_rows += 1;
        self.counted.drafts_accepted += 1;
    }

    pub(crate) fn drafts_checked(&self) -> [u64; 2] {
        [self.counted.drafts_proposed, self.counted.drafts_accepted]
    }

    pub(crate) fn token_chosen(&mut self) {
        self.counted.elapsed_s = self.began.elapsed().as_secs_f64();
        if self.counted.generated == 0 {
            self.counted.first_token_s = self.counted.elapsed_s;
            self.counted.prefill_expert_bytes =
                cache_stats(&self.model).bytes_read - self.before.bytes_read;
        }
        self.counted.generated += 1;
    }

    pub(crate) fn stats(&self) -> Stats {
        let (counted, work, before, now) =
            (&self.counted, &self.work, &self.before, cache_stats(&self.model));
        let rate =
            |tokens: usize, seconds: f64| if seconds > 0.0 { tokens as f64 / seconds } else { 0.0 };
        let read = now.bytes_read - before.bytes_read;
        let prefill_expert_bytes =
            if counted.generated == 0 { read } else { counted.prefill_expert_bytes };
        let drives =
            now.drives.into_iter().zip(&before.drives).map(|((path, now), (_, before))| {
                DriveStats {
                    path,
                    bytes: now.bytes - before.bytes,
                    busy_s: now.busy.saturating_sub(before.busy).as_secs_f64(),
                }
            });
        Stats {
            prefill_tok_s: rate(
                counted.prompt_tokens - counted.cached_tokens,
                counted.first_token_s,
            ),
            decode_tok_s: rate(
                counted.generated.saturating_sub(1),
                counted.elapsed_s - counted.first_token_s,
            ),
            prefill_expert_bytes,
            decode_expert_bytes: read - prefill_expert_bytes,
            cache_hits: now.hits - before.hits,
            cache_misses: now.misses - before.misses,
            guesses: now.guesses - before.guesses,
            guesses_used: now.guesses_used - before.guesses_used,
            layer_passes: work.layers,
            expert_rows: work.expert_rows,
            expert_tiles: work.expert_batches,
            time: Times {
                spine_s: work
                    .total
                    .saturating_sub(work.spine_wait + work.experts + work.expert_wait)
                    .as_secs_f64(),
                spine_wait_s: work.spine_wait.as_secs_f64(),
                experts_s: work.experts.as_secs_f64(),
                expert_wait_s: work.expert_wait.as_secs_f64(),
                drafting_s: 0.0,
            },
            drives: drives.collect(),
            ..counted.clone()
        }
    }
}

impl Model {
    /// The hits so far in the tier of the expert cache that is in a GPU's own memory.
    #[doc(hidden)]
    pub fn vram_hits(&self) -> u64 {
        self.0.card.as_ref().map_or(0, |card| card.cache.hits())
    }

    /// What the expert cache and the drives have done since it was opened.
    #[doc(hidden)]
    pub fn totals(&self) -> Stats {
        let mut recorder = Recorder::new(self.clone(), 0);
        let idle = |(path, _)| (path, Default::default());
        let drives = std::mem::take(&mut recorder.before.drives).into_iter().map(idle).collect();
        recorder.before = CacheStats::default();
        recorder.before.drives = drives;
        recorder.stats()
    }
}

fn cache_stats(model: &Model) -> CacheStats {
    let mut stats = model.0.cache.as_ref().map(|cache| cache.stats()).unwrap_or_default();
    stats.hits += model.vram_hits();
    stats
}
