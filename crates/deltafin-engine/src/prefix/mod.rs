//! The prefix cache: states by their token ids.
//!
//! A snapshot is a set of *parts*, each named by the tokens that it follows from: a part for each
//! page of attention's entries, one for K3's recurrence, one for the logits at a prompt's end, and
//! a drafter's pages. Texts with a common prefix share its pages. A part is always marked as used
//! before the pages that it builds on, so those outlast it.

mod disk;
mod file;
mod folder;
mod key;
mod lru;
mod tiers;

use std::path::PathBuf;
use std::sync::Arc;

use deltafin_model::internal::{PAGE, RequestState, StateBytes};
use deltafin_model::{Input, Model, Saved, Sequence};
use deltafin_spec::DrafterState;

#[cfg(feature = "fuzzing")]
pub use self::file::fuzz_snapshot;
use self::key::{Chain, Key, Kind};
use self::tiers::{NewPart, Tiers};

/// The most snapshots that a pass takes inside one prompt.
const MOST_SNAPSHOT_POSITIONS: u64 = 8;
/// Unless it is told otherwise, memory holds this many snapshots and pages, in at most one part in
/// `MEMORY_ONE_IN` of what is spare.
const ENOUGH: (u64, u64) = (64, 512);
const MEMORY_ONE_IN: u64 = 16;
/// What it may hold in any case, if the disk does not: one conversation of 16,384 tokens.
const LEAST: (u64, u64) = (2, 256);
/// A drafter's state cannot be made from the tokens alone, so up to this many are computed again for it.
const RECOMPUTED_FOR_DRAFTER: usize = 512;

/// An array for each layer.
type Part = Arc<[Saved]>;

fn size_of_part(part: &[Saved]) -> u64 {
    part.iter().map(|array| size_of_val(array.floats()) as u64).sum()
}

pub(crate) struct PrefixCache {
    model: Model,
    sizes: StateBytes,
    tiers: Tiers,
    has_warned: bool,
}

/// The longest state that the cache has for a text.
pub(crate) struct Found {
    pub(crate) sequence: Sequence,
    /// Present if the sequence has the whole text.
    pub(crate) logits: Option<Vec<f32>>,

    /// The tokens in the whole pages that the text shares with an earlier one.
    pub(crate) shared: usize,
}

impl PrefixCache {
    pub(crate) fn new(model: &Model, memory: Option<u64>, disk: Option<(PathBuf, u64)>) -> Self {
        let sizes = model.state_bytes();
        let bytes = |(states, pages): (u64, u64)| states * sizes.recurrence + pages * sizes.page;
        let is_alone = disk.as_ref().is_none_or(|(_, budget)| *budget < bytes(LEAST));
        let usual = bytes(ENOUGH).min(model.free_ram() / MEMORY_ONE_IN);
        let memory = memory.unwrap_or(if is_alone { usual.max(bytes(LEAST)) } else { usual });
        let tiers = Tiers::new(model, memory, disk);
        Self { model: model.clone(), sizes, tiers, has_warned: false }
    }

    /// In memory, and on disk.
    pub(crate) fn bytes(&self) -> [u64; 2] {
        self.tiers.bytes()
    }

    pub(crate) fn settle_memory(&mut self) {
        self.tiers.settle_memory();
    }

    /// The bytes that sequences and passes could have if it gave way.
    pub(crate) fn yields(&self) -> u64 {
        if self.model.plan().vram.is_some() { 0 } else { self.tiers.memory_held() }
    }

    /// Gives some memory back. Returns whether it had any.
    pub(crate) fn release(&mut self) -> bool {
        self.tiers.release()
    }

    /// The memory that a pass needs for each snapshot that it takes inside a prompt.
    pub(crate) fn bytes_per_snapshot(&self) -> u64 {
        if self.tiers.budget() > 0 { self.sizes.recurrence } else { 0 }
    }

    /// How many of those are worth taking, with `room` bytes to spare.
    pub(crate) fn snapshots_within(&self, room: u64) -> usize {
        let storable = self.tiers.budget() / 2 / (self.sizes.recurrence + self.sizes.page).max(1);
        let affordable = room.checked_div(self.sizes.recurrence).unwrap_or(u64::MAX);
        storable.min(affordable).min(MOST_SNAPSHOT_POSITIONS) as usize
    }

