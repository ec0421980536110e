//! Allocating on a GPU, and going on when its memory is full.

use std::sync::Weak;

use candle_core::{Error, Result, Tensor, bail};

use super::Gpu;
use super::driver::{Buffer, OUT_OF_MEMORY};

/// Holds memory of a GPU that it could do without.
pub trait Reclaim: Send + Sync {
    /// Frees `bytes` or more if it can. Returns whether it had anything left to give.
    fn reclaim(&self, bytes: u64) -> bool;
}

impl Gpu {
    /// The bytes that it can still allocate or, if it shares memory, keep resident.
    pub fn free_memory(&self) -> Result<u64> {
        self.driver.free_memory()
    }

    /// For benchmarks: the same without what a real GPU keeps for reuse, which it goes on keeping.
    pub fn unused_memory(&self) -> Result<u64> {
        self.driver.unused_memory()
    }

    /// The bytes that it holds beyond what it can keep resident. Metal allocates those without
    /// complaint, and then loses the work that needs them.
    pub fn excess(&self) -> u64 {
        self.driver.excess()
    }

    /// Weights of half this many bytes or more take a multiple of it.
    pub fn granule(&self) -> u64 {
        self.driver.properties().granule
    }

    /// The bytes that a plan must leave to the driver, and to small gaps between tensors.
    pub fn margin(&self) -> u64 {
        self.driver.properties().margin
    }

    /// Waits for all work, and gives back the memory that it keeps for reuse.
    pub fn trim(&self) -> Result<()> {
        self.driver.trim()
    }

    /// Has `lender` asked for memory whenever an allocation would fail. Earlier ones are asked first.
    pub fn reclaim_from(&self, lender: Weak<dyn Reclaim>) {
        let mut lenders = self.lenders.lock();
        lenders.retain(|lender| lender.strong_count() > 0);
        lenders.push(lender);
    }

    /// Whether an operation failed because a GPU's memory is full.
    pub fn is_out_of_memory(error: &Error) -> bool {
        error.to_string().contains(OUT_OF_MEMORY)
    }

    /// Repeats `allocate`, which needs at least `bytes`, for as long as room can be made for it. The
    /// caller must hold no lock that a lender takes.
    pub(crate) fn with_room<T>(&self, bytes: usize, allocate: impl Fn() -> Result<T>) -> Result<T> {
        let mut has_trimmed = false;
        loop {
            let error = match allocate() {
                Err(error) if Self::is_out_of_memory(&error) => error,
                result => return result,
            };
            if has_trimmed {
                let lenders = self.lenders.lock().clone();
                let mut lenders = lenders.iter().filter_map(Weak::upgrade);
                if !lenders.any(|lender| lender.reclaim(bytes as u64)) {
                    return Err(error);
                }
            }
            self.trim()?;
            has_trimmed = true;
        }
    }

    pub(super) fn tensor(&self, rows: usize, width: usize) -> Result<Tensor> {
        self.with_room(tensor_bytes(rows, width)?, || self.driver.tensor(rows, width))
    }

    pub(super) fn lasting_tensor(&self, rows: usize, width: usize) -> Result<Tensor> {
        self.with_room(tensor_bytes(rows, width)?, || self.driver.lasting_tensor(rows, width))
    }

    pub(super) fn reserve(&self, len: usize) -> Result<Buffer> {
        self.with_room(len, || self.driver.reserve(len))
    }
}

fn tensor_bytes(rows: usize, width: usize) -> Result<usize> {
    match rows.saturating_mul(width) {
        len @ 1..Gpu::MOST_ELEMENTS => Ok(len * size_of::<f32>()),
        len => bail!("a GPU tensor has 1 to {} values, not {len}", Gpu::MOST_ELEMENTS),
    }
}
