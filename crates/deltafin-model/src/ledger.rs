//! Spare memory while the model runs. Sequences and passes take what they need, and the expert
//! cache has the rest. With a graphics card, this is the card's memory and the cache's tier in it.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::{Error, Plan, Result};

pub(crate) struct Ledger {
    plan: Plan,
    limit_cache: Box<dyn Fn(u64) + Send + Sync>,
    used: Mutex<u64>,
}

/// Memory that is given back when this is dropped.
pub struct Lease {
    ledger: Arc<Ledger>,
    pub(crate) bytes: u64,
}

impl Ledger {
    pub(crate) fn new(plan: Plan, limit_cache: impl Fn(u64) + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { plan, limit_cache: Box::new(limit_cache), used: Mutex::new(0) })
    }

    pub(crate) fn lease(self: &Arc<Self>) -> Lease {
        Lease { ledger: Arc::clone(self), bytes: 0 }
    }

    /// What could still be leased if the cache gave up everything.
    pub(crate) fn free(&self) -> u64 {
        self.plan.spare - *self.used.lock()
    }

    fn record(&self, used: &mut u64, now: u64) {
        // Within the planned working memory the cache keeps its size, so that decoding never evicts.
        let most = self.plan.card.as_ref().map_or(self.plan.expert_cache, |card| card.expert_cache);
        let cache_bytes = |used: u64| most.min(self.plan.spare - used);
        if cache_bytes(now) != cache_bytes(*used) {
            (self.limit_cache)(cache_bytes(now));
        }
        *used = now;
    }
}

impl Lease {
    /// Claims `bytes` in all, or else leaves it as it was.
    pub fn resize(&mut self, bytes: u64) -> Result<()> {
        let (plan, mut used) = (&self.ledger.plan, self.ledger.used.lock());
        let now = (*used - self.bytes).saturating_add(bytes);
        if now > plan.spare {
            let (needed, allowed) = (now.saturating_add(plan.fixed()), plan.fixed() + plan.spare);
            return Err(match plan.card {
                Some(_) => Error::CardMemory { needed, allowed },
                None => Error::Memory { needed, allowed },
            });
        }
        self.ledger.record(&mut used, now);
        self.bytes = bytes;
        Ok(())
    }

    /// Moves `bytes` of it into a lease of their own.
    pub(crate) fn split_off(&mut self, bytes: u64) -> Self {
        self.bytes -= bytes;
        Self { ledger: Arc::clone(&self.ledger), bytes }
    }

    pub(crate) fn shrink(&mut self, bytes: u64) {
        let (freed, mut used) = (self.bytes.saturating_sub(bytes), self.ledger.used.lock());
        let now = *used - freed;
        self.ledger.record(&mut used, now);
        self.bytes -= freed;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.shrink(0);
    }
}
