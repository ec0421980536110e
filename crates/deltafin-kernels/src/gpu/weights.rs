//! Matrices where a GPU can read them.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use candle_core::{Result, bail};

use super::catalog::{BF16, INT8, MXFP4};
use super::driver::Buffer;
use super::{Gpu, VramSlot};
use crate::matrix::{Encoding, Matrix};

/// Copied parts start on a cache line of any GPU.
pub(super) const PART_ALIGNMENT: usize = 256;

/// Where one matrix lies: a buffer and an offset for each of its two parts.
#[derive(Clone)]
pub(crate) struct Place {
    pub(super) format: usize,
    pub(super) rows: usize,
    pub(super) cols: usize,
    pub(super) row_bytes: usize,
    pub(super) weights: (Buffer, usize),
    pub(super) scales: (Buffer, usize),
}

/// What registered memory holds. A GPU may keep the two resident apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    /// Weights that every token uses.
    Spine,
    /// The slots of the expert cache.
    Experts,
}

/// Host memory that a GPU reads in place or, if it has memory of its own, copies from at full speed.
pub struct RegisteredMemory {
    buffer: Buffer,
    offset: usize,
    addresses: Range<usize>,
}

/// Matrices that a GPU can compute on. Dropping this [waits](Self::wait).
pub struct DeviceWeights {
    places: Vec<Place>,
    copy: Option<Buffer>,
    /// The GPU, if it reads some of them from host memory.
    reader: Option<Gpu>,
    pub(super) slot: Option<Arc<VramSlot>>,
}

impl DeviceWeights {
    /// One of the matrices, in the order in which they were given. Only its GPU can use it.
    pub fn matrix(&self, index: usize) -> Matrix<'_> {
        let place = &self.places[index];
        let encoding = match place.format {
            BF16 => Encoding::Bf16,
            INT8 => Encoding::Int8(&[]),
            _ => Encoding::Mxfp4(&[]),
        };
        Matrix { rows: place.rows, cols: place.cols, bytes: &[], encoding, place: Some(place) }
    }

    /// The number of their [slot](VramSlot), if they lie in one.
    pub fn slot(&self) -> Option<usize> {
        self.slot.as_ref().map(|slot| slot.number())
    }

    /// Has [`wait`](Self::wait), and so dropping this, leave queued kernels out of account.
    ///
    /// # Safety
    /// The caller must itself keep this, and the bytes that it reads in place, until the last kernel that
    /// uses it has finished.
    pub unsafe fn leave_waiting_to_caller(&mut self) {
        self.reader = None;
    }

    /// Waits until the GPU has let go of the host's bytes: it has copied them, or has finished all
    /// the work that is queued.
    pub fn wait(&self) -> Result<()> {
        self.copy.iter().try_for_each(|copy| copy.wait())?;
        self.reader.iter().try_for_each(|gpu| gpu.fence()?.wait())
    }
}

impl Drop for DeviceWeights {
    fn drop(&mut self) {
        // A GPU reads nothing more for work that has failed, and the owner of that work learns of it.
        let _ = self.wait();
    }
}

impl Gpu {
    /// Opens host memory to this GPU, for [`place`](Self::place).
    ///
    /// # Safety
    /// The pages must stay mapped until the result, and all that was placed in it, is dropped.
    pub unsafe fn register(
        &self,
        bytes: *const [u8],
        contents: Contents,
    ) -> Result<RegisteredMemory> {
        // SAFETY: the caller's promise, and a `DeviceWeights` waits for the GPU when it is dropped.
        let (buffer, offset) = unsafe { self.driver.wrap(bytes, contents) }?;
        let start = bytes.addr();
        Ok(RegisteredMemory { buffer, offset, addresses: start..start + bytes.len() })
    }

    /// How many neighbouring read slots are best [registered](Self::register) as one.
    pub fn slots_in_a_buffer(&self) -> usize {
        self.driver.properties().slots_in_a_buffer
    }

    /// Makes all that has been registered resident now, and not at its first use.
    pub fn wire(&self) {
        self.driver.wire();
    }

