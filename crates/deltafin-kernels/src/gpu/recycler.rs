//! Buffers that are used again once no tensor holds them.

use std::collections::BTreeMap;
use std::sync::Arc;

/// Buffers by their size in bytes. One that only the recycler holds is spare.
pub(super) struct Recycler<B>(BTreeMap<usize, Vec<Arc<B>>>);

impl<B> Default for Recycler<B> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

/// Eight sizes to a doubling, so that at most an eighth is wasted.
fn size_for(len: usize) -> usize {
    len.next_multiple_of((len.next_power_of_two() / 16).max(256))
}

fn is_spare<B>(buffer: &Arc<B>) -> bool {
    Arc::strong_count(buffer) == 1
}

impl<B> Recycler<B> {
    /// A spare buffer of the size that [`add`](Self::add) would make for `len` bytes.
    pub(super) fn reuse(&mut self, len: usize) -> Option<Arc<B>> {
        self.0.get(&size_for(len))?.iter().find(|buffer| is_spare(buffer)).cloned()
    }

    /// A new buffer of at least `len` bytes.
    pub(super) fn add<E>(
        &mut self,
        len: usize,
        allocate: impl FnOnce(usize) -> Result<B, E>,
    ) -> Result<Arc<B>, E> {
        let buffer = Arc::new(allocate(size_for(len))?);
        self.0.entry(size_for(len)).or_default().push(buffer.clone());
        Ok(buffer)
    }

    pub(super) fn spare_bytes(&self) -> usize {
        let spare = |buffers: &[Arc<B>]| buffers.iter().filter(|buffer| is_spare(buffer)).count();
        self.0.iter().map(|(size, buffers)| size * spare(buffers)).sum()
    }

    /// Frees all spare buffers if they are more than `most` bytes, so that stale sizes go too.
    pub(super) fn trim(&mut self, most: usize) {
        if self.spare_bytes() > most {
            self.0.values_mut().for_each(|buffers| buffers.retain(|buffer| !is_spare(buffer)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(recycler: &mut Recycler<usize>, len: usize) -> Arc<usize> {
        recycler.add(len, Ok::<_, ()>).unwrap()
    }

    #[test]
    fn a_buffer_is_large_enough_and_wastes_at_most_an_eighth() {
        for len in (0..33).flat_map(|power| [0, 1, 999].map(|more| (1usize << power) + more)) {
            let size = *add(&mut Recycler::default(), len);
            assert!(len <= size && size <= len + (len / 8).max(256), "{len} in {size}");
        }
    }

    #[test]
    fn a_buffer_is_reused_only_when_spare_and_never_for_a_much_smaller_tensor() {
        let mut recycler = Recycler::default();
        let held = add(&mut recycler, 1 << 20);
        assert!(recycler.reuse(1 << 20).is_none());
        drop(held);
        assert!(recycler.reuse(1 << 19).is_none() && recycler.reuse((1 << 20) + 1).is_none());
        assert_eq!(recycler.reuse((1 << 20) - 4).as_deref(), Some(&(1 << 20)));
    }

    #[test]
    fn trimming_frees_only_spare_buffers_and_only_beyond_the_limit() {
        let mut recycler = Recycler::default();
        let held = add(&mut recycler, 4096);
        let spare = Arc::downgrade(&add(&mut recycler, 8192));
        recycler.trim(8192);
        assert_eq!(recycler.spare_bytes(), 8192);
        recycler.trim(8191);
        assert!(spare.upgrade().is_none());
        drop(held);
        assert_eq!(recycler.spare_bytes(), 4096);
    }
}
