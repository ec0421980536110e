//! The expert cache: finds experts in memory, or reads them from the drives.
//!
//! Every decision is made by the `ledger`, with its `policy` and `lookahead`, which know nothing of
//! memory, threads or clocks. The `engine` carries the decisions out.

mod download;
mod engine;
mod error;
mod fetch;
mod handle;
pub(crate) mod ledger;
mod lookahead;
mod options;
mod policy;
mod source;
mod stats;
#[cfg(test)]
mod tests;
mod upkeep;
mod usage;

pub use deltafin_io::{DriveStats, EmulatedDrive, Emulation, EmulationError};
pub use error::CacheError;
pub use fetch::{Expert, ExpertMatrix, Fetch};
pub use handle::ExpertCache;
pub use ledger::{Order, Wanted};
pub use options::CacheOptions;
pub use source::{ExpertRead, ExpertSource, MatrixPlace, SourceError};
pub use stats::CacheStats;
pub use usage::{Usage, UsageError};
