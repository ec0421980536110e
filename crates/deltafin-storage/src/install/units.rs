//! A checkpoint as the things that a store takes whole: tensors and experts.

use crate::store::StoreWriter;
use crate::{Contents, Result, ShardRange};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Unit<'a> {
    Tensor(&'a str),
    Expert(usize, usize),
}

impl<'a> Unit<'a> {
    pub(super) fn spine(contents: &'a Contents) -> impl Iterator<Item = Self> {
        contents.spine.keys().map(|name| Self::Tensor(name))
    }

    pub(super) fn all(contents: &'a Contents) -> impl Iterator<Item = Self> {
        Self::spine(contents).chain(contents.spec.ids().map(|(l, e)| Self::Expert(l, e)))
    }

    /// Where its released bytes lie, in order.
    pub(super) fn ranges(self, contents: &Contents) -> Result<Vec<ShardRange>> {
        match self {
            Self::Tensor(name) => Ok(vec![contents.spine[name].range]),
            Self::Expert(layer, expert) => contents.expert_ranges(layer, expert),
        }
    }

    pub(super) fn len(self, contents: &Contents) -> u64 {
        match self {
            Self::Tensor(name) => contents.spine[name].range.len,
            Self::Expert(..) => contents.spec.expert_bytes() as u64,
        }
    }

    pub(super) fn is_in(self, store: &StoreWriter) -> bool {
        match self {
            Self::Tensor(name) => store.has_tensor(name),
            Self::Expert(layer, expert) => store.has_expert(layer, expert),
        }
    }

    pub(super) fn forget(self, store: &StoreWriter) -> Result<()> {
        match self {
            Self::Tensor(name) => store.forget([name], []),
            Self::Expert(layer, expert) => store.forget([], [(layer, expert)]),
        }
    }
}

/// A run of a shard that belongs to one unit.
pub(super) struct Segment<'a> {
    pub(super) unit: Unit<'a>,
    pub(super) range: ShardRange,
    /// Where the run starts within the unit.
    pub(super) within: usize,
}

/// For each shard, its segments in file order.
pub(super) fn segments(contents: &Contents) -> Result<Vec<Vec<Segment<'_>>>> {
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
pub(super) struct Job<'a> {
    pub(super) units: Vec<Unit<'a>>,
    /// One range that holds them all, or the several of a single unit.
    pub(super) ranges: Vec<ShardRange>,
}

/// Joins neighbours into requests of up to `limit` bytes, since hubs ration requests. The spine
/// goes first, and the rest in file order, so that shards are completed one after another.
pub(super) fn jobs<'a>(
    units: &[Unit<'a>],
    contents: &Contents,
    limit: u64,
) -> Result<Vec<Job<'a>>> {
    let single = |&unit: &Unit<'a>| Ok(Job { units: vec![unit], ranges: unit.ranges(contents)? });
    let mut jobs: Vec<_> = units.iter().map(single).collect::<Result<_>>()?;
    jobs.sort_by_key(|job| {
        (matches!(job.units[0], Unit::Expert(..)), job.ranges[0].shard, job.ranges[0].offset)
    });
    jobs.dedup_by(|next, job| match (&mut job.ranges[..], &next.ranges[..]) {
        ([run], [more])
            if (run.shard, run.offset + run.len) == (more.shard, more.offset)
                && run.len + more.len <= limit =>
        {
            run.len += more.len;
            job.units.append(&mut next.units);
            true
        }
        _ => false,
    });
    Ok(jobs)
}
