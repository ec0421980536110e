//! Experts on a GPU that shares RAM with the CPU, computed where they were read.
//!
//! A slot is kept until the GPU has finished with it. The host need not wait for that, since it waits
//! for the next layer's routes before it needs the slot again.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use deltafin_cache::{Expert, ExpertCache, ExpertUse, Fetch, Undelivered};
use deltafin_kernels::{Backend, Fence, Gpu, Mixture};
use parking_lot::Mutex;

use super::gpu::{OnGpu, add_on_gpu, matrices, pin, pin_all};
use super::{ExpertSink, Experts, Request};
use crate::Result;

/// A layer's experts are launched when only this many are yet to come, and then those. The GPU computes
/// a token's other experts in less time than the drives need for these.
const LAST_READS: usize = 2;

/// With fewer reads than this under way, the drives may soon be idle.
const ENOUGH_READS: usize = 4;

pub(crate) struct UnifiedExperts {
    /// Oldest first. They are dropped before the cache.
    launched: Mutex<VecDeque<Batch>>,
    cache: ExpertCache,
    gpu: Gpu,
    /// This many experts are launched without waiting for more.
    batch: usize,
    /// The layers that threads are computing now.
    sinks: AtomicUsize,
}

/// Experts that the GPU may still be reading. Dropping them waits until it has finished.
struct Batch {
    done: Fence,
    _weights: Vec<OnGpu>,
    _experts: Vec<Expert>,
}

impl Drop for Batch {
    fn drop(&mut self) {
        // A GPU reads nothing more for work that has failed, and the pass learns of it by itself.
        if !self.done.has_passed() {
            _ = self.done.wait();
        }
    }
}

impl UnifiedExperts {
    pub(crate) fn new(cache: ExpertCache, gpu: Gpu, batch: usize) -> Self {
        Self { launched: Mutex::default(), cache, gpu, batch, sinks: AtomicUsize::new(0) }
    }

    fn release_finished(&self) {
        let mut launched = self.launched.lock();
        while launched.pop_front_if(|batch| batch.done.has_passed()).is_some() {}
    }

    /// Waits for the oldest batch, and lets it go. Returns whether there was one.
    fn release_oldest(&self) -> bool {
        let oldest = self.launched.lock().pop_front();
        oldest.is_some()
    }
}

impl Experts for UnifiedExperts {
    fn cache(&self) -> &ExpertCache {
        &self.cache
    }

    fn sink<'a>(
        &'a self,
        _: &'a Backend,
        _: usize,
        _: usize,
        width: usize,
    ) -> Box<dyn ExpertSink + 'a> {
        self.sinks.fetch_add(1, Ordering::SeqCst);
        Box::new(UnifiedSink { experts: self, width, unlaunched: Vec::new(), is_near_end: false })
    }

    fn prefetch(&self, layer: usize, experts: Vec<usize>) {
        self.release_finished();
        self.cache.prefetch(layer, &experts);
    }

    fn request(&self, layer: usize, wanted: Vec<ExpertUse>) -> Result<Request> {
        self.release_finished();
        Ok(Request { in_vram: Vec::new(), fetch: self.cache.request(layer, &wanted)? })
    }

    fn open_slots(&self) {
        pin_all(&self.gpu, &self.cache);
    }

    fn release_all(&self) {
        while self.release_oldest() {}
    }
}

struct UnifiedSink<'a> {
    experts: &'a UnifiedExperts,
    width: usize,
    unlaunched: Vec<Expert>,
    /// Whether it has launched all but the [`LAST_READS`].
    is_near_end: bool,
}

impl ExpertSink for UnifiedSink<'_> {
    fn add(&mut self, _: &mut Mixture<'_>, ready: Vec<Expert>) -> Result<()> {
        self.unlaunched.extend(ready);
        Ok(())
    }

    fn make_way(&mut self, mixture: &mut Mixture<'_>, fetch: &Fetch) -> Result<()> {
        self.experts.release_finished();
        let left = fetch.undelivered();
        let nears_end = !self.is_near_end && left.ready == 0 && left.count <= LAST_READS;
        self.is_near_end |= nears_end;
        if nears_end || self.unlaunched.len() >= self.experts.batch {
            self.finish(mixture)?;
        }
        let lacks_slots = || {
            let Undelivered { count, ready, unstarted } = fetch.undelivered();
            ready == 0 && unstarted > 0 && count - unstarted < ENOUGH_READS
        };
        while lacks_slots() {
            self.finish(mixture)?;
            if !self.experts.release_oldest() {
                break;
            }
        }
        Ok(())
    }

    fn finish(&mut self, mixture: &mut Mixture<'_>) -> Result<()> {
        let (gpu, experts) = (&self.experts.gpu, std::mem::take(&mut self.unlaunched));
        if experts.is_empty() {
            return Ok(());
        }
        let mut weights = Vec::new();
        for expert in &experts {
            let (matrices, pinned) = (matrices(expert, self.width)?, pin(gpu, expert));
            // SAFETY: a slot stays as it is while its expert lives, and `experts` outlives `weights`.
            let placed = unsafe { gpu.place(&matrices, Option::as_ref(&pinned)) }?;
            weights.push((expert.id() as u32, Arc::new(placed)));
        }
        add_on_gpu(mixture, &weights)?;
        let done = gpu.fence()?;
        for placed in weights.iter_mut().filter_map(|(_, placed)| Arc::get_mut(placed)) {
            // SAFETY: the batch keeps them and their experts until `done`.
            unsafe { placed.leave_waiting_to_caller() };
        }
        let batch = Batch { done, _weights: weights, _experts: experts };
        self.experts.launched.lock().push_back(batch);
        Ok(())
    }
}

impl Drop for UnifiedSink<'_> {
    fn drop(&mut self) {
        // Another thread may be waiting for a slot already, and this pass may now be parked.
        if self.experts.sinks.fetch_sub(1, Ordering::SeqCst) > 1 {
            self.experts.release_all();
        }
    }
}
