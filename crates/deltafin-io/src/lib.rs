//! Direct reads from several drives at once.

mod buffer;
mod error;
mod file;
mod piece;

pub use buffer::AlignedBuf;
pub use error::{Cause, CopyFailure, ReadError};
pub use file::DirectFile;
pub use piece::{Location, Piece, ReadPlan, checksum};

/// Direct reads start and end on multiples of this, in the file and in memory.
pub const BLOCK: usize = 4096;
