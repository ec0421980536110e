//! Models that draft for another, on its device and out of its memory.

pub(crate) mod dspark;
pub(crate) mod model;
