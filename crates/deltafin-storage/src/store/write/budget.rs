//! A sparse store's disk budget, as the commands that write to the store see it.

use std::cmp::Reverse;

use super::writer::StoreWriter;
use crate::Result;
use crate::store::format::catalog::Catalog;
use crate::store::format::lock::Lock;
use crate::store::format::manifest::Stage;
use crate::store::format::recency::Recency;

impl Catalog {
    /// The bytes that experts may take.
    pub(crate) fn budget(&self) -> u64 {
        self.manifest.budget.filter(|_| self.manifest.stage == Stage::Sparse).unwrap_or(u64::MAX)
    }

    /// The experts that must go for the rest to fit in `budget`: those used longest ago.
    pub(crate) fn beyond(&self, budget: Option<u64>) -> Vec<usize> {
        let Some(budget) = budget.filter(|_| self.manifest.stage == Stage::Sparse) else {
            return Vec::new();
        };
        let recency = Recency::load(self);
        let mut entries: Vec<_> = self.present(self.geometry.expert_entries()).collect();
        entries.sort_by_key(|&entry| Reverse((recency.of(entry), entry)));
        let mut held = 0;
        entries.retain(|&entry| {
            held += self.room(entry..entry + 1).iter().sum::<u64>();
            held > budget
        });
        entries
    }
}

impl StoreWriter {
    /// Evicts what the budget has no room for.
    pub(crate) fn fit_budget(&self) -> Result<()> {
        let evicted = self.catalog.beyond(self.catalog.manifest.budget);
        if evicted.is_empty() {
            return Ok(());
        }
        self.catalog.check_sure_owner()?;
        Lock::read(self.dir())?.alone(self.dir(), || self.forget_entries(&evicted))
    }

    /// Counts `experts`, the most wanted first, as just used, so that they are the last to go.
    pub fn favour(&self, experts: &[(usize, usize)]) -> Result<()> {
        if self.catalog.manifest.stage == Stage::Sparse {
            let recency = Recency::load(&self.catalog);
            for &(layer, expert) in experts.iter().rev() {
                recency.touch(self.catalog.geometry.expert(layer, expert)?);
            }
            recency.save();
        }
        Ok(())
    }
}
