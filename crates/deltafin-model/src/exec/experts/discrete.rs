//! Experts on a GPU with VRAM of its own: a tier of the cache there, and a pipeline in which uploads
//! and arithmetic overlap. A pass of few rows leaves a share of them to the CPU.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use deltafin_cache::{Delivery, Expert, ExpertCache, ExpertMatrix, ExpertUse, Fetch, VramCache};
use deltafin_kernels::{Backend, DeviceWeights, Gpu, Mixture, Routing, Split, VramSlots};
use parking_lot::Mutex;

use super::gpu::{OnGpu, add_on_gpu, matrices, pin, pin_all};
use super::{ExpertSink, Experts, Request, mlp};
use crate::Result;
use crate::memory::vram::ExpertSlots;

/// Uploads that are queued at once, so that the bus stays busy while the host hands slots back.
const UPLOADS: usize = 4;
/// A long pass borrows a slot from the VRAM cache for every so many rows. On an H100, attention over
/// that many takes about as long as an expert's upload.
const ROWS_PER_SLOT: usize = 24;

pub(crate) struct DiscreteExperts {
    cache: ExpertCache,
    vram: VramCache<Arc<DeviceWeights>>,
    slots: VramSlots,
    sizes: ExpertSlots,
    /// The slots from this number on are wanted for other things.
    limit: AtomicUsize,
    gpu: Gpu,
    /// Experts are launched this many at a time, since one alone would leave the GPU half idle.
    batch: usize,
    /// The part of an expert that the bus is due. It is carried from layer to layer, so that a lone miss
    /// is uploaded in its turn too, and can enter the cache.
    owed: Mutex<f64>,
}

impl DiscreteExperts {
    pub(crate) fn new(
        cache: ExpertCache,
        vram: VramCache<Arc<DeviceWeights>>,
        sizes: ExpertSlots,
        gpu: Gpu,
        batch: usize,
    ) -> Self {
        if cache.is_prefaulted() {
            pin_all(&gpu, &cache);
        }
        let slots = VramSlots::new(&gpu, sizes.bytes as usize, sizes.per_slab);
        Self { cache, vram, slots, sizes, limit: 0.into(), gpu, batch, owed: Mutex::new(0.0) }
    }

    /// Fits the VRAM cache into `bytes`. The last slabs are emptied, so that they can be given back.
    pub(crate) fn limit_vram(&self, bytes: u64) {
        let ExpertSlots { per_slab, cost, in_flight, .. } = self.sizes;
        let limit = ((bytes / cost) as usize + in_flight) / per_slab * per_slab;
        if self.limit.swap(limit, Ordering::Relaxed) != limit {
            self.slots.set_limit(limit);
            self.vram.set_slots(limit.saturating_sub(in_flight), |weights| !self.may_keep(weights));
        }
    }

    fn may_keep(&self, weights: &DeviceWeights) -> bool {
        weights.slot() < Some(self.limit.load(Ordering::Relaxed))
    }
}

impl Experts for DiscreteExperts {
    fn cache(&self) -> &ExpertCache {
        &self.cache
    }

    fn sink<'a>(
        &'a self,
        ops: &'a Backend,
        layer: usize,
        rows: usize,
        width: usize,
    ) -> Box<dyn ExpertSink + 'a> {
        Box::new(UploadPipeline {
            experts: self,
            layer,
            width,
            rows,
            split: ops.split(),
            borrowed: self.vram.lend((rows / ROWS_PER_SLOT).saturating_sub(2 * self.batch)),
            ready: VecDeque::new(),
            unlaunched: Vec::new(),
            uploading: VecDeque::new(),
        })
    }

    fn wants_prediction(&self, layer: usize, rows: usize) -> bool {
        (rows > 1 || self.vram.missed(layer)) && self.cache.wants_prediction(layer)
    }

    fn prefetch(&self, layer: usize, mut experts: Vec<usize>) {
        self.vram.remove_cached(layer, &mut experts);
        self.cache.prefetch(layer, &experts);
    }

    fn request(&self, layer: usize, mut wanted: Vec<ExpertUse>) -> Result<Request> {
        let in_vram = self.vram.take(layer, &mut wanted);
        Ok(Request { in_vram, fetch: self.cache.request(layer, &wanted)? })
    }

    fn vram_hits(&self) -> u64 {
        self.vram.hits()
    }
}

