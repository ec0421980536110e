//! How fast the drives of an installed model read. Nothing is written.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use deltafin_io::{AlignedBuf, BLOCK, DirectFile, Location};

use crate::chores::in_parallel;
use crate::{Error, ExpertSpec, Result, Weights};

const READERS: usize = 8;
const TIME: Duration = Duration::from_millis(500);
const LONGEST_READ: usize = 2 << 20;
/// Enough that no drive's own cache holds them all.
const SAMPLED_EXPERTS: usize = 2048;

impl Weights {
    /// For each drive that holds experts, one of its folders and the bytes a second that it gives
    /// to uncached reads of them. It takes half a second a drive.
    pub fn measure_drives(&self, spec: &ExpertSpec) -> Result<Vec<(PathBuf, u64)>> {
        let source = self.experts(spec)?;
        let volumes = source.volumes();
        let devices: Vec<_> = volumes.iter().map(|dir| Some(dir.metadata().ok()?.dev())).collect();
        let mut drives = BTreeMap::<u64, Vec<(Location, usize)>>::new();
        for (layer, expert) in spec.ids().step_by(spec.count().div_ceil(SAMPLED_EXPERTS)) {
            let Ok(Some(read)) = source.locate(layer, expert) else { continue };
            for piece in read.plan.pieces() {
                for copy in &piece.copies {
                    if let Some(device) = devices[copy.volume] {
                        drives.entry(device).or_default().push((copy.clone(), piece.len));
                    }
                }
            }
        }
        let mut drives: Vec<_> = drives.into_values().collect();
        drives.sort_by_key(|places| places[0].0.volume);
        let rate = |places: &Vec<_>| {
            measure(places).map(|rate| (volumes[places[0].0.volume].clone(), rate))
        };
        drives.iter().map(rate).collect()
    }
}

fn measure(places: &[(Location, usize)]) -> Result<u64> {
    let (next, bytes, start) = (AtomicUsize::new(0), AtomicU64::new(0), Instant::now());
    in_parallel(&[(); READERS], READERS, |()| {
        let first = &places[0].0.path;
        let mut scratch =
            AlignedBuf::new(LONGEST_READ + 2 * BLOCK).map_err(Error::io("read", first))?;
        for turn in 0.. {
            if turn > 0 && start.elapsed() >= TIME {
                break;
            }
            let (place, len) = &places[next.fetch_add(1, Relaxed) % places.len()];
            let len = LONGEST_READ.min(*len);
            // A damaged copy is for `verify` to report. Here it only adds nothing.
            if let Ok(file) = DirectFile::open(&place.path)
                && file.read_range(&mut scratch, place.offset, len).is_ok()
            {
                bytes.fetch_add(len as u64, Relaxed);
            }
        }
        Ok(())
    })?;
    Ok((bytes.into_inner() as f64 / start.elapsed().as_secs_f64()) as u64)
}
