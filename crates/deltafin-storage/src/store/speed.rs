//! How fast a drive reads.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, io, process, thread};

use deltafin_io::{AlignedBuf, DirectFile};

use super::disk::{Volume, Writable};
use crate::{Error, Result};

const READ: usize = 2 << 20;
const READERS: usize = 4;
const PROBE_BYTES: u64 = 256 << 20;

/// The bytes a second that the drive holding `dir` gives to uncached reads like a model's.
///
/// This writes up to 256 MB there and takes about two seconds. Nothing is left behind.
pub fn measure_drive(dir: impl AsRef<Path>) -> Result<u64> {
    measure(&Volume::of(&super::drive::resolve(dir.as_ref())?)?, u64::MAX)
}

/// The same, with less effort for a model so small that it would be packed sooner.
pub(super) fn measure(volume: &Volume, model_bytes: u64) -> Result<u64> {
    static PROBES: AtomicU64 = AtomicU64::new(0);
    let time = Duration::from_millis(if model_bytes < PROBE_BYTES / 8 { 200 } else { 1000 });
    let wanted = (PROBE_BYTES.min(model_bytes).min(volume.free / 2) / READ as u64).max(1);
    let name = format!(".deltafin-probe-{}-{}", process::id(), PROBES.fetch_add(1, Relaxed));
    let path = volume.folder.join(name);
    let writable = Writable::open(path.clone())?.uncached();
    let file = DirectFile::open(&path);
    // Without a name, the file goes when this process does, however that happens.
    fs::remove_file(&path).map_err(Error::io("delete", &path))?;
    let file = file.map_err(Error::io("open", &path))?;

    // Some drives and file systems compress or share equal blocks.
    let mut noise = AlignedBuf::new(READ).map_err(Error::io("find memory for", &path))?;
    let mut state = 1u64;
    let mut blocks = 0;
    let start = Instant::now();
    while blocks == 0 || blocks < wanted && start.elapsed() < time {
        for word in noise.as_chunks_mut().0 {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            *word = (state ^ state >> 32).to_le_bytes();
        }
        writable.write_at(&noise, blocks * READ as u64)?;
        blocks += 1;
    }
    writable.sync()?;

    let reads = AtomicU64::new(0);
    let start = Instant::now();
    let reader = || -> io::Result<()> {
        let mut buffer = AlignedBuf::new(READ)?;
        loop {
            // A stride, since experts are not read in order.
            let block = reads.fetch_add(1, Relaxed) * 131 % blocks;
            file.read_exact_at(&mut buffer, block * READ as u64)?;
            if start.elapsed() >= time {
                return Ok(());
            }
        }
    };
    thread::scope(|scope| {
        let readers: Vec<_> = (0..READERS).map(|_| scope.spawn(reader)).collect();
        readers.into_iter().try_for_each(|reader| reader.join().expect("a reader panicked"))
    })
    .map_err(Error::io("measure the speed of", &volume.folder))?;
    Ok((reads.into_inner() as f64 * READ as f64 / start.elapsed().as_secs_f64()) as u64)
}
