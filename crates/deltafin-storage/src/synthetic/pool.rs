//! A few random experts that stand for all of a model's.

use std::ops::Range;

use deltafin_cache::{ExpertRead, ExpertSource, SourceError};
use deltafin_io::{BLOCK, Check, Location, ReadError, ReadPlan, Readers, checksum};

use crate::ExpertSpec;
use crate::random::Random;

/// As in a store.
const PIECE_TARGET: usize = 1 << 20;
/// With this scale or the next, an expert's output is about as large as its input.
const LEAST_SCALE: u8 = 119;
pub(super) const REMEDY: &str =
    "what was read is not what had just been written, so check that drive, its cable and the RAM";

/// Experts that are mapped onto a pool in turn. The cache tells them all apart, so each miss is a
/// read, which is checked piece by piece.
pub struct Pool {
    spec: ExpertSpec,
    readers: Readers,
    /// For each expert of the pool, the place and checksum of each piece.
    members: Vec<Vec<(Location, u32)>>,
}

impl Pool {
    /// `members` has the place and checksum of each piece of each expert in the pool. It is not empty.
    pub fn new(spec: ExpertSpec, readers: Readers, members: Vec<Vec<(Location, u32)>>) -> Self {
        Self { spec, readers, members }
    }

    /// The length of every piece of an expert but the last.
    pub fn piece_bytes(spec: &ExpertSpec) -> usize {
        let bytes = spec.expert_bytes();
        bytes.div_ceil(bytes.div_ceil(PIECE_TARGET)).next_multiple_of(BLOCK)
    }

    /// Writes the pool's expert with this `index` to `bytes`, which are one expert long, and returns
    /// the checksum of each piece.
    pub fn fill(spec: &ExpertSpec, index: usize, bytes: &mut [u8]) -> Vec<u32> {
        Random::apart(index as u64).fill(bytes);
        for matrix in bytes.chunks_mut(spec.weight_bytes() + spec.scale_bytes()) {
            for scale in &mut matrix[spec.weight_bytes()..] {
                *scale = LEAST_SCALE + *scale % 2;
            }
        }
        bytes.chunks(Self::piece_bytes(spec)).map(checksum).collect()
    }
}

impl ExpertSource for Pool {
    fn layers(&self) -> Range<usize> {
        self.spec.layers()
    }

    fn experts(&self) -> usize {
        self.spec.experts()
    }

    fn expert_bytes(&self) -> usize {
        self.spec.expert_bytes()
    }

    fn slot_bytes(&self) -> usize {
        self.expert_bytes().next_multiple_of(BLOCK)
    }

    fn readers(&self) -> &Readers {
        &self.readers
    }

    fn locate(&self, layer: usize, expert: usize) -> Result<Option<ExpertRead>, SourceError> {
        let pieces = &self.members[(layer * self.experts() + expert) % self.members.len()];
        let (mut plan, step) = (ReadPlan::new(), Self::piece_bytes(&self.spec));
        let mut left = self.expert_bytes();
        for (place, sum) in pieces {
            plan.push(left.min(step), Check::Whole(*sum), vec![place.clone()]);
            left -= left.min(step);
        }
        let (mut parts, mut start) = (Vec::new(), 0);
        for len in self.spec.part_bytes() {
            parts.push(start..start + len);
            start += len;
        }
        Ok(Some(self.spec.read(plan, &parts)))
    }

    fn finish(
        &self,
        _: usize,
        _: usize,
        read: &ExpertRead,
        slot: &mut [u8],
    ) -> Result<(), SourceError> {
        match read.has_nan_scale(slot) {
            true => Err(format!("a synthetic expert has a scale of 255; {REMEDY}").into()),
            false => Ok(()),
        }
    }

    fn remedy(&self, _: &ReadError) -> String {
        REMEDY.into()
    }
}
