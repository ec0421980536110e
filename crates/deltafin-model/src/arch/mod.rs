//! The architectures: each model's maths, a layer at a time.
//!
//! A graph names its weights in a [`catalog`], and computes with what [`graph::Context`] gives it. It
//! knows no files, threads or devices.

pub(crate) mod catalog;
pub(crate) mod config;
pub(crate) mod dspark;
pub(crate) mod graph;
pub(crate) mod k3;
pub(crate) mod transformer;
pub(crate) mod vision;

/// A model's architecture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Family {
    /// Kimi K3, at any size.
    KimiK3,
    /// IBM's Granite mixtures of experts, such as the starter model.
    GraniteMoe,
    /// Dense Qwen3.
    Qwen3,
    /// Llama with plain rotary positions, such as SmolLM2.
    Llama,
    /// Kimi K3.1, which is K3 with an indexer in each MLA layer.
    KimiK31,
}
