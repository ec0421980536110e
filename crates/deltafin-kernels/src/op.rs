//! The bridge between candle's tensors and kernels that work on slices.

use std::cell::Cell;

use candle_core::{CpuStorage, CustomOp1, Layout, Result, Shape, Storage, Tensor, bail};

/// A borrowed `[rows, width]` tensor.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a> {
    pub(crate) values: &'a [f32],
    pub(crate) count: usize,
    pub(crate) width: usize,
}

impl<'a> Rows<'a> {
    pub(crate) fn new(values: &'a [f32], width: usize) -> Self {
        Self { values, count: values.len() / width, width }
    }

    #[inline(always)]
    pub(crate) fn row(&self, index: usize) -> &'a [f32] {
        &self.values[index * self.width..][..self.width]
    }

    fn of(storage: &'a CpuStorage, layout: &Layout) -> Result<Self> {
        let (count, width) = layout.shape().dims2()?;
        match layout.contiguous_offsets() {
            Some((start, end)) if count > 0 && width > 0 => {
                Ok(Self { values: &storage.as_slice()?[start..end], count, width })
            }
            _ => bail!("kernels need contiguous tensors with at least one value"),
        }
    }
}

/// Lends the values of `tensors` to `read`.
pub(crate) fn borrow<T>(
    tensors: &[&Tensor],
    read: impl FnOnce(&[Rows<'_>]) -> Result<T>,
) -> Result<T> {
    let guards: Vec<_> = tensors.iter().map(|tensor| tensor.storage_and_layout()).collect();
    let rows = guards.iter().map(|(storage, layout)| match &**storage {
        Storage::Cpu(storage) => Rows::of(storage, layout),
        _ => bail!("a CPU kernel was given a tensor on another device"),
    });
    read(&rows.collect::<Result<Vec<_>>>()?)
}

/// Runs `kernel` as a candle operation that fills `[rows of x, width]` zeros from `x`.
pub(crate) fn apply(
    name: &'static str,
    x: &Tensor,
    width: usize,
    kernel: impl FnOnce(Rows<'_>, &mut [f32]) -> Result<()>,
) -> Result<Tensor> {
    x.apply_op1_no_bwd(&Op { name, width, kernel: Cell::new(Some(kernel)) })
}

struct Op<F> {
    name: &'static str,
    width: usize,
    kernel: Cell<Option<F>>,
}

impl<F: FnOnce(Rows<'_>, &mut [f32]) -> Result<()>> CustomOp1 for Op<F> {
    fn name(&self) -> &'static str {
        self.name
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let x = Rows::of(storage, layout)?;
        let Some(kernel) = self.kernel.take() else { bail!("{} ran twice", self.name) };
        let mut out = vec![0.0; x.count * self.width];
        kernel(x, &mut out).map_err(|error| error.context(self.name))?;
        Ok((CpuStorage::F32(out), (x.count, self.width).into()))
    }
}

/// Returns an error unless the shapes agree. The unsafe kernels rely on these checks.
macro_rules! ensure {
    ($condition:expr) => {
        if !$condition {
            candle_core::bail!("shapes do not agree: expected {}", stringify!($condition));
        }
    };
}
pub(crate) use ensure;
