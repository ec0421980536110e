//! Attention's state: an entry for each position.

use candle_core::Tensor;
use deltafin_kernels::{Backend, KvCache, Saved};

use super::batch::Tile;
use super::{LayerState, SavedLayers};
use crate::Result;
use crate::memory::costs::StateSizes;

impl LayerState for KvCache {
    fn sizes(&self) -> StateSizes {
        StateSizes { position: self.bytes_per_position() as u64, ..StateSizes::default() }
    }

    fn expect(&mut self, len: usize) {
        KvCache::expect(self, len);
    }

    fn commit(&mut self, _: &Backend, len: usize, _: usize) -> Result<()> {
        KvCache::truncate(self, len);
        Ok(())
    }

    fn truncate(&mut self, len: usize) {
        KvCache::truncate(self, len);
    }

    fn save_page(&self, ops: &Backend, page: usize) -> Result<Vec<Saved>> {
        Ok(vec![self.save(ops, page)?])
    }

    fn restore(&mut self, ops: &Backend, saved: &mut SavedLayers<'_>) -> Result<()> {
        Ok(KvCache::restore(self, ops, &saved.next_pages()?, saved.len)?)
    }
}

impl Tile<'_> {
    /// Appends each row's entry to its sequence's cache, then attends.
    pub(crate) fn attend(
        &mut self,
        ops: &Backend,
        q: Tensor,
        entry: [Tensor; 2],
        scale: f32,
    ) -> Result<Tensor> {
        self.by_segment(ops, |cache: &mut KvCache, segment| {
            cache.append(ops, &segment.of(&entry[0])?, &segment.of(&entry[1])?)?;
            Ok(ops.attention(&segment.of(&q)?, cache, scale)?)
        })
    }
}
