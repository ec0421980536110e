//! A simulated GPU's memory. It holds no bytes, and runs out as CUDA's does.
//!
//! A pool grows by *chunks*, puts each block into the first gap that is large enough, never moves
//! one, and can give back only chunks that are empty. A freed block stays taken for a while.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use candle_core::{Result, bail};
use parking_lot::Mutex;

use crate::gpu::driver::OUT_OF_MEMORY;

/// CUDA's sizes, scaled down to suit tiny models.
pub(super) const GRANULE: u64 = 256;
pub(super) const MARGIN: u64 = 256 * GRANULE;
const CHUNK: u64 = 16 * GRANULE;
const BLOCK: u64 = 16;

/// The frees that may be under way at once.
const LATE_FREES: usize = 8;

/// Where a block comes from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    Temporaries,
    Lasting,
    /// No pool: it has a chunk of its own, which goes with it.
    Pages,
}

#[derive(Clone)]
pub(in crate::gpu) struct Vram(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    free: u64,
    chunks: BTreeMap<u64, Chunk>,
    chunks_made: u64,
    /// Each a chunk and an offset.
    freeing: VecDeque<(u64, u64)>,
}

struct Chunk {
    source: Source,
    len: u64,
    /// The length of the block at each offset.
    blocks: BTreeMap<u64, u64>,
}

pub(super) struct Block {
    vram: Vram,
    chunk: u64,
    offset: u64,
}

impl Vram {
    pub(super) fn new(bytes: u64) -> Self {
        Self(Arc::new(Mutex::new(State { free: bytes, ..State::default() })))
    }

    pub(super) fn allocate(&self, source: Source, len: usize) -> Result<Block> {
        let (len, state) = ((len as u64).max(1).next_multiple_of(BLOCK), &mut *self.0.lock());
        if source != Source::Pages {
            for (&number, chunk) in state.chunks.iter_mut().filter(|(_, c)| c.source == source) {
                if let Some(offset) = chunk.first_gap(len) {
                    chunk.blocks.insert(offset, len);
                    return Ok(Block { vram: self.clone(), chunk: number, offset });
                }
            }
        }
        let size = len.next_multiple_of(if source == Source::Pages { GRANULE } else { CHUNK });
        if size > state.free {
            bail!("{OUT_OF_MEMORY}: {size} bytes, and {} are free", state.free);
        }
        state.free -= size;
        state.chunks_made += 1;
        state
            .chunks
            .insert(state.chunks_made, Chunk { source, len: size, blocks: [(0, len)].into() });
        Ok(Block { vram: self.clone(), chunk: state.chunks_made, offset: 0 })
    }

    pub(super) fn complete_frees(&self) {
        self.0.lock().complete_frees(0);
    }

    /// Gives back the empty chunks, and returns the bytes that are then free.
    pub(super) fn trim(&self) -> u64 {
        let state = &mut *self.0.lock();
        state.complete_frees(0);
        for (_, chunk) in state.chunks.extract_if(.., |_, chunk| chunk.blocks.is_empty()) {
            state.free += chunk.len;
        }
        state.free
    }
}

impl State {
    fn complete_frees(&mut self, left: usize) {
        while self.freeing.len() > left
            && let Some((number, offset)) = self.freeing.pop_front()
        {
            let chunk = self.chunks.get_mut(&number).expect("a chunk outlasts its blocks");
            chunk.blocks.remove(&offset);
            if chunk.source == Source::Pages {
                self.free += chunk.len;
                self.chunks.remove(&number);
            }
        }
    }
}

impl Chunk {
    fn first_gap(&self, len: u64) -> Option<u64> {
        let mut start = 0;
        for (&offset, &taken) in &self.blocks {
            if offset - start >= len {
                break;
            }
            start = offset + taken;
        }
        (start + len <= self.len).then_some(start)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let mut state = self.vram.0.lock();
        state.freeing.push_back((self.chunk, self.offset));
        state.complete_frees(LATE_FREES);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_block_that_lasts_strands_its_chunk_and_frees_are_late() {
        let vram = Vram::new(10 * CHUNK);
        let allocate = |source, chunks: u64| vram.allocate(source, (chunks * CHUNK) as usize);
        drop(allocate(Source::Temporaries, 8).unwrap());
        assert!(allocate(Source::Temporaries, 8).is_err(), "the free has yet to happen");
        vram.complete_frees();
        let small = allocate(Source::Temporaries, 0).unwrap();
        assert!(vram.trim() == 2 * CHUNK && allocate(Source::Pages, 3).is_err());
        drop(small);
        assert!(vram.trim() == 10 * CHUNK && allocate(Source::Pages, 10).is_ok());
    }
}
