//! Joining, copying and moving tensors on a GPU.

use candle_core::{Result, Tensor};

use super::catalog::{COPY_RUNS, CopyRuns, GATHER_ROWS, GatherRows};
use super::driver::Arg;
use super::{Fence, Gpu};
use crate::op::ensure;

impl Gpu {
    /// Whether `tensor` is on this GPU, and not in RAM.
    pub(crate) fn holds(&self, tensor: &Tensor) -> bool {
        self.driver.holds(tensor)
    }

    /// These rows, as a tensor.
    pub(crate) fn upload(&self, values: &[f32], width: usize) -> Result<Tensor> {
        ensure!(!values.is_empty() && values.len().is_multiple_of(width));
        self.with_room(size_of_val(values), || self.driver.tensor_of(values, values.len() / width))
    }

    /// The same for one that outlasts its pass.
    pub(crate) fn upload_lasting(&self, values: &[f32], width: usize) -> Result<Tensor> {
        let uploaded = self.upload(values, width)?;
        if self.shares_memory() {
            return Ok(uploaded);
        }
        let (rows, lasting) = (uploaded.dim(0)?, self.lasting_tensor(uploaded.dim(0)?, width)?);
        // SAFETY: both have this shape, and `lasting` is new.
        unsafe { self.copy_runs(rows, width, (&uploaded, 0, width), (&lasting, 0, width)) }?;
        Ok(lasting)
    }

    /// A tensor of what the CPU has computed.
    pub(crate) fn send(&self, values: &[f32], rows: usize) -> Result<Tensor> {
        self.with_room(size_of_val(values), || self.driver.send(values, rows))
    }

    /// The values of `tensor`, which is finished at `fence`. It does not wait for later work.
    pub(crate) fn fetch(&self, tensor: &Tensor, fence: &Fence) -> Result<Vec<f32>> {
        ensure!(tensor.is_contiguous());
        // SAFETY: the work that wrote it has finished.
        fence.wait().and_then(|()| unsafe { self.driver.download(tensor) })
    }

    /// `parts` one below another.
    pub(crate) fn join_rows(&self, parts: &[Tensor]) -> Result<Tensor> {
        let rows = parts.iter().map(|part| part.dim(0)).sum::<Result<_>>()?;
        let (width, mut done) = (parts[0].dim(1)?, 0);
        let out = self.tensor(rows, width)?;
        for part in parts {
            ensure!(part.dim(1)? == width);
            let (rows, to) = (part.dim(0)?, out.narrow(0, done, part.dim(0)?)?);
            // SAFETY: each part has its own rows of `out`, which is new.
            unsafe { self.copy_runs(rows, width, (part, 0, width), (&to, 0, width)) }?;
            done += rows;
        }
        Ok(out)
    }

    /// `parts` side by side.
    pub(crate) fn join_columns(&self, parts: &[Tensor]) -> Result<Tensor> {
        let width = parts.iter().map(|part| part.dim(1)).sum::<Result<_>>()?;
        let (rows, mut done) = (parts[0].dim(0)?, 0);
        let out = self.tensor(rows, width)?;
        for part in parts {
            ensure!(part.dim(0)? == rows);
            let len = part.dim(1)?;
            // SAFETY: each part has its own columns of `out`, which is new.
            unsafe { self.copy_runs(rows, len, (part, 0, len), (&out, done, width)) }?;
            done += len;
        }
        Ok(out)
    }

    /// A copy of `len` columns from `start` on.
    pub(crate) fn columns(&self, x: &Tensor, start: usize, len: usize) -> Result<Tensor> {
        let (rows, width) = x.dims2()?;
        ensure!(start + len <= width);
        let out = self.tensor(rows, len)?;
        // SAFETY: each row has these columns, and `out` is new.
        unsafe { self.copy_runs(rows, len, (x, start, width), (&out, 0, len)) }?;
        Ok(out)
    }

    pub(crate) fn select(&self, x: &Tensor, rows: &[u32]) -> Result<Tensor> {
        let (count, width) = x.dims2()?;
        ensure!(rows.iter().all(|&row| (row as usize) < count));
        let out = self.tensor(rows.len(), width)?;
        let table = self.with_room(0, || self.driver.table(rows))?;
        let args = [Arg::Tensor(x), Arg::Buffer(&table), Arg::Tensor(&out)];
        let params = GatherRows { len: out.elem_count() as u32, width: width as u32 };
        // SAFETY: the table has a row of x for each of `out`.
        unsafe { self.launch(GATHER_ROWS, &args, params) }?;
        Ok(out)
    }

    /// Copies `runs` runs of `width`. Each side is a tensor, its first run's start and its stride.
    ///
    /// # Safety
    /// The runs must exist on both sides, and nothing else may be using those that are written.
    pub(super) unsafe fn copy_runs(
        &self,
        runs: usize,
        width: usize,
        (from, from_at, from_stride): (&Tensor, usize, usize),
        (to, to_at, to_stride): (&Tensor, usize, usize),
    ) -> Result<()> {
        let [len, width, from_at, from_stride, to_at, to_stride] =
            [runs * width, width, from_at, from_stride, to_at, to_stride].map(|n| n as u32);
        if len == 0 {
            return Ok(());
        }
        let params = CopyRuns { len, width, from_at, from_stride, to_at, to_stride };
        // SAFETY: the caller's promise.
        unsafe { self.launch(COPY_RUNS, &[from, to].map(Arg::Tensor), params) }
    }
}
