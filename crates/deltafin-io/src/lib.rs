//! Direct reads from several drives at once.
//!
//! A job fills one [`Slot`] of memory from a [`ReadPlan`]: pieces, each with one or more copies.
//! One scheduler decides which drive reads what, and knows neither threads nor clocks. [`Readers`]
//! runs it on real or [emulated](Emulation) drives, and [`Simulation`] runs it in virtual time.
//! [`DirectFile`] is the plain blocking read.
//!
//! This crate knows nothing of experts. It is an internal part of `deltafin-storage`.

mod buffer;
mod emulate;
mod error;
mod file;
mod open_files;
mod piece;
mod readers;
mod schedule;
mod simulate;
mod slot;
mod topology;
mod transfer;
mod wake;

pub use buffer::AlignedBuf;
pub use emulate::{EmulatedDrive, Emulation, EmulationError};
pub use error::{Cause, CopyFailure, ReadError, is_first_warning};
pub use file::{DirectFile, set_direct};
pub use piece::{Location, Piece, ReadPlan, checksum};
pub use readers::{Ended, Event, Readers};
pub use schedule::{DriveStats, Headway, Outcome, Priority};
pub use simulate::Simulation;
pub use slot::Slot;
pub use topology::Topology;

/// Direct reads start and end on multiples of this, in the file and in memory.
pub const BLOCK: usize = 4096;

/// The most drives that are told apart. Any more share the readers of the last.
pub const MAX_DRIVES: usize = 32;
