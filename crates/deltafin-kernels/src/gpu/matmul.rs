//! Launching matmuls: which kernel, and how its work is cut. Neither changes a bit.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{Result, Tensor};

use super::catalog::{
    self, BANK_SIZE, BF16, DIGITISE, DOT_ITEMS, Digitise, FEW_OUTPUTS, INT8, INT8_ITEMS, JOBS, Job,
    Kernel, MXFP4, MXFP4_ITEMS, Matmul, NARROW, ROUND_ROWS, SEGMENT, SIDE, TILE_ITEMS,
    TILE_OUTPUTS, WIDE,
};
use super::driver::{Arg, Buffer};
use super::{Arithmetic, Gpu, Place, with_bank};
use crate::Matrix;
use crate::op::ensure;

/// The GEMV kernel's time grows with each row of x, and a tile's does not. They meet about here.
const MOST_GEMV_ROWS: usize = 12;
/// The same for the two kernels on tensor cores, with row-int8 and with MXFP4 weights.
const MOST_FEW_ROWS: [usize; 2] = [24, 8];
/// The width of one of Apple's fragments.
const MOST_STRIP_ROWS: usize = 8;
/// No 32-bit sum of a band of MXFP4 weights overflows in this many columns.
const MOST_BAND_COLUMNS: usize = 8192;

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
    /// What a launch must know of this matrix, applied to the rows of an [operand](Gpu::operand).
    pub(super) fn matmul(&self, operand: &Tensor) -> Matmul {
        let (depth, x_stride) = (self.cols as u32, operand.dims()[1] as u32);
        let (format, row_bytes) = (self.format as u32, self.row_bytes as u32);
        Matmul { format, depth, row_bytes, x_stride, span: depth, ..Matmul::single() }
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
    fn by_head(&self, heads: usize, x: &Tensor) -> Result<(Matmul, Task<'_>)> {
        ensure!(heads > 0 && self.rows.is_multiple_of(heads));
        let share = self.rows / heads;
        let matmul = Matmul {
            batches: heads as u32,
            weights_batch: (share * self.row_bytes) as u32,
            scales_batch: (share * self.scale_bytes()) as u32,
            ..self.matmul(x)
        };
        Ok((matmul, self.task(0..x.dim(0)?, 0)))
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
    /// Whether its products with weights of this format are exact integer sums.
    pub(super) fn is_exact(&self, format: usize) -> bool {
        self.arithmetic() != Arithmetic::Floats && [INT8, MXFP4].contains(&format)
    }

    /// The rows of x as weights of this format multiply them: as digits, or else as they are.
    pub(super) fn operand(&self, x: &Tensor, format: usize) -> Result<Tensor> {
        if !self.is_exact(format) {
            return Ok(x.clone());
        }
        let (rows, width) = x.dims2()?;
        // Long rows start on a cache line.
        let words = 3 * width.next_multiple_of(SEGMENT) / 4 + 1;
        let pitch = words.next_multiple_of(if width >= 512 { 32 } else { 4 });
        let digits = self.tensor(rows, pitch)?;
        let params = Digitise { rows: rows as u32, width: width as u32, pitch: pitch as u32 };
        // SAFETY: `digits` has a row for each of x.
        unsafe { self.launch(DIGITISE, &[x, &digits].map(Arg::Tensor), params) }?;
        Ok(digits)
    }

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
        let (out, x) = (self.tensor(1, len)?, self.operand(x, places[0].format)?);
        // SAFETY: x has the matrices' width, and each task has its own part of `out`.
        unsafe { self.multiply(places[0].matmul(&x), &tasks, &x, None, &out) }?;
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
        ensure!(width == heads * place.cols && within.end * heads <= place.rows);
        let x = self
            .operand(&x.reshape((rows * heads, place.cols))?, place.format)?
            .reshape((rows, ()))?;
        let (mut matmul, mut task) = place.by_head(heads, &x)?;
        let out = self.tensor(rows, heads * within.len())?;
        matmul.x_batch = matmul.x_stride / heads as u32;
        matmul.out_batch = within.len() as u32;
        task.weights.1 += within.start * place.row_bytes;
        task.scales.1 += within.start * place.scale_bytes();
        (task.outputs, task.out_stride) = (within.len(), heads * within.len());
        // SAFETY: each head has its rows of the matrix, and its columns of x and of `out`.
        unsafe { self.multiply(matmul, &[task], &x, None, &out) }?;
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
        let (mut matmul, mut task) = place.by_head(heads, x)?;
        ensure!(place.format != MXFP4 && width.is_multiple_of(heads));
        ensure!((1..=place.rows.min(width) / heads).contains(&taken));
        let (share, kept) = (width / heads, width / heads - taken);
        let out = self.tensor(rows, heads * (place.cols + kept))?;
        (matmul.transposed, matmul.depth, matmul.span) = (1, taken as u32, taken as u32);
        matmul.x_batch = share as u32;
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
    /// transposed matmul of `f32` weights, x must be padded with zeros to whole segments. In any
    /// that is not transposed, x must be an [operand](Self::operand) for its format. It may be gated only
    /// where it [can be](Self::can_gate).
    pub(super) unsafe fn multiply(
        &self,
        matmul: Matmul,
        tasks: &[Task<'_>],
        x: &Tensor,
        gather: Option<&Buffer>,
        out: &Tensor,
    ) -> Result<()> {
        let offsets = || tasks.iter().flat_map(|task| [task.weights.1, task.scales.1]);
        ensure!(offsets().all(|offset| u32::try_from(offset).is_ok()));
        let matmul = Matmul { gathers: gather.is_some().into(), ..self.aligned(matmul, tasks) };
        let together = tasks.chunks(1 + matmul.gated as usize);
        let mut left: Vec<_> =
            together.map(|tasks| (self.kernel_for(&matmul, &tasks[0], x), tasks)).collect();
        while let Some(&(kernel, _)) = left.first() {
            let (mut bank, mut jobs) = (Vec::new(), Vec::new());
            left.retain(|(wanted, tasks)| {
                wanted.index != kernel.index || !admit(tasks, &mut bank, &mut jobs)
            });
            let (x, out) = (Arg::Tensor(x), Arg::Tensor(out));
            let args = with_bank(&bank, &[x, gather.map_or(x, Arg::Buffer), out]);
            // SAFETY: the caller's promise, and `kernel_for` has checked what the kernel assumes.
            unsafe { self.launch(kernel, &args, self.cut(kernel, matmul, &jobs)) }?;
        }
        Ok(())
    }

    /// Whether these gate and up matrices can be joined in the launch that multiplies by them.
    pub(super) fn can_gate(&self, matmul: Matmul, tasks: &[Task<'_>], x: &Tensor) -> bool {
        let matmul = self.aligned(matmul, tasks);
        tasks.iter().all(|task| self.kernel_for(&matmul, task, x).family() == "gemv")
    }

    fn aligned(&self, matmul: Matmul, tasks: &[Task<'_>]) -> Matmul {
        let is_aligned = |bytes: usize| bytes.is_multiple_of(self.driver.properties().alignment);
        let aligned = tasks.iter().all(|task| is_aligned(task.weights.1))
            && is_aligned(matmul.row_bytes as usize)
            && is_aligned(matmul.weights_batch as usize)
            && (matmul.transposed == 1 || (matmul.depth as usize).is_multiple_of(SEGMENT));
        Matmul { aligned: aligned.into(), ..matmul }
    }

    fn kernel_for(&self, p: &Matmul, task: &Task<'_>, x: &Tensor) -> &'static Kernel {
        use catalog::*;
        let format = p.format as usize;
        if p.transposed == 0 && self.is_exact(format) {
            let fits = self.arithmetic() == Arithmetic::TensorCores
                && p.aligned == 1
                && p.depth.is_multiple_of(128)
                && task.scales.1.is_multiple_of(4)
                && (format == INT8 || p.depth as usize <= MOST_TENSOR_COLUMNS);
            let which = usize::from(format == MXFP4);
            return match fits {
                false => [DOTS_INT8, DOTS_MXFP4][which],
                true if task.count <= MOST_FEW_ROWS[which] => [FEW_INT8, FEW_MXFP4][which],
                true => [MANY_INT8, MANY_MXFP4][which],
            };
        }
        let whole = |len: usize| len.is_multiple_of(SEGMENT);
        let floats = [x.layout().start_offset(), p.x_stride as usize, p.x_batch as usize];
        let fast = p.aligned == 1
            && floats.iter().all(|floats| floats.is_multiple_of(4))
            && (p.transposed == 0
                || whole(task.outputs) && (format == F32 || whole(p.depth as usize)));
        if !fast {
            return PLAIN;
        }
        if p.transposed == 1 {
            let [plain, tuned] = match format {
                BF16 => [TRANSPOSED_BF16, TRANSPOSED_TILE_BF16],
                INT8 => [TRANSPOSED_INT8, TRANSPOSED_TILE_INT8],
                _ => [TRANSPOSED_F32, TRANSPOSED_TILE_F32],
            };
            return if self.is_tuned { tuned } else { plain };
        }
        let gemv = [GEMV_BF16, GEMV_INT8, GEMV_MXFP4, GEMV_F32][format];
        match (self.is_tuned, task.count) {
            (false, ..=MOST_GEMV_ROWS) | (true, 1) => gemv,
            (false, _) => [GEMM_BF16, GEMM_INT8, GEMM_MXFP4, GEMM_F32][format],
            (true, ..=MOST_STRIP_ROWS) => [STRIP_BF16, STRIP_INT8, STRIP_MXFP4, gemv][format],
            (true, _) => [TILE_BF16, TILE_INT8, TILE_MXFP4, TILE_F32][format],
        }
    }

    /// Shares `jobs` out between groups.
    fn cut(&self, kernel: &Kernel, mut p: Matmul, jobs: &[Job]) -> Matmul {
        let (batches, spans) = (p.batches as usize, p.depth.div_ceil(p.span) as usize);
        if kernel.family() == "dots" {
            // A few rows of x need more threads to each matrix row, to keep memory busy.
            let is_few = jobs.iter().all(|job| job.count as usize <= DOT_ITEMS);
            let lanes = (p.depth as usize / (4 * SEGMENT)).clamp(1, if is_few { 32 } else { 4 });
            let lanes =
                lanes.max((p.depth as usize).div_ceil(MOST_BAND_COLUMNS)).next_power_of_two();
            (p.lanes, p.share) = (lanes as u32, (4 * NARROW / lanes) as u32);
        }
        if kernel.family() == "gemv" {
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
            let sizes = || {
                let leading = jobs.iter().step_by(1 + p.gated as usize);
                leading.map(|job| (job.count as usize * batches, job.outputs as usize))
            };
            let groups = |share| sizes().map(|(n, rows)| n * rows.div_ceil(share)).sum::<usize>();
            let (room, all) =
                (self.driver.properties().processors * kernel.resident_groups, groups(1));
            let least = all.div_ceil(room).next_multiple_of(step);
            let share = (least..=least + least / 4).step_by(step).find(|&n| groups(n) <= room);
            let most = sizes().map(|(_, rows)| rows).max().unwrap_or(1);
            let share = share.unwrap_or((least / 4).next_multiple_of(step).max(step)).min(most);
            (p.lanes, p.teams, p.share) = (lanes as u32, teams as u32, share as u32);
        }
        p.jobs = [Job { first_group: u32::MAX, ..Job::default() }; JOBS];
        for (number, (to, job)) in p.jobs.iter_mut().zip(jobs).enumerate() {
            *to = Job { first_group: p.all_groups, ..*job };
            let (count, outputs) = (job.count as usize, job.outputs as usize);
            let tiles = |items: usize, rows: usize| count.div_ceil(items) * outputs.div_ceil(rows);
            let groups = match kernel.family() {
                // The groups of the gate before it take this job too.
                "gemv" if p.gated == 1 && number % 2 == 1 => 0,
                "gemv" => tiles(1, p.share as usize),
                "gemm" => tiles(TILE_ITEMS, TILE_OUTPUTS),
                "tile" => tiles(SIDE, SIDE),
                "strip" => tiles(MOST_STRIP_ROWS, NARROW / 4),
                "dots" => tiles(DOT_ITEMS, p.share as usize),
                "few" => tiles(8, FEW_OUTPUTS),
                "many" if p.format as usize == INT8 => tiles(INT8_ITEMS, NARROW),
                "many" => tiles(MXFP4_ITEMS, NARROW),
                _ => (count * outputs).div_ceil(NARROW),
            };
            p.all_groups += (groups * batches * spans) as u32;
        }
        p
    }
}

/// Adds `tasks` to a launch, if there is room for them all.
fn admit<'a>(tasks: &[Task<'a>], bank: &mut Vec<Arg<'a>>, jobs: &mut Vec<Job>) -> bool {
    let before = (bank.len(), jobs.len());
    for task in tasks {
        jobs.push(Job {
            first_group: 0,
            weights: place_in(bank, task.weights.0),
            weights_at: task.weights.1 as u32,
            scales: place_in(bank, task.scales.0),
            scales_at: task.scales.1 as u32,
            outputs: task.outputs as u32,
            first_x: task.first_x as u32,
            count: task.count as u32,
            out_at: task.out_at as u32,
            out_stride: task.out_stride as u32,
        });
    }
    let fits = bank.len() <= BANK_SIZE && jobs.len() <= JOBS;
    if !fits {
        bank.truncate(before.0);
        jobs.truncate(before.1);
    }
    fits
}

/// The number of `arg` in `bank`, to which it is added if need be.
fn place_in<'a>(bank: &mut Vec<Arg<'a>>, arg: Arg<'a>) -> u32 {
    let same = |other: &Arg<'_>| match (arg, other) {
        (Arg::Buffer(a), Arg::Buffer(b)) => Arc::ptr_eq(a, b),
        (Arg::Tensor(a), Arg::Tensor(b)) => a.id() == b.id(),
        _ => false,
    };
    bank.iter().position(same).unwrap_or_else(|| {
        bank.push(arg);
        bank.len() - 1
    }) as u32
}
