//! Making and filling a store: where each piece goes, and how it gets there.

pub(crate) mod budget;
pub(crate) mod commit;
pub(crate) mod options;
pub(crate) mod pack;
pub(crate) mod parallel;
pub(crate) mod pieces;
pub(crate) mod place;
pub(crate) mod plan;
pub(crate) mod salvage;
pub(crate) mod sketch;
pub(crate) mod speed;
pub(crate) mod tensor_writer;
pub(crate) mod writer;
