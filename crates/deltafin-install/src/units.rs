//! A checkpoint as the things that a store takes whole: tensors and experts.

use deltafin_storage::Result;
use deltafin_storage::internal::{Contents, ShardRange};
use deltafin_storage::store::StoreWriter;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Unit<'a> {
    Tensor(&'a str),
    Expert(usize, usize),
}

impl<'a> Unit<'a> {
    pub(crate) fn spine(contents: &'a Contents) -> impl Iterator<Item = Self> {
        contents.spine.keys().map(|name| Self::Tensor(name))
    }

    pub(crate) fn all(contents: &'a Contents) -> impl Iterator<Item = Self> {
        Self::spine(contents).chain(contents.spec.ids().map(|(l, e)| Self::Expert(l, e)))
    }

    /// Where its released bytes lie, in order.
    pub(crate) fn ranges(self, contents: &Contents) -> Result<Vec<ShardRange>> {
        match self {
            Self::Tensor(name) => Ok(vec![contents.spine[name].range]),
            Self::Expert(layer, expert) => contents.expert_ranges(layer, expert),
        }
    }

    pub(crate) fn len(self, contents: &Contents) -> u64 {
        match self {
            Self::Tensor(name) => contents.spine[name].range.len,
            Self::Expert(..) => contents.spec.expert_bytes() as u64,
        }
    }

    pub(crate) fn is_in(self, store: &StoreWriter) -> bool {
        match self {
            Self::Tensor(name) => store.has_tensor(name),
            Self::Expert(layer, expert) => store.has_expert(layer, expert),
        }
    }

    pub(crate) fn forget(self, store: &StoreWriter) -> Result<()> {
        match self {
            Self::Tensor(name) => store.forget([name], []),
            Self::Expert(layer, expert) => store.forget([], [(layer, expert)]),
        }
    }
}

/// A run of a shard that belongs to one unit.
pub(crate) struct Segment<'a> {
    pub(crate) unit: Unit<'a>,
    pub(crate) range: ShardRange,
    /// Where the run starts within the unit.
    pub(crate) within: usize,
}

/// For each shard, its segments in file order.
pub(crate) fn segments(contents: &Contents) -> Result<Vec<Vec<Segment<'_>>>> {
    let mut shards: Vec<Vec<_>> = contents.shards.iter().map(|_| Vec::new()).collect();
    for unit in Unit::all(contents) {
        let mut within = 0;
        for range in unit.ranges(contents)? {
            shards[range.shard].push(Segment { unit, range, within });
            within += range.len as usize;
        }
    }
    shards.iter_mut().for_each(|shard| shard.sort_by_key(|s| (s.range.offset, s.range.len)));
    Ok(shards)
}

/// Units that one worker fetches together.
pub(crate) struct Batch<'a> {
    pub(crate) units: Vec<Unit<'a>>,
    /// One range that holds them all, or the several of a single unit.
    pub(crate) ranges: Vec<ShardRange>,
}

/// Joins neighbours into requests of up to `limit` bytes, since hubs ration requests. The spine
/// goes first, and the rest in file order, so that shards are completed one after another.
pub(crate) fn batches<'a>(
    units: &[Unit<'a>],
    contents: &Contents,
    limit: u64,
) -> Result<Vec<Batch<'a>>> {
    let single = |&unit: &Unit<'a>| Ok(Batch { units: vec![unit], ranges: unit.ranges(contents)? });
    let mut batches: Vec<_> = units.iter().map(single).collect::<Result<_>>()?;
    batches.sort_by_key(|batch| {
        (matches!(batch.units[0], Unit::Expert(..)), batch.ranges[0].shard, batch.ranges[0].offset)
    });
    batches.dedup_by(|next, batch| match (&mut batch.ranges[..], &next.ranges[..]) {
        ([run], [more])
            if (run.shard, run.offset + run.len) == (more.shard, more.offset)
                && run.len + more.len <= limit =>
        {
            run.len += more.len;
            batch.units.append(&mut next.units);
            true
        }
        _ => false,
    });
    Ok(batches)
}
