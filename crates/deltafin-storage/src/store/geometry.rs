//! What a store holds, numbered and measured. All of it follows from the manifest.
//!
//! An *entry* is present or absent as a whole: an expert, or one form of a spine tensor. A *piece*
//! is placed on drives as a whole: a spine entry is one piece, and an expert is several. Both are
//! numbered with the spine first, by name, and then the experts in order.

use std::ops::Range;

use super::index::record_bytes;
use crate::blob::CHECKED_BLOCK;
use crate::weights::MAX_DIMENSION;
use crate::{Contents, Dtype, Error, ExpertSpec, Result, TensorInfo};

/// Pieces start on multiples of this: Apple's page size, and a multiple of everyone else's.
pub(super) const ALIGN: usize = 16 << 10;
/// With these limits, a store's tables fit in well under 1 GB of memory. K3 has 1.4 million pieces.
const MAX_PIECES: usize = 1 << 23;
const MAX_SPINE_BYTES: u64 = 1 << 40;
const MAX_PIECE_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Form {
    Released,
    Int8,
    Scales,
}

#[derive(Debug)]
struct SpineEntry {
    name: String,
    form: Form,
    len: u64,
    record_at: usize,
}

#[derive(Debug)]
pub(super) struct Geometry {
    pub(super) spec: ExpertSpec,
    pub(super) piece_bytes: usize,
    pub(super) pieces_per_expert: usize,
    spine: Vec<SpineEntry>,
    expert_records_at: usize,
}

impl Geometry {
    /// The size that cuts an expert into equal pieces of at most about `target` bytes.
    pub(super) fn piece_bytes_for(spec: &ExpertSpec, target: usize) -> usize {
        let bytes = spec.expert_bytes();
        bytes.div_ceil(bytes.div_ceil(target)).next_multiple_of(ALIGN)
    }

    pub(super) fn new(contents: &Contents, piece_bytes: usize) -> Result<Self> {
        let too_large = || {
            Error::Invalid(format!(
                "the model is too large for a store, which holds up to {MAX_PIECES} pieces of \
                 up to {MAX_PIECE_BYTES} bytes, and {MAX_SPINE_BYTES} bytes of spine"
            ))
        };
        let released = contents.spine.values().fold(0u64, |all, t| all.saturating_add(t.range.len));
        if released > MAX_SPINE_BYTES
            || !(ALIGN..=MAX_PIECE_BYTES).contains(&piece_bytes)
            || !piece_bytes.is_multiple_of(ALIGN)
        {
            return Err(too_large());
        }
        let tied = !contents.spine.keys().any(|name| name.contains("lm_head"));
        let mut spine = Vec::new();
        let mut record_at = 0;
        for (name, info) in &contents.spine {
            let mut forms = vec![(Form::Released, info.range.len)];
            if has_int8(name, info, tied) {
                forms.push((Form::Int8, info.range.len / 2));
                forms.push((Form::Scales, 2 * info.shape[0] as u64));
            }
            for (form, len) in forms {
                spine.push(SpineEntry { name: name.clone(), form, len, record_at });
                record_at += record_bytes((len as usize).div_ceil(CHECKED_BLOCK));
            }
        }
        let spec = contents.spec.clone();
        let pieces_per_expert = spec.expert_bytes().div_ceil(piece_bytes);
        let geometry =
            Self { spec, piece_bytes, pieces_per_expert, spine, expert_records_at: record_at };
        if geometry.piece_count() > MAX_PIECES { Err(too_large()) } else { Ok(geometry) }
    }

    pub(super) fn spine_entries(&self) -> Range<usize> {
        0..self.spine.len()
    }

    pub(super) fn expert_entries(&self) -> Range<usize> {
        self.spine.len()..self.spine.len() + self.spec.count()
    }

    pub(super) fn entries(&self) -> Range<usize> {
        0..self.expert_entries().end
    }

