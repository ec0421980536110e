//! Deltafin's tensor operations.
//!
//! Every output element has one fixed summation order. It does not depend on the other rows, the
//! thread count or the instruction set, so AVX2, AVX-512, NEON and plain Rust give the same bits.
//! candle's own reductions do not keep that promise, which is why each one is replaced here.
//!
//! A dot product keeps 16 running sums (*lanes*), feeds them with fused multiply-adds in ascending
//! column order, and folds them in halves. Transcendental functions are our own polynomials.
//!
//! A [`Gpu`] keeps the same promise with an order of its own, from one source for CUDA and Metal.
//!
//! [`Backend`] carries the operations. This crate is an internal part of `deltafin-model`.

mod attention;
mod backend;
mod buffer;
mod carry;
mod gpu;
mod kda;
mod kv_cache;
mod math;
mod matmul;
mod matrix;
mod mixture;
mod op;
mod outer;
mod pool;
#[cfg(test)]
mod reference;
mod routing;
mod rowwise;
mod saved;
mod simd;
mod vector;

pub use backend::Backend;
pub use gpu::{DeviceWeights, Fence, Gpu, Reclaim, RegisteredMemory, Target, VramSlot, VramSlots};
pub use kda::{KdaInput, KdaState, KdaWeights};
pub use kv_cache::KvCache;
pub use math::Activation;
pub use matrix::Matrix;
pub use mixture::{Mixture, Mlp};
pub use routing::{Routes, Routing, Scoring};
pub use saved::Saved;
pub use simd::Isa;
pub use vector::Vector;
