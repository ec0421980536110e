//! Deltafin's tensor operations.
//!
//! An output does not depend on the other rows, the thread count or the instruction set, so x86, Arm
//! and plain Rust give the same bits. candle's own reductions do not keep that promise, which is why
//! each one is replaced here.
//!
//! Products with row-int8 and MXFP4 weights are exact integer sums. Any other dot product keeps 16
//! running sums (*lanes*), feeds them with fused multiply-adds in ascending column order, and folds
//! them in halves. Transcendental functions are our own polynomials.
//!
//! A [`Gpu`] keeps the same promise, with an order of its own for sums of floats.
//!
//! [`Backend`] carries the operations. This crate is an internal part of `deltafin-model`.

mod attention;
mod backend;
mod buffer;
mod carry;
mod gelu;
mod gpu;
mod indexer;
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
mod split;
mod vector;

pub use backend::Backend;
pub use gelu::Gelu;
#[cfg(all(feature = "cuda", feature = "emulation"))]
pub use gpu::pace_uploads;
pub use gpu::{
    Arithmetic, Contents, DeviceWeights, Fence, Gpu, Losses, Reclaim, RegisteredMemory, Target,
    VramSlot, VramSlots,
};
#[cfg(feature = "host-run")]
pub use gpu::{MetalCounts, Simulator};
pub use kda::{KdaInput, KdaState, KdaWeights};
pub use kv_cache::KvCache;
pub use math::Activation;
pub use matrix::Matrix;
pub use mixture::{Mixture, Mlp};
pub use routing::{Routes, Routing, Scoring};
pub use rowwise::MixWeights;
pub use saved::Saved;
pub use simd::Isa;
pub use split::Split;
pub use vector::Vector;
