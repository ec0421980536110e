//! A spine tensor on its way into a store, in a few megabytes of memory whatever its size.

use std::fmt;

use deltafin_io::{AlignedBuf, checksum};
use half::f16;

use super::writer::{Mode, StoreWriter};
use crate::blob::{CHECKED_BLOCK, CHUNK};
use crate::int8::quantise;
use crate::scale4::RAW;
use crate::store::format::catalog::padded;
use crate::store::format::geometry::ALIGN;
use crate::store::format::index::Record;
use crate::{Error, Result};

/// Takes a tensor's released bytes in order. Unless it is finished, the tensor stays as it was.
pub struct TensorWriter<'a> {
    released: EntryWriter<'a>,
    int8: Option<Quantiser<'a>>,
}

impl<'a> TensorWriter<'a> {
    pub(crate) fn new(store: &'a StoreWriter, name: &str, mode: Mode) -> Result<Self> {
        let entries = store.tensor_entries(name)?;
        let form = |index| EntryWriter::new(store, entries.start + index, mode);
        let int8 = match entries.len() {
            1 => None,
            _ => Some(Quantiser {
                cols: store.contents().spine[name].shape[1],
                begun: Vec::new(),
                quantised: Vec::new(),
                values: form(1)?,
                scales: form(2)?,
            }),
        };
        Ok(Self { released: form(0)?, int8 })
    }

    /// Takes the next bytes, which may be cut anywhere.
    ///
    /// A matrix with a value that is not finite gives [`Error::NonFinite`].
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.released.write(bytes)?;
        let Some(int8) = &mut self.int8 else { return Ok(()) };
        bytes.chunks(CHUNK).try_for_each(|bytes| int8.write(bytes))
    }

    /// Makes the tensor present.
    pub fn finish(self) -> Result<()> {
        self.released.finish()?;
        self.int8.map_or(Ok(()), |int8| int8.values.finish().and_then(|()| int8.scales.finish()))
    }
}

impl fmt::Debug for TensorWriter<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let EntryWriter { store, entry, .. } = self.released;
        f.debug_tuple("TensorWriter").field(&store.catalog.geometry.describe(entry)).finish()
    }
}

struct Quantiser<'a> {
    cols: usize,
    /// The start of a row whose end has not come yet.
    begun: Vec<u8>,
    quantised: Vec<u8>,
    values: EntryWriter<'a>,
    scales: EntryWriter<'a>,
}

impl Quantiser<'_> {
    fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        let row = 2 * self.cols;
        if !self.begun.is_empty() {
            let (end, rest) = bytes.split_at(bytes.len().min(row - self.begun.len()));
            self.begun.extend(end);
            bytes = rest;
            if self.begun.len() == row {
                let whole = std::mem::take(&mut self.begun);
                self.rows(&whole)?;
            }
        }
        let (rows, rest) = bytes.split_at(bytes.len() / row * row);
        self.begun.extend(rest);
        self.rows(rows)
    }

    fn rows(&mut self, rows: &[u8]) -> Result<()> {
        self.quantised.resize(rows.len() / 2, 0);
        let mut scales = Vec::new();
        if quantise(rows, self.cols, &mut self.quantised, &mut scales).is_none() {
            let catalog = &self.values.store.catalog;
            let tensor = catalog.geometry.tensor_of(self.values.entry).unwrap_or_default();
            let shard = &catalog.contents.shards[catalog.contents.spine[tensor].range.shard];
            return Err(Error::NonFinite {
                path: shard.name.clone().into(),
                tensor: tensor.into(),
            });
        }
        self.values.write(&self.quantised)?;
        self.scales.write(&scales.into_iter().flat_map(f16::to_le_bytes).collect::<Vec<_>>())
    }
}

/// One form of a tensor.
struct EntryWriter<'a> {
    store: &'a StoreWriter,
    entry: usize,
    mode: Mode,
    len: u64,
    /// The entry's checksums, if it is present. No byte that differs from them is written.
    known: Option<Vec<u32>>,
    sums: Vec<u32>,
    buffer: AlignedBuf,
    buffered: usize,
    written: u64,
}

impl<'a> EntryWriter<'a> {
    fn new(store: &'a StoreWriter, entry: usize, mode: Mode) -> Result<Self> {
        let len = store.catalog.geometry.spine_len(entry).unwrap_or(0);
        let buffer = store.allocate((len as usize).next_multiple_of(ALIGN).min(CHUNK))?;
        let known = store.catalog.index.get(entry).map(|record| record.sums);
        Ok(Self {
            store,
            entry,
            mode,
            len,
            known,
            sums: Vec::new(),
            buffer,
            buffered: 0,
            written: 0,
        })
    }

    fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        let given = self.written + (self.buffered + bytes.len()) as u64;
        if given > self.len {
            return Err(self.store.wrong_length(self.entry, given, self.len));
        }
        while !bytes.is_empty() {
            let (now, later) = bytes.split_at(bytes.len().min(CHUNK - self.buffered));
            self.buffer[self.buffered..][..now.len()].copy_from_slice(now);
            self.buffered += now.len();
            bytes = later;
            if self.buffered == CHUNK {
                self.drain()?;
            }
        }
        Ok(())
    }

    fn drain(&mut self) -> Result<()> {
        let Self { store, entry, .. } = *self;
        let first = self.written as usize / CHECKED_BLOCK;
        let sums: Vec<_> =
            self.buffer[..self.buffered].chunks(CHECKED_BLOCK).map(checksum).collect();
        if self.known.as_ref().is_some_and(|known| !known[first..].starts_with(&sums)) {
            return Err(store.differs(entry));
        }
        if self.mode == Mode::Write {
            let bytes = padded(&mut self.buffer, self.buffered);
            store.write_spine_at(entry, self.written, bytes)?;
        }
        self.sums.extend(sums);
        self.written += std::mem::take(&mut self.buffered) as u64;
        Ok(())
    }

    fn finish(mut self) -> Result<()> {
        let given = self.written + self.buffered as u64;
        if given != self.len {
            return Err(self.store.wrong_length(self.entry, given, self.len));
        }
        self.drain()?;
        match self.mode {
            Mode::Compare => Ok(()),
            Mode::Write => self.store.commit(
                self.entry,
                &Record { bases: [RAW; 3], sums: self.sums },
                self.len,
            ),
        }
    }
}
