//! The expert cache: finds experts in memory, or reads them from the drives.

mod source;
mod usage;

pub use source::{ExpertRead, ExpertSource, MatrixPlace, SourceError};
pub use usage::{Usage, UsageError};
