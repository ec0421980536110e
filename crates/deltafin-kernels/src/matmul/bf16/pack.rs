//! Activations, rearranged once so that the kernels read them front to back.

use std::mem::MaybeUninit;

use super::{STEP, gemm, gemv};
use crate::math::LANES;
use crate::pool::Pool;
use crate::simd::{Isa, Kernel, Simd, Vector, register};

/// Tiles that one task packs.
const TASK_TILES: usize = 4;

/// Rows of activations in the order of the lanes, padded with zeros to whole steps.
///
/// A few rows lie as `[row][step][2][lane]`, and more in the tiles that [`gemm`] describes. The
/// rows that the last tile lacks are neither written nor read.
pub(crate) struct Floats {
    steps: Box<[MaybeUninit<Step>]>,
    pub(super) rows: usize,
}

#[repr(C, align(64))]
struct Step([f32; STEP]);

impl Floats {
    /// Packs `rows`, which are all of one width.
    pub(crate) fn new(isa: Isa, pool: &Pool, rows: &[&[f32]]) -> Self {
        let (cols, tiles) = (rows[0].len(), rows.len().div_ceil(gemm::HEIGHT));
        assert!(rows.iter().all(|row| row.len() == cols));
        let mut steps = Box::new_uninit_slice(tiles * gemm::HEIGHT * cols.div_ceil(STEP));
        let job = Job { rows, out: steps.as_mut_ptr().cast() };
        pool.run(tiles.div_ceil(TASK_TILES), &|task| isa.run((&job, task)));
        Self { steps, rows: rows.len() }
    }

    pub(super) fn start(&self) -> *const f32 {
        self.steps.as_ptr().cast()
    }

    pub(crate) fn is_tiled(&self) -> bool {
        self.rows > gemv::MAX_ROWS
    }
}

struct Job<'a> {
    rows: &'a [&'a [f32]],
    out: *mut f32,
}

// SAFETY: each task writes the places of its own rows only.
unsafe impl Sync for Job<'_> {}

impl Kernel for (&Job<'_>, usize) {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        let (&Job { rows, out }, task) = self;
        let (cols, width) = (rows[0].len(), S::Register::WIDTH);
        let own = TASK_TILES * gemm::HEIGHT;
        for (index, row) in rows.iter().enumerate().skip(task * own).take(own) {
            // SAFETY: the caller has checked `S`, and both layouts fit what `Floats::new` allocated.
            unsafe {
                if rows.len() <= gemv::MAX_ROWS {
                    for step in 0..cols.div_ceil(STEP) {
                        arrange::<S>(row, step)
                            .store(out.add((index * cols.div_ceil(STEP) + step) * STEP));
                    }
                    continue;
                }
                for chunk in gemm::chunks(cols) {
                    let (top, within) = (index - index % gemm::HEIGHT, index % gemm::HEIGHT);
                    let out = out.add(gemm::tile_offset(rows.len(), &chunk, top) + within * width);
                    for step in 0..chunk.len() {
                        for (half, lanes) in
                            arrange::<S>(row, chunk.start + step).iter().enumerate()
                        {
                            for part in 0..LANES / width {
                                let level = part * 2 * chunk.len() + 2 * step + half;
                                register::<S>(lanes, part)
                                    .store(out.add(level * gemm::HEIGHT * width));
                            }
                        }
                    }
                }
            }
        }
    }
}

/// One step of a row as two vectors of lanes. `S` must be present.
#[inline(always)]
unsafe fn arrange<S: Simd>(row: &[f32], step: usize) -> [S::Lanes; 2] {
    let (mut from, mut padded) = (&row[step * STEP..], MaybeUninit::uninit());
    if from.len() < STEP {
        let padded = padded.write([0.0; STEP]);
        padded[..from.len()].copy_from_slice(from);
        from = padded;
    }
    // SAFETY: `from` now holds a whole step.
    unsafe { S::unzip(from.as_ptr()) }
}
