//! The budget of one memory, RAM or VRAM, while the model runs.
//!
//! Sequences and passes lease what they need. That memory's tier of the expert cache gives way first,
//! and then its part of the spine, at once. Both come back only when a pass [begins](Budget::settle),
//! and only if much has come free or it has been free for a while.

use std::sync::Arc;

use deltafin_kernels::Reclaim;
use parking_lot::Mutex;

use super::ladder::Step;
use crate::{Error, Result};

/// Memory comes back after this many passes that have not needed it, or at once if it is more than
/// one part in `MUCH_ONE_IN` of the budget.
const PATIENCE: u32 = 16;
const MUCH_ONE_IN: u64 = 16;
/// When a GPU is fuller than was planned, at least one part in this many is given up.
const RECLAIM_ONE_IN: u64 = 64;

/// How the plan has divided one memory, in bytes.
#[derive(Clone, Debug)]
pub(crate) struct Division {
    pub(crate) is_vram: bool,
    pub(crate) total: u64,
    /// For sequences, passes and the cache together, while the spine is on its first step.
    pub(crate) spare: u64,
    /// The most that the cache takes of that, unless a pass wishes for more.
    pub(crate) cache: u64,
    /// The spine's steps, from the one that the plan has chosen down to the least.
    pub(crate) steps: Vec<Step>,
}

impl Division {
    /// What sequences and passes can have if the cache and the spine give way as far as they can.
    pub(crate) fn most(&self) -> u64 {
        self.spare_at(&self.steps[self.steps.len() - 1])
    }

    fn spare_at(&self, step: &Step) -> u64 {
        self.spare + self.steps[0].memory - step.memory
    }

    /// The memory that the spine gives up so that `bytes` can be had.
    pub(crate) fn lent_for(&self, bytes: u64) -> u64 {
        self.spare_at(self.step_for(bytes)) - self.spare
    }

    /// The bytes of the spine that leave for that. They are more, since their buffers take memory.
    pub(crate) fn displaced_by(&self, bytes: u64) -> u64 {
        self.step_for(bytes).absent - self.steps[0].absent
    }

    /// The most memory that comes free if no more than `bytes` of the spine leave.
    pub(crate) fn freed_by(&self, bytes: u64) -> u64 {
        let step = self.steps.iter().rfind(|step| step.absent - self.steps[0].absent <= bytes);
        step.map_or(0, |step| self.spare_at(step) - self.spare)
    }

    fn step_for(&self, bytes: u64) -> &Step {
        let step = self.steps.iter().find(|step| bytes <= self.spare_at(step));
        step.unwrap_or(&self.steps[self.steps.len() - 1])
    }

    fn shares(&self, demand: Demand) -> Shares {
        let step = self.step_for(demand.with_wishes);
        let cache = self.cache.max(demand.with_wishes - demand.held);
        Shares { cut: step.cut, cache: cache.min(self.spare_at(step).saturating_sub(demand.held)) }
    }
}

/// What the spine and the cache may hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shares {
    pub(crate) cut: usize,
    pub(crate) cache: u64,
}

#[derive(Clone, Copy, Default)]
struct Demand {
    held: u64,
    with_wishes: u64,
}

impl Demand {
    fn raise(&mut self, other: Self) {
        self.held = self.held.max(other.held);
        self.with_wishes = self.with_wishes.max(other.with_wishes);
    }
}

pub(crate) struct Budget {
    plan: Division,
    /// Frees at once what is beyond the shares. It must not use the budget.
    apply: Box<dyn Fn(Shares) + Send + Sync>,
    /// Has the allocators give back what has been freed, before something else takes its place.
    release_freed: Box<dyn Fn() + Send + Sync>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    leased: u64,
    /// What leases keep for the cache, and what each of them wishes it to have.
    kept: u64,
    wishes: Vec<u64>,
    /// What a GPU has turned out not to have: other programs hold it, or it lies in gaps.
    lost: u64,
    reclaims: u64,
    /// The demand that the shares leave room for, and the highest of the latest passes.
    granted: Demand,
    recent: Demand,
    recent_passes: u32,
}

impl State {
    /// Forgets what `lease` has asked for the cache.
    fn withdraw(&mut self, lease: &Lease) {
        self.kept -= lease.kept;
        if let Some(index) = self.wishes.iter().position(|&bytes| bytes == lease.wished) {
            self.wishes.swap_remove(index);
        }
    }

