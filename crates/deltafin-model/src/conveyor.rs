//! Moving one layer's experts through a graphics card, so that uploads and arithmetic overlap.

use std::collections::VecDeque;

use deltafin_kernels::{Fence, Gpu, Mixture};
use deltafin_storage::cache::{Expert, Fetch, Order};

use crate::Result;
use crate::card_cache::CardCache;
use crate::experts::{OnGpu, add_placed, place};

/// Uploads that are queued at once, so that the bus stays busy while the host hands slots back.
const UPLOADS: usize = 4;

/// A long pass borrows a place from the card's cache for every so many rows. On an H100, attention
/// over that many takes a little longer than four fast drives need for an expert.
const ROWS_A_PLACE: usize = 24;

/// A graphics card with memory of its own.
pub(crate) struct Card {
    pub(crate) gpu: Gpu,
    pub(crate) cache: CardCache,
}

pub(crate) struct Conveyor<'a> {
    card: &'a Card,
    layer: usize,
    width: usize,
    /// Experts are launched this many at a time, since one alone would leave the card half idle.
    batch: usize,
    /// Places beyond the plan's two batches.
    borrowed: usize,
    /// Experts that have been read and wait for a place.
    ready: VecDeque<Expert>,
    /// The end of each batch that may not have been computed.
    computing: VecDeque<Fence>,
    unlaunched: Vec<OnGpu>,
    /// Last, so that dropping it ends each upload before its slot is let go.
    uploading: VecDeque<(OnGpu, Expert)>,
}

impl<'a> Conveyor<'a> {
    pub(crate) fn new(
        card: &'a Card,
        layer: usize,
        (rows, width): (usize, usize),
        batch: usize,
    ) -> Self {
        let borrowed = card.cache.lend((rows / ROWS_A_PLACE).saturating_sub(2 * batch));
        let (ready, computing, unlaunched, uploading) = Default::default();
        Self { card, layer, width, batch, borrowed, ready, computing, unlaunched, uploading }
    }

    pub(crate) fn has_borrowed(&self) -> bool {
        self.borrowed > 0
    }

    /// Fills its places from `fetch` without computing. [Feed](Self::feed) it before fetching more.
    pub(crate) fn preload(&mut self, fetch: &mut Fetch) -> Result<()> {
        while self.unlaunched.len() < self.batch + self.borrowed {
            if self.ready.is_empty() {
                self.end_uploads(0)?;
                self.ready = fetch.next(Order::Arrival)?.into();
            }
            let Some(expert) = self.ready.pop_front() else { break };
            self.upload(expert)?;
        }
        self.end_uploads(0)
    }

    /// Uploads `ready` and queues whole batches. When it returns, it holds no slot.
    pub(crate) fn feed(&mut self, mixture: &mut Mixture<'_>, ready: Vec<Expert>) -> Result<()> {
        self.ready.extend(ready);
        loop {
            while self.unlaunched.len() >= self.batch {
                self.launch(mixture)?;
            }
            let Some(expert) = self.ready.pop_front() else { return self.end_uploads(0) };
            if self.computing.len() >= 2 + self.borrowed / self.batch {
                self.computing.pop_front().iter().try_for_each(Fence::wait)?;
            }
            self.upload(expert)?;
        }
    }

    /// Queues what is left of a batch.
    pub(crate) fn finish(&mut self, mixture: &mut Mixture<'_>) -> Result<()> {
        add_placed(mixture, &std::mem::take(&mut self.unlaunched))
    }

    fn upload(&mut self, expert: Expert) -> Result<()> {
        // SAFETY: `uploading` keeps the expert until its upload has ended.
        let placed = unsafe { place(&self.card.gpu, &expert, self.width) }?;
        self.uploading.push_back((placed.clone(), expert));
        self.unlaunched.push(placed);
        self.end_uploads(UPLOADS)
    }

    fn launch(&mut self, mixture: &mut Mixture<'_>) -> Result<()> {
        add_placed(mixture, &self.unlaunched[..self.batch])?;
        self.unlaunched.drain(..self.batch);
        self.computing.push_back(self.card.gpu.fence()?);
        Ok(())
    }

    fn end_uploads(&mut self, left: usize) -> Result<()> {
        while self.uploading.len() > left {
            let ((id, placed), _) = &self.uploading[0];
            placed.wait()?;
            self.card.cache.offer(self.layer, *id as usize, placed);
            self.uploading.pop_front();
        }
        Ok(())
    }
}

impl Drop for Conveyor<'_> {
    fn drop(&mut self) {
        self.card.cache.take_back(self.borrowed);
    }
}

impl Card {
    /// Fits the cache into `bytes`, counting the gaps that evicting leaves in the card's memory.
    pub(crate) fn limit_cache(&self, bytes: u64) {
        // A card that has failed says so to the next operation.
        let stranded = || self.gpu.stranded_memory().unwrap_or(0);
        self.cache.set_limit(bytes, |placed| placed.address(), stranded);
    }
}
