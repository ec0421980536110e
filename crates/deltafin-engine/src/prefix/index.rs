//! The snapshots of one tier within its budget, of which those that save the least work go first.
//!
//! A snapshot saves the tokens between it and the next shorter one of its text. That is weighed by
//! how likely a prompt is to go on from it, and fades while other texts are computed.

use std::collections::{HashMap, HashSet};
use std::time::SystemTime;

use super::key::{Chain, Key, Kind};
use super::manifest::Manifest;
use super::snapshot::{Position, Reuse};

/// This bounds the index and the folder for a model whose parts are tiny.
const MOST_SNAPSHOTS: usize = 256;
/// A snapshot's worth halves while four times its length is computed for other texts, and in a day.
const HALF_LIFE_IN_LENGTHS: f64 = 4.0;
const HALF_LIFE_S: f64 = 86_400.0;
/// What a snapshot counts for until it is in. Two texts of which only one fits would otherwise push
/// each other out, and neither would ever be found.
const NEWCOMER: f64 = 0.5;

pub(super) struct Index {
    pub(super) budget: u64,
    bytes: u64,
    parts: HashMap<Key, Held>,
    snapshots: HashMap<Key, Entry>,
    /// The tokens that have been computed since it was made.
    work: u64,
}

struct Held {
    bytes: u64,
    /// The snapshots that need it.
    users: u32,
}

struct Entry {
    manifest: Manifest,
    /// What the manifest itself takes.
    bytes: u64,
    used: SystemTime,
    work_when_used: u64,
}

/// What a tier must now let go of.
#[derive(Default)]
pub(super) struct Removed {
    pub(super) snapshots: Vec<Key>,
    pub(super) parts: Vec<Key>,
}

