//! Getting a sequence back from the tiers. What is only on disk is read while other requests go on.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use crossbeam_channel::{Receiver, Select, TryRecvError};
use deltafin_model::internal::Lease;
use deltafin_model::{Device, Input, Saved, Sequence};
use deltafin_spec::DrafterState;

use super::disk::ReadParts;
use super::key::{Chain, Key, Kind};
use super::{Part, PrefixCache};

/// A drafter's state cannot be made from the tokens alone, so up to this many are computed again for it.
const RECOMPUTED_FOR_DRAFTER: usize = 512;

/// The longest state that the cache has for a text.
pub(crate) struct Found {
    pub(crate) sequence: Sequence,
    /// Present if the sequence has the whole text.
    pub(crate) logits: Option<Vec<f32>>,
    /// The tokens in the whole pages that the text shares with an earlier one.
    pub(crate) shared: usize,
}

/// The parts that have been read for one text, and those that are being read.
#[derive(Default)]
pub(crate) struct Restore {
    parts: HashMap<Key, Arc<Part>>,
    pub(crate) reading: Option<Receiver<ReadParts>>,
    memory: Vec<Lease>,
}

/// The parts of one snapshot, each with its size.
#[derive(Default)]
struct Wanted {
    len: usize,
    shared: usize,
    pages: Vec<(Key, u64)>,
    recurrence: Option<(Key, u64)>,
    logits: Option<(Key, u64)>,
    /// `None` if the tiers lack any of them.
    drafter_pages: Option<Vec<(Key, u64)>>,
}

impl Wanted {
    fn all(&self) -> impl Iterator<Item = &(Key, u64)> {
        let own = self.pages.iter().chain(&self.recurrence).chain(&self.logits);
        own.chain(self.drafter_pages.iter().flatten())
    }
}

impl Restore {
    pub(crate) fn is_reading(&self) -> bool {
        self.reading.as_ref().is_some_and(|reading| {
            // A thread that has died counts as ready too.
            let mut select = Select::new();
            select.recv(reading);
            select.try_ready().is_err()
        })
    }
}

impl PrefixCache {
    /// Restores as much of `input` as it can, and the same of a drafter's state. If parts must be read
    /// first, it starts on that if it `may_read`, and is to be asked again when `restore` has ended.
    /// A part that is damaged is dropped, and a shorter snapshot is used.
    pub(crate) fn find(
        &mut self,
        input: &Input,
        mut drafter: Option<&mut dyn DrafterState>,
        restore: &mut Restore,
        may_read: bool,
    ) -> Option<Found> {
        self.take_in(restore)?;
        loop {
            let wanted = self.choose(input, drafter.as_deref());
            let is_at_hand = |key| self.in_memory(key).is_some() || restore.parts.contains_key(key);
            let absent: Vec<_> =
                wanted.all().filter(|(key, _)| !is_at_hand(key)).copied().collect();
            if !absent.is_empty() && !may_read {
                return None;
            }
            if let Some(disk) = self.disk.as_ref().filter(|_| !absent.is_empty()) {
                // Computing it needs no less, and that is where a shortage is dealt with.
                let Some(memory) = self.lease(absent.iter().map(|(_, bytes)| bytes).sum()) else {
                    return Some(self.nothing(wanted.shared));
                };
                restore.memory.push(memory);
                restore.reading = Some(disk.read(absent));
                return None;
            }
            if self.model.plan().device == Device::Cpu {
                // The sequence takes the pages over as they are.
                restore.memory.clear();
            }
            match self.assemble(&wanted, restore) {
                Ok(found) => {
                    if let Some(drafter) =
                        drafter.as_deref_mut().filter(|_| !found.sequence.is_empty())
                    {
                        self.restore_drafter(&wanted, restore, drafter);
                    }
                    return Some(found);
                }
                Err(key) => self.drop_misfit(&key, restore),
            }
        }
    }

