//! Whole experts read one at a time, for copying them. Inference reads through the cache.

use std::path::Path;

use deltafin_cache::{ExpertRead, ExpertSource, MatrixPlace, SourceError};
use deltafin_io::{Outcome, Slot};

use crate::blob::Warned;
use crate::{Error, Result};

/// One thread's means of reading experts from any layout.
pub struct ExpertReader<'a> {
    source: &'a dyn ExpertSource,
    warned: &'a Warned,
    slot: Slot,
}

impl<'a> ExpertReader<'a> {
    pub fn new(source: &'a dyn ExpertSource, warned: &'a Warned) -> Result<Self> {
        let slot = Slot::new(source.slot_bytes())
            .map_err(Error::io("find memory for", Path::new("an expert")))?;
        Ok(Self { source, warned, slot })
    }

    /// An expert's released bytes, as consecutive runs. `None` if it has not been downloaded.
    pub fn read(&mut self, layer: usize, expert: usize) -> Result<Option<Vec<&[u8]>>> {
        let Some(mut read) = self.source.locate(layer, expert).map_err(ours)? else {
            return Ok(None);
        };
        let finished = self.source.readers().read(read.plan, std::mem::take(&mut self.slot));
        (read.plan, self.slot) = (finished.plan, finished.slot);
        if let Outcome::Failed(error) = finished.outcome {
            let what = format!("expert {expert} of layer {layer}");
            return Err(Error::Damaged { what, causes: error.to_string(), repair: REPAIR.into() });
        }
        self.warned.of_copies(&finished.bypassed, REPAIR);
        self.source.finish(layer, expert, &read, &mut self.slot).map_err(ours)?;
        Ok(Some(released(&read, &self.slot)))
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
