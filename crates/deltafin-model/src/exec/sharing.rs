//! Sharing memory while a model runs: each budget moves its cut of the spine and its tier of the cache.

use std::sync::{Arc, Weak};

use deltafin_kernels::{Gpu, Reclaim};
use parking_lot::Mutex;

use super::experts::Experts;
use super::experts::discrete::DiscreteExperts;
use super::model::Inner;
use super::spine::{Cuts, SpineMemory};
use crate::memory::budget::{Budget, Lease, Shares};
use crate::memory::prompt::Room;
use crate::{Model, Plan, Result};

pub(crate) struct Budgets {
    /// The memory in which the model computes: VRAM if the GPU has its own, and otherwise RAM.
    pub(crate) working: Arc<Budget>,
    pub(crate) ram: Arc<Budget>,
    /// The RAM for matrices that a GPU has had to give up.
    displaced: Mutex<Lease>,
}

impl Cuts {
    /// Where the plan has put the spine.
    pub(crate) fn planned(plan: &Plan) -> Self {
        let in_ram = plan.ram.steps[0].cut;
        match &plan.vram {
            Some(vram) => Self { device: vram.division.steps[0].cut, ram: in_ram, displaced: 0..0 },
            None => Self { device: in_ram, ..Self::default() },
        }
    }
}

impl Budgets {
    pub(crate) fn new(
        plan: &Plan,
        spine: &Arc<SpineMemory>,
        experts: Option<Arc<dyn Experts>>,
        discrete: Option<Arc<DiscreteExperts>>,
        gpu: Option<&Gpu>,
    ) -> Self {
        let (has_vram, in_ram) = (plan.vram.is_some(), spine.clone());
        let apply = move |Shares { cut, cache }| {
            in_ram.cut(|cuts| if has_vram { cuts.ram = cut } else { cuts.device = cut });
            if let Some(experts) = &experts {
                experts.cache().set_limit(cache);
            }
        };
        let sharing_gpu = gpu.filter(|_| !has_vram).cloned();
        let ram = Budget::new(plan.ram.clone(), apply, move || {
            if let Some(gpu) = &sharing_gpu {
                // A GPU that has failed says so to the next operation.
                _ = gpu.trim();
            }
            deltafin_sys::memory::release_freed();
        });

        let on_gpu = spine.clone();
        let apply = move |Shares { cut, cache }| {
            on_gpu.cut(|cuts| cuts.device = cut);
            if let Some(experts) = &discrete {
                experts.limit_vram(cache);
            }
        };
        // An allocation that finds no room in VRAM has the pools give back theirs.
        let vram = plan.vram.as_ref().map(|vram| Budget::new(vram.division.clone(), apply, || ()));
        let working = vram.unwrap_or_else(|| ram.clone());
        if let Some(gpu) = gpu {
            gpu.reclaim_from(Arc::downgrade(&working) as Weak<dyn Reclaim>);
        }
        Self { working, displaced: Mutex::new(ram.lease()), ram }
    }
}

impl Inner {
    /// Lets the spine and the cache have back what is no longer needed. A pass calls this once it has
    /// its leases, of which it has yet to allocate `unallocated` bytes.
    pub(crate) fn settle_memory(&self, is_long: bool, unallocated: u64) -> Result<()> {
        if self.budgets.working.settle(is_long) {
            self.recover_lost_memory(unallocated);
        }
        if self.plan.vram.is_some() {
            self.keep_displaced_in_ram(is_long);
            self.budgets.ram.settle(is_long);
        }
        self.spine.refill(|_, _| ())?;
        if let Some(gpu) = self.ops.gpu().filter(|gpu| is_long && gpu.shares_memory()) {
            // What an earlier pass has left for reuse has other sizes, and the plan has no room for both.
            gpu.trim()?;
        }
        Ok(())
    }

    /// Has a GPU that shares RAM keep all the weights resident, so that no token waits for that.
    pub(crate) fn wire(&self) {
        if let Some(experts) = &self.experts {
            experts.open_slots();
        }
        if let Some(gpu) = self.ops.gpu() {
            gpu.wire();
        }
    }

    /// Frees the slots that a GPU has been reading, which would keep the cache from shrinking.
    pub(crate) fn release_experts(&self) {
        if let Some(experts) = &self.experts {
            experts.release_all();
        }
    }

    /// After a failure, gives up what a GPU has shown that it cannot keep resident.
    pub(crate) fn make_room_on_gpu(&self) {
        self.release_experts();
        if let Some(excess @ 1..) = self.ops.gpu().map(Gpu::excess) {
            self.budgets.working.reclaim(excess);
        }
    }

    fn recover_lost_memory(&self, unallocated: u64) {
        if let Some(gpu) = self.ops.gpu() {
            let spoken_for = gpu.margin() + self.plan.costs.scores + unallocated;
            let free = || gpu.free_memory().unwrap_or(0).saturating_sub(spoken_for);
            self.budgets.working.recover(free);
        }
    }

    /// What a long context has pushed off the GPU is better uploaded than read for every token. A long
    /// pass uses it only once, so it loads no more of it.
    fn keep_displaced_in_ram(&self, is_long: bool) {
        let (mut lease, first) = (self.budgets.displaced.lock(), Cuts::planned(&self.plan).device);
        let room = lease.bytes + if is_long { 0 } else { self.budgets.ram.free_beside_spine() };
        let (mut end, mut bytes) = (first, 0);
        for &index in &self.plan.order[first..self.spine.cuts().device] {
            if bytes + self.spine.matrix_bytes(index) > room {
                break;
            }
            (end, bytes) = (end + 1, bytes + self.spine.matrix_bytes(index));
        }
        if lease.resize(bytes).is_ok() {
            self.spine.cut(|cuts| cuts.displaced = first..end);
        }
    }
}

/// For the engine.
#[doc(hidden)]
impl Model {
    /// What sequences and passes could still claim, if the cache and the spine gave way.
    pub fn room(&self) -> Room {
        let ram = self.0.plan.vram.as_ref().map(|_| self.0.budgets.ram.free());
        Room { working: self.free_memory(), ram }
    }

    /// The same for the memory in which it computes.
    pub fn free_memory(&self) -> u64 {
        self.0.budgets.working.free()
    }

    /// What they could claim of that without making the spine give way.
    pub fn free_beside_spine(&self) -> u64 {
        self.0.budgets.working.free_beside_spine()
    }

    /// The same for RAM.
    pub fn free_ram(&self) -> u64 {
        self.0.budgets.ram.free_beside_spine()
    }

    /// An empty claim on RAM.
    pub fn lease_ram(&self) -> Lease {
        self.0.budgets.ram.lease()
    }

    /// Looks whether memory that a GPU was found to lack has come free.
    pub fn recover_lost_memory(&self) {
        self.0.recover_lost_memory(0);
    }

    /// The bytes that a new sequence needs for `tokens` positions and a pass of `rows` rows.
    pub fn memory_for(&self, tokens: usize, rows: usize) -> u64 {
        self.0.plan.costs.sequence(tokens, 0) + self.0.plan.costs.pass(rows, 1)
    }
}
