//! Which rows of a pass belong to which sequence, and a layer's access to their states.

use std::any::Any;

use candle_core::Tensor;
use deltafin_kernels::Backend;

use super::LayerState;
use crate::{Error, Result};

/// The rows of a pass, cut into tiles that attention takes one at a time.
pub(crate) struct RowLayout {
    tile_rows: usize,
    tiles: Vec<Vec<Segment>>,
}

/// Consecutive rows of one sequence within a tile.
pub(super) struct Segment {
    sequence: usize,
    /// Of its first row.
    position: usize,
    start: usize,
    len: usize,
    pub(super) is_staged: bool,
    /// Whether the recurrence after it is saved.
    pub(super) ends_at_snapshot: bool,
}

/// All rows of a pass in one layer.
pub(crate) struct Batch<'a> {
    pub(crate) layout: &'a RowLayout,
    /// That layer's state of each sequence.
    pub(crate) states: Vec<&'a mut Box<dyn LayerState>>,
}

/// One tile's rows in one layer.
pub(crate) struct Tile<'a> {
    segments: &'a [Segment],
    states: Vec<&'a mut dyn LayerState>,
}

impl RowLayout {
    pub(crate) fn new(tile_rows: usize) -> Self {
        Self { tile_rows, tiles: Vec::new() }
    }

    /// Adds `rows` of a sequence, from `position` on. The last `staged` stay in one segment, and a
    /// segment ends at each of the ascending lengths in `snapshots`.
    pub(crate) fn push(
        &mut self,
        sequence: usize,
        mut position: usize,
        rows: usize,
        staged: usize,
        snapshots: &[usize],
    ) {
        let end = position + rows;
        let stops = snapshots.iter().map(|&len| (len, false, true));
        for (end, is_staged, is_snapshot) in
            stops.chain([(end - staged, false, false), (end, true, false)])
        {
            while position < end {
                let left = end - position;
                let mut start = self.tiles.last().map_or(self.tile_rows, |tile| height(tile));
                if start + if is_staged { left } else { 1 } > self.tile_rows {
                    self.tiles.push(Vec::new());
                    start = 0;
                }
                let (len, tile) = (left.min(self.tile_rows - start), self.tiles.len() - 1);
                let ends_at_snapshot = is_snapshot && len == left;
                self.tiles[tile].push(Segment {
                    sequence,
                    position,
                    start,
                    len,
                    is_staged,
                    ends_at_snapshot,
                });
                position += len;
            }
        }
    }
}

impl Batch<'_> {
    /// Applies `attention` to each tile of `x` in order, and joins the results.
    pub(crate) fn by_tile(
        &mut self,
        ops: &Backend,
        x: Tensor,
        attention: impl Fn(&Tensor, &mut Tile<'_>) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let (mut start, mut outs) = (0, Vec::new());
        for segments in &self.layout.tiles {
            let states = self.states.iter_mut().map(|state| &mut ***state).collect();
            let rows = x.narrow(0, start, height(segments))?;
            outs.push(attention(&rows, &mut Tile { segments, states })?);
            start += height(segments);
        }
        Ok(ops.join(&outs)?)
    }
}

fn height(tile: &[Segment]) -> usize {
    tile.last().map_or(0, |last| last.start + last.len)
}

impl Segment {
    /// Its rows of the tile's `x`.
    pub(super) fn of(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        x.narrow(0, self.start, self.len)
    }
}

impl Tile<'_> {
    /// Each row's position in its sequence.
    pub(crate) fn positions(&self) -> Vec<usize> {
        self.segments
            .iter()
            .flat_map(|segment| segment.position..segment.position + segment.len)
            .collect()
    }

    /// Runs each segment on its sequence's state, which the graph has made an `S`, and joins the results.
    pub(super) fn by_segment<S: LayerState>(
        &mut self,
        ops: &Backend,
        run: impl Fn(&mut S, &Segment) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let mut outs = Vec::new();
        for segment in self.segments {
            let state: &mut dyn Any = self.states[segment.sequence];
            let Some(state) = state.downcast_mut() else {
                return Err(Error::Internal("a layer met another kind's state".into()));
            };
            outs.push(run(state, segment)?);
        }
        Ok(ops.join(&outs)?)
    }
}
