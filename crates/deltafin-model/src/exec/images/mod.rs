//! Running the vision tower, and remembering its results.

pub(crate) mod recent;
pub(crate) mod tower;
mod weights;