    fn demand(&self) -> Demand {
        let held = self.leased + self.lost;
        Demand { held, with_wishes: held + self.wishes.iter().copied().max().unwrap_or(0) }
    }
}

/// Memory that is given back when this is dropped.
pub struct Lease {
    budget: Arc<Budget>,
    pub(crate) bytes: u64,
    kept: u64,
    wished: u64,
}

impl Budget {
    pub(crate) fn new(
        plan: Division,
        apply: impl Fn(Shares) + Send + Sync + 'static,
        release_freed: impl Fn() + Send + Sync + 'static,
    ) -> Arc<Self> {
        apply(plan.shares(Demand::default()));
        let (apply, release_freed) = (Box::new(apply), Box::new(release_freed));
        Arc::new(Self { plan, apply, release_freed, state: Mutex::default() })
    }

    pub(crate) fn lease(self: &Arc<Self>) -> Lease {
        Lease { budget: Arc::clone(self), bytes: 0, kept: 0, wished: 0 }
    }

    /// What could still be leased if the cache and the spine gave up all that they can.
    pub(crate) fn free(&self) -> u64 {
        let state = self.state.lock();
        self.plan.most().saturating_sub(state.demand().held + state.kept)
    }

    /// The same if nothing were leased.
    pub(crate) fn most(&self) -> u64 {
        self.plan.most()
    }

    /// What could still be leased if only the cache gave way.
    pub(crate) fn free_beside_spine(&self) -> u64 {
        self.plan.spare.saturating_sub(self.state.lock().demand().held)
    }

    /// How often a GPU has had to ask for memory.
    pub(crate) fn reclaims(&self) -> u64 {
        self.state.lock().reclaims
    }

    /// Lets the cache and the spine have back what is no longer needed, if it is time, and says
    /// whether it was. A pass calls this once it has its leases. A long one does not wait.
    pub(crate) fn settle(&self, is_long: bool) -> bool {
        let state = &mut *self.state.lock();
        let now = state.demand();
        state.recent.raise(now);
        state.recent_passes += 1;
        let surplus = state.granted.with_wishes - now.with_wishes;
        if is_long || surplus > self.plan.total / MUCH_ONE_IN {
            state.recent = now;
        } else if state.recent_passes < PATIENCE {
            return false;
        }
        let recent = std::mem::replace(&mut state.recent, now);
        state.recent_passes = 0;
        self.grant(state, recent);
        true
    }

    /// Takes back as much of what was lost as `measure` finds free.
    pub(crate) fn recover(&self, measure: impl FnOnce() -> u64) {
        if self.state.lock().lost == 0 {
            return;
        }
        let (free, state) = (measure(), &mut *self.state.lock());
        state.lost = state.lost.saturating_sub(free);
        state.recent = state.demand();
        self.grant(state, state.recent);
    }

    fn give_way(&self, state: &mut State) {
        let (now, mut granted) = (state.demand(), state.granted);
        state.recent.raise(now);
        granted.raise(now);
        self.grant(state, granted);
    }

    fn grant(&self, state: &mut State, demand: Demand) {
        let before = std::mem::replace(&mut state.granted, demand);
        let shares = self.plan.shares(demand);
        if shares != self.plan.shares(before) {
            if demand.held < before.held {
                (self.release_freed)();
            }
            (self.apply)(shares);
        }
    }
}

impl Reclaim for Budget {
    fn reclaim(&self, bytes: u64) -> bool {
        let state = &mut *self.state.lock();
        let (before, step) = (self.plan.shares(state.granted), self.plan.total / RECLAIM_ONE_IN);
        while self.plan.shares(state.granted) == before {
            if state.granted.held >= self.plan.most() {
                return false;
            }
            state.lost += bytes.max(step).max(1);
            self.give_way(state);
        }
        state.reclaims += 1;
        true
    }
}

impl Lease {
    /// Claims `bytes` in all, or else leaves it as it was.
    pub fn resize(&mut self, bytes: u64) -> Result<()> {
        if bytes == self.bytes {
            return Ok(());
        }
        let (plan, mut state) = (&self.budget.plan, self.budget.state.lock());
        let leased = (state.leased - self.bytes).saturating_add(bytes);
        let claimed = leased.saturating_add(state.kept);
        if claimed > plan.most() {
            let (needed, allowed) = (claimed.saturating_add(plan.total - plan.most()), plan.total);
            if plan.is_vram {
                return Err(Error::Vram { needed, allowed });
            }
            return Err(Error::Memory { needed, allowed });
        }
        (state.leased, self.bytes) = (leased, bytes);
        self.budget.give_way(&mut state);
        Ok(())
    }

