//! Checking a shard against the hub's hash.
//!
//! The shard itself never exists here. It is put together again from the store, so the check also
//! covers the store's own encoding, the drives, and whatever earlier runs fetched in any order.

use deltafin_hub::RemoteFile;
use deltafin_storage::internal::ShardRange;
use deltafin_storage::{Error, Result};
use sha2::{Digest, Sha256};

use crate::TRIES;
use crate::survey::keeps_failing;
use crate::transfer::Transfer;
use crate::units::{Segment, Unit};

pub(crate) struct Check<'a> {
    pub(crate) transfer: &'a Transfer<'a>,
    pub(crate) shard: usize,
    pub(crate) file: &'a RemoteFile,
    pub(crate) segments: &'a [Segment<'a>],
}

impl Check<'_> {
    /// Makes the store's part of the shard right, or forgets it and fails.
    pub(crate) fn run(&self, heard: &dyn Fn(u64)) -> Result<()> {
        // An expert may lie in two shards, and so vanish for a moment while the other is mended.
        // Any other error comes again.
        if self.matches(heard).unwrap_or(false) || self.mend()? {
            return self.transfer.notes.set_checked(self.shard, self.file);
        }
        self.segments.iter().try_for_each(|segment| segment.unit.forget(self.transfer.store))?;
        Err(keeps_failing(&self.file.name))
    }

    /// The hash does not say where the damage is, so the shard is read from the hub again, and
    /// compared, only until the hash comes right.
    fn mend(&self) -> Result<bool> {
        let Transfer { notes, mending, .. } = self.transfer;
        let _alone = mending.lock();
        for _ in 1..TRIES {
            notes.save_start(self.shard, &[])?;
            if self.matches(&|_| {})? {
                return Ok(true);
            }
            tracing::warn!(
                "{} arrived damaged; looking for the part to fetch again",
                self.file.name
            );
            for segment in self.segments {
                let (mut ours, mut theirs) = (Sha256::new(), Sha256::new());
                let readable = self.read_stored(segment, &mut |bytes| ours.update(bytes))?;
                self.transfer.remote.visit(&segment.range, &mut |bytes| theirs.update(bytes))?;
                if !readable || ours.finalize() != theirs.finalize() {
                    self.transfer.replace(segment.unit)?;
                    if self.matches(&|_| {})? {
                        return Ok(true);
                    }
                }
            }
        }
        Ok(false)
    }

    fn matches(&self, heard: &dyn Fn(u64)) -> Result<bool> {
        let mut hasher = self.file.digest.hasher(self.file.size);
        let mut visit = |bytes: &[u8]| {
            hasher.update(bytes);
            heard(bytes.len() as u64);
        };
        let mut at = 0;
        for segment in self.segments {
            self.read_gap(at, segment.range.offset, &mut visit)?;
            if !self.read_stored(segment, &mut visit)? {
                return Ok(false);
            }
            at = segment.range.offset + segment.range.len;
        }
        self.read_gap(at, self.file.size, &mut visit)?;
        Ok(hasher.finish() == self.file.digest)
    }

    /// Bytes that the store does not hold: the header, and any tensors that the model never uses.
    fn read_gap(&self, start: u64, end: u64, visit: &mut dyn FnMut(&[u8])) -> Result<()> {
        let range = ShardRange { shard: self.shard, offset: start, len: end.saturating_sub(start) };
        if start > 0 || range.len > 8 + deltafin_storage::internal::MAX_HEADER_BYTES {
            return self.transfer.remote.visit(&range, visit);
        }
        let notes = &self.transfer.notes;
        let mut bytes = notes.start(self.shard).unwrap_or_default();
        if bytes.len() as u64 != range.len {
            bytes.clear();
            self.transfer.remote.visit(&range, &mut |more| bytes.extend_from_slice(more))?;
            notes.save_start(self.shard, &bytes)?;
        }
        visit(&bytes);
        Ok(())
    }

    /// Whether the store has a sound copy to give.
    fn read_stored(&self, segment: &Segment, visit: &mut dyn FnMut(&[u8])) -> Result<bool> {
        let store = self.transfer.store;
        let read = match segment.unit {
            Unit::Tensor(name) => store.read_tensor(name, visit),
            Unit::Expert(layer, expert) => store
                .read_expert(layer, expert)
                .map(|bytes| visit(&bytes[segment.within..][..segment.range.len as usize])),
        };
        match read {
            Err(Error::Damaged { .. }) => Ok(false),
            read => read.map(|()| true),
        }
    }
}