    /// How far a text of `len` tokens will get from the snapshots of a prompt of `own` tokens, with
    /// which it has `shared` in common.
    pub(crate) fn reach(
        &self,
        own: usize,
        snapshot_positions: impl Iterator<Item = usize>,
        shared: usize,
        len: usize,
    ) -> usize {
        if self.essential_bytes(own) > self.tiers.budget() {
            return 0;
        }
        let limit = shared.min(len - 1);
        let pages = (self.sizes.recurrence == 0).then_some(limit / PAGE * PAGE);
        let inside =
            snapshot_positions.take(self.snapshots_within(u64::MAX)).filter(|&at| at <= limit);
        inside.chain(pages).chain((own == shared).then_some(own)).max().unwrap_or(0)
    }

    /// How many positions of `input` need not be computed.
    pub(crate) fn longest(&self, input: &Input) -> usize {
        self.search(&Chain::new(self.model.fingerprint(), input), None, input.ids().len()).0
    }

    /// Restores as much of `input` as it can, and the same of a drafter's state. A part that is
    /// damaged is dropped, and a shorter snapshot is used.
    pub(crate) fn find(&mut self, input: &Input, drafter: Option<&mut dyn DrafterState>) -> Found {
        if let Some(disk) = &mut self.tiers.disk {
            disk.refresh();
        }
        let (chain, ids) = (Chain::new(self.model.fingerprint(), input), input.ids());
        let drafted = drafter.as_ref().map(|drafter| Chain::new(drafter.fingerprint(), input));
        let (sequence, logits, shared) = loop {
            let (mut len, shared) = self.search(&chain, None, ids.len());
            let with_drafter = self.search(&chain, drafted.as_ref(), ids.len()).0;
            if len <= with_drafter + RECOMPUTED_FOR_DRAFTER {
                len = with_drafter;
            }
            if len == 0 {
                break (self.model.sequence(), None, shared);
            }
            if let Some((sequence, logits)) = self.restore(&chain, len, len == ids.len()) {
                break (sequence, logits, shared);
            }
        };
        if let Some(drafter) = drafter
            && self.restore_drafter(input, sequence.len(), drafter).is_none()
        {
            tracing::warn!(
                "answering without DSpark, since the start of this text was computed without it"
            );
            drafter.miss_prefix();
        }
        Found { sequence, logits, shared }
    }

    fn restore_drafter(
        &mut self,
        input: &Input,
        len: usize,
        drafter: &mut dyn DrafterState,
    ) -> Option<()> {
        let (chain, bytes) = (Chain::new(drafter.fingerprint(), input), drafter.page_bytes());
        let pages = self.fetch(chain.pages(len).map(|key| (key, bytes)))?;
        drafter.restore(len, &pages.iter().map(|(.., part)| &**part).collect::<Vec<_>>()).ok()
    }

    /// Keeps the state of `request`, and that at each of the ascending `lengths`, where the
    /// recurrence was as `kept` has it.
    pub(crate) fn save(
        &mut self,
        request: &mut RequestState,
        drafter: Option<&mut dyn DrafterState>,
        lengths: &[usize],
        kept: Vec<Vec<Saved>>,
    ) {
        request.clear_rollback_point();
        let request = &*request;
        let Some(sequence) = request.sequence().filter(|sequence| !sequence.is_empty()) else {
            return;
        };
        let (len, input, sizes) = (sequence.len(), request.input(), self.sizes);
        if self.essential_bytes(len) > self.tiers.budget() {
            if self.tiers.budget() > 0 && !std::mem::replace(&mut self.has_warned, true) {
                tracing::warn!(
                    "a text of {len} tokens is too long for the prefix cache, so its next turn \
                     computes it again; give the prefix cache more memory or disk space"
                );
            }
            return;
        }
        let chain = Chain::new(self.model.fingerprint(), input);
        let mut new_parts: Vec<NewPart<'_>> = Vec::new();
        for (&at, state) in lengths.iter().zip(kept) {
            new_parts.push((
                chain.key(Kind::Recurrence, at),
                sizes.recurrence,
                Box::new(|| Ok(state)),
            ));
        }
        if request.generated() == 0 && len == input.ids().len() {
            let logits = || Ok(vec![Saved::copy_of(request.logits())]);
            new_parts.push((chain.key(Kind::Logits, len), self.logit_bytes(), Box::new(logits)));
        }
        if sizes.recurrence > 0 {
            let state = Box::new(|| sequence.save_recurrence());
            new_parts.push((chain.key(Kind::Recurrence, len), sizes.recurrence, state));
        }

        // A page that ends inside a longer one is a part of its own, since its name is another.
        let ends = lengths.iter().copied().filter(|at| at % PAGE > 0).chain([len]);
        let ends = ends.chain((1..len.div_ceil(PAGE)).rev().map(|page| page * PAGE));
        let drafter = drafter
            .filter(|drafter| drafter.positions() >= len)
            .map(|drafter| (Chain::new(drafter.fingerprint(), input), &*drafter));
        for end in ends {
            let page = (end - 1) / PAGE;
            if let Some((chain, drafter)) = &drafter {
                let drafter = *drafter;
                let entries = Box::new(move || drafter.save_page(page));
                new_parts.push((chain.key(Kind::Page, end), drafter.page_bytes(), entries));
            }
            let entries = Box::new(move || sequence.save_page(page));
            new_parts.push((chain.key(Kind::Page, end), sizes.page, entries));
        }
        if let Err(error) = self.tiers.keep(new_parts, self.essential_bytes(len)) {
            tracing::warn!("going on without a snapshot, which changes only the speed: {error}");
        }
    }

