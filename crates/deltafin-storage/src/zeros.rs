//! Runs of zeros that no trained weight has.
//!
//! A download that was preallocated and stopped, or a failing drive, leaves zeros in a file of the
//! right length. Where no hash vouches for the bytes, such a run is all that gives it away.

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use deltafin_sys::file::{allocated_bytes, next_hole};

use crate::TensorInfo;

/// The shortest run that counts in a large tensor. A zeroed block of 4 KiB leaves at least this
/// much in one read, however the reads are cut.
const LONG_RUN: usize = 2048;
/// The same in a small tensor, unless it is smaller still.
const SHORT_RUN: usize = 256;
/// Below this size, even a tensor of nothing but zeros proves little.
const SMALLEST: u64 = 64;
/// A dead neuron or a padding token is a whole row of zeros, and a few may be neighbours.
const DEAD_ROWS: usize = 4;
/// The zeros with which a live row may happen to begin or end.
const SLACK: usize = 32;
/// A vocabulary may end in this many unused rows. K3's has 256 special tokens there.
const UNUSED_TOKENS: usize = 1024;

/// Which zeros one tensor may have.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ZeroRule {
    len: u64,
    row: usize,
    /// From this byte on, any zeros are padding.
    padding: u64,
}

impl ZeroRule {
    /// For `len` bytes in `rows` rows, without padding.
    pub(crate) fn matrix(len: usize, rows: usize) -> Self {
        Self { len: len as u64, row: (len / rows.max(1)).max(1), padding: len as u64 }
    }

    /// For a tensor of the spine, in a form that has `len` bytes.
    pub(crate) fn tensor(name: &str, info: &TensorInfo, len: u64) -> Self {
        let outer = &info.shape[..info.shape.len().saturating_sub(1)];
        let rows = outer.iter().fold(1usize, |rows, &n| rows.saturating_mul(n));
        let mut rule = Self::matrix(len as usize, rows);
        if name.contains("embed_tokens") || name.contains("lm_head") {
            rule.padding -= (UNUSED_TOKENS.min(rows / 8) * rule.row) as u64;
        }
        // These start as zeros, and stay so where no gradient reaches them: the first layer has no
        // earlier output to weigh, and a drafter has rows for tokens that it has never met.
        if name.contains("layers.0.") && name.contains("res_proj") || name.contains("markov_head") {
            rule.padding = 0;
        }
        // It has one value a head, and is padded with zeros to the length of a head.
        if name.ends_with("A_log") {
            rule.padding = len / 2;
        }
        rule
    }

    fn shortest_run(&self) -> usize {
        (self.len as usize / 8).clamp(SHORT_RUN, LONG_RUN).min(self.len as usize)
    }

    /// The rows around `row` that must be read to tell a few dead rows from damage.
    pub(crate) fn around(&self, row: usize) -> Range<u64> {
        let end = ((row + DEAD_ROWS + 1) * self.row) as u64;
        (row.saturating_sub(DEAD_ROWS) * self.row) as u64..end.min(self.len)
    }

    /// Whether `bytes`, which start at `offset` of the tensor, hold a run that it cannot have.
    ///
    /// This looks at one word in every [`LONG_RUN`] bytes, and further only where that is zero.
    pub(crate) fn is_broken_by(&self, bytes: &[u8], offset: u64) -> bool {
        if self.len < SMALLEST {
            return false;
        }
        let bytes = &bytes[..bytes.len().min(self.padding.saturating_sub(offset) as usize)];
        let shortest = self.shortest_run();
        let mut at = 0;
        while let Some(word) = bytes.get(at..).and_then(<[u8]>::first_chunk::<8>) {
            if *word == [0; 8] {
                let start = bytes[..at].iter().rposition(|&byte| byte != 0).map_or(0, |i| i + 1);
                let rest = bytes[at..].iter().position(|&byte| byte != 0);
                let end = rest.map_or(bytes.len(), |len| at + len);
                if end - start >= shortest && !self.is_dead_rows(start..end, bytes.len(), offset) {
                    return true;
                }
                at = end;
            }
            at += shortest - 8;
        }
        false
    }

