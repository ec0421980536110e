//! Whole-program tests and their fixtures.

pub mod hub;
