//! The state of attention with an indexer: an entry and an indexer's key for each position.

use candle_core::Tensor;
use deltafin_kernels::{Backend, KvCache, Saved};

use super::batch::Tile;
use super::{LayerState, SavedLayers};
use crate::memory::costs::StateSizes;
use crate::{Error, Result};

/// The two always have the same positions, since the keys cannot be rebuilt from the entries.
pub(crate) struct IndexedCache {
    pub(crate) entries: KvCache,
    pub(crate) keys: KvCache,
}

/// What an indexer makes of a tile's rows.
pub(crate) struct IndexInput {
    pub(crate) key: Tensor,
    /// `None` if no row sees more than `top_k` positions.
    pub(crate) query: Option<Tensor>,
    /// One for each head of the query.
    pub(crate) weights: Tensor,
    pub(crate) top_k: usize,
}

impl LayerState for IndexedCache {
    fn sizes(&self) -> StateSizes {
        [self.entries.sizes(), self.keys.sizes()].into_iter().sum()
    }

    fn expect(&mut self, len: usize) {
        self.entries.expect(len);
        self.keys.expect(len);
    }

    fn commit(&mut self, _: &Backend, len: usize, _: usize) -> Result<()> {
        self.truncate(len);
        Ok(())
    }

    fn truncate(&mut self, len: usize) {
        self.entries.truncate(len);
        self.keys.truncate(len);
    }

    fn save_page(&self, ops: &Backend, page: usize) -> Result<Vec<Saved>> {
        Ok(vec![self.entries.save(ops, page)?, self.keys.save(ops, page)?])
    }

    fn restore(&mut self, ops: &Backend, saved: &mut SavedLayers<'_>) -> Result<()> {
        LayerState::restore(&mut self.entries, ops, saved)?;
        LayerState::restore(&mut self.keys, ops, saved)
    }
}

impl Tile<'_> {
    /// As [`attend`](Self::attend), but a row that sees more than `top_k` positions attends only to
    /// those that the indexer chooses.
    pub(crate) fn attend_by_index(
        &mut self,
        ops: &Backend,
        q: Tensor,
        entry: [Tensor; 2],
        index: &IndexInput,
        scale: f32,
    ) -> Result<Tensor> {
        self.by_segment(ops, |IndexedCache { entries, keys }, segment| {
            let key = segment.of(&index.key)?;
            keys.append_keys(ops, &key)?;
            let rows = key.dim(0)?;
            let dense = index.top_k.saturating_sub(entries.positions()).min(rows);
            let mut outs = Vec::new();
            if dense > 0 {
                let early = |x| segment.of(x)?.narrow(0, 0, dense);
                entries.append(ops, &early(&entry[0])?, &early(&entry[1])?)?;
                outs.push(ops.attention(&early(&q)?, entries, scale)?);
            }
            if dense < rows {
                let Some(query) = &index.query else {
                    return Err(Error::Internal("the indexer has made no query".into()));
                };
                let late = |x| segment.of(x)?.narrow(0, dense, rows - dense);
                entries.append(ops, &late(&entry[0])?, &late(&entry[1])?)?;
                let chosen =
                    ops.choose_positions(&late(query)?, &late(&index.weights)?, keys, index.top_k)?;
                outs.push(ops.sparse_attention(&late(&q)?, entries, &chosen, scale)?);
            }
            Ok(ops.join(&outs)?)
        })
    }
}
