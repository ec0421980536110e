//! Small weights.

use std::ops::Deref;
use std::sync::OnceLock;

use candle_core::{Result, Tensor};

use crate::Gpu;

/// A short run of weights, such as a norm's. The first GPU to use it keeps a copy, and no other
/// GPU can use it then.
#[derive(Clone, Debug, Default)]
pub struct Vector {
    values: Vec<f32>,
    copy: OnceLock<Tensor>,
}

impl Vector {
    /// As one row.
    pub(crate) fn on(&self, gpu: &Gpu) -> Result<&Tensor> {
        copy_once(&self.copy, gpu, || self.values.clone())
    }
}

pub(crate) fn copy_once<'a>(
    copy: &'a OnceLock<Tensor>,
    gpu: &Gpu,
    values: impl FnOnce() -> Vec<f32>,
) -> Result<&'a Tensor> {
    if let Some(copy) = copy.get() {
        return Ok(copy);
    }
    let values = values();
    let tensor = gpu.upload_lasting(&values, values.len())?;
    Ok(copy.get_or_init(|| tensor))
}

impl From<Vec<f32>> for Vector {
    fn from(values: Vec<f32>) -> Self {
        Self { values, copy: OnceLock::new() }
    }
}

impl Deref for Vector {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.values
    }
}
