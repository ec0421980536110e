//! The embedding, which stays on disk.

use std::fmt;

use deltafin_io::Slot;
use parking_lot::Mutex;

use super::non_finite;
use crate::blob::Blob;
use crate::int8::widen;
use crate::{Error, Result};

/// Rows that are read at once: enough to keep every drive busy, in 4 MB at most for K3.
const ROWS_PER_JOB: usize = 32;

/// A BF16 matrix that stays on disk, and whose rows are read as they are needed.
pub struct Table {
    name: String,
    blob: Blob,
    rows: usize,
    cols: usize,
    scratch: Mutex<Slot>,
}

impl Table {
    pub(crate) fn new(name: &str, blob: Blob, rows: usize, cols: usize) -> Self {
        Self { name: name.to_owned(), blob, rows, cols, scratch: Mutex::default() }
    }

    /// Appends the rows with these numbers to `out`, widened.
    pub fn read_rows(&self, ids: &[u32], out: &mut Vec<f32>) -> Result<()> {
        let Self { name, rows, cols, blob, .. } = self;
        if let Some(id) = ids.iter().find(|&&id| id as usize >= *rows) {
            return Err(Error::Invalid(format!("{name} has {rows} rows, so it has no row {id}")));
        }
        let (mut scratch, row_bytes) = (self.scratch.lock(), 2 * *cols as u64);
        let range = |&id: &u32| u64::from(id) * row_bytes..(u64::from(id) + 1) * row_bytes;
        let (jobs, mut left) =
            (ids.chunks(ROWS_PER_JOB).map(|ids| ids.iter().map(range)), ids.iter());
        blob.read_jobs(&mut scratch, jobs, |bytes| {
            if let Some(&id) = left.next().filter(|_| bytes.iter().all(|&byte| byte == 0)) {
                blob.check_zeros_around(id as usize)?;
            }
            let start = out.len();
            out.extend(bytes.as_chunks().0.iter().copied().map(widen));
            // Without an early exit, so that it vectorises.
            let is_bad =
                out[start..].iter().fold(false, |is_bad, value| is_bad | !value.is_finite());
            if is_bad { Err(non_finite(name, blob)) } else { Ok(()) }
        })
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Table({}, {} x {})", self.name, self.rows, self.cols)
    }
}