struct UploadPipeline<'a> {
    experts: &'a DiscreteExperts,
    layer: usize,
    width: usize,
    rows: usize,
    split: Option<&'a Split>,
    /// Slots of VRAM beyond the plan's two batches.
    borrowed: usize,
    /// Experts that have been read and wait for one.
    ready: VecDeque<Expert>,
    unlaunched: Vec<OnGpu>,
    /// Last, so that dropping it ends each upload before its slot in RAM is let go.
    uploading: VecDeque<(OnGpu, Expert)>,
}

impl ExpertSink for UploadPipeline<'_> {
    fn add(&mut self, mixture: &mut Mixture<'_>, ready: Vec<Expert>) -> Result<()> {
        let mut room = self.experts.vram.room_in(self.layer);
        self.ready.extend(ready);
        self.launch_batches(mixture)?;
        // In each round the CPU computes its share while the bus carries a few uploads.
        while !self.ready.is_empty() {
            let share = self.split.map_or(1.0, |split| split.expert_share(self.rows));
            let (mut uploads, mut stay) = (0, Vec::new());
            while uploads < UPLOADS
                && let Some(expert) = self.ready.pop_front()
            {
                if self.is_uploaded(&expert, share, &mut room) {
                    self.upload(expert)?;
                    self.launch_batches(mixture)?;
                    uploads += 1;
                } else {
                    stay.push(expert);
                }
            }
            let mlps = stay.iter().map(|expert| Ok((expert.id() as u32, mlp(expert, self.width)?)));
            mixture.add(&mlps.collect::<Result<Vec<_>>>()?)?;
        }
        self.end_uploads(0)
    }

    fn can_preload(&self) -> bool {
        self.borrowed > 0
    }

    fn preload(&mut self, fetch: &mut Fetch, routing: &Routing) -> Result<()> {
        while self.unlaunched.len() < self.experts.batch + self.borrowed && routing.is_pending() {
            if self.ready.is_empty() {
                self.end_uploads(0)?;
                self.ready = fetch.next(Delivery::AsReady)?.into();
            }
            let Some(expert) = self.ready.pop_front() else { break };
            self.upload(expert)?;
        }
        self.end_uploads(0)
    }

    fn finish(&mut self, mixture: &mut Mixture<'_>) -> Result<()> {
        add_on_gpu(mixture, &std::mem::take(&mut self.unlaunched))
    }
}

impl UploadPipeline<'_> {
    /// Beyond their `share`, experts are uploaded while the cache in VRAM has `room` for them.
    fn is_uploaded(&self, expert: &Expert, share: f64, room: &mut usize) -> bool {
        let owed = &mut *self.experts.owed.lock();
        *owed += share;
        let is_uploaded =
            *owed >= 1.0 || *room > 0 || matches!(expert.gate(), ExpertMatrix::Bf16(_));
        if is_uploaded {
            (*owed, *room) = ((*owed - 1.0).max(0.0), room.saturating_sub(1));
        }
        is_uploaded
    }

    fn launch_batches(&mut self, mixture: &mut Mixture<'_>) -> Result<()> {
        while let Some(batch) = self.unlaunched.get(..self.experts.batch) {
            add_on_gpu(mixture, batch)?;
            self.unlaunched.drain(..self.experts.batch);
        }
        Ok(())
    }

    fn upload(&mut self, expert: Expert) -> Result<()> {
        let slot = self.experts.slots.take(self.experts.batch)?;
        pin(&self.experts.gpu, &expert);
        // SAFETY: `uploading` keeps the expert until its upload has ended.
        let weights = unsafe { slot.place(&matrices(&expert, self.width)?) }?;
        let on_gpu = (expert.id() as u32, Arc::new(weights));
        self.uploading.push_back((on_gpu.clone(), expert));
        self.unlaunched.push(on_gpu);
        self.end_uploads(UPLOADS)
    }

    /// Waits until only `left` uploads are under way.
    fn end_uploads(&mut self, left: usize) -> Result<()> {
        while self.uploading.len() > left {
            let ((id, weights), _) = &self.uploading[0];
            weights.wait()?;
            if self.experts.may_keep(weights) {
                self.experts.vram.offer(self.layer, *id as usize, weights);
            }
            self.uploading.pop_front();
        }
        Ok(())
    }
}

impl Drop for UploadPipeline<'_> {
    fn drop(&mut self) {
        self.experts.vram.take_back(self.borrowed);
    }
}
