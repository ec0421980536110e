//! How fast drives read.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use deltafin_io::{Check, Location, Priority, ReadPlan, Readers, Slot};

use crate::{Error, ExpertSpec, Result, Weights};

/// Jobs that are kept queued, so that the drive never waits for the next.
const QUEUED: usize = 4;
const TIME: Duration = Duration::from_millis(500);
pub(crate) const LONGEST_READ: usize = 2 << 20;
/// Enough that no drive's own cache holds them all.
const SAMPLED_EXPERTS: usize = 2048;

impl Weights {
    /// For each drive that holds experts, one of its folders and the bytes a second that it gives
    /// to uncached reads of them. It takes half a second a drive, and writes nothing.
    pub fn measure_drives(&self, spec: &ExpertSpec) -> Result<Vec<(PathBuf, u64)>> {
        let source = self.experts(spec)?;
        let readers = source.readers();
        let mut drives = BTreeMap::<usize, Vec<(Location, usize)>>::new();
        for (layer, expert) in spec.ids().step_by(spec.count().div_ceil(SAMPLED_EXPERTS)) {
            let Ok(Some(read)) = source.locate(layer, expert) else { continue };
            for piece in read.plan.pieces() {
                for copy in &piece.copies {
                    if let Some(drive) = readers.drive_of(copy.volume) {
                        drives.entry(drive).or_default().push((copy.clone(), piece.len));
                    }
                }
            }
        }
        let (folders, mut rates) = (readers.stats(), Vec::new());
        for (drive, places) in drives {
            let folder = &folders[drive].0;
            if folder.exists() {
                let rate = measure(readers, &places, TIME).map_err(Error::io("measure", folder))?;
                rates.push((folder.clone(), rate));
            }
        }
        Ok(rates)
    }
}

/// The bytes a second of reading `places`, each with its length, in turn for `time`.
///
/// A damaged copy is for `verify` to report. Here it only adds nothing.
pub(crate) fn measure(
    readers: &Readers,
    places: &[(Location, usize)],
    time: Duration,
) -> io::Result<u64> {
    let (readers, mut places) = (readers.with_own_count(), places.iter().cycle());
    let mut read_next = |slot: Slot| {
        let mut plan = ReadPlan::new();
        if let Some((place, len)) = places.next() {
            plan.push(LONGEST_READ.min(*len), Check::None, vec![place.clone()]);
        }
        readers.start(Priority::Demand, plan, slot)
    };
    let slots = Slot::arena(ReadPlan::span(LONGEST_READ), QUEUED)?;
    let start = Instant::now();
    let mut queue: VecDeque<_> = slots.into_iter().map(&mut read_next).collect();
    while let Some(pending) = queue.pop_front() {
        let slot = pending.wait().slot;
        if start.elapsed() < time {
            queue.push_back(read_next(slot));
        }
    }
    Ok((readers.bytes_read() as f64 / start.elapsed().as_secs_f64()) as u64)
}
