//! Tensors whose values lie in memory that one of our own drivers manages.
//!
//! candle holds only the shape of such a tensor. Its storage is empty, and its offset is the address
//! of its first value, so that views of it work as usual. Only its driver can reach the values.

use std::sync::LazyLock;

use candle_core::{
    CpuStorage, CustomOp1, Device, Layout, Result, Shape, Storage, Tensor, Var, bail,
};

const FLOAT: usize = size_of::<f32>();

/// The tensor at `address`. `owner` is dropped with the last view of it.
pub(super) fn tensor(
    address: usize,
    (rows, width): (usize, usize),
    owner: impl Send + Sync + 'static,
) -> Result<Tensor> {
    // candle keeps an operation on a variable for as long as its result or a view of that lives,
    // which is the only way to learn when a tensor is freed.
    static VARIABLE: LazyLock<Var> =
        LazyLock::new(|| Var::new(0f32, &Device::Cpu).expect("a scalar in RAM"));
    let (start, len) = (address / FLOAT, rows * width);
    let all = VARIABLE.apply_op1(Owning { len: start + len, _owner: owner })?;
    all.narrow(0, start, len)?.reshape((rows, width))
}

/// Where the first value lies, if it is such a tensor.
pub(super) fn address(tensor: &Tensor) -> Option<usize> {
    let (storage, layout) = tensor.storage_and_layout();
    let is_empty = matches!(&*storage, Storage::Cpu(CpuStorage::F32(values)) if values.is_empty());
    (is_empty && layout.start_offset() > 0).then(|| layout.start_offset() * FLOAT)
}

/// The values of a contiguous one.
///
/// # Safety
/// No kernel may be writing them.
pub(super) unsafe fn read(tensor: &Tensor) -> Result<Vec<f32>> {
    let Some(start) = address(tensor).filter(|_| tensor.is_contiguous()) else {
        bail!("a tensor is not on this GPU");
    };
    // SAFETY: the tensor keeps its memory, in which any bits are a float.
    Ok(unsafe { std::slice::from_raw_parts(start as *const f32, tensor.elem_count()) }.to_vec())
}

/// Sets the values of a whole one.
///
/// # Safety
/// Nothing else may be using them.
pub(super) unsafe fn write(tensor: &Tensor, values: &[f32]) -> Result<()> {
    let Some(start) = address(tensor).filter(|_| tensor.elem_count() == values.len()) else {
        bail!("the values do not fill a tensor of this GPU");
    };
    // SAFETY: the tensor keeps its memory, which is this long.
    unsafe { (start as *mut f32).copy_from(values.as_ptr(), values.len()) };
    Ok(())
}

struct Owning<T> {
    len: usize,
    _owner: T,
}

impl<T> CustomOp1 for Owning<T> {
    fn name(&self) -> &'static str {
        "owning"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        Ok((CpuStorage::F32(Vec::new()), self.len.into()))
    }
}
