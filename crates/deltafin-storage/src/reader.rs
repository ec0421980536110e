//! Whole experts read one at a time, for copying them. Inference reads through the cache.

use std::path::Path;
use std::sync::Arc;

use deltafin_io::{AlignedBuf, Cause, DirectFile, Location, Piece, checksum};

use crate::blob::Warned;
use crate::cache::{ExpertRead, ExpertSource, MatrixPlace, SourceError};
use crate::{Error, Result};

/// One thread's means of reading experts from any layout.
pub(crate) struct ExpertReader<'a> {
    source: &'a dyn ExpertSource,
    warned: &'a Warned,
    slot: AlignedBuf,
    /// The file that was read last, which is likely to be read next.
    file: Option<DirectFile>,
}

impl<'a> ExpertReader<'a> {
    pub(crate) fn new(source: &'a dyn ExpertSource, warned: &'a Warned) -> Result<Self> {
        let slot = AlignedBuf::new(source.slot_bytes())
            .map_err(Error::io("find memory for", Path::new("an expert")))?;
        Ok(Self { source, warned, slot, file: None })
    }

    /// An expert's released bytes, as consecutive runs. `None` if it has not been downloaded.
    pub(crate) fn read(&mut self, layer: usize, expert: usize) -> Result<Option<Vec<&[u8]>>> {
        let Some(read) = self.source.locate(layer, expert).map_err(ours)? else { return Ok(None) };
        for piece in read.plan.pieces() {
            self.read_piece(piece).map_err(|causes| Error::Damaged {
                what: format!("expert {expert} of layer {layer}"),
                causes,
                repair: REPAIR.into(),
            })?;
        }
        self.source.finish(layer, expert, &read, &mut self.slot).map_err(ours)?;
        Ok(Some(released(&read, &self.slot)))
    }

    fn read_piece(&mut self, piece: &Piece) -> Result<(), String> {
        let mut failures: Vec<(&Arc<Path>, Cause)> = Vec::new();
        for copy in &piece.copies {
            let Err(cause) = self.read_copy(piece, copy) else {
                for (path, cause) in failures {
                    self.warned.once(path, &cause.to_string(), REPAIR);
                }
                return Ok(());
            };
            failures.push((&copy.path, cause));
        }
        let causes = failures.iter().map(|(path, cause)| format!("{} {cause}", path.display()));
        Err(causes.collect::<Vec<_>>().join(", and "))
    }

    fn read_copy(&mut self, piece: &Piece, copy: &Location) -> Result<(), Cause> {
        let file = match self.file.take() {
            Some(file) if file.path() == &*copy.path => file,
            _ => DirectFile::open(&copy.path)?,
        };
        let out = &mut self.slot[piece.at..][..piece.len];
        self.file.insert(file).read_exact_at(out, copy.offset)?;
        match piece.checksum {
            Some(sum) if sum != checksum(out) => Err(Cause::Checksum),
            _ => Ok(()),
        }
    }
}

const REPAIR: &str = "run `deltafin verify --repair` on a store, or download any other file again";

fn released<'a>(read: &ExpertRead, slot: &'a [u8]) -> Vec<&'a [u8]> {
    let order = match read.gate {
        MatrixPlace::Mxfp4 { .. } => [&read.gate, &read.down, &read.up],
        MatrixPlace::Bf16(_) => [&read.gate, &read.up, &read.down],
    };
    let ranges = order.into_iter().flat_map(|matrix| match matrix {
        MatrixPlace::Mxfp4 { packed, scales } => vec![packed.clone(), scales.clone()],
        MatrixPlace::Bf16(values) => vec![values.clone()],
    });
    ranges.map(|range| &slot[range]).collect()
}

fn ours(error: SourceError) -> Error {
    error.downcast().map_or_else(|other| Error::Invalid(other.to_string()), |error| *error)
}
