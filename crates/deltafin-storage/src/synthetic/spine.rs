//! A spine of any size in a few rings of random values.
//!
//! There is a ring for each kind of value. Each tensor begins where the last of its kind ended, and
//! goes round as often as it needs to. So no two layers are alike, and a pass reads all of a ring
//! before it reads any of it again.

use std::collections::BTreeMap;
use std::sync::Arc;

use deltafin_io::{Location, Readers, checksum};
use half::f16;

use super::pool::REMEDY;
use super::{Random, Shape, Spread};
use crate::blob::{Blob, CHECKED_BLOCK, Checks, Extent};
use crate::{Dtype, ShardRange, TensorInfo};

/// The checked blocks that lie together on one drive, as in a store.
const PIECE_BLOCKS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
enum Values {
    Released(Spread),
    Int8,
    /// The row scale with which those bytes span a matrix's spread.
    Scale(f16),
}

pub(super) struct Ring {
    values: Values,
    seed: u64,
    /// The checked blocks of all its tensors together.
    wanted: usize,
    /// Those that it has.
    blocks: usize,
    pub(super) pieces: Vec<Location>,
    /// One for each block.
    pub(super) sums: Vec<u32>,
}

impl Ring {
    /// The length of each piece.
    pub(super) fn piece_lens(&self) -> Vec<usize> {
        let len = |first| PIECE_BLOCKS.min(self.blocks - first) * CHECKED_BLOCK;
        (0..self.blocks).step_by(PIECE_BLOCKS).map(len).collect()
    }

    /// Writes a piece to `bytes`, and returns the checksums of its blocks.
    pub(super) fn fill_piece(&self, piece: usize, bytes: &mut [u8]) -> Vec<u32> {
        let mut sums = Vec::new();
        for (block, bytes) in (piece * PIECE_BLOCKS..).zip(bytes.chunks_mut(CHECKED_BLOCK)) {
            self.fill_block(block, bytes);
            sums.push(checksum(bytes));
        }
        sums
    }

    fn fill_block(&self, block: usize, bytes: &mut [u8]) {
        let seed = self.seed + block as u64;
        match self.values {
            Values::Released(spread) => spread.fill(seed, bytes),
            Values::Int8 => {
                Random::apart(seed).fill(bytes);
                // Row-int8 has no −128.
                for byte in bytes {
                    *byte = if *byte == 0x80 { 0 } else { *byte };
                }
            }
            Values::Scale(scale) => bytes.as_chunks_mut().0.fill(scale.to_le_bytes()),
        }
    }
}

/// The bytes of one form of a tensor.
#[derive(Clone, Copy)]
pub(super) struct Window {
    ring: usize,
    /// Counted from the ring's start, without regard to its end.
    first_block: usize,
    len: usize,
}

pub(super) struct Tensor {
    pub(super) info: TensorInfo,
    pub(super) released: Window,
    /// A matrix's row-int8 values and scales.
    pub(super) int8: Option<[Window; 2]>,
}

#[derive(Default)]
pub(super) struct Spine {
    pub(super) rings: Vec<Ring>,
    pub(super) tensors: BTreeMap<String, Tensor>,
}

impl Spine {
    /// Its two forms take about `form_bytes` each. The rings have no places or checksums yet.
    pub(super) fn new(shape: &Shape, form_bytes: u64) -> Self {
        let mut spine = Self::default();
        let layers = (0..shape.layers).flat_map(|layer| shape.layer(layer));
        for (name, dtype, shape) in layers.chain(shape.head()) {
            let spread = Spread::of(&name, dtype, &shape);
            let (dtype, width) = if dtype == "F32" { (Dtype::F32, 4) } else { (Dtype::Bf16, 2) };
            let released =
                spine.window(Values::Released(spread), width * shape.iter().product::<usize>());
            let int8 = match shape[..] {
                [rows, cols] if rows > 1 && !name.contains("embed_tokens") => {
                    let scale = Values::Scale(f16::from_f32(spread.reach / 127.0));
                    Some([spine.window(Values::Int8, rows * cols), spine.window(scale, 2 * rows)])
                }
                _ => None,
            };
            let range = ShardRange { shard: 0, offset: 0, len: released.len as u64 };
            spine
                .tensors
                .insert(name, Tensor { info: TensorInfo { dtype, shape, range }, released, int8 });
        }

        let is_released = |ring: &Ring| matches!(ring.values, Values::Released(_));
        let mut wanted = [0; 2];
        for ring in &spine.rings {
            wanted[usize::from(is_released(ring))] += ring.wanted;
        }
        let form_blocks = form_bytes as usize / CHECKED_BLOCK;
        for ring in &mut spine.rings {
            let part = ring.wanted * form_blocks / wanted[usize::from(is_released(ring))];
            // With an odd number of blocks, a matrix that goes round does not soon repeat a row.
            ring.blocks = part.min(ring.wanted) | 1;
        }
        spine
    }

    /// The bytes of both forms, as a store would hold them.
    pub(super) fn whole_bytes(&self) -> u64 {
        self.rings.iter().map(|ring| (ring.wanted * CHECKED_BLOCK) as u64).sum()
    }

    fn window(&mut self, values: Values, len: usize) -> Window {
        let ring = self.rings.iter().position(|ring| ring.values == values).unwrap_or_else(|| {
            let seed = (self.rings.len() as u64 + 1) << 32;
            let (pieces, sums) = (Vec::new(), Vec::new());
            self.rings.push(Ring { values, seed, wanted: 0, blocks: 0, pieces, sums });
            self.rings.len() - 1
        });
        let first_block = self.rings[ring].wanted;
        self.rings[ring].wanted += len.div_ceil(CHECKED_BLOCK);
        Window { ring, first_block, len }
    }

    /// What reads and checks a window of the tensor `name`.
    pub(super) fn blob(&self, readers: &Readers, name: &str, window: Window) -> Blob {
        let (ring, mut extents, mut sums) = (&self.rings[window.ring], Vec::new(), Vec::new());
        for (block, start) in (window.first_block..).zip((0..window.len).step_by(CHECKED_BLOCK)) {
            let block = block % ring.blocks;
            if start == 0 || block.is_multiple_of(PIECE_BLOCKS) {
                let mut place = ring.pieces[block / PIECE_BLOCKS].clone();
                place.offset += (block % PIECE_BLOCKS * CHECKED_BLOCK) as u64;
                extents.push(Extent { start: start as u64, copies: vec![place] });
            }
            sums.push(match window.len - start {
                CHECKED_BLOCK.. => ring.sums[block],
                last => {
                    let mut bytes = vec![0; last.next_multiple_of(8)];
                    ring.fill_block(block, &mut bytes);
                    checksum(&bytes[..last])
                }
            });
        }
        let (what, repair) = (format!("the synthetic {name}"), REMEDY.into());
        let checks = Checks { block: CHECKED_BLOCK, sums, what, repair, warned: Arc::default() };
        Blob::checked(readers, extents, window.len as u64, checks)
    }
}
