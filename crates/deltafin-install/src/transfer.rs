//! Moving tensors and experts from the hub into a store.

use deltafin_storage::internal::{CHUNK, Remote, ShardRange, free_space};
use deltafin_storage::store::StoreWriter;
use deltafin_storage::{Error, Result};
use deltafin_sys::file::PositionedIo;
use parking_lot::Mutex;

use crate::TRIES;
use crate::notes::Notes;
use crate::units::{Batch, Unit, batches};

/// How many experts' worth one request asks for.
const RUN: u64 = 8;

/// Something that hands a unit's bytes, in order, to the function that it is given.
type Feed<'a> = &'a mut dyn FnMut(&mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>;

pub(crate) struct Transfer<'a> {
    pub(crate) store: &'a StoreWriter,
    pub(crate) remote: &'a Remote,
    pub(crate) notes: Notes,
    /// Held while a shard is mended.
    pub(crate) mending: Mutex<()>,
    run_bytes: u64,
    /// A store takes a tensor whole or not at all, and K3's reach 2.3 GB. Where there is room,
    /// those longer than a run pass through a file, so that an interruption does not lose them.
    spools: bool,
}

impl<'a> Transfer<'a> {
    pub(crate) fn new(store: &'a StoreWriter, remote: &'a Remote, workers: usize) -> Result<Self> {
        let contents = store.contents();
        let mut lens: Vec<_> = Unit::spine(contents).map(|unit| unit.len(contents)).collect();
        lens.sort_unstable();
        let home = &store.status().drives[0];
        let spine_to_come = (home.planned - home.expert_bytes).saturating_sub(home.used);
        let spooled: u64 = lens.iter().rev().take(workers).sum();
        Ok(Self {
            store,
            remote,
            notes: Notes::in_store(store.dir()),
            mending: Mutex::new(()),
            run_bytes: RUN * contents.spec.expert_bytes() as u64,
            spools: free_space(store.dir())?
                > spine_to_come.saturating_sub(store.preallocated_bytes()) + spooled,
        })
    }

    /// The batches that fetch `units`. The shards that they touch no longer count as checked.
    pub(crate) fn batches<'u>(&self, units: &[Unit<'u>]) -> Result<Vec<Batch<'u>>> {
        let batches = batches(units, self.store.contents(), self.run_bytes)?;
        let mut shards: Vec<_> =
            batches.iter().flat_map(|batch| &batch.ranges).map(|r| r.shard).collect();
        shards.dedup();
        shards.into_iter().try_for_each(|shard| self.notes.set_unchecked(shard))?;
        Ok(batches)
    }

    /// `heard` is told of each byte once, even if it has to be fetched again.
    pub(crate) fn run(&self, batch: &Batch, heard: &dyn Fn(u64)) -> Result<()> {
        let contents = self.store.contents();
        if let [unit] = batch.units[..] {
            return self.retried(unit, self.fetch(unit, heard));
        }
        let mut stream = self.remote.open(&batch.ranges[0])?;
        batch.units.iter().try_for_each(|&unit| {
            // The whole unit is taken first, so that a refusal leaves the stream at the next one.
            let mut bytes = Vec::with_capacity(unit.len(contents) as usize);
            stream.take(unit.len(contents), &mut |more| {
                heard(more.len() as u64);
                bytes.extend_from_slice(more);
                Ok(())
            })?;
            self.retried(unit, self.write(unit, &mut |visit| visit(&bytes)))
        })
    }

    /// Replaces a unit that the store has.
    pub(crate) fn replace(&self, unit: Unit) -> Result<()> {
        let batches = self.batches(&[unit])?;
        unit.forget(self.store)?;
        self.run(&batches[0], &|_| {})
    }

    /// Fetches a unit again if the store refused it in a way that damage on the way explains.
    fn retried(&self, unit: Unit, mut result: Result<()>) -> Result<()> {
        for _ in 1..TRIES {
            let Err(Error::BadScale { .. } | Error::NonFinite { .. } | Error::Differs { .. }) =
                result
            else {
                break;
            };
            unit.forget(self.store)?;
            result = self.fetch(unit, &|_| {});
        }
        result
    }

    fn fetch(&self, unit: Unit, heard: &dyn Fn(u64)) -> Result<()> {
        let ranges = unit.ranges(self.store.contents())?;
        if let (Unit::Tensor(_), [range]) = (unit, &ranges[..])
            && range.len > self.run_bytes
            && self.spools
        {
            return self.fetch_spooled(unit, range, heard);
        }
        self.write(unit, &mut |visit| {
            ranges.iter().try_for_each(|range| {
                self.remote.open(range)?.take(range.len, &mut |bytes| {
                    heard(bytes.len() as u64);
                    visit(bytes)
                })
            })
        })
    }

    fn fetch_spooled(&self, unit: Unit, range: &ShardRange, heard: &dyn Fn(u64)) -> Result<()> {
        let spool = self.notes.spool(range)?;
        self.remote.append(range, &spool, heard)?;
        let written = self.write(unit, &mut |visit| {
            let mut buffer = vec![0; CHUNK.min(range.len as usize)];
            (0..range.len).step_by(CHUNK).try_for_each(|offset| {
                let bytes = &mut buffer[..CHUNK.min((range.len - offset) as usize)];
                spool.file.read_exact_at(bytes, offset).map_err(Error::io("read", spool.part()))?;
                visit(bytes)
            })
        });
        // A full disk is no reason to lose the download.
        if !matches!(written, Err(Error::Io { .. })) {
            spool.discard()?;
        }
        written
    }

    fn write(&self, unit: Unit, feed: Feed) -> Result<()> {
        match unit {
            Unit::Tensor(name) => {
                let mut tensor = self.store.tensor(name)?;
                feed(&mut |bytes| tensor.write(bytes))?;
                tensor.finish()
            }
            Unit::Expert(layer, expert) => {
                let mut bytes = Vec::with_capacity(unit.len(self.store.contents()) as usize);
                feed(&mut |more| {
                    bytes.extend_from_slice(more);
                    Ok(())
                })?;
                self.store.write_expert(layer, expert, &bytes)
            }
        }
    }
}
