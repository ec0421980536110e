//! Paced and faulty drives, for tests and benchmarks.

use std::io;
use std::str::FromStr;
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::{AlignedBuf, MAX_DRIVES};

/// Below a kilobyte a second, one read would take hours.
const SLOWEST: f64 = 1e3;

/// An image is delivered in stretches of this many bytes, which are compared at both ends.
const STRETCH: usize = 256 << 10;
const END: usize = 32;

/// An emulation that cannot be set up.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum EmulationError {
    /// A rate is not a positive number.
    #[error("{0:?} is not a drive's rate; give gigabytes a second, such as 13.6,7.1")]
    Rate(String),
    /// There are no drives, or too many.
    #[error("{0} drives cannot be emulated; give 1 to {MAX_DRIVES}")]
    Count(usize),
    /// The drives do not match the folders.
    #[error(
        "the weights lie in {volumes} folders, but {drives} drives are emulated; give one rate for each folder"
    )]
    Mismatch {
        /// The number of folders.
        volumes: usize,
        /// The number of drives.
        drives: usize,
    },
}

/// How a pretended drive behaves. Its reads are real ones, slowed or spoiled.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct EmulatedDrive {
    rate: Option<f64>,
    read_rate: Option<f64>,
    seed: u64,
    stall_share: f64,
    longest_stall: Duration,
    fault_share: f64,
    image: Option<Image>,
}

/// What a drive [holds](EmulatedDrive::holding). Equal only to its clones.
#[derive(Clone, Debug)]
pub(crate) struct Image(Arc<AlignedBuf>);

impl Image {
    pub(crate) fn read(&self, out: &mut [u8], offset: u64) -> io::Result<()> {
        let from = usize::try_from(offset).ok().and_then(|at| self.0.get(at..)?.get(..out.len()));
        let from = from.ok_or(io::ErrorKind::UnexpectedEof)?;
        for (to, from) in out.chunks_mut(STRETCH).zip(from.chunks(STRETCH)) {
            let end = END.min(to.len());
            if !(to.starts_with(&from[..end]) && to.ends_with(&from[from.len() - end..])) {
                to.copy_from_slice(from);
            }
        }
        Ok(())
    }
}

impl PartialEq for Image {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl EmulatedDrive {
    /// A drive as fast and as sound as the real one.
    pub fn new() -> Self {
        Self::default()
    }

    /// Serves reads one after another at this many bytes a second. Idle time earns no credit.
    #[must_use]
    pub fn paced(self, bytes_per_second: f64) -> Self {
        Self { rate: Some(bytes_per_second.max(SLOWEST)), ..self }
    }

    /// Gives no one read more bytes a second than this, so that the drive needs several in flight.
    #[must_use]
    pub fn each_read_paced(self, bytes_per_second: f64) -> Self {
        Self { read_rate: Some(bytes_per_second.max(SLOWEST)), ..self }
    }

    /// Holds `bytes` in the place of every file. They should be random, and have checksums.
    ///
    /// A real drive's bytes cost the processor no copying, and it could not keep up with fast ones.
    /// So a stretch of a slot is left as it is if both its ends are right already.
    #[must_use]
    pub fn holding(self, bytes: Arc<AlignedBuf>) -> Self {
        Self { image: Some(Image(bytes)), ..self }
    }

    /// Holds back this share of the reads, each for between half of `longest` and all of it.
    #[must_use]
    pub fn stalling(self, share: f64, longest: Duration) -> Self {
        Self { stall_share: share, longest_stall: longest, ..self }
    }

    /// Spoils this share of the reads. They leave wrong bytes, and then fail or, where a checksum
    /// can tell, claim success.
    #[must_use]
    pub fn faulty(self, share: f64) -> Self {
        Self { fault_share: share, ..self }
    }

    /// Seeds the choice of reads that stall or fail.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }
}

/// Drives that stand in for the real ones.
///
/// Each takes the place of one volume. If there is only one volume, each drive holds a full copy
/// of it. Parses from rates in gigabytes a second, such as `13.6,7.1`.
#[derive(Clone, Debug, PartialEq)]
pub struct Emulation {
    pub(crate) drives: Vec<EmulatedDrive>,
}

impl Emulation {
    /// An emulation of 1 to [`MAX_DRIVES`] drives.
    pub fn new(drives: impl IntoIterator<Item = EmulatedDrive>) -> Result<Self, EmulationError> {
        let drives: Vec<_> = drives.into_iter().collect();
        match drives.len() {
            1..=MAX_DRIVES => Ok(Self { drives }),
            count => Err(EmulationError::Count(count)),
        }
    }
}

impl FromStr for Emulation {
    type Err = EmulationError;

