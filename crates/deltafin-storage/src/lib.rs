//! Where Deltafin's weights lie, and the expert cache.

pub mod cache;
