//! The lines of `--stats` and `--layer-profile`.

use std::time::Duration;

use deltafin_model::{DrafterStats, Stats};
use deltafin_sys::size;

fn ratio(a: f64, b: f64) -> f64 {
    if b > 0.0 { a / b } else { 0.0 }
}

/// The running totals. Scripts written for upstream parse this line, so its form is fixed.
pub(crate) fn totals(stats: &Stats) -> String {
    let Stats { generated, elapsed_s, passes, committed_rows, layer_passes, .. } = *stats;
    let Stats {
        drafts_accepted, drafts_proposed, verify_passes, expert_rows, expert_tiles, ..
    } = *stats;
    format!(
        "[stats] generated={generated} elapsed={elapsed_s:.3}s speed={:.4} token/s ({:.3} s/token) \
         chunks={passes} committed_rows={committed_rows} verify_tx={verify_passes} \
         drafts={drafts_accepted}/{drafts_proposed} layer_passes={layer_passes} \
         expert_rows={expert_rows} expert_tiles={expert_tiles}",
        ratio(generated as f64, elapsed_s),
        ratio(elapsed_s, generated as f64),
    )
}

/// Where the time went, and what the cache and each drive did.
pub(super) fn summary(stats: &Stats, drafters: &[DrafterStats]) -> String {
    let Stats { time, cache_hits, cache_misses, prefetches, prefetches_used, .. } = stats;
    let total = time.spine_s + time.spine_wait_s + time.experts_s + time.expert_wait_s;
    let share = |seconds: f64| format!("{seconds:.3}s ({:.0}%)", 100.0 * ratio(seconds, total));
    let mut lines = vec![
        format!(
            "[phases] spine={} experts={} waiting_for_experts={} waiting_for_spine={}",
            share(time.spine_s),
            share(time.experts_s),
            share(time.expert_wait_s),
            share(time.spine_wait_s),
        ),
        format!(
            "[prefill] tokens={} reused={} first_token={:.3}s speed={:.2} token/s read={} spine_read={}",
            stats.prompt_tokens,
            stats.cached_tokens,
            stats.first_token_s,
            stats.prefill_tok_s,
            size::decimal(stats.prefill_expert_bytes),
            size::decimal(stats.prefill_spine_bytes),
        ),
        format!(
            "[decode] tokens={} speed={:.4} token/s read={} spine_read={}",
            stats.generated.saturating_sub(1),
            stats.decode_tok_s,
            size::decimal(stats.decode_expert_bytes),
            size::decimal(stats.decode_spine_bytes),
        ),
        format!(
            "[cache] hits={cache_hits} misses={cache_misses} hit_rate={:.1}% \
             prefetches_used={prefetches_used}/{prefetches}",
            100.0 * ratio(*cache_hits as f64, (cache_hits + cache_misses) as f64),
        ),
    ];
    lines.extend(drafters.iter().map(
        |DrafterStats { name, accepted, proposed, seconds, .. }| {
            format!("[drafter] name={name} accepted={accepted}/{proposed} time={seconds:.3}s")
        },
    ));
    lines.extend(stats.drives.iter().map(|drive| {
        format!(
            "[drive] busy={:.0}% read={} rate_while_busy={}/s path={}",
            100.0 * ratio(drive.busy_s, total.max(stats.elapsed_s)).min(1.0),
            size::decimal(drive.bytes),
            size::decimal(ratio(drive.bytes as f64, drive.busy_s) as u64),
            drive.path.display(),
        )
    }));
    lines.join("\n")
}

/// Seconds in one layer, over all passes.
#[derive(Clone, Default)]
struct LayerTimes {
    prefill: f64,
    decode: f64,
    expert_wait: f64,
}

pub(super) struct LayerProfile {
    layers: Vec<LayerTimes>,
    waited: f64,
}

impl LayerProfile {
    pub(super) fn new(layers: usize) -> Self {
        Self { layers: vec![LayerTimes::default(); layers], waited: 0.0 }
    }

    /// Counts the layer that has just run.
    pub(super) fn record(&mut self, took: Duration, stats: &Stats) {
        let index = stats.layer_passes.saturating_sub(1) as usize % self.layers.len();
        let layer = &mut self.layers[index];
        let phase = if stats.generated == 0 { &mut layer.prefill } else { &mut layer.decode };
        *phase += took.as_secs_f64();
        layer.expert_wait += stats.time.expert_wait_s - self.waited;
        self.waited = stats.time.expert_wait_s;
    }

    pub(super) fn lines(&self) -> impl Iterator<Item = String> {
        self.layers.iter().enumerate().map(
            |(index, LayerTimes { prefill, decode, expert_wait })| {
                format!(
                    "[phase layer {index:02}] prefill={prefill:.4}s decode={decode:.4}s \
                 waiting_for_experts={expert_wait:.4}s"
                )
            },
        )
    }
}
