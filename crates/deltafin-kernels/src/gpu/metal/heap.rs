//! Cutting blocks from a few large buffers, the *slabs*, which are used again and again.
//!
//! macOS clears and wires every page of a new buffer, and a long prompt goes through terabytes of
//! temporaries.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::api::PAGE;

/// Blocks start on a cache line.
const ALIGNMENT: usize = 256;
const SMALLEST_SLAB: usize = 1 << 20;

pub(super) struct Heap<B> {
    /// By their addresses on the host.
    slabs: BTreeMap<usize, Slab<B>>,
}

struct Slab<B> {
    buffer: Arc<B>,
    len: usize,
    /// It takes no block smaller than this. That might stay for long, and keep the slab from being freed
    /// or from taking the large block for which it was made.
    least_block: usize,
    /// The length of the gap at each address.
    gaps: BTreeMap<usize, usize>,
}

impl<B> Slab<B> {
    fn is_empty(&self) -> bool {
        self.gaps.values().next() == Some(&self.len)
    }
}

impl<B> Default for Heap<B> {
    fn default() -> Self {
        Self { slabs: BTreeMap::new() }
    }
}

impl<B> Heap<B> {
    /// The addresses of a block of at least `len` bytes, in the smallest gap that has room. If none
    /// has, `allocate` is asked for a slab of some size and its address.
    pub(super) fn take(
        &mut self,
        len: usize,
        allocate: impl FnOnce(usize) -> Option<(B, usize)>,
    ) -> Option<Range<usize>> {
        let len = len.max(1).next_multiple_of(ALIGNMENT);
        let slabs = self.slabs.values().filter(|slab| len >= slab.least_block);
        let gaps = slabs.flat_map(|slab| &slab.gaps).filter(|&(_, &gap)| gap >= len);
        let start = match gaps.min_by_key(|&(_, &gap)| gap) {
            Some((&start, _)) => start,
            None => self.grow(len, allocate)?,
        };
        let gaps = &mut self.slabs.range_mut(..=start).next_back()?.1.gaps;
        if let Some(rest @ 1..) = gaps.remove(&start).map(|gap| gap - len) {
            gaps.insert(start + len, rest);
        }
        Some(start..start + len)
    }

    /// Adds a slab for a block of `len` bytes, and returns its address.
    fn grow(
        &mut self,
        len: usize,
        allocate: impl FnOnce(usize) -> Option<(B, usize)>,
    ) -> Option<usize> {
        // Growing by a share of what it has keeps both the slabs few and the waste small.
        let step = (self.slabs.values().map(|slab| slab.len).sum::<usize>() / 8).max(SMALLEST_SLAB);
        let (size, least_block) = if 2 * len <= step {
            let size = (step / len * len).min((64 * len).max(SMALLEST_SLAB));
            (size, if size > SMALLEST_SLAB { size / 128 } else { 0 })
        } else {
            // Attention's scores grow with every row, so their slab has some room to spare, and
            // takes the place of those that they have outgrown.
            self.slabs.retain(|_, slab| !(slab.is_empty() && (len / 2..len).contains(&slab.len)));
            (len.next_multiple_of(len.next_power_of_two() / 32), len / 4)
        };
        let size = size.next_multiple_of(PAGE);
        let (buffer, start) = allocate(size)?;
        let gaps = BTreeMap::from([(start, size)]);
        self.slabs.insert(start, Slab { buffer: Arc::new(buffer), len: size, least_block, gaps });
        Some(start)
    }

    /// Lets a block be taken again.
    pub(super) fn give_back(&mut self, Range { mut start, end }: Range<usize>) {
        let Some((_, Slab { gaps, .. })) = self.slabs.range_mut(..=start).next_back() else {
            return;
        };
        let end = end + gaps.remove(&end).unwrap_or(0);
        if let Some((&before, &len)) = gaps.range(..start).next_back()
            && before + len == start
        {
            start = before;
        }
        gaps.insert(start, end - start);
    }

    /// The buffer in which `address` lies, and its offset there.
    pub(super) fn find(&self, address: usize) -> Option<(Arc<B>, usize)> {
        let (start, slab) = self.slabs.range(..=address).next_back()?;
        (address - start < slab.len).then(|| (slab.buffer.clone(), address - start))
    }

    /// Frees the slabs that are empty.
    pub(super) fn trim(&mut self) {
        self.slabs.retain(|_, slab| !slab.is_empty());
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::reference::cases;

    /// Slabs lie back to back, so that gaps which were joined across two would show.
    fn take(heap: &mut Heap<usize>, end: &mut usize, len: usize) -> Range<usize> {
        let allocate = |size| Some((size, std::mem::replace(end, *end + size)));
        heap.take(len, allocate).unwrap()
    }

    proptest! {
        #![proptest_config(cases(64))]

        #[test]
        fn blocks_lie_apart_within_their_slabs_and_leave_nothing_behind(
            steps in proptest::collection::vec((0..24u32, 0..5000usize, any::<bool>()), 1..200),
        ) {
            let (mut heap, mut end, mut blocks) = (Heap::default(), PAGE, Vec::<Range<usize>>::new());
            for (power, more, frees) in steps {
                if frees && !blocks.is_empty() {
                    heap.give_back(blocks.swap_remove(more % blocks.len()));
                }
                let block = take(&mut heap, &mut end, (1 << power) + more);
                let (size, offset) = heap.find(block.start).unwrap();
                assert!(block.len() >= (1 << power) + more && offset + block.len() <= *size);
                assert!(offset.is_multiple_of(ALIGNMENT));
                assert!(blocks.iter().all(|other| other.end <= block.start || block.end <= other.start));
                blocks.push(block);
            }
            heap.trim();
            assert!(blocks.iter().all(|block| heap.find(block.start).is_some()));
            blocks.into_iter().for_each(|block| heap.give_back(block));
            heap.trim();
            assert!(heap.slabs.is_empty());
        }
    }

    #[test]
    fn a_small_block_leaves_a_large_ones_slab_free_for_it() {
        let (mut heap, mut end) = (Heap::default(), PAGE);
        let large = take(&mut heap, &mut end, 4 << 30);
        heap.give_back(large.clone());
        take(&mut heap, &mut end, 512 << 20);
        assert_eq!(take(&mut heap, &mut end, 4 << 30), large);
    }

    #[test]
    fn a_block_that_keeps_growing_does_not_leave_slabs_behind() {
        let (mut heap, mut end) = (Heap::default(), PAGE);
        for megabytes in 2..256 {
            let block = take(&mut heap, &mut end, megabytes << 20);
            heap.give_back(block);
        }
        assert_eq!(heap.slabs.len(), 1);
    }
}
