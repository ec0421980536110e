//! Putting snapshots into the tiers. Memory is offered every one. The disk gets only those that save
//! enough work, since each of K3's wears it by half a gigabyte.

use std::sync::Arc;
use std::time::SystemTime;

use deltafin_model::internal::Lease;
use deltafin_model::{Error, Input, Result, Saved, Sequence};
use deltafin_spec::DrafterState;

use super::disk::FILE_OVERHEAD;
use super::index::{Index, Removed};
use super::key::{Chain, Key, Kind};
use super::manifest::Manifest;
use super::{Leader, Part, PrefixCache, Reuse, Snapshot};

/// A snapshot is written as it is taken if the disk has none within this many tokens before it.
const LONG: usize = 4096;
/// The same for one that other texts will share, or that is about to leave memory.
pub(crate) const SHORT: usize = 512;
/// What a key takes in a manifest's file.
const NAME_BYTES: u64 = 67;

/// A sequence, with the tokens that it has taken in and a drafter's state for them.
#[derive(Clone, Copy)]
pub(crate) struct Text<'a> {
    pub(crate) input: &'a Input,
    pub(crate) sequence: &'a Sequence,
    pub(crate) drafter: Option<&'a dyn DrafterState>,
}

/// A snapshot of a text, with the names of its parts.
struct Named<'a> {
    text: Text<'a>,
    chain: Chain<'a>,
    snapshot: &'a Snapshot,
    key: Key,
    parts: Vec<(Key, u64, Source)>,
}

#[derive(Clone, Copy)]
enum Source {
    Page(usize),
    DrafterPage(usize),
    Recurrence,
    Logits,
}

impl PrefixCache {
    /// Offers a snapshot to memory, and writes it if that is worth it.
    pub(crate) fn keep(&mut self, text: Text<'_>, snapshot: &Snapshot) {
        let Some(named) = self.name(text, snapshot) else { return };
        self.offer_to_memory(&named, false);
        let is_shared = matches!(snapshot.at.reuse, Reuse::Shared | Reuse::NearShared);
        self.offer_to_disk(&named, if is_shared { SHORT } else { LONG }, false);
    }

    /// Writes a snapshot, in the place of any other, unless the disk has one less than `tokens` before it.
    pub(crate) fn persist(&mut self, text: Text<'_>, snapshot: &Snapshot, tokens: usize) {
        if let Some(named) = self.name(text, snapshot) {
            self.offer_to_disk(&named, tokens, true);
        }
    }

    /// Keeps the snapshot of an answer that must return to the queue.
    pub(crate) fn set_aside(&mut self, text: Text<'_>, snapshot: &Snapshot) {
        let Some(named) = self.name(text, snapshot) else { return };
        self.offer_to_memory(&named, true);
        self.offer_to_disk(&named, SHORT, true);
    }

    /// Holds a snapshot for the jobs that wait for `leader`, beyond the tiers if neither has it.
    pub(crate) fn secure(&mut self, text: Text<'_>, snapshot: &Snapshot, leader: Leader) {
        let Some(named) = self.name(text, snapshot) else { return };
        if named.parts.iter().all(|(key, ..)| self.has(key)) {
            return;
        }
        let part = |&(key, bytes, source): &(Key, u64, Source)| {
            Some((key, self.in_memory(&key).cloned().or_else(|| self.make(&named, bytes, source))?))
        };
        match named.parts.iter().map(part).collect() {
            Some(parts) => self.secured.push((leader, parts)),
            None => self.offer_to_disk(&named, 0, true),
        }
    }

    /// Lets go of what was [secured](Self::secure) for leaders that nobody waits for.
    pub(crate) fn retain_secured(&mut self, is_awaited: impl Fn(Leader) -> bool) {
        self.secured.retain(|&(leader, _)| is_awaited(leader));
    }

    /// The recurrence of a text as it is now, so that it can go back there later. `None` if there is
    /// no memory for that.
    pub(crate) fn copy_recurrence(&self, text: Text<'_>) -> Option<Arc<Part>> {
        let key = Chain::new(self.model.fingerprint(), text.input)
            .key(Kind::Recurrence, text.sequence.len());
        if let Some(part) = self.in_memory(&key) {
            return Some(part.clone());
        }
        let memory = self.lease(self.sizes.recurrence)?;
        Some(Part::new(text.sequence.save_recurrence().ok()?, Some(memory)))
    }

    pub(super) fn lease(&self, bytes: u64) -> Option<Lease> {
        let mut memory = self.model.lease_ram();
        memory.resize(bytes).ok().map(|()| memory)
    }

    fn name<'a>(&mut self, text: Text<'a>, snapshot: &'a Snapshot) -> Option<Named<'a>> {
        let len = snapshot.at.len;
        if self.essential_bytes(len) > self.budget() {
            if self.is_on() && !std::mem::replace(&mut self.has_warned, true) {
                tracing::warn!(
                    "a text of {len} tokens is too long for the prefix cache, so it is kept only until \
                     another needs its room; give the prefix cache more memory or disk space"
                );
            }
            return None;
        }
        let chain = Chain::new(self.model.fingerprint(), text.input);
        let (key, mut parts) = (chain.key(Kind::Recurrence, len), Vec::new());
        parts.extend(
            chain.pages(len).zip(0..).map(|(key, page)| (key, self.sizes.page, Source::Page(page))),
        );
        if let Some(drafter) = text.drafter.filter(|drafter| drafter.positions() >= len) {
            let (pages, bytes) =
                (Chain::new(drafter.fingerprint(), text.input), drafter.page_bytes());
            parts.extend(
                pages
                    .pages(len)
                    .zip(0..)
                    .map(|(key, page)| (key, bytes, Source::DrafterPage(page))),
            );
        }
        if self.sizes.recurrence > 0 {
            parts.push((key, self.sizes.recurrence, Source::Recurrence));
        }
        if snapshot.logits.is_some() {
            parts.push((chain.key(Kind::Logits, len), self.logit_bytes(), Source::Logits));
        }
        (len > 0).then_some(Named { text, chain, snapshot, key, parts })
    }

