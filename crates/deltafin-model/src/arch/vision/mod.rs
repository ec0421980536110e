//! The vision tower and its projector, which turn a canvas into rows of the language model's input.
//!
//! Each patch attends to all the others, so a block first gathers every key and value. All else takes the
//! patches a *tile* at a time, which bounds the temporaries and changes no bit.

pub(crate) mod config;
pub(crate) mod patches;

use candle_core::Tensor;
use deltafin_kernels::{Backend, Gelu, KvCache, Matrix, Vector};
use deltafin_text::Canvas;

use self::config::Config;
use self::patches::{Grid, PADDED};
use crate::Result;

/// It is in no config. Moonshot's code leaves it to PyTorch, whose default this is.
const EPS: f32 = f32::EPSILON;
const PROJECTOR_EPS: f32 = 1e-5;

/// The weights of one block.
pub(crate) struct Block<'a> {
    pub(crate) norms: [&'a Vector; 2],
    pub(crate) qkv: [Matrix<'a>; 3],
    pub(crate) out: Matrix<'a>,
    pub(crate) mlp: [Matrix<'a>; 2],
}

/// The weights that follow the last block.
pub(crate) struct Projector<'a> {
    pub(crate) norms: [&'a Vector; 2],
    pub(crate) mlp: [Matrix<'a>; 2],
}

/// The patches of one tile, between two layers.
pub(crate) struct Tile {
    z: Tensor,
    turns: Tensor,
}

impl Config {
    /// The most floats that the layers hold at once, for so many patches in all and in a tile.
    pub(crate) fn floats(&self, patches: usize, tile: usize) -> usize {
        let entry = KvCache::grouped(self.heads, self.head_width()).bytes_per_position() / 4;
        let room = (patches + patches / KvCache::SLACK_ONE_IN).next_multiple_of(KvCache::PAGE);
        let widest = (4 * self.attention).max(2 * self.inner).max(self.hidden).max(2 * PADDED);
        patches * (self.width + self.head_width())
            + room * entry
            + patches.min(tile) * (widest + 4 * self.width)
    }

    /// About the arithmetic of the blocks, for an image of so many patches.
    pub(crate) fn flops(&self, patches: usize) -> f64 {
        let matrices = self.width * (4 * self.attention + 2 * self.inner);
        2.0 * (self.blocks * patches) as f64 * (matrices + 2 * self.attention * patches) as f64
    }

    /// `z = projection·pixels + position`, in tiles of `tile` patches, which is a multiple of 4.
    pub(crate) fn embed(
        &self,
        ops: &Backend,
        (projection, table): (Matrix<'_>, &[f32]),
        canvas: &Canvas,
        tile: usize,
    ) -> Result<Vec<Tile>> {
        let (grid, head, mut tiles) = (Grid::of(canvas), self.head_width(), Vec::new());
        for start in (0..grid.patches()).step_by(tile) {
            let patches = start..grid.patches().min(start + tile);
            let pixels = ops.upload(grid.pixels(canvas, patches.clone()), PADDED)?;
            let positions = ops.upload(grid.positions(self, table, patches.clone()), self.width)?;
            let z = ops.add(&ops.linear(&pixels, projection)?, &positions)?;
            tiles.push(Tile { z, turns: ops.upload(grid.turns(head, patches), head)? });
        }
        Ok(tiles)
    }

    /// ```text
    /// q, k, v = qkv · norm(z)
    /// z += out · softmax(rope(q)·rope(k) / √head) · v      over all patches, without a mask
    /// z += mlp₁ · gelu_tanh(mlp₀ · norm(z))
    /// ```
    pub(crate) fn block(
        &self,
        ops: &Backend,
        weights: &Block<'_>,
        tiles: &mut [Tile],
    ) -> Result<()> {
        let (&Block { norms, qkv: [query, key, value], out, mlp }, head) =
            (weights, self.head_width());
        let mut cache = KvCache::grouped(self.heads, head);
        cache.expect(tiles.iter().map(|tile| tile.z.dims()[0]).sum());
        for Tile { z, turns } in &*tiles {
            let [k, v] = ops.linears(&ops.rms_norm(z, norms[0], EPS)?, [key, value])?;
            cache.append(ops, &ops.rotate_pairs(&k, turns, head)?, &v)?;
        }
        for Tile { z, turns } in tiles {
            let mut y = ops.linear(&ops.rms_norm(z, norms[0], EPS)?, query)?;
            y = ops.rotate_pairs(&y, turns, head)?;
            y = ops.unmasked_attention(&y, &cache, 1.0 / (head as f32).sqrt())?;
            *z = ops.add(z, &ops.linear(&y, out)?)?;

            y = ops.linear(&ops.rms_norm(z, norms[1], EPS)?, mlp[0])?;
            y = ops.gelu(&y, Gelu::Tanh)?;
            *z = ops.add(z, &ops.linear(&y, mlp[1])?)?;
        }
        Ok(())
    }

    /// `norm(mlp₁ · gelu_erf(mlp₀ · g))` for each token, where `g` is `norm(z)` of its four patches.
    pub(crate) fn project(
        &self,
        ops: &Backend,
        weights: &Projector<'_>,
        tile: &Tile,
    ) -> Result<Tensor> {
        let Projector { norms, mlp } = weights;
        let g = ops.rms_norm(&tile.z, norms[0], EPS)?.reshape(((), 4 * self.width))?;
        let y = ops.gelu(&ops.linear(&g, mlp[0])?, Gelu::Erf)?;
        Ok(ops.rms_norm(&ops.linear(&y, mlp[1])?, norms[1], PROJECTOR_EPS)?)
    }
}
