//! The budget of one memory, RAM or VRAM, while the model runs. Sequences and passes lease what they
//! need, and that memory's tier of the expert cache has the rest.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::{Error, Result};

/// How the plan has divided one memory, in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Division {
    pub(crate) is_vram: bool,
    pub(crate) total: u64,
    /// For sequences, passes and the cache together.
    pub(crate) spare: u64,
    /// The most that the cache takes of that.
    pub(crate) cache: u64,
}

pub(crate) struct Budget {
    plan: Division,
    limit_cache: Box<dyn Fn(u64) + Send + Sync>,
    used: Mutex<u64>,
}

/// Memory that is given back when this is dropped.
pub struct Lease {
    budget: Arc<Budget>,
    pub(crate) bytes: u64,
}

impl Budget {
    pub(crate) fn new(
        plan: Division,
        limit_cache: impl Fn(u64) + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self { plan, limit_cache: Box::new(limit_cache), used: Mutex::new(0) })
    }

    pub(crate) fn lease(self: &Arc<Self>) -> Lease {
        Lease { budget: Arc::clone(self), bytes: 0 }
    }

    /// What could still be leased if the cache gave up everything.
    pub(crate) fn free(&self) -> u64 {
        self.plan.spare - *self.used.lock()
    }

    fn record(&self, used: &mut u64, now: u64) {
        // Within the planned working memory the cache keeps its size, so that decoding never evicts.
        let cache_bytes = |used: u64| self.plan.cache.min(self.plan.spare - used);
        if cache_bytes(now) != cache_bytes(*used) {
            (self.limit_cache)(cache_bytes(now));
        }
        *used = now;
    }
}

impl Lease {
    /// Claims `bytes` in all, or else leaves it as it was.
    pub fn resize(&mut self, bytes: u64) -> Result<()> {
        let (plan, mut used) = (&self.budget.plan, self.budget.used.lock());
        let now = (*used - self.bytes).saturating_add(bytes);
        if now > plan.spare {
            let (needed, allowed) = (now.saturating_add(plan.total - plan.spare), plan.total);
            if plan.is_vram {
                return Err(Error::Vram { needed, allowed });
            }
            return Err(Error::Memory { needed, allowed });
        }
        self.budget.record(&mut used, now);
        self.bytes = bytes;
        Ok(())
    }

    /// Moves `bytes` of it into a lease of their own.
    pub(crate) fn split_off(&mut self, bytes: u64) -> Self {
        self.bytes -= bytes;
        Self { budget: Arc::clone(&self.budget), bytes }
    }

    pub(crate) fn shrink(&mut self, bytes: u64) {
        let (freed, mut used) = (self.bytes.saturating_sub(bytes), self.budget.used.lock());
        let now = *used - freed;
        self.budget.record(&mut used, now);
        self.bytes -= freed;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.shrink(0);
    }
}
