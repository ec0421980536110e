//! Looking after a store that exists: checking, repairing and changing its drives.

pub(crate) mod headroom;
pub(crate) mod moving;
pub(crate) mod rebalance;
pub(crate) mod verify;
