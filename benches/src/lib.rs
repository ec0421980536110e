//! Criterion benchmarks of the kernels.
