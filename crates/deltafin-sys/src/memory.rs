//! How much memory may be used, and the pages behind large buffers.

use std::io;
use std::ops::Range;

use crate::os;

/// The bytes that this process may take, beyond what it has, before the system starts paging or a
/// control group's limit is reached. Page cache that can be dropped counts as available.
///
/// Gives `u64::MAX` where the system does not say.
pub fn available() -> u64 {
    os::available_memory().unwrap_or(u64::MAX)
}

/// What is available, less a margin for other programs. Paging costs far more than a smaller cache.
pub fn usable() -> u64 {
    let available = available();
    available - available / os::MEMORY_MARGIN_ONE_IN
}

/// Asks for huge pages in a range, into which direct reads are several times faster. A system
/// without them refuses, and small pages still work.
///
/// # Safety
/// The range must lie within an anonymous mapping that the caller owns.
pub unsafe fn prefer_huge_pages(start: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { os::prefer_huge_pages(start, len) }
}

/// Gives the whole pages within a range back to the system. They stay mapped, and read as zeros.
///
/// # Safety
/// The range must lie within an anonymous mapping, and nothing else may be using it.
pub unsafe fn release(start: *mut u8, len: usize) -> io::Result<()> {
    let page = os::page_size();
    let skip = start.align_offset(page);
    let len = len.saturating_sub(skip) / page * page;
    if len == 0 {
        return Ok(());
    }
    // SAFETY: these pages lie within the caller's range.
    unsafe { os::release_pages(start.wrapping_add(skip), len) }
}

/// Pages that the system neither compresses nor swaps until this is dropped. On macOS such locks nest.
#[derive(Debug)]
pub struct Locked(Range<usize>);

impl Locked {
    /// Locks the pages at these addresses.
    ///
    /// # Safety
    /// They must stay mapped until the result is dropped.
    pub unsafe fn new(addresses: Range<usize>) -> io::Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { os::set_locked(&addresses, true) }.map(|()| Self(addresses))
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        // SAFETY: the pages are still mapped. Those that have been replaced are unlocked already.
        _ = unsafe { os::set_locked(&self.0, false) };
    }
}

/// Gives back to the system the pages that the allocator keeps of what has been freed.
pub fn release_freed() {
    os::release_freed();
}

#[cfg(test)]
#[test]
fn this_machine_reports_its_memory() {
    assert!((1..1 << 50).contains(&available()));
}
