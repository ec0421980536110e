//! A sequence's state in host memory, for snapshots.

use std::sync::Arc;

use candle_core::{Error, Tensor};

use crate::buffer::Aligned;
use crate::kv_cache::PAGE;
use crate::op::ensure;
use crate::{Backend, KdaState, KdaWeights, KvCache};

type Result<T, E = Error> = std::result::Result<T, E>;

/// Floats in the layout of the back end that saved them. Clones share them.
#[derive(Clone)]
pub struct Saved {
    values: Arc<Aligned>,
    len: usize,
}

impl Saved {
    /// `len` floats, of which `fill` sets any that are not zero.
    pub fn new<E>(len: usize, fill: impl FnOnce(&mut [f32]) -> Result<(), E>) -> Result<Self, E> {
        let mut values = Aligned::zeros(len);
        fill(&mut values[..len])?;
        Ok(Self { values: Arc::new(values), len })
    }

    /// A copy of `floats`.
    pub fn copy_of(floats: &[f32]) -> Self {
        Self::padded(floats, floats.len())
    }

    /// The values.
    pub fn floats(&self) -> &[f32] {
        &self.values[..self.len]
    }

    fn padded(floats: &[f32], len: usize) -> Self {
        let mut values = Aligned::zeros(len);
        values[..floats.len()].copy_from_slice(floats);
        Self { values: Arc::new(values), len }
    }

    fn download(ops: &Backend, tensor: &Tensor, len: usize) -> Result<Self> {
        Ok(Self::padded(&ops.download(tensor)?, len))
    }
}

impl KvCache {
    /// One page, whole even where the positions end inside it. On the CPU nothing is copied.
    pub fn save(&self, ops: &Backend, page: usize) -> Result<Saved> {
        let (start, len) = (page * PAGE, PAGE * self.groups * self.stride);
        ensure!(start < self.len);
        match &self.entries {
            Some(all) => {
                Saved::download(ops, &all.narrow(0, start, PAGE.min(self.len - start))?, len)
            }
            None => Ok(Saved { values: Arc::clone(&self.pages[page]), len }),
        }
    }

    /// Holds the first `len` positions of `pages`, in place of what it had.
    pub fn restore(&mut self, ops: &Backend, pages: &[&Saved], len: usize) -> Result<()> {
        let each = self.groups * self.stride;
        ensure!(pages.len() == len.div_ceil(PAGE));
        ensure!(pages.iter().all(|page| page.len == PAGE * each));
        self.truncate(0);
        match &ops.gpu {
            None => self.pages = pages.iter().map(|page| Arc::clone(&page.values)).collect(),
            Some(gpu) if len > 0 => {
                let floats = pages.iter().map(|page| page.floats()).collect::<Vec<_>>().concat();
                self.entries = Some(Arc::new(gpu.upload_lasting(&floats, each)?));
            }
            Some(_) => {}
        }
        self.len = len;
        Ok(())
    }
}

impl KdaState {
    /// A copy of the state after at least one token.
    pub fn save(&self, ops: &Backend, weights: &KdaWeights) -> Result<Saved> {
        let len = weights.state_bytes() / size_of::<f32>();
        if let Some(tensor) = &self.tensor {
            return Saved::download(ops, tensor, len);
        }
        ensure!(self.values.len() >= len);
        Ok(Saved { values: Arc::new(self.values.clone()), len })
    }

    /// The state that was saved.
    pub fn restore(ops: &Backend, weights: &KdaWeights, saved: &Saved) -> Result<Self> {
        ensure!(size_of_val(saved.floats()) == weights.state_bytes());
        Ok(match &ops.gpu {
            Some(gpu) => Self {
                tensor: Some(gpu.upload_lasting(saved.floats(), saved.len)?),
                ..Self::default()
            },
            None => Self { values: Aligned::clone(&saved.values), tensor: None },
        })
    }
}
