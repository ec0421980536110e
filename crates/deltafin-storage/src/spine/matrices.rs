//! Reading matrices into one slot, whether once when a model opens or again for every pass.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use deltafin_io::{Finished, Outcome, Pending, Priority, ReadPlan, Readers, Slot};
use half::f16;
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::{Encoding, non_finite};
use crate::blob::Blob;
use crate::int8::quantise;
use crate::layout::Int8Blobs;
use crate::{Error, Result};

/// A matrix starts on a cache line, so that no vector load straddles two.
const CACHE_LINE: usize = 64;

/// The threads that check and quantise a set's matrices. The global pool would not do: an embedder's
/// sessions may fill it, and wait for these very matrices.
static WORKERS: LazyLock<Option<ThreadPool>> = LazyLock::new(|| {
    let threads = std::thread::available_parallelism().map_or(1, usize::from).max(LEAST_WORKERS);
    ThreadPoolBuilder::new().num_threads(threads).thread_name(|_| "spine".into()).build().ok()
});

/// A worker that quantises waits for its reads, so a few cores need more to keep every drive busy.
const LEAST_WORKERS: usize = 6;

/// Immutable bytes within a slot, which are cheap to share.
#[derive(Clone)]
pub struct Bytes {
    slot: Arc<Slot>,
    range: Range<usize>,
}

impl Bytes {
    /// The slot that they lie in, which can be used again once nothing else holds it.
    pub fn slot(&self) -> &Arc<Slot> {
        &self.slot
    }
}

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        &self.slot[self.range.clone()]
    }
}

impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Bytes({})", self.range.len())
    }
}

/// A row-major matrix of the spine.
#[derive(Clone, Debug)]
pub struct SpineMatrix {
    /// Little-endian BF16 values, or signed bytes.
    pub bytes: Bytes,
    /// For row-int8, what each row's bytes are multiplied by: `f16` values, widened.
    pub row_scales: Option<Vec<f32>>,
}

/// The forms in which one matrix is on disk.
pub(crate) struct MatrixSource {
    pub(crate) name: String,
    pub(crate) cols: usize,
    pub(crate) released: Blob,
    pub(crate) int8: Option<Int8Blobs>,
}

/// A matrix, and its share of the slot. The ranges count from the start of that share.
struct Member {
    source: MatrixSource,
    share: Range<usize>,
    values: Range<usize>,
    scales: Range<usize>,
}

/// Matrices that are read together, in one job that all the drives share.
pub struct MatrixSet {
    readers: Readers,
    encoding: Encoding,
    members: Vec<Member>,
    plan: ReadPlan,
}

impl MatrixSet {
    pub(crate) fn new(readers: &Readers, sources: Vec<MatrixSource>, encoding: Encoding) -> Self {
        let (mut plan, mut members) = (ReadPlan::new(), Vec::new());
        for source in sources {
            let start = plan.slot_bytes();
            let (values, scales) = match (encoding, &source.int8) {
                (Encoding::Bf16, _) => (source.released.add_to(&mut plan), start..start),
                (Encoding::RowInt8, Some(int8)) => {
                    (int8.values.add_to(&mut plan), int8.scales.add_to(&mut plan))
                }
                (Encoding::RowInt8, None) => {
                    let len = source.released.len() as usize / 2;
                    (plan.reserve(len)..start + len, start..start)
                }
            };
            let [values, scales] = [values, scales].map(|at| at.start - start..at.end - start);
            members.push(Member { source, share: start..plan.slot_bytes(), values, scales });
        }
        Self { readers: readers.clone(), encoding, members, plan }
    }

    /// The size of the slot that it needs.
    pub fn slot_bytes(&self) -> usize {
        self.plan.slot_bytes()
    }

    /// Starts reading into `slot`.
    pub fn start(&self, priority: Priority, slot: Slot) -> Pending {
        self.readers.start(priority, self.plan.clone(), slot)
    }

    /// Checks what a job has read, and quantises the matrices that have no row-int8 form on disk.
    /// If the job did not succeed, each matrix is read on its own, which finds the one at fault.
    pub fn finish(&self, finished: Finished) -> Result<Vec<SpineMatrix>> {
        let (slot, row_scales) = self.complete(finished)?;
        Ok(self.share_out(slot, row_scales))
    }

