//! The expert cache: finds experts in memory, or has them read from the drives.
//!
//! The [`planner`] makes every decision, with the eviction `policy`, and knows nothing of memory,
//! threads or clocks. The `runtime` carries the decisions out in RAM. A GPU with memory of its own
//! has a [`VramCache`] in front of that, with the same policy.
//!
//! This crate serves Deltafin's own crates, and may change in any release.

mod download;
mod error;
mod fetch;
mod handle;
mod monitor;
mod options;
#[doc(hidden)]
pub mod planner;
mod policy;
mod pool;
mod request;
mod runtime;
mod source;
mod stats;
#[cfg(test)]
mod tests;
mod usage;
mod vram;

pub use error::CacheError;
pub use fetch::{Expert, ExpertMatrix, Fetch, Undelivered};
pub use handle::ExpertCache;
pub use options::CacheOptions;
pub use request::{Delivery, Depth, ExpertUse};
pub use source::{ExpertRead, ExpertSource, MatrixPlace, SourceError};
pub use stats::CacheStats;
pub use usage::{Usage, UsageError};
pub use vram::VramCache;
