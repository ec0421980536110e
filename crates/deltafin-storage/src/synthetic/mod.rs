//! Kimi K3 with seeded random weights, for rehearsals, benchmarks and tests.
//!
//! A [`Shape`] names K3's tensors, and a [`Spread`] gives each its values. A [`Pool`] maps all the
//! experts onto a few. [`Scratch`] puts these together into a whole model that takes a few gigabytes
//! of real drives, and is read as a store is.

mod drives;
mod pool;
mod scratch;
mod shape;
mod spine;
#[cfg(test)]
mod tests;
mod values;

pub use drives::{ScratchDrive, survey};
pub use pool::Pool;
pub use scratch::Scratch;
pub use shape::{Declared, Shape};
pub use values::Spread;

pub use crate::random::Random;
