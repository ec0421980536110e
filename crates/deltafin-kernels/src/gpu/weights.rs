//! Matrices where a GPU can read them.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{Result, bail};

use super::Gpu;
use super::catalog::{BF16, INT8, MXFP4};
use super::driver::Buffer;
use crate::matrix::{Encoding, Matrix};

/// Copied parts start on a cache line of any GPU.
const PART_ALIGNMENT: usize = 256;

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

    /// Where they lie in VRAM. Freeing neighbours leaves room for something larger.
    pub fn address(&self) -> u64 {
        self.copy.as_ref().map_or(0, |copy| copy.address())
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
        // A GPU that has failed reads nothing more, and reports it to the next operation.
        let _ = self.wait();
    }
}

impl Gpu {
    /// Opens host memory to this GPU, for [`place`](Self::place).
    ///
    /// # Safety
    /// The pages must stay mapped until the result, and all that was placed in it, is dropped.
    pub unsafe fn register(&self, bytes: &[u8]) -> Result<RegisteredMemory> {
        // SAFETY: the caller's promise, and a `DeviceWeights` waits for the GPU when it is dropped.
        let (buffer, offset) = unsafe { self.0.wrap(bytes) }?;
        let start = bytes.as_ptr().addr();
        Ok(RegisteredMemory { buffer, offset, addresses: start..start + bytes.len() })
    }

    /// Copies `matrices` to this GPU.
    pub fn copy(&self, matrices: &[Matrix<'_>]) -> Result<DeviceWeights> {
        // SAFETY: nothing is read in place, and the copy has ended before the borrow does.
        let placed = unsafe { self.place(matrices, None) }?;
        placed.wait().map(|()| placed)
    }

    /// Uses `matrices` where they lie, if they are in `registered` and this GPU shares memory.
    /// Otherwise it starts copying them, beside whatever the GPU computes.
    ///
    /// # Safety
    /// Their bytes must stay as they are until the result is dropped or, on a GPU with memory of
    /// its own, until [`DeviceWeights::wait`] has returned.
    pub unsafe fn place(
        &self,
        matrices: &[Matrix<'_>],
        registered: Option<&RegisteredMemory>,
    ) -> Result<DeviceWeights> {
        let registered = registered.filter(|_| self.shares_memory());
        let (mut parts, mut len) = (Vec::new(), 0);
        let mut locate = |bytes| {
            let in_place = registered
                .and_then(|registered| registered.find(bytes, self.0.properties().alignment));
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
        // SAFETY: the parts end at `len`. The caller keeps them until `wait`, which dropping calls.
        let copy = (len > 0).then(|| unsafe { self.0.upload(len, &parts) }).transpose()?;
        let spot = |(buffer, at): (Option<&Buffer>, usize)| {
            (Arc::clone(buffer.or(copy.as_ref()).expect("what is not in place was copied")), at)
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
            copy,
            reader: registered.map(|_| self.clone()),
        })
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
