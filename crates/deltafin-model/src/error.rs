//! What can go wrong, with its cause and remedy.

use std::path::PathBuf;

use deltafin_kernels::Gpu;
use deltafin_sys::size::binary;

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model could not be opened or run. Each message is complete without its source.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message describes its variant")]
pub enum Error {
    #[error(transparent)]
    Storage(#[from] deltafin_storage::Error),

    #[error(transparent)]
    Experts(#[from] deltafin_cache::CacheError),

    #[error(transparent)]
    Text(#[from] deltafin_text::Error),

    #[error("{path} cannot be used: {reason}; use the file that came with a supported model")]
    Config { path: PathBuf, reason: String },

    #[error("{0} has no tokenizer; copy the model's tokenizer files there, or give token ids")]
    NoTokenizer(PathBuf),

    #[error("cannot compute on {device}: {reason}; compute on the CPU")]
    NoDevice { device: &'static str, reason: String },

    #[error(
        "this needs at least {} of VRAM, and {} can be used; close what else uses the GPU, allow more, \
         or compute on the CPU",
        binary(*.needed), binary(*.allowed)
    )]
    Vram { needed: u64, allowed: u64 },

    #[error(
        "the GPU has run out of memory; close what else uses it, plan for less of its memory, or \
         compute on the CPU"
    )]
    GpuFull,

    #[error(
        "the GPU has lost work: {0}; if that keeps happening, close what else uses it, plan for less \
         memory, or compute on the CPU"
    )]
    GpuLost(String),

    #[error("the prompt is empty; give at least one token")]
    EmptyPrompt,

    #[error("token id {id} is outside the model's vocabulary; use ids below {vocab}")]
    UnknownId { id: u32, vocab: usize },

    #[error(
        "the prompt is too long: it has {tokens} tokens, and {limit} fit {}",
        if *.by_memory { "in memory; shorten it, or allow more memory" }
        else { "in the model's context; shorten it" }
    )]
    ContextExceeded { tokens: usize, limit: usize, by_memory: bool },

    #[error(
        "this model needs at least {} of memory, and {} is allowed; allow more or free some",
        binary(*.needed), binary(*.allowed)
    )]
    Memory { needed: u64, allowed: u64 },

    #[error(
        "the model computed a value that is not a number, so its weights are damaged; download them again"
    )]
    NotFinite,

    /// A setting or a call that cannot work.
    #[error("{0}")]
    Invalid(String),

    #[error("cannot start a thread: {0}; use fewer threads")]
    Thread(std::io::Error),
    #[error("the system gives no more memory: {0}; close other programs, or plan for less")]
    Allocation(std::io::Error),

    #[error("a tensor operation failed: {0}; this is a bug in Deltafin, please report it")]
    Internal(String),
}

impl Error {
    /// Whether it says that memory is short, so that a smaller pass may succeed.
    pub fn is_out_of_memory(&self) -> bool {
        matches!(self, Self::Memory { .. } | Self::Vram { .. } | Self::GpuFull)
    }

    pub(crate) fn of_tensor(error: &candle_core::Error) -> Self {
        match Gpu::reason_for_loss(error) {
            Some(reason) => Self::GpuLost(reason),
            None if Gpu::is_out_of_memory(error) => Self::GpuFull,
            None => Self::Internal(error.to_string()),
        }
    }
}

impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        Self::of_tensor(&error)
    }
}
