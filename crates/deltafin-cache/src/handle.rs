//! The cache as its owner sees it.

use std::any::Any;
use std::fmt;

use std::sync::Arc;

use deltafin_io::{BLOCK, Slot};

use crate::monitor::{Monitor, first_usage};
use crate::planner::Planner;
use crate::pool::Pool;
use crate::runtime::{Runtime, State};
use crate::{CacheError, CacheOptions, CacheStats, Depth, ExpertSource, ExpertUse, Fetch, Usage};

/// Fifty times K3's experts. The cache keeps about 50 bytes for each, cached or not.
const MOST_EXPERTS: usize = 1 << 22;

/// Experts in a bounded arena of huge pages.
///
/// Any number of threads may use one cache. Nothing that it does changes a byte of what it
/// delivers.
pub struct ExpertCache {
    runtime: Arc<Runtime>,
    slot_bytes: u64,

    prefetch: bool,
    prefaulted: bool,
    _monitor: Monitor,
}

impl ExpertCache {
    /// Reserves the arena, which takes memory only as it fills.
    pub fn new(source: Arc<dyn ExpertSource>, options: CacheOptions) -> Result<Self, CacheError> {
        let total = source.layers().len().saturating_mul(source.experts());
        if !(1..=MOST_EXPERTS).contains(&total) {
            return Err(CacheError::Invalid(format!("{total} experts, not 1 to {MOST_EXPERTS}")));
        }
        if options.read_slots == 0 {
            return Err(CacheError::Invalid("no read slots, and needs one".into()));
        }

        let slot_bytes =
            (source.slot_bytes() as u64).div_ceil(BLOCK as u64).max(1).saturating_mul(BLOCK as u64);
        let [capacity, most] = [options.cache_bytes, options.most_bytes]
            .map(|bytes| (bytes / slot_bytes).min(total as u64) as usize);
        let ring = options.read_slots.min(2 * total);

        let mut slots = Slot::arena_in_groups(slot_bytes as usize, most + ring, options.group)
            .map_err(CacheError::resources)?;
        let further = slots.split_off(capacity + ring);
        let prefaulted = options.prefault && capacity < total;
        if prefaulted {
            Slot::touch_all(&mut slots);
        }

        let (usage, usage_file) = first_usage(source.as_ref(), &options);
        let planner = Planner::new(usage, capacity, ring);
        let runtime =
            Runtime::start(source, planner, Pool::new(slots, further, prefaulted, options.group));
        let monitor = Monitor::start(runtime.clone(), slot_bytes, options.keep_free, usage_file);
        Ok(Self {
            runtime,
            slot_bytes,

            prefetch: options.prefetch,
            prefaulted,
            _monitor: monitor.map_err(CacheError::resources)?,
        })
    }

    /// Whether the slots' memory [has been taken](CacheOptions::prefault).
    pub fn is_prefaulted(&self) -> bool {
        self.prefaulted
    }

    /// Makes the [attachments](crate::Expert::attachment) of the slots that it may use now, and not at
    /// their first use. It returns at once unless the cache has changed its size since the last call.
    pub fn attach<T: Any + Send + Sync>(&self, make: impl Fn(*const [u8]) -> T) {
        let State { pool, planner, residents, .. } = &mut *self.runtime.state.lock();
        pool.attach(self.runtime.most_cached - planner.capacity(), residents, make);
    }

    /// Starts reading the experts that are not in memory, each once. Ids must ascend.
    pub fn request(&self, layer: usize, wanted: &[ExpertUse]) -> Result<Fetch, CacheError> {
        let runtime = &self.runtime;
        let index = self.index(layer).ok_or_else(|| {
            CacheError::Invalid(format!("layer {layer}, which has no routed experts"))
        })?;
        if !wanted.is_sorted_by(|a, b| a.expert < b.expert) {
            return Err(CacheError::Invalid("experts whose ids do not ascend".into()));
        }
        if let Some(last) = wanted.last().filter(|last| last.expert >= runtime.experts) {
            let problem = format!("expert {} of a layer of {}", last.expert, runtime.experts);
            return Err(CacheError::Invalid(problem));
        }
        for wanted in wanted {
            runtime.source.used(layer, wanted.expert);
        }
        let claim = runtime.update(|State { planner, jobs, .. }| {
            let progress = |key| jobs.get(&key).map(|&job| runtime.readers.progress(job));
            planner.request(index, wanted, |key| progress(key).unwrap_or_default())
        });
        Ok(Fetch { runtime: runtime.clone(), claim })
    }

    /// Names experts that a layer will probably want, the surest first. Call it at any time after
    /// requesting the layer before.
    ///
    /// They are read while the drives would be idle, and held until that layer is requested or has
    /// passed. Layers and ids that do not exist are ignored.
    pub fn prefetch(&self, layer: usize, experts: &[usize]) {
        if let Some(index) = self.index(layer).filter(|_| self.prefetch) {
            self.runtime.update(|state| state.planner.prefetch(index, experts));
        }
    }

    /// Says how much of the cache the pass that is about to run a layer may use for its own reads.
    pub fn set_depth(&self, depth: Depth) {
        let depth = match depth {
            Depth::Keeping(layer) => self.index(layer).map_or(Depth::Cache, Depth::Keeping),
            other => other,
        };
        self.runtime.update(|state| state.planner.set_depth(depth));
    }

    /// Whether a prediction for this layer is worth working out: not where nearly everything is cached,
    /// nor, but for an occasional probe, where predictions have not been saving time.
    pub fn wants_prediction(&self, layer: usize) -> bool {
        let wants = |index| self.runtime.state.lock().planner.wants_prediction(index);
        self.prefetch && self.index(layer).is_some_and(wants)
    }

    /// Changes the cache's size, as far as it [may grow](CacheOptions::may_grow_to). Memory that it
    /// may no longer use goes back to the system, at once or as soon as the experts in it are dropped.
    pub fn set_limit(&self, bytes: u64) {
        let limit = (bytes / self.slot_bytes).min(self.runtime.most_cached as u64) as usize;
        self.runtime.update(|state| {
            // What memory pressure has taken stays taken.
            let taken = state.limit - state.planner.capacity();
            let capacity = if taken == 0 { limit } else { limit.min(state.planner.capacity()) };
            state.limit = limit;
            state.planner.set_capacity(capacity);
        });
    }

    /// The counters so far.
    pub fn stats(&self) -> CacheStats {
        let state = self.runtime.state.lock();
        let counts = state.planner.counts();
        CacheStats {
            hits: counts.hits,
            misses: counts.misses,
            bytes_read: self.runtime.readers.bytes_read(),
            prefetches: counts.prefetches,
            prefetches_used: counts.prefetches_used,
            waited: state.waited,
            cached_bytes: state.planner.cached() as u64 * self.slot_bytes,
            capacity_bytes: state.planner.capacity() as u64 * self.slot_bytes,
        }
    }

    /// What reads its experts.
    pub fn readers(&self) -> &deltafin_io::Readers {
        &self.runtime.readers
    }

    /// How often each expert has been used, earlier runs included.
    pub fn usage(&self) -> Usage {
        self.runtime.state.lock().planner.usage().clone()
    }

    fn index(&self, layer: usize) -> Option<usize> {
        self.runtime.layers.contains(&layer).then(|| layer - self.runtime.layers.start)
    }
}

impl fmt::Debug for ExpertCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ExpertCache").field("stats", &self.stats()).finish_non_exhaustive()
    }
}
