//! Generating: one request's state, and the session that runs passes for it.

pub(crate) mod chat;
pub(crate) mod constraint;
mod detokenizer;
pub(crate) mod input;
pub(crate) mod request;
pub(crate) mod sampling;
pub(crate) mod session;
pub(crate) mod speculator;
pub(crate) mod stats;
mod verification;