    /// Moves up to `bytes` of it into a lease of their own.
    pub fn split_off(&mut self, bytes: u64) -> Self {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        Self { budget: Arc::clone(&self.budget), bytes, kept: 0, wished: 0 }
    }

    pub(crate) fn shrink(&mut self, bytes: u64) {
        drop(self.split_off(self.bytes.saturating_sub(bytes)));
    }

    /// Asks that the cache have `wished` bytes, even if the spine must give way. Other leases may take
    /// them all the same, except for the first `kept`, as far as those are free now.
    pub(crate) fn ask_for_cache(&mut self, wished: u64, kept: u64) {
        let mut state = self.budget.state.lock();
        state.withdraw(self);
        self.kept = kept.min(self.budget.plan.most() - state.leased - state.kept);
        self.wished = wished.max(kept);
        state.kept += self.kept;
        state.wishes.extend(Some(self.wished).filter(|&bytes| bytes > 0));
        self.budget.give_way(&mut state);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.bytes > 0 || self.wished > 0 {
            let mut state = self.budget.state.lock();
            state.leased -= self.bytes;
            state.withdraw(self);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A budget of 1,600 with 100 spare, of which the cache takes 60, and 300 more in the spine.
    /// Half of what leaves the spine goes to its buffers.
    fn budget() -> (Arc<Budget>, impl Fn() -> (usize, u64)) {
        let step = |cut| Step { cut, memory: 1000 - 100 * cut as u64, absent: 200 * cut as u64 };
        let steps = (0..4).map(step).collect();
        let plan = Division { is_vram: false, total: 1600, spare: 100, cache: 60, steps };
        let shares = Arc::new(Mutex::new((0, 0)));
        let applied = shares.clone();
        let budget = Budget::new(plan, move |to| *applied.lock() = (to.cut, to.cache), || ());
        (budget, move || *shares.lock())
    }

    #[test]
    fn the_cache_and_then_the_spine_give_way_at_once_and_come_back_when_passes_begin() {
        let (budget, shares) = budget();
        let mut lease = budget.lease();
        for (bytes, expected) in [(40, (0, 60)), (90, (0, 10)), (150, (1, 50)), (400, (3, 0))] {
            lease.resize(bytes).unwrap();
            assert_eq!(shares(), expected);
        }
        assert!(matches!(lease.resize(401), Err(Error::Memory { needed: 1601, allowed: 1600 })));
        lease.shrink(120);
        assert_eq!((shares(), budget.settle(false), shares()), ((3, 0), true, (1, 60)));

        lease.shrink(90);
        let waited =
            std::iter::repeat_with(|| budget.settle(false)).take_while(|_| shares().0 == 1);
        assert!((PATIENCE..2 * PATIENCE).contains(&(waited.count() as u32)));
        assert_eq!(shares(), (0, 10));
    }

    #[test]
    fn what_the_spine_lends_is_weighed_by_the_bytes_that_must_be_read_again() {
        let plan = &budget().0.plan;
        assert_eq!([199, 200, 599, 5000].map(|bytes| plan.freed_by(bytes)), [0, 100, 200, 300]);
        assert_eq!([100, 101, 300].map(|bytes| plan.displaced_by(bytes)), [0, 200, 400]);
    }

    #[test]
    fn the_largest_wish_displaces_the_spine_and_only_what_is_kept_holds_off_leases() {
        let (budget, shares) = budget();
        let (mut lease, mut other) = (budget.lease(), budget.lease());
        lease.ask_for_cache(250, 0);
        other.ask_for_cache(200, 0);
        assert_eq!((shares(), budget.free()), ((2, 250), 400));
        lease.resize(300).unwrap();
        assert_eq!(shares(), (3, 100));

        other.ask_for_cache(200, 60);
        assert!(budget.free() == 40 && lease.resize(341).is_err());
        drop(other);
        assert_eq!(budget.free(), 100);
    }

    #[test]
    fn what_a_gpu_reclaims_stays_free_until_it_is_measured_to_be_there() {
        let (budget, shares) = budget();
        assert!(budget.reclaim(0) && shares() == (0, 50));
        while budget.reclaim(90) {}
        budget.settle(true);
        assert_eq!((shares(), budget.free()), ((3, 0), 0));
        budget.recover(|| u64::MAX);
        assert_eq!((shares(), budget.free()), ((0, 60), 400));
    }
}
