//! What the CPU's and the GPU's benchmarks share.

pub mod long_context;
