//! Carries out one read, and checks what it brought.

use std::slice;

use crate::open_files::OpenFiles;
use crate::schedule::{Read, Span};
use crate::{BLOCK, Cause, Slot};

/// Reads into `slot`, and returns the index and cause of each span that failed. If there are
/// checksums to work out, it calls `arrived` first.
///
/// # Safety
/// Until this returns, nothing else may touch the blocks of `slot` in which the spans lie.
pub(crate) unsafe fn transfer(
    read: &Read,
    slot: &Slot,
    files: &OpenFiles,
    #[cfg(feature = "emulation")] emulator: Option<&crate::emulate::Emulator>,
    arrived: impl FnOnce(),
) -> Vec<(usize, Cause)> {
    let origin = read.spans[0].at;
    let (start, end) = extent(&read.spans);
    let (start, end) = (start / BLOCK * BLOCK, end.next_multiple_of(BLOCK));
    assert!(end <= slot.size(), "the plan was checked against the slot");
    // SAFETY: the range is within the slot, and the caller promises that it is ours alone.
    let blocks = unsafe { slice::from_raw_parts_mut(slot.start().add(start), end - start) };

    let mut fill = |spans: &[Span]| {
        let (first, last) = extent(spans);
        let offset = read.from.offset.saturating_add((first - origin) as u64);
        let lead = first % BLOCK;
        let out = &mut blocks[first - lead - start..last.next_multiple_of(BLOCK) - start];
        let from_file = |out: &mut [u8]| {
            #[cfg(feature = "emulation")]
            if let Some(image) = emulator.and_then(|emulator| emulator.image()) {
                return image.read(&mut out[lead..][..last - first], offset);
            }
            let file = files.get(&read.from.path)?;
            if offset % BLOCK as u64 == lead as u64 {
                file.read_blocks(out, offset - lead as u64, lead + last - first)
            } else {
                file.read_exact_at(&mut out[lead..][..last - first], offset)
            }
        };
        #[cfg(feature = "emulation")]
        if let Some(emulator) = emulator {
            return emulator.read(out, spans.iter().all(|span| span.check.is_some()), from_file);
        }
        from_file(out)
    };

    let mut results = vec![fill(&read.spans).map_err(Cause::from); read.spans.len()];
    if results[0].is_ok() && read.spans[0].check.is_some() {
        arrived();
    }
    // One bad sector must not condemn the pieces beside it, which may have no other good copy.
    if results.len() > 1 && results[0].is_err() {
        results = read.spans.chunks(1).map(|span| fill(span).map_err(Cause::from)).collect();
    }
    let mut failures = Vec::new();
    for (index, (result, span)) in results.into_iter().zip(&read.spans).enumerate() {
        if let Err(cause) = result {
            failures.push((index, cause));
        } else if !span.check.passes(&blocks[span.at - start..][..span.len]) {
            failures.push((index, Cause::Checksum));
        }
    }
    if !failures.is_empty() {
        files.forget(&read.from.path);
    }
    failures
}

fn extent(spans: &[Span]) -> (usize, usize) {
    let last = &spans[spans.len() - 1];
    (spans[0].at, last.at + last.len)
}
