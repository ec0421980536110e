//! Direct reads from several drives at once.
//!
//! A job fills one [`Slot`] of memory from a [`ReadPlan`]: pieces, each with one or more copies.
//! One scheduler decides which drive reads what, and knows neither threads nor clocks. [`Readers`]
//! runs it on real drives or, with the `emulation` feature, on paced and faulty ones.
//! [`Simulation`] runs it in virtual time.
//!
//! This crate knows nothing of experts or tensors. It serves Deltafin's own crates, and may change in
//! any release.

mod arena;
mod buffer;
#[cfg(feature = "emulation")]
mod emulate;
mod error;
mod file;
mod open_files;
mod pending;
mod piece;
mod readers;
mod schedule;
mod simulate;
mod slot;
mod topology;
mod transfer;

pub use buffer::AlignedBuf;
#[cfg(feature = "emulation")]
pub use emulate::{EmulatedDrive, Emulation, EmulationError};
pub use error::{Cause, CopyFailure, ReadError, is_first_warning};
pub use pending::Pending;
pub use piece::{Check, Location, Piece, ReadPlan, checksum};
pub use readers::{Finished, JobId, Readers};
pub use schedule::{DriveStats, JobProgress, Outcome, Priority};
pub use simulate::Simulation;
pub use slot::Slot;
pub use topology::Topology;

/// Direct reads start and end on multiples of this, in the file and in memory.
pub const BLOCK: usize = 4096;

/// The most drives that are told apart. Any more share the readers of the last.
pub const MAX_DRIVES: usize = 32;
