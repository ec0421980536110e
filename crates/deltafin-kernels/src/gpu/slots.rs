//! Equal shares of VRAM, for weights that come and go.
//!
//! A driver's allocator never moves anything. If such weights lay among the tensors, they would leave
//! gaps too small for the next large one. So slots are cut from *slabs*, which are taken from the
//! driver once and refilled in place.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use candle_core::Result;
use parking_lot::Mutex;

use super::driver::Buffer;
use super::weights::PART_ALIGNMENT;
use super::{DeviceWeights, Fence, Gpu};
use crate::Matrix;
use crate::op::ensure;

/// Slots of one size. They are numbered from 0, and neighbours share a slab.
pub struct VramSlots(Arc<Shared>);

struct Shared {
    gpu: Gpu,
    slot_bytes: usize,
    per_slab: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Each slab by its number, and how many of its slots are taken.
    slabs: BTreeMap<usize, (Buffer, usize)>,
    /// In the order in which they were let go, each with the end of the work that may still read it.
    free: VecDeque<(usize, Option<Fence>)>,
    /// Slabs from this number on are given back as soon as they are empty.
    limit: usize,
}

/// A slot, which is free again when this and all that was placed in it are dropped.
pub struct VramSlot {
    shared: Arc<Shared>,
    slab: Buffer,
    number: usize,
    filled: AtomicUsize,
}

impl VramSlots {
    /// Takes no memory yet. A slab has `per_slab` slots of [`slot_bytes`](Self::slot_bytes).
    pub fn new(gpu: &Gpu, slot_bytes: usize, per_slab: usize) -> Self {
        let slot_bytes = slot_bytes.next_multiple_of(PART_ALIGNMENT);
        Self(Arc::new(Shared { gpu: gpu.clone(), slot_bytes, per_slab, state: Mutex::default() }))
    }

    /// The size of a slot for `matrices` that have `bytes` in all.
    pub fn slot_bytes(bytes: u64, matrices: usize) -> u64 {
        bytes.next_multiple_of(PART_ALIGNMENT as u64) + (2 * matrices * PART_ALIGNMENT) as u64
    }

    /// Keeps at most the whole slabs among the first `slots`.
    pub fn set_limit(&self, slots: usize) {
        let mut state = self.0.state.lock();
        state.limit = slots / self.0.per_slab;
        state.shed(self.0.per_slab);
    }

    /// The slot that has been free for longest, once the GPU has finished reading it. To spare that
    /// wait, it adds a slab within the limit if fewer than `ahead` are free. It goes beyond the limit
    /// only if none is.
    pub fn take(&self, ahead: usize) -> Result<Arc<VramSlot>> {
        let Shared { gpu, slot_bytes, per_slab, state } = &*self.0;
        let mut locked = state.lock();
        if locked.free.is_empty() || locked.free.len() < ahead && locked.unused() < locked.limit {
            // Making room for the slab may change the limit.
            drop(locked);
            let slab = gpu.reserve(slot_bytes * per_slab)?;
            locked = state.lock();
            let number = locked.unused();
            locked.slabs.insert(number, (slab, 0));
            for slot in (number * per_slab..(number + 1) * per_slab).rev() {
                locked.free.push_front((slot, None));
            }
        }
        let (number, last_use) = locked.free.pop_front().expect("a slab has a slot");
        let (slab, taken) = locked.slabs.get_mut(&(number / per_slab)).expect("a free slot's slab");
        *taken += 1;
        let slot =
            VramSlot { shared: self.0.clone(), slab: slab.clone(), number, filled: 0.into() };
        drop(locked);
        if let Some(last_use) = last_use {
            last_use.wait()?;
        }
        Ok(Arc::new(slot))
    }
}

impl State {
    /// The lowest number that no slab has.
    fn unused(&self) -> usize {
        self.slabs.keys().zip(0..).take_while(|&(&number, place)| number == place).count()
    }

    fn shed(&mut self, per_slab: usize) {
        if self.slabs.extract_if(self.limit.., |_, (_, taken)| *taken == 0).count() > 0 {
            self.free.retain(|(slot, _)| self.slabs.contains_key(&(slot / per_slab)));
        }
    }
}

impl VramSlot {
    /// Starts copying `matrices` into what is left of it, beside whatever the GPU computes.
    ///
    /// # Safety
    /// Their bytes must stay as they are until the result is dropped or [waited](DeviceWeights::wait)
    /// for.
    pub unsafe fn place(self: &Arc<Self>, matrices: &[Matrix<'_>]) -> Result<DeviceWeights> {
        let Shared { gpu, slot_bytes, per_slab, .. } = &*self.shared;
        let copy = |len: usize, parts: &[(usize, &[u8])]| {
            let within = self.filled.fetch_add(len, Ordering::Relaxed);
            ensure!(within + len <= *slot_bytes);
            let start = self.number % per_slab * slot_bytes + within;
            let parts: Vec<_> = parts.iter().map(|&(at, bytes)| (start + at, bytes)).collect();
            // SAFETY: the parts lie in a stretch of this slot that nothing has used since `take` waited,
            // and the caller keeps them.
            Ok((unsafe { gpu.driver.fill(&self.slab, &parts) }?, start))
        };
        let mut placed = gpu.arrange(matrices, None, copy)?;
        placed.slot = Some(self.clone());
        Ok(placed)
    }

    pub(super) fn number(&self) -> usize {
        self.number
    }
}

impl Drop for VramSlot {
    fn drop(&mut self) {
        let Shared { gpu, per_slab, state, .. } = &*self.shared;
        // A GPU that has failed reads nothing more.
        let (last_use, mut state) = (gpu.fence().ok(), state.lock());
        state.free.push_back((self.number, last_use));
        if let Some((_, taken)) = state.slabs.get_mut(&(self.number / per_slab)) {
            *taken -= 1;
        }
        state.shed(*per_slab);
    }
}