    /// Copies `matrices` to memory of their own on this GPU.
    pub fn copy(&self, matrices: &[Matrix<'_>]) -> Result<DeviceWeights> {
        let placed = self.arrange(matrices, None, |len, parts| {
            // SAFETY: the buffer is new, and the copy ends before the borrow of the parts does.
            Ok((unsafe { self.driver.fill(&self.reserve(len)?, parts) }?, 0))
        })?;
        placed.wait().map(|()| placed)
    }

    /// Uses `matrices` where they lie, if they are in `registered` and this GPU shares memory. It
    /// copies the parts that it cannot use there.
    ///
    /// # Safety
    /// Their bytes must stay as they are until the result is dropped.
    pub unsafe fn place(
        &self,
        matrices: &[Matrix<'_>],
        registered: Option<&RegisteredMemory>,
    ) -> Result<DeviceWeights> {
        self.arrange(matrices, registered.filter(|_| self.shares_memory()), |len, parts| {
            // SAFETY: the caller keeps the parts until `wait`, which dropping calls.
            Ok((self.with_room(len, || unsafe { self.driver.upload(len, parts) })?, 0))
        })
    }

    /// `copy` is given the parts that are not used in place, and the length at which they end. It
    /// returns a buffer with them, and where in it they start.
    pub(super) fn arrange(
        &self,
        matrices: &[Matrix<'_>],
        registered: Option<&RegisteredMemory>,
        copy: impl FnOnce(usize, &[(usize, &[u8])]) -> Result<(Buffer, usize)>,
    ) -> Result<DeviceWeights> {
        let (mut parts, mut len) = (Vec::new(), 0);
        let mut locate = |bytes| {
            let in_place = registered
                .and_then(|registered| registered.find(bytes, self.driver.properties().alignment));
            in_place.map(|(buffer, at)| (Some(buffer), at)).unwrap_or_else(|| {
                let at = len;
                parts.push((at, bytes));
                len = (at + <[u8]>::len(bytes)).next_multiple_of(PART_ALIGNMENT);
                (None, at)
            })
        };
        let mut found = Vec::new();
        for matrix in matrices {
            if matrix.place.is_some() || matrix.bytes.len() >= u32::MAX as usize {
                bail!("a matrix for a GPU must be in host memory, and smaller than 4 GiB");
            }
            let weights = locate(matrix.bytes);
            found.push(match matrix.encoding {
                Encoding::Bf16 => (BF16, weights, weights),
                Encoding::Int8(scales) => (INT8, weights, locate(bytemuck::cast_slice(scales))),
                Encoding::Mxfp4(scales) => (MXFP4, weights, locate(scales)),
            });
        }
        let copy = (len > 0).then(|| copy(len, &parts)).transpose()?;
        let spot = |(buffer, at): (Option<&Buffer>, usize)| match (buffer, &copy) {
            (Some(buffer), _) => (Arc::clone(buffer), at),
            (None, Some((copy, start))) => (Arc::clone(copy), start + at),
            (None, None) => unreachable!("what is not in place was copied"),
        };
        let places = matrices.iter().zip(found).map(|(matrix, (format, weights, scales))| Place {
            format,
            rows: matrix.rows,
            cols: matrix.cols,
            row_bytes: matrix.row_bytes(),
            weights: spot(weights),
            scales: spot(scales),
        });
        Ok(DeviceWeights {
            places: places.collect(),
            copy: copy.map(|(buffer, _)| buffer),
            reader: registered.map(|_| self.clone()),
            slot: None,
        })
    }

    /// The seconds that a byte of weights takes from registered memory to this GPU.
    pub(crate) fn time_uploads(&self) -> Result<f64> {
        let len = (self.free_memory()? as usize / 4).clamp(64, 32 << 20) / 64 * 64;
        let mut bytes = memmap2::MmapMut::map_anon(len)?;
        bytes.fill(0);
        // SAFETY: the mapping is dropped last. Memory that cannot be registered is uploaded as it is.
        let _registered = unsafe { self.register(&bytes[..], Contents::Experts) };
        let buffer = self.reserve(len)?;
        let mut least = Duration::MAX;
        for _ in 0..4 {
            let start = Instant::now();
            // SAFETY: nothing reads the buffer, and the bytes outlast the wait.
            unsafe { self.driver.fill(&buffer, &[(0, &bytes)]) }?.wait()?;
            least = least.min(start.elapsed());
        }
        Ok(least.as_secs_f64().max(1e-9) / len as f64)
    }

    /// Where `matrix` lies. One in host memory is copied for this use alone.
    pub(super) fn locate<'a>(&self, matrix: Matrix<'a>) -> Result<Cow<'a, Place>> {
        match matrix.place {
            Some(place) => Ok(Cow::Borrowed(place)),
            None => Ok(Cow::Owned(self.copy(&[matrix])?.places[0].clone())),
        }
    }
}

impl RegisteredMemory {
    fn find(&self, bytes: &[u8], alignment: usize) -> Option<(&Buffer, usize)> {
        let start = bytes.as_ptr().addr();
        let inside = self.addresses.start <= start && start + bytes.len() <= self.addresses.end;
        (inside && start.is_multiple_of(alignment))
            .then(|| (&self.buffer, self.offset + start - self.addresses.start))
    }
}
