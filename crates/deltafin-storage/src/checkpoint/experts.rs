//! Experts as they lie in a checkpoint's shards.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use deltafin_cache::{ExpertRead, ExpertSource, SourceError};
use deltafin_io::{Check, Location, ReadError, ReadPlan, Readers};

use super::Checkpoint;
use crate::{Contents, Error, Result};

pub(super) struct CheckpointExperts {
    contents: Contents,
    /// Each shard's volume and file.
    files: Vec<(usize, Arc<Path>)>,
    readers: Readers,
    slot_bytes: usize,
    allow_zeros: bool,
}

impl CheckpointExperts {
    pub(super) fn new(checkpoint: &Checkpoint, contents: Contents) -> Result<Self> {
        let mut slot_bytes = 0;
        for (layer, expert) in contents.spec.ids() {
            let ranges = contents.expert_ranges(layer, expert)?;
            slot_bytes = slot_bytes.max(ranges.iter().map(|r| ReadPlan::span(r.len as _)).sum());
        }
        let (files, readers) = (checkpoint.files.clone(), checkpoint.readers.clone());
        Ok(Self { contents, files, readers, slot_bytes, allow_zeros: checkpoint.allow_zeros })
    }
}

impl ExpertSource for CheckpointExperts {
    fn layers(&self) -> Range<usize> {
        self.contents.spec.layers()
    }

    fn experts(&self) -> usize {
        self.contents.spec.experts
    }

    fn expert_bytes(&self) -> usize {
        self.contents.spec.expert_bytes()
    }

    fn slot_bytes(&self) -> usize {
        self.slot_bytes
    }

    fn readers(&self) -> &Readers {
        &self.readers
    }

    fn locate(&self, layer: usize, expert: usize) -> Result<Option<ExpertRead>, SourceError> {
        let mut plan = ReadPlan::new();
        let mut sizes = self.contents.spec.part_bytes().into_iter();
        let mut parts = Vec::new();
        for range in self.contents.expert_ranges(layer, expert)? {
            let (volume, path) = self.files[range.shard].clone();
            let copy = Location { volume, path, offset: range.offset };
            let mut at = plan.push(range.len as usize, Check::None, vec![copy]);
            let end = at + range.len as usize;
            while at < end
                && let Some(size) = sizes.next()
            {
                parts.push(at..at + size);
                at += size;
            }
        }
        Ok(Some(self.contents.spec.read(plan, &parts)))
    }

    fn finish(
        &self,
        layer: usize,
        expert: usize,
        read: &ExpertRead,
        slot: &mut [u8],
    ) -> Result<(), SourceError> {
        if read.has_nan_scale(slot) {
            let path = read.plan.pieces()[0].copies[0].path.to_path_buf();
            return Err(Error::BadScale { path, layer, expert }.into());
        }
        if !self.allow_zeros {
            self.contents.spec.check_zeros((layer, expert), read, slot, || super::REMEDY.into())?;
        }
        Ok(())
    }

    fn remedy(&self, _: &ReadError) -> String {
        "check that its drive is connected, or download the file again".into()
    }
}
