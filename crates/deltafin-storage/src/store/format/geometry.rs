//! What a store holds, numbered and measured. All of it follows from the manifest.
//!
//! An *entry* is present or absent as a whole: an expert, or one form of a spine tensor. A *piece*
//! is placed on drives as a whole: an expert or a large tensor is several pieces. Both are
//! numbered with the spine first, by name, and then the experts in order.

use std::ops::Range;

use super::index::record_bytes;
use crate::blob::CHECKED_BLOCK;
use crate::weights::MAX_DIMENSION;
use crate::{Contents, Dtype, Error, ExpertSpec, Result, TensorInfo};

/// Pieces start on multiples of this: Apple's page size, and a multiple of everyone else's.
pub(crate) const ALIGN: usize = 16 << 10;
/// With these limits, a store's tables fit in well under 1 GB of memory. K3 has 1.4 million pieces.
const MAX_PIECES: usize = 1 << 23;
const MAX_SPINE_BYTES: u64 = 1 << 40;
const MAX_PIECE_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Form {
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
    pieces: Range<usize>,
}

#[derive(Debug)]
pub(crate) struct Geometry {
    pub(crate) spec: ExpertSpec,
    pub(crate) piece_bytes: usize,
    pub(crate) pieces_per_expert: usize,
    /// The length of all but the last piece of a spine entry.
    pub(crate) spine_piece_bytes: u64,
    spine: Vec<SpineEntry>,
    /// The length of each piece of the spine.
    spine_piece_lens: Vec<u64>,
    expert_records_at: usize,
}

impl Geometry {
    /// The size that cuts an expert into equal pieces of at most about `target` bytes.
    pub(crate) fn piece_bytes_for(spec: &ExpertSpec, target: usize) -> usize {
        let bytes = spec.expert_bytes();
        bytes.div_ceil(bytes.div_ceil(target)).next_multiple_of(ALIGN)
    }

    /// The size of the spine's pieces in a new store. They are read in long runs, so they can be larger.
    pub(crate) fn spine_piece_bytes_for(target: usize) -> usize {
        (4 * target).next_multiple_of(CHECKED_BLOCK)
    }

    /// Without `spine_piece_bytes`, each spine entry is one piece.
    pub(crate) fn new(
        contents: &Contents,
        piece_bytes: usize,
        spine_piece_bytes: Option<usize>,
    ) -> Result<Self> {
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
            || spine_piece_bytes
                .is_some_and(|bytes| bytes == 0 || !bytes.is_multiple_of(CHECKED_BLOCK))
        {
            return Err(too_large());
        }
        let tied = !contents.spine.keys().any(|name| name.contains("lm_head"));
        let spine_piece_bytes =
            spine_piece_bytes.map_or(MAX_SPINE_BYTES, |bytes| MAX_SPINE_BYTES.min(bytes as u64));
        let (mut spine, mut spine_piece_lens) = (Vec::new(), Vec::new());
        let mut record_at = 0;
        for (name, info) in &contents.spine {
            let mut forms = vec![(Form::Released, info.range.len)];
            if has_int8(name, info, tied) {
                forms.push((Form::Int8, info.range.len / 2));
                forms.push((Form::Scales, 2 * info.shape[0] as u64));
            }
            for (form, len) in forms {
                let first = spine_piece_lens.len();
                for start in (0..len.max(1)).step_by(spine_piece_bytes as usize) {
                    if spine_piece_lens.len() == MAX_PIECES {
                        return Err(too_large());
                    }
                    spine_piece_lens.push(spine_piece_bytes.min(len - start));
                }
                let pieces = first..spine_piece_lens.len();
                spine.push(SpineEntry { name: name.clone(), form, len, record_at, pieces });
                record_at += record_bytes((len as usize).div_ceil(CHECKED_BLOCK));
            }
        }
        let spec = contents.spec.clone();
        let pieces_per_expert = spec.expert_bytes().div_ceil(piece_bytes);
        let geometry = Self {
            spec,
            piece_bytes,
            pieces_per_expert,
            spine_piece_bytes,
            spine,
            spine_piece_lens,
            expert_records_at: record_at,
        };
        if geometry.piece_count() > MAX_PIECES { Err(too_large()) } else { Ok(geometry) }
    }

    pub(crate) fn spine_entries(&self) -> Range<usize> {
        0..self.spine.len()
    }

    pub(crate) fn expert_entries(&self) -> Range<usize> {
        self.spine.len()..self.spine.len() + self.spec.count()
    }

    pub(crate) fn entries(&self) -> Range<usize> {
        0..self.expert_entries().end
    }

    /// A tensor's entries, in the order of [`Form`]. Empty if there is no such tensor.
    pub(crate) fn tensor(&self, name: &str) -> Range<usize> {
        let start = self.spine.partition_point(|entry| *entry.name < *name);
        start..start + self.spine[start..].iter().take_while(|entry| entry.name == name).count()
    }

    pub(crate) fn expert(&self, layer: usize, expert: usize) -> Result<usize> {
        Ok(self.spine.len() + self.spec.index(layer, expert)?)
    }

    /// The tensor that a spine entry is a form of.
    pub(crate) fn tensor_of(&self, entry: usize) -> Option<&str> {
        self.spine.get(entry).map(|entry| &*entry.name)
    }

    /// The same, if the entry holds it as released.
    pub(crate) fn released_tensor_of(&self, entry: usize) -> Option<&str> {
        self.spine.get(entry).filter(|entry| entry.form == Form::Released).map(|entry| &*entry.name)
    }

    /// The (layer, expert) of an expert's entry.
    pub(crate) fn expert_of(&self, entry: usize) -> (usize, usize) {
        let index = entry - self.spine.len();
        (self.spec.layers.start + index / self.spec.experts, index % self.spec.experts)
    }

    /// An entry's name in messages.
    pub(crate) fn describe(&self, entry: usize) -> String {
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
    pub(crate) fn spine_len(&self, entry: usize) -> Option<u64> {
        self.spine.get(entry).map(|entry| entry.len)
    }

    pub(crate) fn spine_pieces(&self) -> Range<usize> {
        0..self.spine_piece_lens.len()
    }

    pub(crate) fn piece_count(&self) -> usize {
        self.spine_pieces().end + self.spec.count() * self.pieces_per_expert
    }

    pub(crate) fn pieces(&self, entry: usize) -> Range<usize> {
        match entry.checked_sub(self.spine.len()) {
            None => self.spine[entry].pieces.clone(),
            Some(index) => {
                let first = self.spine_pieces().end + index * self.pieces_per_expert;
                first..first + self.pieces_per_expert
            }
        }
    }

    /// The bytes that are set aside for each copy of a piece.
    pub(crate) fn room(&self, piece: usize) -> u64 {
        match self.spine_piece_lens.get(piece) {
            Some(&len) => len.max(1).next_multiple_of(ALIGN as u64),
            None => self.piece_bytes as u64,
        }
    }

    /// The bytes that are set aside for one copy of an expert.
    pub(crate) fn expert_room(&self) -> usize {
        self.pieces_per_expert * self.piece_bytes
    }

    /// The bytes that are set aside for one copy of everything.
    pub(crate) fn total_room(&self) -> u64 {
        let spine: u64 = self.spine_pieces().map(|piece| self.room(piece)).sum();
        spine + (self.spec.count() * self.expert_room()) as u64
    }

    /// Where an entry's record lies among the index's records.
    pub(crate) fn record(&self, entry: usize) -> Range<usize> {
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
