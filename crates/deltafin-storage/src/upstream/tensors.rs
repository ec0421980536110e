//! `tensor_inventory_offsets.json`: an install's only record of its tensors' shapes and origins.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::Path;

use deltafin_hub::Digest;
use serde::Deserialize;

use crate::checkpoint::header::Entries;
use crate::files::read_bounded;
use crate::layout::is_file_name;
use crate::{Dtype, Error, Inventory, Result, ShardRange, TensorInfo};

pub(super) const FILE: &str = "tensor_inventory_offsets.json";
/// K3's has 109 MB.
const MAX_BYTES: u64 = 512 << 20;
const PINNED_SHA256: &str = "b287e9659afbfd361b1485721a6703a5bc55bb8399ed074a1e5a29803958b425";

#[derive(Deserialize)]
struct Entry<'a> {
    dtype: Dtype,
    shape: Vec<usize>,
    offsets: [u64; 2],
    #[serde(borrow)]
    shard: Cow<'a, str>,
    hlen: u64,
}

impl Entry<'_> {
    /// Offset and length in the shard, if they agree with the shape.
    fn range(&self) -> Option<(u64, u64)> {
        let [begin, end] = self.offsets;
        let data = self.hlen.checked_add(8)?;
        let sound = end.checked_add(data)? < 1 << 60
            && Some(end.checked_sub(begin)?) == self.dtype.bytes(&self.shape);
        sound.then(|| (data + begin, end - begin))
    }
}

/// Reads the inventory in `meta`, and says whether it is that of the pinned revision.
pub(super) fn read(meta: &Path) -> Result<(Inventory, bool)> {
    let path = meta.join(FILE);
    let bad = |problem: String| {
        Error::Invalid(format!(
            "{} {problem}; restore it with upstream's `deltafin setup-k3 --meta-only`",
            path.display()
        ))
    };
    if !path.exists() {
        return Err(bad("is missing".into()));
    }
    let bytes = read_bounded(&path, MAX_BYTES)?;
    let pinned = Digest::parse(PINNED_SHA256).is_some_and(|digest| digest.matches(&bytes));
    let Entries::<Entry>(entries) =
        serde_json::from_slice(&bytes).map_err(|e| bad(format!("is malformed ({e})")))?;

    // Tensors cover a shard exactly, so the last one's end is its size.
    let mut shards = BTreeMap::<&str, u64>::new();
    let mut ranges = Vec::with_capacity(entries.len());
    for (name, entry) in &entries {
        let range = entry.range().filter(|_| is_file_name(name) && is_file_name(&entry.shard));
        let (offset, len) =
            range.ok_or_else(|| bad(format!("has an impossible entry {name:?}")))?;
        let size = shards.entry(&entry.shard).or_default();
        *size = (offset + len).max(*size);
        ranges.push((offset, len));
    }
    let mut inventory = Inventory::new(&path);
    let shards: BTreeMap<_, _> = (shards.into_iter())
        .map(|(name, bytes)| (name.to_owned(), inventory.add_shard(name, bytes)))
        .collect();
    for ((name, entry), (offset, len)) in entries.into_iter().zip(ranges) {
        let range = ShardRange { shard: shards[&*entry.shard], offset, len };
        inventory
            .add_tensor(&name, TensorInfo { dtype: entry.dtype, shape: entry.shape, range })?;
    }
    Ok((inventory, pinned))
}
