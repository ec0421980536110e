//! The operating system, and the plumbing that every other crate needs.
//!
//! No other crate makes a call that differs between systems. Those calls are in `os`, which has one
//! file for each system, and nothing of them shows in this crate's interface.
//!
//! This crate serves Deltafin's own crates, and may change in any release.

pub mod disk;
pub mod file;
pub mod machine;
pub mod memory;
mod os;
pub mod process;
pub mod size;
pub mod text;

/// A random number from the system, for seeds and ids.
pub fn random_u64() -> u64 {
    getrandom::u64().expect("every supported system has a source of random numbers")
}
