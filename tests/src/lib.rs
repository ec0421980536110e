//! Whole-program tests and their fixtures.