    /// Takes what `restore` has read. `None` while it is still reading.
    fn take_in(&mut self, restore: &mut Restore) -> Option<()> {
        let Some(disk) = &mut self.disk else { return Some(()) };
        match restore.reading.as_ref().map(Receiver::try_recv) {
            None => disk.refresh(),
            Some(Err(TryRecvError::Empty)) => return None,
            Some(Err(TryRecvError::Disconnected)) => self.disk = None,
            Some(Ok(read)) => {
                for (key, arrays) in read {
                    match arrays {
                        Ok(arrays) => _ = restore.parts.insert(key, Part::new(arrays, None)),
                        Err(error) => disk.give_up(&key, &error),
                    }
                }
            }
        }
        restore.reading = None;
        Some(())
    }

    fn choose(&self, input: &Input, drafter: Option<&dyn DrafterState>) -> Wanted {
        let (chain, whole) = (Chain::new(self.model.fingerprint(), input), input.ids().len());
        let drafted = drafter.map(|drafter| Chain::new(drafter.fingerprint(), input));
        let (mut len, shared) = self.search(&chain, None, whole);
        let with_drafter = self.search(&chain, drafted.as_ref(), whole).0;
        if len <= with_drafter + RECOMPUTED_FOR_DRAFTER {
            len = with_drafter;
        }
        if len == 0 {
            return Wanted { shared, ..Wanted::default() };
        }
        let pages = |chain: &Chain<'_>, bytes| chain.pages(len).map(|key| (key, bytes)).collect();
        let drafter = drafted.as_ref().zip(drafter).filter(|_| len == with_drafter);
        let recurrence = self.sizes.recurrence;
        Wanted {
            len,
            shared,
            pages: pages(&chain, self.sizes.page),
            recurrence: (recurrence > 0).then(|| (chain.key(Kind::Recurrence, len), recurrence)),
            logits: (len == whole).then(|| (chain.key(Kind::Logits, len), self.logit_bytes())),
            drafter_pages: drafter.map(|(chain, drafter)| pages(chain, drafter.page_bytes())),
        }
    }

    /// An error is the key of a part that does not fit the model.
    fn assemble(&self, wanted: &Wanted, restore: &Restore) -> Result<Found, Key> {
        if wanted.len == 0 {
            return Ok(self.nothing(wanted.shared));
        }
        let get = |part| self.get(part, restore);
        let pages = wanted.pages.iter().map(|page| Ok(&get(page)?.arrays[..]));
        let pages = pages.collect::<Result<Vec<_>, Key>>()?;
        let recurrence = wanted.recurrence.as_ref().map(get).transpose()?;
        let logits = wanted.logits.as_ref().map(get).transpose()?.map(Part::floats);
        match self.model.restore(wanted.len, &pages, recurrence.map_or(&[], |part| &part.arrays)) {
            Ok(sequence) => Ok(Found { sequence, logits, shared: wanted.shared }),
            // The pass that computes it meets the same trouble, and deals with it.
            Err(_) => Ok(self.nothing(wanted.shared)),
        }
    }

    fn restore_drafter(&self, wanted: &Wanted, restore: &Restore, drafter: &mut dyn DrafterState) {
        let arrays = |page| self.get(page, restore).ok().map(|part| &part.arrays[..]);
        let pages = wanted.drafter_pages.as_ref();
        let pages: Option<Vec<&[Saved]>> =
            pages.and_then(|pages| pages.iter().map(arrays).collect());
        if pages.is_none_or(|pages| drafter.restore(wanted.len, &pages).is_err()) {
            tracing::warn!(
                "answering without DSpark, since the start of this text was computed without it"
            );
            drafter.miss_prefix();
        }
    }

    fn get<'a>(
        &'a self,
        &(key, bytes): &(Key, u64),
        restore: &'a Restore,
    ) -> Result<&'a Part, Key> {
        let part = self.in_memory(&key).or_else(|| restore.parts.get(&key));
        part.filter(|part| part.bytes() == bytes).map(|part| &**part).ok_or(key)
    }

    fn drop_misfit(&mut self, key: &Key, restore: &mut Restore) {
        restore.parts.remove(key);
        self.secured.retain(|(_, parts)| !parts.contains_key(key));
        let removed = self.memory.forget(key);
        self.drop_from_memory(removed);
        if let Some(disk) = &mut self.disk {
            disk.give_up(
                key,
                &io::Error::new(io::ErrorKind::InvalidData, "it is of another model"),
            );
        }
    }

    fn nothing(&self, shared: usize) -> Found {
        Found { sequence: self.model.sequence(), logits: None, shared }
    }
}
