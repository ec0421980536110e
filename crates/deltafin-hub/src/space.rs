//! Whether a download has room.

use std::path::Path;

use crate::error::at;
use crate::{Error, Result};

/// Refuses `needed` more bytes if they are known not to fit in `dir`.
pub fn check_space(dir: &Path, needed: u64) -> Result<()> {
    match deltafin_sys::disk::free_space(dir).map_err(at(dir))? {
        Some(free) if free < needed => Err(Error::NoSpace { dir: dir.into(), needed, free }),
        _ => Ok(()),
    }
}