    /// Reads a set of one matrix into memory of its own.
    pub(crate) fn load(&self) -> Result<SpineMatrix> {
        let member = &self.members[0];
        let slot = Slot::new(self.slot_bytes())
            .map_err(Error::io("find memory for", member.source.released.path()))?;
        let (mut slot, row_scales) = self.complete(self.start(Priority::Demand, slot).wait())?;
        // The scales have been widened into memory of their own.
        slot.release_from(member.values.end);
        Ok(self.share_out(slot, row_scales).remove(0))
    }

    fn complete(&self, finished: Finished) -> Result<(Slot, Vec<Option<Vec<f32>>>)> {
        let Finished { mut slot, outcome, bypassed, .. } = finished;
        let is_read = matches!(outcome, Outcome::Read);
        if let Some(member) = self.members.first() {
            member.source.released.warn_of(&bypassed);
        }
        let (mut rest, mut shares) = (&mut slot[..], Vec::new());
        for member in &self.members {
            let (share, after) = rest.split_at_mut(member.share.len());
            shares.push((member, share));
            rest = after;
        }
        let complete = |(member, share): (&Member, &mut [u8])| match self.encoding {
            Encoding::Bf16 => member.complete_bf16(share, is_read).map(|()| None),
            Encoding::RowInt8 => member.complete_int8(share, is_read).map(Some),
        };
        let row_scales: Result<_> = match (shares.len() > 1).then(|| WORKERS.as_ref()).flatten() {
            Some(workers) => workers.install(|| shares.into_par_iter().map(complete).collect()),
            None => shares.into_iter().map(complete).collect(),
        };
        Ok((slot, row_scales?))
    }

    fn share_out(&self, slot: Slot, row_scales: Vec<Option<Vec<f32>>>) -> Vec<SpineMatrix> {
        let slot = Arc::new(slot);
        let matrix = |(member, row_scales): (&Member, _)| {
            let start = member.share.start + member.aligned_start();
            let bytes = Bytes { slot: slot.clone(), range: start..start + member.values.len() };
            SpineMatrix { bytes, row_scales }
        };
        self.members.iter().zip(row_scales).map(matrix).collect()
    }
}

impl Member {
    /// Where the values lie in the end. A checkpoint's tensors land wherever they start in a block.
    fn aligned_start(&self) -> usize {
        self.values.start / CACHE_LINE * CACHE_LINE
    }

    fn complete_bf16(&self, share: &mut [u8], is_read: bool) -> Result<()> {
        accept(&self.source.released, &mut share[self.values.clone()], is_read)?;
        if self.aligned_start() != self.values.start {
            share.copy_within(self.values.clone(), self.aligned_start());
        }
        Ok(())
    }

    /// Returns the row scales.
    fn complete_int8(&self, share: &mut [u8], is_read: bool) -> Result<Vec<f32>> {
        if let Some(int8) = &self.source.int8 {
            match self.accept_int8(int8, share, is_read) {
                // Small weights beside a large one round to zero. The released ones will tell.
                Err(Error::Zeros { .. }) if !int8.is_sidecar => {}
                Err(_) if int8.is_sidecar => int8.warn_of_damage(),
                result => return result,
            }
        }
        let MatrixSource { name, cols, released, .. } = &self.source;
        let mut scales = Vec::new();
        released.stream(2 * cols, |rows| {
            let out = &mut share[scales.len() * cols..][..rows.len() / 2];
            quantise(rows, *cols, out, &mut scales).ok_or_else(|| non_finite(name, released))
        })?;
        Ok(scales.into_iter().map(f16::to_f32).collect())
    }

    fn accept_int8(&self, int8: &Int8Blobs, share: &mut [u8], is_read: bool) -> Result<Vec<f32>> {
        accept(&int8.values, &mut share[self.values.clone()], is_read)?;
        accept(&int8.scales, &mut share[self.scales.clone()], is_read)?;
        let stored = share[self.scales.clone()].as_chunks().0.iter();
        let scales: Vec<_> = stored.map(|&scale| f16::from_le_bytes(scale).to_f32()).collect();
        if !scales.iter().all(|scale| scale.is_finite()) {
            return Err(non_finite(&self.source.name, &int8.scales));
        }
        Ok(scales)
    }
}

/// Checks the bytes of `blob` in `out` if the job has read them, and otherwise reads them.
fn accept(blob: &Blob, mut out: &mut [u8], is_read: bool) -> Result<()> {
    if is_read {
        return blob.check_zeros(out, 0);
    }
    blob.stream(1, |bytes| {
        out.split_off_mut(..bytes.len()).expect("room for the blob").copy_from_slice(bytes);
        Ok(())
    })
}
