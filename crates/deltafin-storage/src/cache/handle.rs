//! The cache as its owner sees it.

use std::any::Any;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use deltafin_io::{BLOCK, Slot, Topology};

use super::engine::Engine;
use super::ledger::Ledger;
use super::upkeep::{Upkeep, first_usage};
use super::{CacheError, CacheOptions, CacheStats, ExpertSource, Fetch, Usage, Wanted};

/// Fifty times K3's experts. The cache keeps about 50 bytes for each, cached or not.
const MOST_EXPERTS: usize = 1 << 22;

/// Experts in a bounded arena of huge pages, and the readers that fill it.
///
/// Any number of threads may use one cache. Nothing that it does changes a byte of what it
/// delivers.
pub struct ExpertCache {
    engine: Arc<Engine>,
    slot_bytes: u64,
    folders: Vec<PathBuf>,
    lookahead: bool,
    prefaulted: bool,
    _upkeep: Upkeep,
}

impl ExpertCache {
    /// Reserves the arena, which takes memory only as it fills, and starts the readers.
    pub fn new(source: Arc<dyn ExpertSource>, options: CacheOptions) -> Result<Self, CacheError> {
        let total = source.layers().len().saturating_mul(source.experts());
        if !(1..=MOST_EXPERTS).contains(&total) {
            return Err(CacheError::Invalid(format!("{total} experts, not 1 to {MOST_EXPERTS}")));
        }
        if options.read_slots == 0 {
            return Err(CacheError::Invalid("no read slots, and needs one".into()));
        }
        let volumes = source.volumes();
        let topology = match &options.emulation {
            Some(emulation) => Topology::emulate(&volumes, emulation)?,
            None => Topology::discover(&volumes),
        };
        let slot_bytes =
            (source.slot_bytes() as u64).div_ceil(BLOCK as u64).max(1).saturating_mul(BLOCK as u64);
        let capacity = (options.cache_bytes / slot_bytes).min(total as u64) as usize;
        let ring = options.read_slots.min(2 * total);
        let count = capacity + ring + topology.spare_slots();
        let mut slots = Slot::arena(slot_bytes as usize, count).map_err(CacheError::resources)?;
        let prefaulted = options.prefault && capacity < total;
        if prefaulted {
            Slot::touch_all(&mut slots);
        }
        let spares = slots.split_off(capacity + ring);

        let (usage, usage_file) = first_usage(source.as_ref(), &options);
        let ledger = Ledger::new(usage, capacity, ring);
        let engine = Engine::start(source, ledger, &topology, slots, spares)
            .map_err(CacheError::resources)?;
        let upkeep = Upkeep::start(engine.clone(), slot_bytes, options.keep_free, usage_file);
        Ok(Self {
            engine,
            slot_bytes,
            folders: topology.folders().to_vec(),
            lookahead: options.lookahead,
            prefaulted,
            _upkeep: upkeep.map_err(CacheError::resources)?,
        })
    }

    /// Makes each free slot's [attachment](super::Expert::attachment) now and not at its first use,
    /// if the slots' memory [has been taken](CacheOptions::prefault).
    pub fn attach<T: Any + Send + Sync>(&self, make: impl Fn(&[u8]) -> T) {
        for slot in self.engine.state.lock().warm.iter().filter(|_| self.prefaulted) {
            slot.attachment(&make);
        }
    }

    /// Starts reading the experts that are not in memory, each once. Ids must ascend.
    pub fn request(&self, layer: usize, wanted: &[Wanted]) -> Result<Fetch, CacheError> {
        let engine = &self.engine;
        let index = self.index(layer).ok_or_else(|| {
            CacheError::Invalid(format!("layer {layer}, which has no routed experts"))
        })?;
        if !wanted.is_sorted_by(|a, b| a.expert < b.expert) {
            return Err(CacheError::Invalid("experts whose ids do not ascend".into()));
        }
        if let Some(last) = wanted.last().filter(|last| last.expert >= engine.experts) {
            let problem = format!("expert {} of a layer of {}", last.expert, engine.experts);
            return Err(CacheError::Invalid(problem));
        }
        wanted.iter().for_each(|wanted| engine.source.used(layer, wanted.expert));
        let headway = |key| engine.readers.headway(key as u64);
        let claim = engine.update(|state| state.ledger.request(index, wanted, headway));
        Ok(Fetch { engine: engine.clone(), claim })
    }

    /// Names experts that a layer will probably want, the surest first. Call it at any time after
    /// requesting the layer before.
    ///
    /// They are read while the drives would be idle, and held until that layer is requested or has
    /// passed. Layers and ids that do not exist are ignored.
    pub fn hint(&self, layer: usize, experts: &[usize]) {
        if let Some(index) = self.index(layer).filter(|_| self.lookahead) {
            self.engine.update(|state| state.ledger.hint(index, experts));
        }
    }

    /// Whether a hint for this layer is worth working out: not where nearly everything is cached,
    /// nor, but for an occasional probe, where hints have not been saving time.
    pub fn wants_hints(&self, layer: usize) -> bool {
        let wants = |index| self.engine.state.lock().ledger.wants_hints(index);
        self.lookahead && self.index(layer).is_some_and(wants)
    }

    /// Changes the cache's size, up to the one that it was made with. Memory that it may no longer
    /// use goes back to the system, at once or as soon as the experts in it are dropped.
    pub fn set_limit(&self, bytes: u64) {
        let limit = (bytes / self.slot_bytes).min(self.engine.most_cached as u64) as usize;
        self.engine.update(|state| {
            // What memory pressure has taken stays taken.
            let taken = state.limit - state.ledger.capacity();
            let capacity = if taken == 0 { limit } else { limit.min(state.ledger.capacity()) };
            state.limit = limit;
            state.ledger.set_capacity(capacity);
        });
    }

    /// The counters so far.
    pub fn stats(&self) -> CacheStats {
        let state = self.engine.state.lock();
        let (counts, drives) = (state.ledger.counts(), self.engine.readers.stats());
        CacheStats {
            hits: counts.hits,
            misses: counts.misses,
            bytes_read: drives.iter().map(|drive| drive.bytes).sum(),
            guesses: counts.guesses,
            guesses_used: counts.guesses_used,
            waited: state.waited,
            cached_bytes: state.ledger.cached() as u64 * self.slot_bytes,
            capacity_bytes: state.ledger.capacity() as u64 * self.slot_bytes,
            drives: self.folders.iter().cloned().zip(drives).collect(),
        }
    }

    /// How often each expert has been used, earlier runs included.
    pub fn usage(&self) -> Usage {
        self.engine.state.lock().ledger.usage().clone()
    }

    fn index(&self, layer: usize) -> Option<usize> {
        self.engine.layers.contains(&layer).then(|| layer - self.engine.layers.start)
    }
}

impl fmt::Debug for ExpertCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ExpertCache").field("stats", &self.stats()).finish_non_exhaustive()
    }
}
