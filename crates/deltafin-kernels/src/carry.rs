//! Joining, copying and moving tensors. Each stays where it is, on the GPU or in RAM, unless it is moved.

use candle_core::{Device, Result, Tensor};

use crate::op::{self, ensure};
use crate::{Backend, Gpu};

impl Backend {
    /// The GPU, if `tensor` is on it.
    fn gpu_with(&self, tensor: &Tensor) -> Option<&Gpu> {
        self.gpu().filter(|gpu| gpu.holds(tensor))
    }

    /// The rows of all `parts`, in order.
    pub fn join(&self, parts: &[Tensor]) -> Result<Tensor> {
        match (parts, parts.first().and_then(|first| self.gpu_with(first))) {
            ([only], _) => Ok(only.clone()),
            (_, Some(gpu)) => gpu.join_rows(parts),
            (_, None) => Tensor::cat(parts, 0),
        }
    }

    /// The columns of all `parts`, in order.
    pub fn join_columns(&self, parts: &[Tensor]) -> Result<Tensor> {
        match parts.first().and_then(|first| self.gpu_with(first)) {
            Some(gpu) => gpu.join_columns(parts),
            None => Tensor::cat(parts, 1),
        }
    }

    /// A copy of a view of some rows, which no longer keeps the rest of its tensor alive.
    pub fn copy(&self, view: &Tensor) -> Result<Tensor> {
        match self.gpu_with(view) {
            Some(gpu) => gpu.columns(view, 0, view.dim(1)?),
            None => view.force_contiguous(),
        }
    }

    /// `len` columns of `x` from `start` on, as a contiguous tensor.
    pub fn columns(&self, x: &Tensor, start: usize, len: usize) -> Result<Tensor> {
        let view = x.narrow(1, start, len)?;
        match self.gpu_with(x) {
            Some(gpu) if !view.is_contiguous() => gpu.columns(x, start, len),
            _ => view.contiguous(),
        }
    }

    /// These rows of `x`, in this order.
    pub fn select(&self, x: &Tensor, rows: &[u32]) -> Result<Tensor> {
        if rows.iter().copied().eq(0..x.dim(0)? as u32) {
            return Ok(x.clone());
        }
        match self.gpu_with(x) {
            Some(gpu) => gpu.select(x, rows),
            None => x.index_select(&Tensor::new(rows, &Device::Cpu)?, 0),
        }
    }

    /// Rows of `width` values, on its device.
    pub fn upload(&self, values: Vec<f32>, width: usize) -> Result<Tensor> {
        match &self.gpu {
            Some(gpu) => gpu.upload(&values, width),
            None => Tensor::from_vec(values, ((), width), &Device::Cpu),
        }
    }

    /// `tensor` on its device.
    pub fn to_device(&self, tensor: &Tensor) -> Result<Tensor> {
        match self.gpu().filter(|gpu| !gpu.holds(tensor)) {
            Some(gpu) => op::borrow(&[tensor], |rows| gpu.upload(rows[0].values, rows[0].width)),
            None => Ok(tensor.clone()),
        }
    }

    /// A copy in RAM.
    pub fn to_ram(&self, tensor: &Tensor) -> Result<Tensor> {
        Tensor::from_vec(self.download(tensor)?, tensor.shape(), &Device::Cpu)
    }

    /// The rows of `tensor`. It fails if a GPU loses work meanwhile.
    pub fn read(&self, tensor: &Tensor) -> Result<Vec<Vec<f32>>> {
        let width = tensor.dim(1)?;
        ensure!(width > 0);
        Ok(self.download(tensor)?.chunks(width).map(<[f32]>::to_vec).collect())
    }

    /// The same, one row after another.
    pub fn download(&self, tensor: &Tensor) -> Result<Vec<f32>> {
        match self.gpu_with(tensor) {
            Some(gpu) => gpu.fetch(tensor, &gpu.fence()?),
            None => tensor.flatten_all()?.to_vec1(),
        }
    }
}