impl Index {
    pub(super) fn new(budget: u64) -> Self {
        Self { budget, bytes: 0, parts: HashMap::new(), snapshots: HashMap::new(), work: 0 }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn has_part(&self, key: &Key) -> bool {
        self.parts.contains_key(key)
    }

    pub(super) fn manifest(&self, key: &Key) -> Option<&Manifest> {
        self.snapshots.get(key).map(|entry| &entry.manifest)
    }

    pub(super) fn note_work(&mut self, tokens: usize) {
        self.work += tokens as u64;
    }

    /// Its snapshots of the first `len` tokens of a text, shortest first.
    pub(super) fn path(&self, chain: &Chain<'_>, len: usize) -> Vec<(usize, Key)> {
        let all = self.snapshots.iter().map(|(key, entry)| (entry.manifest.at.len, *key));
        let is_on_it =
            |&(at, key): &(usize, Key)| at <= len && chain.key(Kind::Recurrence, at) == key;
        let mut path: Vec<_> = all.filter(is_on_it).collect();
        path.sort_unstable();
        path
    }

    /// Marks a [path](Self::path) as just used, and tells each snapshot on it its ancestors.
    pub(super) fn touch(&mut self, path: &[(usize, Key)]) {
        for (place, (_, key)) in path.iter().enumerate() {
            if let Some(entry) = self.snapshots.get_mut(key) {
                entry.manifest.ancestors = path[..place].iter().map(|&(_, key)| key).collect();
                (entry.used, entry.work_when_used) = (SystemTime::now(), self.work);
            }
        }
    }

    /// Until a snapshot needs it, a part is the first thing to go.
    pub(super) fn add_part(&mut self, key: Key, bytes: u64) {
        if !self.has_part(&key) {
            self.parts.insert(key, Held { bytes, users: 0 });
            self.bytes += bytes;
        }
    }

    /// Adds or replaces a snapshot, whose parts must be there. The budget waits for [`Self::trim`].
    pub(super) fn add(&mut self, key: Key, manifest: Manifest, bytes: u64, used: SystemTime) {
        self.unlink(&key);
        for part in &manifest.parts {
            self.parts.entry(*part).and_modify(|held| held.users += 1);
        }
        self.bytes += bytes;
        self.snapshots.insert(key, Entry { manifest, bytes, used, work_when_used: self.work });
    }

    /// Keeps to the budget. `newcomer` has just been added, and stays if it `is_needed` and fits at all.
    pub(super) fn trim(&mut self, newcomer: Option<Key>, is_needed: bool) -> Removed {
        let mut removed = Removed::default();
        if self.bytes > self.budget {
            let unused = self.parts.iter().filter(|(_, held)| held.users == 0);
            self.drop_unused(unused.map(|(key, _)| *key).collect(), &mut removed);
        }
        let factor = if is_needed { f64::INFINITY } else { NEWCOMER };
        while (self.bytes > self.budget || self.snapshots.len() > MOST_SNAPSHOTS)
            && let Some(key) = self.weakest(newcomer.map(|key| (key, factor)))
        {
            self.remove(key, &mut removed);
        }
        removed
    }

    /// Removes the snapshot that saves least, if there is any.
    pub(super) fn pop(&mut self) -> Removed {
        let mut removed = Removed::default();
        if let Some(key) = self.weakest(None) {
            self.remove(key, &mut removed);
        }
        removed
    }

    /// Removes a snapshot, and the parts that no other needs.
    pub(super) fn remove(&mut self, key: Key, removed: &mut Removed) {
        let parts = self.unlink(&key);
        removed.snapshots.push(key);
        self.drop_unused(parts, removed);
    }

    /// Removes a part that is damaged or gone, and the snapshots that need it. Their other parts stay
    /// for when the text has been computed again.
    pub(super) fn forget(&mut self, part: &Key) -> Removed {
        let needing =
            self.snapshots.iter().filter(|(_, entry)| entry.manifest.parts.contains(part));
        let mut removed =
            Removed { snapshots: needing.map(|(key, _)| *key).collect(), parts: Vec::new() };
        for key in &removed.snapshots {
            self.unlink(key);
        }
        self.drop_unused(vec![*part], &mut removed);
        removed
    }

    /// Takes over how long ago, in work, each snapshot of `earlier` was used.
    pub(super) fn inherit(&mut self, earlier: &Self) {
        self.work = earlier.work;
        for (key, entry) in &mut self.snapshots {
            let known = earlier.snapshots.get(key).map(|known| known.work_when_used);
            entry.work_when_used = known.unwrap_or(self.work);
        }
    }

    /// Removes a snapshot's entry, and returns its parts.
    fn unlink(&mut self, key: &Key) -> Vec<Key> {
        let Some(entry) = self.snapshots.remove(key) else { return Vec::new() };
        self.bytes -= entry.bytes;
        for part in &entry.manifest.parts {
            self.parts.entry(*part).and_modify(|held| held.users -= 1);
        }
        entry.manifest.parts
    }

    fn drop_unused(&mut self, parts: Vec<Key>, removed: &mut Removed) {
        for key in parts {
            if let Some(&Held { bytes, users: 0 }) = self.parts.get(&key) {
                self.parts.remove(&key);
                self.bytes -= bytes;
                removed.parts.push(key);
            }
        }
    }

    /// One snapshot's worth may be `scaled` by a factor.
    fn weakest(&self, scaled: Option<(Key, f64)>) -> Option<Key> {
        let manifests = self.snapshots.values().map(|entry| &entry.manifest);
        let prompts = manifests.filter(|manifest| manifest.at.reuse == Reuse::Prompt);
        let passed: HashSet<_> = prompts.flat_map(|prompt| &prompt.ancestors).collect();
        let worth = |(key, entry): (&Key, &Entry)| {
            let factor =
                scaled.filter(|(scaled, _)| scaled == key).map_or(1.0, |(_, factor)| factor);
            (factor * self.worth(key, entry, &passed), *key)
        };
        self.snapshots.iter().map(worth).min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, key)| key)
    }

    /// `passed` are the snapshots beyond which a later prompt has gone.
    fn worth(&self, key: &Key, entry: &Entry, passed: &HashSet<&Key>) -> f64 {
        let Position { len, reuse } = entry.manifest.at;
        let ancestors = || {
            let latest_first = entry.manifest.ancestors.iter().rev();
            latest_first.filter_map(|key| Some((key, self.manifest(key)?.at)))
        };
        let saved =
            len.saturating_sub(ancestors().next().map_or(0, |(_, parent)| parent.len)).max(1);
        // A client that has sent an answer back in other words will not return to the model's own.
        let prompt = ancestors().find(|(_, at)| at.reuse == Reuse::Prompt);
        let is_replaced = prompt.is_some_and(|(prompt, _)| passed.contains(prompt));
        let likelihood = match reuse {
            Reuse::Shared => 32.0,
            Reuse::Prompt if !passed.contains(key) => 16.0,
            Reuse::Answer if !passed.contains(key) && !is_replaced => 16.0,
            Reuse::NearShared => 8.0,
            _ => 1.0,
        };
        let by_work =
            (self.work - entry.work_when_used) as f64 / (HALF_LIFE_IN_LENGTHS * len as f64);
        let by_time = entry.used.elapsed().unwrap_or_default().as_secs_f64() / HALF_LIFE_S;
        saved as f64 * likelihood * (-by_work - by_time).exp2()
    }
}
