//! One set of drafters for many sequences at once.

use std::mem::take;

use super::{Drafters, Entry};
use crate::DrafterState;

impl Drafters {
    /// Drafters for one more sequence, with what has been learned so far. One that cannot be
    /// [forked](crate::Drafter::fork) goes along itself, until it is [taken back](Self::take_back).
    pub(crate) fn lend(&mut self) -> Self {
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

    /// Keeps what `lent` has learned, and takes back the drafters that went along themselves. The
    /// forks stay in `lent`, with their states.
    pub(crate) fn take_back(&mut self, lent: &mut Self) {
        self.allowance += take(&mut lent.allowance);
        self.credit += take(&mut lent.credit);
        for entry in take(&mut lent.entries) {
            let own = match entry.drafter.fork() {
                Some(drafter) => {
                    let own = Entry { drafter, acceptance: entry.acceptance.clone(), ..entry };
                    lent.entries.push(entry);
                    own
                }
                None => entry,
            };
            match self.entries.binary_search_by_key(&own.index, |entry| entry.index) {
                Ok(at) => self.entries[at] = own,
                Err(at) => self.entries.insert(at, own),
            }
        }
    }

    /// Goes on with the sequence that the drafters of `earlier` have followed so far.
    pub(crate) fn take_over(&mut self, mut earlier: Self) {
        for entry in &mut self.entries {
            let Some(state) = entry.drafter.state() else { continue };
            match earlier.entries.iter().position(|other| other.index == entry.index) {
                Some(at) => entry.drafter = earlier.entries.remove(at).drafter,
                None => state.miss_prefix(),
            }
        }
    }

    pub(crate) fn state(&mut self) -> Option<&mut dyn DrafterState> {
        self.entries.iter_mut().find_map(|entry| entry.drafter.state())
    }
}
