//! `expert_heat.v1.bin`, in which upstream counts how often each expert is used.

use std::path::Path;

use deltafin_cache::Usage;
use sha2::{Digest, Sha256};

use crate::ExpertSpec;
use crate::files::read_bounded;

const FILE: &str = "expert_heat.v1.bin";
const HEADER_BYTES: usize = 48;

/// The counts only hint, so a file that cannot be used is passed over.
pub(super) fn read(meta: &Path, spec: &ExpertSpec) -> Option<Usage> {
    let path = meta.join(FILE);
    if !path.exists() {
        return None;
    }
    let usage = read_bounded(&path, 64 << 20).ok().and_then(|bytes| decode(&bytes, spec));
    if usage.is_none() {
        warn_once!("{} is damaged or for another model, so it is not used", path.display());
    }
    usage
}

fn decode(bytes: &[u8], spec: &ExpertSpec) -> Option<Usage> {
    let (body, sum) = bytes.split_last_chunk::<32>()?;
    let (header, counts) = body.split_at_checked(HEADER_BYTES)?;
    let words = header.strip_prefix(b"K3HEATv1")?.as_chunks().0[..4].iter();
    let words = words.map(|&word| u32::from_le_bytes(word) as usize);
    if !words.eq([1, spec.layers.start, spec.layers.end - 1, spec.experts])
        || counts.len() != 4 * spec.count()
        || Sha256::digest(body)[..] != sum[..]
    {
        return None;
    }
    let mut usage = Usage::new(spec.layers(), spec.experts);
    for ((layer, expert), &count) in spec.ids().zip(counts.as_chunks().0) {
        usage.add(layer, expert, f32::from_le_bytes(count));
    }
    Some(usage)
}
