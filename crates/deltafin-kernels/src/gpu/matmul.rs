//! Launching matmuls: which kernel, and how its work is cut. Neither changes a bit.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{Result, Tensor};

use super::catalog::{
    self, BANK_SIZE, BF16, INT8, JOBS, Job, Kernel, MXFP4, Matmul, NARROW, ROUND_ROWS, SEGMENT,
    TILE_ITEMS, TILE_OUTPUTS, WIDE,
};
use super::driver::{Arg, Buffer};
use super::{Gpu, Place, with_bank};
use crate::Matrix;
use crate::op::ensure;

/// The GEMV kernel's time grows with each row of x, and a tile's does not. They meet about here.
const MOST_GEMV_ROWS: usize = 12;

/// One matrix times `count` rows of x from `first_x` on.
#[derive(Clone, Copy)]
pub(super) struct Task<'a> {
    pub(super) weights: (Arg<'a>, usize),
    pub(super) scales: (Arg<'a>, usize),
    pub(super) outputs: usize,
    pub(super) first_x: usize,
    pub(super) count: usize,
    pub(super) out_at: usize,
    pub(super) out_stride: usize,
}

impl Place {
    /// What a launch must know of this matrix, applied to rows of x that lie back to back.
    pub(super) fn matmul(&self) -> Matmul {
        let depth = self.cols as u32;
        let (format, row_bytes) = (self.format as u32, self.row_bytes as u32);
        Matmul { format, depth, row_bytes, x_stride: depth, span: depth, ..Matmul::single() }
    }

    /// All of this matrix, with outputs that lie back to back from `out_at` on.
    pub(super) fn task(&self, rows_of_x: Range<usize>, out_at: usize) -> Task<'_> {
        Task {
            weights: (Arg::Buffer(&self.weights.0), self.weights.1),
            scales: (Arg::Buffer(&self.scales.0), self.scales.1),
            outputs: self.rows,
            first_x: rows_of_x.start,
            count: rows_of_x.len(),
            out_at,
            out_stride: self.rows,
        }
    }

    /// The same for the first head's share, and a launch that steps through the heads.
    fn by_head(&self, heads: usize, rows_of_x: usize) -> Result<(Matmul, Task<'_>)> {
        ensure!(heads > 0 && self.rows.is_multiple_of(heads));
        let share = self.rows / heads;
        let matmul = Matmul {
            batches: heads as u32,
            weights_batch: (share * self.row_bytes) as u32,
            scales_batch: (share * self.scale_bytes()) as u32,
            ..self.matmul()
        };
        Ok((matmul, self.task(0..rows_of_x, 0)))
    }

    /// For each row.
    fn scale_bytes(&self) -> usize {
        match self.format {
            INT8 => size_of::<f32>(),
            MXFP4 => self.cols / SEGMENT,
            _ => 0,
        }
    }
}

impl Matmul {
    pub(super) fn single() -> Self {
        Self { batches: 1, sharing: 1, ..Self::default() }
    }
}

