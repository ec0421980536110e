//! What each drive can offer a store: its speed, and its room.

use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{fs, process};

use deltafin_io::{AlignedBuf, Location, Readers, Topology};

use super::place::{DriveOffer, share};
use crate::rates::LONGEST_READ as READ;
use crate::store::format::disk::{Volume, Writable};
use crate::store::format::drive::{Drive, resolve};
use crate::store::format::placement::MAX_DRIVES;
use crate::{Error, Result, rates};

const PROBE_BYTES: u64 = 256 << 20;

/// The bytes a second that the drive holding `dir` gives to uncached reads like a model's.
///
/// This writes up to 256 MB there and takes about two seconds. Nothing is left behind.
pub fn measure_drive(dir: impl AsRef<Path>) -> Result<u64> {
    measure(&Volume::of(&resolve(dir.as_ref())?)?, u64::MAX)
}

/// The same, with less effort for a model so small that it would be packed sooner.
pub(crate) fn measure(volume: &Volume, model_bytes: u64) -> Result<u64> {
    static PROBES: AtomicU64 = AtomicU64::new(0);
    let time = Duration::from_millis(if model_bytes < PROBE_BYTES / 8 { 200 } else { 1000 });
    let wanted = (PROBE_BYTES.min(model_bytes).min(volume.free / 2) / READ as u64).max(1);
    let name = format!(".deltafin-probe-{}-{}", process::id(), PROBES.fetch_add(1, Relaxed));
    let path = volume.folder.join(name);
    let writable = Writable::open(path.clone())?.uncached();
    let readers = Readers::new(&Topology::discover(std::slice::from_ref(&volume.folder)));
    let place = |block: u64| Location {
        volume: 0,
        path: path.as_path().into(),
        offset: block * READ as u64,
    };
    let opened = readers.keep_open(&path);
    // Without a name, the file goes when this process does, however that happens.
    fs::remove_file(&path).map_err(Error::io("delete", &path))?;
    opened.map_err(Error::io("open", &path))?;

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

    // A stride, since experts are not read in order.
    let places: Vec<_> = (0..blocks).map(|block| (place(block * 131 % blocks), READ)).collect();
    let failure = Error::io("measure the speed of", &volume.folder);
    match rates::measure(&readers, &places, time) {
        Ok(0) => Err(failure(std::io::Error::other("it does not give back what was written"))),
        measured => measured.map_err(failure),
    }
}

/// What the drives that stay can offer. Speeds that are needed and unknown are measured.
///
/// `held` is what each has of this store already, and `overhead` what each needs beside weights.
pub(crate) fn survey(
    drives: &mut [Drive],
    store: &Path,
    held: &[u64; MAX_DRIVES],
    overhead: u64,
    model_bytes: u64,
) -> Result<Vec<DriveOffer>> {
    let mut volumes: Vec<(Volume, Vec<&mut Drive>)> = Vec::new();
    for drive in drives.iter_mut().filter(|drive| !drive.leaving) {
        let volume = Volume::of(&drive.find(store).dir)?;
        match volumes.iter_mut().find(|(known, _)| known.device == volume.device) {
            Some((_, sharing)) => sharing.push(drive),
            None => volumes.push((volume, vec![drive])),
        }
    }
    let comparing =
        volumes.len() > 1 || volumes.iter().flat_map(|v| &v.1).any(|drive| drive.speed.is_some());
    let mut rooms = Vec::new();
    for (volume, sharing) in volumes {
        // Folders on one file system share its space and its speed.
        let count = sharing.len() as u64;
        let known = sharing.iter().filter_map(|drive| drive.speed).reduce(u64::saturating_add);
        let speed = match known {
            _ if sharing.iter().all(|drive| drive.speed.is_some()) => None,
            None if comparing => Some(measure(&volume, model_bytes)? / count),
            _ => known.map(|whole| whole / count),
        };
        let free = volume.usable().saturating_sub(overhead * (count + 1));
        let wants: Vec<_> = sharing
            .iter()
            .map(|drive| (drive.limit.unwrap_or(u64::MAX).saturating_sub(held[drive.id]), 1))
            .collect();
        for (drive, more) in sharing.into_iter().zip(share(free, &wants)) {
            drive.speed = speed.or(drive.speed);
            rooms.push(DriveOffer {
                drive: drive.id,
                capacity: held[drive.id].saturating_add(more).min(drive.limit.unwrap_or(u64::MAX)),
                speed: drive.speed.unwrap_or(1).max(1),
            });
        }
    }
    rooms.sort_by_key(|room| room.drive);
    Ok(rooms)
}
