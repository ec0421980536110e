//! Memory that drives can read into directly.

use std::io;
use std::ops::{Deref, DerefMut};
use std::slice;

use memmap2::{MmapOptions, MmapRaw};

const HUGE_PAGE: usize = 2 << 20;

/// Anonymous memory, taken from the system only as it is touched.
#[derive(Debug)]
pub(crate) struct Pages {
    map: MmapRaw,
    skip: usize,
}

impl Pages {
    pub(crate) fn new(len: usize) -> io::Result<Self> {
        let huge = len >= HUGE_PAGE;
        let slack = if huge { HUGE_PAGE } else { 0 };
        let total = len.checked_add(slack).ok_or(io::ErrorKind::OutOfMemory)?;
        let map = MmapRaw::from(MmapOptions::new().len(total.max(1)).no_reserve_swap().map_anon()?);
        let skip = if huge { map.as_ptr().align_offset(HUGE_PAGE) } else { 0 };
        if huge {
            // SAFETY: the range lies within the mapping that was just made.
            unsafe { deltafin_sys::memory::prefer_huge_pages(map.as_mut_ptr().add(skip), len) };
        }
        Ok(Self { map, skip })
    }

    pub(crate) fn start(&self) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(self.skip)
    }
}

/// Zeroed bytes that start on a page boundary, in huge pages where the size allows.
#[derive(Debug)]
pub struct AlignedBuf {
    pages: Pages,
    len: usize,
}

impl AlignedBuf {
    /// Reserves `len` bytes. They take memory only once they are touched.
    pub fn new(len: usize) -> io::Result<Self> {
        Ok(Self { pages: Pages::new(len)?, len })
    }
}

impl Deref for AlignedBuf {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: `pages` holds `len` initialised bytes, which only this value can reach.
        unsafe { slice::from_raw_parts(self.pages.start(), self.len) }
    }
}

impl DerefMut for AlignedBuf {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and the borrow is exclusive.
        unsafe { slice::from_raw_parts_mut(self.pages.start(), self.len) }
    }
}

impl AsRef<[u8]> for AlignedBuf {
    fn as_ref(&self) -> &[u8] {
        self
    }
}
