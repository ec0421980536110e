//! Router traces: one JSON object a line, of which we need `layer` and `ids`.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use serde::Deserialize;

use crate::cache::Usage;
use crate::{Error, Result};

const MAX_LINE: u64 = 1 << 20;

#[derive(Deserialize)]
struct Record {
    layer: usize,
    ids: Vec<usize>,
}

/// Counts in `usage` every expert that the trace at `path` names. A last line that a killed run
/// left unfinished is passed over.
pub fn read_trace(path: &Path, usage: &mut Usage) -> Result<()> {
    let mut file = BufReader::new(File::open(path).map_err(Error::io("open", path))?);
    let mut line = Vec::new();
    for number in 1.. {
        line.clear();
        let read = (&mut file).take(MAX_LINE).read_until(b'\n', &mut line);
        let len = read.map_err(Error::io("read", path))? as u64;
        let is_last = !line.ends_with(b"\n") && len < MAX_LINE;
        let fits = |Record { layer, ids }: &Record| {
            usage.layers().contains(layer) && ids.iter().all(|&id| id < usage.experts())
        };
        match serde_json::from_slice(&line) {
            Ok(record) if fits(&record) => {
                record.ids.iter().for_each(|&id| usage.add(record.layer, id, 1.0));
            }
            Err(error) if is_last && error.is_eof() => break,
            Err(_) if line.trim_ascii().is_empty() => {}
            _ => {
                return Err(Error::Invalid(format!(
                    "line {number} of {} is not a route of this model; name a file that \
                     `--router-trace` wrote for it",
                    path.display()
                )));
            }
        }
    }
    Ok(())
}
