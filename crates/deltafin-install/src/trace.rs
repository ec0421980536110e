//! Counts the experts that a router trace names.

use std::path::Path;

use deltafin_cache::Usage;
use deltafin_storage::Result;
use deltafin_storage::internal::Trace;
use serde::Deserialize;

#[derive(Deserialize)]
struct Record {
    layer: usize,
    ids: Vec<usize>,
}

/// Counts in `usage` every expert that the trace at `path` names. A last line that a killed run
/// left unfinished is passed over.
pub fn read_trace(path: &Path, usage: &mut Usage) -> Result<()> {
    let mut trace = Trace::open(path)?;
    while let Some(Record { layer, ids }) = trace.read()? {
        if !usage.layers().contains(&layer) || ids.iter().any(|&id| id >= usage.experts()) {
            return Err(trace.misfit());
        }
        ids.into_iter().for_each(|id| usage.add(layer, id, 1.0));
    }
    Ok(())
}