    /// A tensor's entries, in the order of [`Form`]. Empty if there is no such tensor.
    pub(super) fn tensor(&self, name: &str) -> Range<usize> {
        let start = self.spine.partition_point(|entry| *entry.name < *name);
        start..start + self.spine[start..].iter().take_while(|entry| entry.name == name).count()
    }

    pub(super) fn expert(&self, layer: usize, expert: usize) -> Result<usize> {
        Ok(self.spine.len() + self.spec.index(layer, expert)?)
    }

    /// The tensor that a spine entry is a form of.
    pub(super) fn tensor_of(&self, entry: usize) -> Option<&str> {
        self.spine.get(entry).map(|entry| &*entry.name)
    }

    /// The same, if the entry holds it as released.
    pub(super) fn released_tensor_of(&self, entry: usize) -> Option<&str> {
        self.spine.get(entry).filter(|entry| entry.form == Form::Released).map(|entry| &*entry.name)
    }

    /// The (layer, expert) of an expert's entry.
    pub(super) fn expert_of(&self, entry: usize) -> (usize, usize) {
        let index = entry - self.spine.len();
        (self.spec.layers.start + index / self.spec.experts, index % self.spec.experts)
    }

    /// An entry's name in messages.
    pub(super) fn describe(&self, entry: usize) -> String {
        match self.spine.get(entry) {
            Some(SpineEntry { name, form: Form::Released, .. }) => name.clone(),
            Some(SpineEntry { name, .. }) => format!("the int8 form of {name}"),
            None => {
                let (layer, expert) = self.expert_of(entry);
                format!("expert {expert} of layer {layer}")
            }
        }
    }

    /// The length of a spine entry.
    pub(super) fn spine_len(&self, entry: usize) -> Option<u64> {
        self.spine.get(entry).map(|entry| entry.len)
    }

    pub(super) fn piece_count(&self) -> usize {
        self.spine.len() + self.spec.count() * self.pieces_per_expert
    }

    pub(super) fn pieces(&self, entry: usize) -> Range<usize> {
        match entry.checked_sub(self.spine.len()) {
            None => entry..entry + 1,
            Some(index) => {
                let first = self.spine.len() + index * self.pieces_per_expert;
                first..first + self.pieces_per_expert
            }
        }
    }

    /// The bytes that are set aside for each copy of a piece.
    pub(super) fn room(&self, piece: usize) -> u64 {
        let aligned = |len: u64| len.max(1).next_multiple_of(ALIGN as u64);
        self.spine_len(piece).map_or(self.piece_bytes as u64, aligned)
    }

    /// The bytes that are set aside for one copy of an expert.
    pub(super) fn expert_room(&self) -> usize {
        self.pieces_per_expert * self.piece_bytes
    }

    /// The bytes that are set aside for one copy of everything.
    pub(super) fn total_room(&self) -> u64 {
        let spine: u64 = self.spine_entries().map(|piece| self.room(piece)).sum();
        spine + (self.spec.count() * self.expert_room()) as u64
    }

    /// Where an entry's record lies among the index's records.
    pub(super) fn record(&self, entry: usize) -> Range<usize> {
        let start = |entry: usize| match self.spine.get(entry) {
            Some(entry) => entry.record_at,
            None => {
                let before = entry - self.spine.len();
                self.expert_records_at + before * record_bytes(self.pieces_per_expert)
            }
        };
        start(entry)..start(entry + 1)
    }
}

/// Whether the store keeps a row-int8 form of a tensor: it does for all that a model multiplies
/// by. That includes the embedding only where it is `tied`, and so serves as the head too.
fn has_int8(name: &str, info: &TensorInfo, tied: bool) -> bool {
    let exempt = ["res_proj", "vision_tower", "mm_projector"].iter().any(|n| name.contains(n));
    info.dtype == Dtype::Bf16
        && info.shape.len() == 2
        && info.shape.iter().all(|n| (1..=MAX_DIMENSION).contains(n))
        && !exempt
        && (tied || !name.contains("embed_tokens"))
}