    /// The longest prefix of which it has every part, and the tokens in the whole pages that it has.
    /// With `drafter`, that one's pages are needed too.
    fn search(&self, chain: &Chain<'_>, drafter: Option<&Chain<'_>>, len: usize) -> (usize, usize) {
        let has = |kind, at| self.tiers.has(&chain.key(kind, at));
        let has_page = |at| {
            has(Kind::Page, at)
                && drafter.is_none_or(|chain| self.tiers.has(&chain.key(Kind::Page, at)))
        };
        let shared = (PAGE..=len).step_by(PAGE).take_while(|&at| has_page(at)).count() * PAGE;
        let is_whole = |&at: &usize| {
            (self.sizes.recurrence == 0 || has(Kind::Recurrence, at))
                && has_page(at)
                && (at < len || has(Kind::Logits, at))
        };
        ((1..=len.min(shared + PAGE)).rev().find(is_whole).unwrap_or(0), shared)
    }

    /// If this fails, a part has been forgotten, so the next search finds something else.
    fn restore(
        &mut self,
        chain: &Chain<'_>,
        len: usize,
        with_logits: bool,
    ) -> Option<(Sequence, Option<Vec<f32>>)> {
        let StateBytes { page, recurrence } = self.sizes;
        let state = (recurrence > 0).then(|| (chain.key(Kind::Recurrence, len), recurrence));
        let logits = with_logits.then(|| (chain.key(Kind::Logits, len), self.logit_bytes()));
        let wanted = chain.pages(len).map(|key| (key, page)).chain(state).chain(logits);
        let parts = self.fetch(wanted)?;

        let arrays: Vec<_> = parts.iter().map(|(.., part)| &**part).collect();
        let (pages, rest) = arrays.split_at(len.div_ceil(PAGE));
        let state = rest.first().filter(|_| state.is_some()).copied().unwrap_or_default();
        let logits = rest.last().filter(|_| with_logits);
        let logits = logits.map(|arrays| arrays.iter().flat_map(Saved::floats).copied().collect());
        let sequence = match self.model.restore(len, pages, state) {
            Ok(sequence) => sequence,
            // Computing it needs no less, and that is where the shortage is dealt with.
            Err(error) if error.is_out_of_memory() => {
                return Some((self.model.sequence(), None));
            }
            Err(_) => {
                self.tiers.forget(&chain.key(Kind::Page, len));
                return None;
            }
        };
        let new_part = |(key, bytes, part): (Key, u64, Part)| -> NewPart<'_> {
            (key, bytes, Box::new(move || Ok(part.to_vec())))
        };
        _ = self
            .tiers
            .keep(parts.into_iter().rev().map(new_part).collect(), self.essential_bytes(len));
        Some((sequence, logits))
    }

    /// All of these parts, each of its size. It reads on after a failure, to find all damage at once.
    fn fetch(&mut self, wanted: impl Iterator<Item = (Key, u64)>) -> Option<Vec<(Key, u64, Part)>> {
        let get = |(key, bytes)| {
            let part = self.tiers.get(&key, bytes)?;
            let fits = size_of_part(&part) == bytes;
            if !fits {
                self.tiers.forget(&key);
            }
            fits.then_some((key, bytes, part))
        };
        wanted.map(get).collect::<Vec<_>>().into_iter().collect()
    }

    fn essential_bytes(&self, len: usize) -> u64 {
        len.div_ceil(PAGE) as u64 * self.sizes.page + self.sizes.recurrence
    }

    fn logit_bytes(&self) -> u64 {
        (self.model.vocab_size() * size_of::<f32>()) as u64
    }
}
