//! Joining, copying and moving tensors, which is left to candle. These calls wrap it so that a GPU
//! whose memory is full makes room, as it does for our own kernels.

use candle_core::{Device, Result, Tensor};

use crate::Backend;

impl Backend {
    /// Runs an operation of candle's that allocates a tensor of floats, and changes nothing else.
    pub fn through_candle(&self, operation: impl Fn() -> Result<Tensor>) -> Result<Tensor> {
        match &self.gpu {
            Some(gpu) => gpu.through_candle(operation),
            None => operation(),
        }
    }

    /// The rows of all `parts`, in order.
    pub fn join(&self, parts: &[Tensor]) -> Result<Tensor> {
        match parts {
            [only] => Ok(only.clone()),
            _ => self.through_candle(|| Tensor::cat(parts, 0)),
        }
    }

    /// A contiguous copy of a view, which no longer keeps the rest of its tensor alive.
    pub fn copy(&self, view: &Tensor) -> Result<Tensor> {
        self.through_candle(|| view.force_contiguous())
    }

    /// `len` columns of `x` from `start` on, as a contiguous tensor.
    pub fn columns(&self, x: &Tensor, start: usize, len: usize) -> Result<Tensor> {
        let view = x.narrow(1, start, len)?;
        if view.is_contiguous() { Ok(view) } else { self.copy(&view) }
    }

    /// Rows of `width` values, on its device.
    pub fn upload(&self, values: Vec<f32>, width: usize) -> Result<Tensor> {
        self.to_device(&Tensor::from_vec(values, ((), width), &Device::Cpu)?)
    }

    /// A tensor in RAM, on its device. Only a whole tensor should be given, since candle moves all
    /// that lies behind a view.
    pub fn to_device(&self, in_ram: &Tensor) -> Result<Tensor> {
        self.through_candle(|| in_ram.to_device(self.device()))
    }

    /// A copy in RAM.
    pub fn to_ram(&self, tensor: &Tensor) -> Result<Tensor> {
        Tensor::from_vec(self.download(tensor)?, tensor.shape(), &Device::Cpu)
    }

    pub(crate) fn download(&self, tensor: &Tensor) -> Result<Vec<f32>> {
        Ok(self.take_turn(|| self.read(&tensor.reshape((1, ()))?))?.swap_remove(0))
    }
}