    fn from_str(rates: &str) -> Result<Self, Self::Err> {
        let drive = |rate: &str| match rate.trim().parse::<f64>() {
            Ok(gb) if gb > 0.0 && gb.is_finite() => Ok(EmulatedDrive::new().paced(gb * 1e9)),
            _ => Err(EmulationError::Rate(rate.to_owned())),
        };
        Self::new(rates.split(',').map(drive).collect::<Result<Vec<_>, _>>()?)
    }
}

/// An emulated drive at work.
pub(crate) struct Emulator {
    drive: EmulatedDrive,
    random: Mutex<u64>,
    busy_until: Mutex<Instant>,
}

impl Emulator {
    pub(crate) fn new(drive: EmulatedDrive) -> Self {
        Self { random: Mutex::new(drive.seed), busy_until: Mutex::new(Instant::now()), drive }
    }

    pub(crate) fn image(&self) -> Option<&Image> {
        self.drive.image.as_ref()
    }

    /// Runs `read` as this drive would. `checked` says that a checksum covers all of `out`.
    pub(crate) fn read(
        &self,
        out: &mut [u8],
        checked: bool,
        read: impl FnOnce(&mut [u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        if self.draw() < self.drive.stall_share {
            sleep(self.drive.longest_stall.mul_f64(0.5 + self.draw() / 2.0));
        }
        let time_at = |rate: f64| Duration::from_secs_f64(out.len() as f64 / rate);
        let due = self.drive.rate.map(|rate| {
            let mut until = self.busy_until.lock();
            *until = Instant::now().max(*until) + time_at(rate);
            *until
        });
        let due = due.max(self.drive.read_rate.map(|rate| Instant::now() + time_at(rate)));
        read(out)?;
        if let Some(due) = due {
            sleep(due.saturating_duration_since(Instant::now()));
        }
        if self.draw() < self.drive.fault_share {
            let sound = (self.draw() * out.len() as f64) as usize;
            out[sound..].fill(0);
            if !checked || self.draw() < 0.5 {
                return Err(io::Error::other("emulated fault"));
            }
        }
        Ok(())
    }

    /// A number in `0..1`, by SplitMix64.
    fn draw(&self) -> f64 {
        let mut state = self.random.lock();
        *state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (*state ^ (*state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((z ^ (z >> 31)) >> 11) as f64 / (1u64 << 53) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_parse_as_gigabytes_a_second() {
        let drives = [2e9, 0.5e9].map(|rate| EmulatedDrive::new().paced(rate));
        assert_eq!("2, 0.5".parse::<Emulation>().unwrap(), Emulation::new(drives).unwrap());
        for bad in ["", "1,", "0", "-1", "inf", "NaN", "fast", &["1"; 33].join(",")] {
            assert!(bad.parse::<Emulation>().is_err(), "{bad}");
        }
    }

    #[test]
    fn a_drive_delivers_the_bytes_that_it_holds_and_none_beyond_them() {
        let mut bytes = AlignedBuf::new(3 * STRETCH).unwrap();
        bytes.iter_mut().enumerate().for_each(|(at, byte)| *byte = (at % 251) as u8);
        let (image, mut out) = (Image(Arc::new(bytes)), vec![0; 2 * STRETCH + 5]);
        image.read(&mut out[..STRETCH + 100], 9).unwrap();
        for offset in [9, 9, 10] {
            image.read(&mut out, offset as u64).unwrap();
            assert!(out == image.0[offset..][..out.len()]);
        }
        let error = image.read(&mut out, STRETCH as u64).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::UnexpectedEof);
    }

    #[test]
    fn a_paced_drive_saves_no_credit_while_idle() {
        let emulator = Emulator::new(EmulatedDrive::new().paced(1e5));
        sleep(Duration::from_millis(30));
        let start = Instant::now();
        emulator.read(&mut [0; 2000], false, |_| Ok(())).unwrap();
        assert!(start.elapsed() >= Duration::from_millis(20));
    }
}