    fn offer_to_memory(&mut self, named: &Named<'_>, is_needed: bool) {
        let Some(removed) = named.enter(&mut self.memory, 0, is_needed) else { return };
        self.drop_from_memory(removed);
        if self.memory.manifest(&named.key).is_none() {
            return;
        }
        for &(key, bytes, source) in &named.parts {
            if self.parts.contains_key(&key) {
                continue;
            }
            let Some(part) = self.make(named, bytes, source) else {
                let mut removed = Removed::default();
                self.memory.remove(named.key, &mut removed);
                return self.drop_from_memory(removed);
            };
            self.parts.insert(key, part);
        }
    }

    /// `None` if there is no memory for it.
    fn make(&self, named: &Named<'_>, bytes: u64, source: Source) -> Option<Arc<Part>> {
        named.at_hand(source).or_else(|| {
            let memory = self.lease(bytes)?;
            Some(Part::new(named.make(source).inspect_err(warn).ok()?, Some(memory)))
        })
    }

    fn offer_to_disk(&mut self, named: &Named<'_>, least_saved: usize, is_needed: bool) {
        let Some(disk) = &mut self.disk else { return };
        let path = disk.index.path(&named.chain, named.snapshot.at.len);
        disk.touch(&path);
        let saved = named.snapshot.at.len - path.last().map_or(0, |&(len, _)| len);
        let new: Vec<_> =
            named.parts.iter().filter(|(key, ..)| !disk.index.has_part(key)).collect();
        let bytes = new.iter().map(|(_, bytes, _)| bytes).sum();
        // One that is there already may have gained logits, or a drafter's pages.
        let is_due = if saved == 0 { bytes > 0 } else { saved >= least_saved };
        if !is_due || !disk.allowance.allows(bytes, saved < SHORT) {
            return;
        }
        let Some(removed) = named.enter(&mut disk.index, FILE_OVERHEAD, is_needed) else { return };
        disk.remove(removed);
        if disk.index.manifest(&named.key).is_some() {
            disk.allowance.spend(bytes);
            // A part that was not written is dropped when it is first missed.
            _ = self.write(named, &new).inspect_err(warn);
        }
    }

    fn write(&self, named: &Named<'_>, new: &[&(Key, u64, Source)]) -> Result<()> {
        let Some(disk) = &self.disk else { return Ok(()) };
        for &&(key, bytes, source) in new {
            if let Some(part) = self.parts.get(&key).cloned().or_else(|| named.at_hand(source)) {
                disk.write(key, part);
            } else if let Some(memory) = self.lease(bytes) {
                disk.write(key, Part::new(named.make(source)?, Some(memory)));
            } else {
                // It borrows the room of the sequence's rollback point.
                disk.write(key, Part::new(named.make(source)?, None));
                disk.flush();
            }
        }
        disk.write_manifest(named.key);
        Ok(())
    }
}

impl Named<'_> {
    /// Adds it to a tier, in which each file takes `overhead` more, and returns what must go for it. That
    /// may be the snapshot itself. `None` if it could never fit.
    fn enter(&self, index: &mut Index, overhead: u64, is_needed: bool) -> Option<Removed> {
        let mut manifest = Manifest {
            at: self.snapshot.at,
            ancestors: Vec::new(),
            parts: self.parts.iter().map(|(key, ..)| *key).collect(),
        };
        let known = index.manifest(&self.key);
        if let Some(known) = known {
            manifest.parts.extend(&known.parts);
            manifest.parts.sort_unstable();
            manifest.parts.dedup();
            if known.at.reuse == Reuse::Shared || manifest.at.reuse == Reuse::Inside {
                manifest.at = known.at;
            }
        }
        let (is_new, names) = (known.is_none(), manifest.parts.len() as u64);
        let own = if overhead > 0 { overhead + names * NAME_BYTES } else { 0 };
        if own + self.parts.iter().map(|(_, bytes, _)| bytes + overhead).sum::<u64>() > index.budget
        {
            return None;
        }
        for &(key, bytes, _) in &self.parts {
            index.add_part(key, bytes + overhead);
        }
        index.add(self.key, manifest, own, SystemTime::now());
        index.touch(&index.path(&self.chain, self.text.sequence.len()));
        Some(index.trim((is_new || is_needed).then_some(self.key), is_needed))
    }

    fn at_hand(&self, source: Source) -> Option<Arc<Part>> {
        match source {
            Source::Recurrence => self.snapshot.recurrence.clone(),
            Source::Logits => self.snapshot.logits.clone(),
            Source::Page(_) | Source::DrafterPage(_) => None,
        }
    }

    fn make(&self, source: Source) -> Result<Vec<Saved>> {
        let Text { sequence, drafter, .. } = self.text;
        match (source, drafter) {
            (Source::Page(page), _) => sequence.save_page(page),
            (Source::DrafterPage(page), Some(drafter)) => drafter.save_page(page),
            (Source::Recurrence, _) if sequence.len() == self.snapshot.at.len => {
                sequence.save_recurrence()
            }
            _ => Err(Error::Internal("a snapshot lacks a part".into())),
        }
    }
}

fn warn(error: &Error) {
    tracing::warn!("going on without a snapshot, which changes only the speed: {error}");
}