    /// A run that reaches either end of the `seen` bytes may go on to the end of its row.
    fn is_dead_rows(&self, run: Range<usize>, seen: usize, offset: u64) -> bool {
        let past_row = |at: usize| ((offset + at as u64) % self.row as u64) as usize;
        let starts_row = run.start == 0 || (self.row - past_row(run.start)) % self.row <= SLACK;
        let ends_row = run.end == seen || past_row(run.end) <= SLACK;
        starts_row
            && ends_row
            && run.len() <= DEAD_ROWS * self.row + 2 * SLACK
            && self.len > self.row as u64
    }

    /// The most zeros in a row that `range` of the tensor can hold.
    fn most_zeros(&self, range: Range<u64>) -> u64 {
        let dead = if self.len > self.row as u64 { (DEAD_ROWS * self.row) as u64 } else { 0 };
        let weights = range.end.min(self.padding).saturating_sub(range.start);
        range.end - range.start - weights + weights.min(dead)
    }
}

/// The first hole in a file that is too large to be weights. Some file systems and copying tools
/// store any zeros as holes, so what the file's `tensors` may have is allowed, and one block more.
///
/// `tensors` are the place of each in the file, and its rule.
pub(crate) fn find_hole(path: &Path, tensors: &[(u64, ZeroRule)]) -> Option<Range<u64>> {
    let file = File::open(path).ok()?;
    let (len, mut at) = (file.metadata().ok()?.len(), 0);
    while at < len {
        let Range { start, end } = next_hole(&file, at).ok()?;
        let mut allowed = deltafin_io::BLOCK as u64;
        for (offset, rule) in tensors {
            let [from, to] = [start, end].map(|at| at.saturating_sub(*offset).min(rule.len));
            allowed += rule.most_zeros(from..to);
        }
        if end.saturating_sub(start) > allowed {
            return Some(start..end);
        }
        at = end.max(at + 1);
    }
    None
}

/// Whether a file that holds one tensor or expert has such a hole. An install has 85,000 of these,
/// so one whose blocks add up to its length is not opened.
pub(crate) fn has_hole(path: &Path, metadata: &std::fs::Metadata, rule: Option<ZeroRule>) -> bool {
    allocated_bytes(metadata) < metadata.len()
        && find_hole(path, rule.map(|rule| (0, rule)).as_slice()).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Dtype, ShardRange};

    /// K3's rows have 14,336 bytes.
    const ROW: usize = 2 * 7168;

    fn is_refused(name: &str, shape: &[usize], zeros: Range<usize>, read_bytes: usize) -> bool {
        let len = 2 * shape.iter().product::<usize>();
        let range = ShardRange { shard: 0, offset: 0, len: len as u64 };
        let info = TensorInfo { dtype: Dtype::Bf16, shape: shape.to_vec(), range };
        let (rule, mut bytes) = (ZeroRule::tensor(name, &info, range.len), vec![0x3c; len]);
        bytes[zeros].fill(0);
        let mut reads = bytes.chunks(read_bytes).enumerate();
        reads.any(|(index, read)| rule.is_broken_by(read, (index * read_bytes) as u64))
    }

    #[test]
    fn any_zeroed_block_of_a_matrix_is_noticed() {
        for start in (100..31 * ROW).step_by(1237) {
            assert!(is_refused("q_proj.weight", &[32, 7168], start..start + 4096, 1 << 20));
        }
        assert!(is_refused("q_proj.weight", &[32, 7168], 3 * ROW..8 * ROW, 1 << 20));
        assert!(is_refused("norm.weight", &[7168], 0..ROW, 1 << 20));
        assert!(is_refused("layers.10.mlp_res_proj.weight", &[1, 7168], 0..ROW, 1 << 20));
        assert!(is_refused("gate.e_score_correction_bias", &[1792], 0..3584, 1 << 20));
        assert!(is_refused("A_log", &[256], 0..512, 1 << 20));
    }

    #[test]
    fn dead_rows_and_padding_are_not_damage_however_the_reads_are_cut() {
        for read_bytes in [1 << 20, 50_000, 4096] {
            for (name, shape, zeros) in [
                ("q_proj.weight", &[32, 7168][..], 3 * ROW - 3..7 * ROW + 1),
                ("embed_tokens.weight", &[128, 7168], 0..ROW),
                ("embed_tokens.weight", &[128, 7168], 112 * ROW..128 * ROW),
                ("layers.0.self_attention_res_proj.weight", &[1, 7168], 0..ROW),
                ("A_log", &[256], 384..512),
            ] {
                assert!(!is_refused(name, shape, zeros, read_bytes), "{name}");
            }
        }
    }
}