impl Gpu {
    pub(crate) fn linears(&self, x: &Tensor, matrices: &[Matrix<'_>]) -> Result<Vec<Tensor>> {
        let (rows, cols) = x.dims2()?;
        let places = matrices.iter().map(|&matrix| self.locate(matrix));
        let places = places.collect::<Result<Vec<_>>>()?;
        ensure!(places.iter().all(|place| place.cols == cols && place.format == places[0].format));
        let (mut tasks, mut len) = (Vec::new(), 0);
        for place in &places {
            tasks.push(place.task(0..rows, len));
            // Each result may be the next matmul's x, which is read four floats at a time.
            len = (len + rows * place.rows).next_multiple_of(4);
        }
        let out = self.tensor(1, len)?;
        // SAFETY: x has the matrices' width, and each task has its own part of `out`.
        unsafe { self.multiply(places[0].matmul(), &tasks, x, None, &out) }?;
        let part = |task: &Task<'_>| out.narrow(1, task.out_at, rows * task.outputs);
        tasks.iter().map(|task| part(task)?.reshape((rows, task.outputs))).collect()
    }

    pub(crate) fn head_linear(
        &self,
        x: &Tensor,
        matrix: Matrix<'_>,
        heads: usize,
        within: Range<usize>,
    ) -> Result<Tensor> {
        let (place, (rows, width)) = (self.locate(matrix)?, x.dims2()?);
        let (mut matmul, mut task) = place.by_head(heads, rows)?;
        ensure!(width == heads * place.cols && within.end <= place.rows / heads);
        let out = self.tensor(rows, heads * within.len())?;
        (matmul.x_stride, matmul.x_batch) = (width as u32, place.cols as u32);
        matmul.out_batch = within.len() as u32;
        task.weights.1 += within.start * place.row_bytes;
        task.scales.1 += within.start * place.scale_bytes();
        (task.outputs, task.out_stride) = (within.len(), heads * within.len());
        // SAFETY: each head has its rows of the matrix, and its columns of x and of `out`.
        unsafe { self.multiply(matmul, &[task], x, None, &out) }?;
        Ok(out)
    }

    pub(crate) fn head_absorb(
        &self,
        x: &Tensor,
        matrix: Matrix<'_>,
        heads: usize,
        taken: usize,
    ) -> Result<Tensor> {
        let (place, (rows, width)) = (self.locate(matrix)?, x.dims2()?);
        let (mut matmul, mut task) = place.by_head(heads, rows)?;
        ensure!(place.format != MXFP4 && width.is_multiple_of(heads));
        ensure!((1..=place.rows.min(width) / heads).contains(&taken));
        let (share, kept) = (width / heads, width / heads - taken);
        let out = self.tensor(rows, heads * (place.cols + kept))?;
        (matmul.transposed, matmul.depth, matmul.span) = (1, taken as u32, taken as u32);
        (matmul.x_stride, matmul.x_batch) = (width as u32, share as u32);
        matmul.out_batch = (place.cols + kept) as u32;
        (task.outputs, task.out_stride) = (place.cols, heads * (place.cols + kept));
        // SAFETY: as in `head_linear`. The copy fills the rest of each head.
        unsafe {
            self.multiply(matmul, &[task], x, None, &out)?;
            let (from, to) = ((x, taken, share), (&out, place.cols, place.cols + kept));
            self.copy_runs(rows * heads, kept, from, to)?;
        }
        Ok(out)
    }

    /// Runs `tasks` in as few launches as the bank and the job list allow.
    ///
    /// # Safety
    /// All that `matmul` and `tasks` address must exist, and no two outputs may coincide. In a
    /// transposed matmul of `f32` weights, x must be padded with zeros to whole segments.
    pub(super) unsafe fn multiply(
        &self,
        matmul: Matmul,
        tasks: &[Task<'_>],
        x: &Tensor,
        gather: Option<&Buffer>,
        out: &Tensor,
    ) -> Result<()> {
        let matmul = Matmul { gathers: gather.is_some().into(), ..matmul };
        let mut left: Vec<_> =
            tasks.iter().map(|task| (self.kernel_for(&matmul, task, x), *task)).collect();
        while let Some(&(kernel, _)) = left.first() {
            let (mut bank, mut jobs) = (Vec::new(), Vec::new());
            for (_, task) in left.extract_if(.., |(wanted, task)| {
                wanted.index == kernel.index && admit(task, &mut bank, &mut jobs)
            }) {
                ensure!(u32::try_from(task.weights.1.max(task.scales.1)).is_ok());
            }
            let (x, out) = (Arg::Tensor(x), Arg::Tensor(out));
            let args = with_bank(&bank, &[x, gather.map_or(x, Arg::Buffer), out]);
            // SAFETY: the caller's promise, and `kernel_for` has checked what the kernel assumes.
            unsafe { self.launch(kernel, &args, self.cut(kernel, matmul, &jobs)) }?;
        }
        Ok(())
    }

    fn kernel_for(&self, p: &Matmul, task: &Task<'_>, x: &Tensor) -> &'static Kernel {
        use catalog::*;
        let format = p.format as usize;
        let whole = |len: usize| len.is_multiple_of(SEGMENT);
        let weights = [task.weights.1, p.row_bytes as usize, p.weights_batch as usize];
        let floats = [x.layout().start_offset(), p.x_stride as usize, p.x_batch as usize];
        let fast =
            weights.iter().all(|bytes| bytes.is_multiple_of(self.driver.properties().alignment))
                && floats.iter().all(|floats| floats.is_multiple_of(4))
                && match p.transposed {
                    0 => whole(p.depth as usize),
                    _ => whole(task.outputs) && (format == F32 || whole(p.depth as usize)),
                };
        match (fast, p.transposed, format) {
            (false, ..) => PLAIN,
            (_, 0, _) if task.count <= MOST_GEMV_ROWS => {
                [GEMV_BF16, GEMV_INT8, GEMV_MXFP4, GEMV_F32][format]
            }
            (_, 0, _) => [GEMM_BF16, GEMM_INT8, GEMM_MXFP4, GEMM_F32][format],
            (.., BF16) => TRANSPOSED_BF16,
            (.., INT8) => TRANSPOSED_INT8,
            _ => TRANSPOSED_F32,
        }
    }

    /// Shares `jobs` out between groups.
    fn cut(&self, kernel: &Kernel, mut p: Matmul, jobs: &[Job]) -> Matmul {
        let (batches, spans) = (p.batches as usize, p.depth.div_ceil(p.span) as usize);
        let gemv = kernel.is_gemv();
        if gemv {
            let segments = p.depth as usize / SEGMENT;
            let lanes = segments.div_ceil(segments.div_ceil(WIDE));
            let teams = (WIDE / lanes).min(WIDE / ROUND_ROWS);
            // All groups run at once and end together, and each loads x only once.
            let step = teams
                * match p.format as usize {
                    MXFP4 | INT8 => 4,
                    BF16 => 2,
                    _ => 1,
                };
            let sizes =
                || jobs.iter().map(|job| (job.count as usize * batches, job.outputs as usize));
            let groups = |share| sizes().map(|(n, rows)| n * rows.div_ceil(share)).sum::<usize>();
            let (room, all) =
                (self.driver.properties().processors * kernel.resident_groups(), groups(1));
            let least = all.div_ceil(room).next_multiple_of(step);
            let share = (least..=least + least / 4).step_by(step).find(|&n| groups(n) <= room);
            let most = sizes().map(|(_, rows)| rows).max().unwrap_or(1);
            let share = share.unwrap_or((least / 4).next_multiple_of(step).max(step)).min(most);
            (p.lanes, p.teams, p.share) = (lanes as u32, teams as u32, share as u32);
        }
        p.jobs = [Job { first_group: u32::MAX, ..Job::default() }; JOBS];
        for (to, job) in p.jobs.iter_mut().zip(jobs) {
            *to = Job { first_group: p.all_groups, ..*job };
            let (count, outputs) = (job.count as usize, job.outputs as usize);
            let groups = match kernel.scratch_floats {
                _ if gemv => count * outputs.div_ceil(p.share as usize),
                0 => (count * outputs).div_ceil(NARROW),
                _ => count.div_ceil(TILE_ITEMS) * outputs.div_ceil(TILE_OUTPUTS),
            };
            p.all_groups += (groups * batches * spans) as u32;
        }
        p
    }
}

/// Adds `task` to a launch, if there is room.
fn admit<'a>(task: &Task<'a>, bank: &mut Vec<Arg<'a>>, jobs: &mut Vec<Job>) -> bool {
    let before = bank.len();
    let [weights, scales] = [task.weights.0, task.scales.0].map(|arg| {
        let same = |other: &Arg<'_>| match (arg, other) {
            (Arg::Buffer(a), Arg::Buffer(b)) => Arc::ptr_eq(a, b),
            (Arg::Tensor(a), Arg::Tensor(b)) => a.id() == b.id(),
            _ => false,
        };
        bank.iter().position(same).unwrap_or_else(|| {
            bank.push(arg);
            bank.len() - 1
        }) as u32
    });
    if bank.len() > BANK_SIZE || jobs.len() == JOBS {
        bank.truncate(before);
        return false;
    }
    jobs.push(Job {
        first_group: 0,
        weights,
        weights_at: task.weights.1 as u32,
        scales,
        scales_at: task.scales.1 as u32,
        outputs: task.outputs as u32,
        first_x: task.first_x as u32,
        count: task.count as u32,
        out_at: task.out_at as u32,
        out_stride: task.out_stride as u32,
    });
    true
}
