//! Which rows of a pass belong to which sequence, and attention's access to their state.

use candle_core::Tensor;
use deltafin_kernels::KdaInput;

use crate::graph::Context;
use crate::sequence::{LayerState, Sequence};
use crate::{Error, Result};

/// Attention's temporaries are many times wider than the trunk, so it takes this many rows at once.
pub(crate) const TILE_ROWS: usize = 192;

/// The same on a GPU, which needs more rows to keep all its processors busy.
pub(crate) const GPU_TILE_ROWS: usize = 1024;

pub(crate) struct Batch {
    tile_rows: usize,
    pub(crate) sequences: Vec<Sequence>,
    tiles: Vec<Vec<Segment>>,
}

/// Consecutive rows of one sequence within a tile.
struct Segment {
    sequence: usize,
    /// Of its first row.
    position: usize,
    start: usize,
    len: usize,
    staged: bool,
    /// Whether the recurrent state after it is saved.
    kept: bool,
}

/// One tile's rows in one layer.
pub(crate) struct Tile<'a> {
    layer: usize,
    segments: &'a [Segment],
    sequences: &'a mut [Sequence],
}

impl Batch {
    pub(crate) fn new(tile_rows: usize) -> Self {
        Self { tile_rows, sequences: Vec::new(), tiles: Vec::new() }
    }

    /// Lays out the next `rows` of a sequence. The last `staged` stay in one segment, and a segment
    /// ends at each of the ascending lengths in `keep`.
    pub(crate) fn lay_out(&mut self, sequence: usize, rows: usize, staged: usize, keep: &[usize]) {
        let mut position = self.sequences[sequence].len();
        let end = position + rows;
        let kept = keep.iter().map(|&len| (len, false, true));
        for (end, staged, kept) in kept.chain([(end - staged, false, false), (end, true, false)]) {
            while position < end {
                let left = end - position;
                let mut start = self.tiles.last().map_or(self.tile_rows, |tile| height(tile));
                if start + if staged { left } else { 1 } > self.tile_rows {
                    self.tiles.push(Vec::new());
                    start = 0;
                }
                let (len, tile) = (left.min(self.tile_rows - start), self.tiles.len() - 1);
                let kept = kept && len == left;
                self.tiles[tile].push(Segment { sequence, position, start, len, staged, kept });
                position += len;
            }
        }
    }

    /// Forgets where the rows lie.
    pub(crate) fn clear_layout(&mut self) {
        self.tiles.clear();
    }

    /// Applies `attention` to each tile of `x` in order, and joins the results.
    pub(crate) fn by_tile(
        &mut self,
        layer: usize,
        x: Tensor,
        attention: impl Fn(&Tensor, &mut Tile<'_>) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let (mut start, mut outs) = (0, Vec::new());
        for segments in &self.tiles {
            let mut tile = Tile { layer, segments, sequences: &mut self.sequences };
            outs.push(attention(&x.narrow(0, start, height(segments))?, &mut tile)?);
            start += height(segments);
        }
        Ok(Tensor::cat(&outs, 0)?)
    }
}

fn height(tile: &[Segment]) -> usize {
    tile.last().map_or(0, |last| last.start + last.len)
}

impl Segment {
    fn of(&self, x: &Tensor) -> candle_core::Result<Tensor> {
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

    /// Runs the KDA recurrence of each row's sequence.
    pub(crate) fn recur(&mut self, cx: &Context<'_>, input: KdaInput) -> Result<Tensor> {
        self.by_segment(|state, segment| {
            let LayerState::Recurrent(state) = state else { return Err(wrong_state()) };
            let out = state.advance(cx.ops, input.map(|rows| segment.of(rows))?, segment.staged)?;
            if segment.kept {
                state.kept.push(state.save(cx.ops)?);
            }
            Ok(out)
        })
    }

    /// Appends each row's entry to its sequence's cache, then attends.
    pub(crate) fn attend(
        &mut self,
        cx: &Context<'_>,
        q: Tensor,
        entry: [Tensor; 2],
        scale: f32,
    ) -> Result<Tensor> {
        self.by_segment(|state, segment| {
            let LayerState::Cached(cache) = state else { return Err(wrong_state()) };
            cache.append(cx.ops, &segment.of(&entry[0])?, &segment.of(&entry[1])?)?;
            Ok(cx.ops.attention(&segment.of(&q)?, cache, scale)?)
        })
    }

    fn by_segment(
        &mut self,
        run: impl Fn(&mut LayerState, &Segment) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let run = |segment: &Segment| {
            run(&mut self.sequences[segment.sequence].layers[self.layer], segment)
        };
        Ok(Tensor::cat(&self.segments.iter().map(run).collect::<Result<Vec<_>>>()?, 0)?)
    }
}

fn wrong_state() -> Error {
    Error::Internal("a layer met another kind's state".into())
}
