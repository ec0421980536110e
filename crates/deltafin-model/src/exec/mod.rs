//! Running a graph: the open model, sequences, the pass, and getting weights to where they are used.

pub(crate) mod experts;
pub(crate) mod feed;
pub(crate) mod hidden_states;
pub(crate) mod images;
pub(crate) mod model;
pub(crate) mod pass;
mod pinning;
pub(crate) mod sequence;
pub(crate) mod sharing;
pub(crate) mod snapshot;
pub(crate) mod spine;
pub(crate) mod work;
