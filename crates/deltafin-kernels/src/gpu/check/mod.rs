//! The start-up check. A user's driver compiles the kernels, so each is tried before it is trusted.

mod compare;

use candle_core::{Error, Result};

pub(super) use self::compare::Check;
use super::catalog::{BF16, INT8, MXFP4};
use super::{Arithmetic, Gpu, Target};
use crate::KvCache;

/// Checks the plain kernels against the CPU, and then any tuned ones against the plain ones. It goes on
/// without the tuned ones if they fail.
pub(super) fn start_up(plain: Gpu, suite: fn(&Check) -> Result<()>) -> Result<Gpu> {
    let is_tuned = plain.driver.properties().tuned.is_some();
    further(Gpu { is_tuned, ..plain }, suite)
}

/// The same for a GPU that may have given up its tuned kernels already.
pub(super) fn further(mut gpu: Gpu, suite: fn(&Check) -> Result<()>) -> Result<Gpu> {
    let plain = Gpu { is_tuned: false, ..gpu.clone() };
    suite(&Check::new(&plain, 1)?)?;
    if let Some(compiled) = plain.driver.properties().tuned.clone().filter(|_| gpu.is_tuned) {
        let checked =
            compiled.map_err(Error::msg).and_then(|()| suite(&Check::bitwise(&gpu, &plain)?));
        if let Err(error) = checked {
            tracing::warn!(
                "the GPU's faster kernels cannot be used, so prompts and drafts are slower, with the \
                 same results; please report this: {error}"
            );
            gpu = plain;
        }
    }
    gpu.trim().map(|()| gpu)
}

/// On the processor the real shapes take a minute, so a test of their own runs them there.
pub(super) fn is_simulated(target: Target) -> bool {
    matches!(target, Target::SimulatedMetal(_) | Target::Host { .. })
}

pub(super) fn all_shapes(check: &Check) -> Result<()> {
    small_shapes(check)?;
    k3s_shapes(check)
}

/// Launches every kernel but K3.1's.
pub(super) fn small_shapes(check: &Check) -> Result<()> {
    for format in [BF16, INT8, MXFP4] {
        check.linear(format, 140, 96, 14)?;
        check.mixture(format, (64, 32), (5, 3), 3)?;
    }
    check.mixture(INT8, (32, 32), (2, 2), 14)?;
    check.linear(BF16, 9, 50, 2)?;
    check.linear(INT8, 9, 50, 2)?;
    if check.gpu().arithmetic() == Arithmetic::TensorCores {
        check.linear(INT8, 40, 384, 26)?;
        check.linear(MXFP4, 40, 384, 26)?;
        // Widths that the fused kernel does not take.
        check.attention(KvCache::latent(32, 8), 1, 520, 1)?;
    }
    check.heads(BF16, 2, (32, 5, 4), 64, 2)?;
    check.heads(INT8, 2, (32, 5, 4), 64, 2)?;
    check.attention(KvCache::latent(32, 32), 4, 520, 4)?;
    check.attention(KvCache::grouped(2, 32), 4, 5, 2)?;
    check.kda(2, 40, 4, 3)?;
    check.rowwise(2, 300, 2)?;
    check.rowwise(2, 40, 0)?;
    check.carriers()?;
    if check.gpu().shares_memory() {
        check.in_place()?;
    }
    check.routes(2, 300, 16)
}

/// Takes the branches that K3 does, at its depths and the sizes of its heads, with fewer outputs.
pub(super) fn k3s_shapes(check: &Check) -> Result<()> {
    // Each count is also tried less one row, and that row alone. Together they fill a tile to each
    // height that has code of its own.
    let counts = [8, 26, 104];
    for (format, depths) in
        [(INT8, [7168, 12_288, 33_792]), (BF16, [7168, 12_288, 33_792]), (MXFP4, [3584, 3072, 128])]
    {
        for rows in counts {
            check.linear(format, 70, depths[0], rows)?;
        }
        for (depth, rows) in [(depths[1], 14), (depths[2], 3)] {
            check.linear(format, 70, depth, rows)?;
        }
        check.mixture(format, (depths[0], 128), (2, 2), 2)?;
    }
    for format in [INT8, BF16] {
        for rows in counts {
            check.heads(format, 1, (128, 128, 64), 512, rows)?;
        }
    }
    check.mixture(MXFP4, (128, 128), (20, 16), 12)?;
    // With 96 heads to a row, only other models' attention ends at the other two heights.
    for (heads, rows) in [(96, 2), (40, 1), (8, 2)] {
        check.attention(KvCache::latent(512, 64), heads, 520, rows)?;
    }
    // The vision tower's heads, each of which has keys of its own.
    check.attention(KvCache::grouped(2, 128), 2, 520, 20)?;
    check.kda(2, 128, 4, 11)?;
    check.rowwise(2, 7168, 8)?;
    check.rowwise(2, 128, 0)?;
    check.routes(2, 896, 16)
}

pub(super) fn all_indexers(check: &Check) -> Result<()> {
    small_indexers(check)?;
    k31s_indexer(check)
}

/// Launches the kernels that only K3.1 needs.
pub(super) fn small_indexers(check: &Check) -> Result<()> {
    if check.gpu().arithmetic() == Arithmetic::TensorCores {
        // Widths that the fused kernels do not take.
        check.sparse_attention((32, 16), 1, 5, 1)?;
        check.indexer((2, 16), (20, 1), 5, 0.5)?;
    }
    check.sparse_attention((32, 32), 4, 40, 2)?;
    check.indexer((3, 32), (140, 2), 30, 0.5)
}

/// The same at K3.1's sizes.
pub(super) fn k31s_indexer(check: &Check) -> Result<()> {
    check.sparse_attention((512, 64), 96, 520, 2)?;
    check.indexer((32, 128), (4200, 5), 2048, 0.5)
}
