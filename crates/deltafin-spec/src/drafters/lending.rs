//! One set of drafters for many sequences at once.

use std::mem::take;

use super::{Drafters, Entry};
use crate::DSparkDrafter;

#[doc(hidden)]
impl Drafters {
    /// Drafters for one more sequence, with what has been learned so far. One that cannot be
    /// [forked](crate::Drafter::fork) goes along itself, until it is [taken back](Self::take_back).
    pub fn lend(&mut self) -> Self {
        let mut lent = Vec::new();
        for entry in take(&mut self.entries) {
            match entry.drafter.fork() {
                Some(drafter) => {
                    lent.push(Entry { drafter, acceptance: entry.acceptance.clone(), ..entry });
                    self.entries.push(entry);
                }
                None => lent.push(entry),
            }
        }
        let (allowance, credit) = (take(&mut self.allowance), take(&mut self.credit));
        Self { entries: lent, stats: self.stats.clone(), allowance, credit, ..*self }
    }

    /// Keeps what `lent` has learned, and lets go of what it held for its sequence.
    pub fn take_back(&mut self, lent: Self) {
        self.allowance += lent.allowance;
        self.credit += lent.credit;
        for entry in lent.entries {
            let entry = Entry { drafter: entry.drafter.fork().unwrap_or(entry.drafter), ..entry };
            match self.entries.binary_search_by_key(&entry.index, |own| own.index) {
                Ok(at) => self.entries[at] = entry,
                Err(at) => self.entries.insert(at, entry),
            }
        }
    }

    /// DSpark, if it is among them.
    pub fn dspark(&mut self) -> Option<&mut DSparkDrafter> {
        self.entries.iter_mut().find_map(|entry| entry.drafter.as_dspark())
    }
}
