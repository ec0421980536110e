//! Whole-program tests and their fixtures.

pub mod full_size;
pub mod hub;
pub mod upstream;
