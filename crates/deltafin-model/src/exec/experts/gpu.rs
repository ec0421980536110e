//! Experts on a GPU of either kind.

use std::sync::Arc;

use deltafin_cache::Expert;
use deltafin_kernels::{DeviceWeights, Gpu, Mixture, Mlp, RegisteredMemory};

use super::mlp;
use crate::Result;

/// An expert's id, and its matrices on a GPU.
pub(crate) type OnGpu = (u32, Arc<DeviceWeights>);

/// What opens a read slot to `gpu`, as the slot's attachment.
///
/// # Safety
/// The result must be dropped before the slot's pages, as an attachment is.
pub(crate) unsafe fn register(gpu: &Gpu, slot: &[u8]) -> Option<RegisteredMemory> {
    // SAFETY: the caller's promise.
    unsafe { gpu.register(slot) }.ok()
}

/// # Safety
/// `expert` must be kept until the result has been dropped or, on a discrete GPU, waited for.
pub(crate) unsafe fn place(gpu: &Gpu, expert: &Expert, width: usize) -> Result<OnGpu> {
    let Mlp { gate, up, down } = mlp(expert, width)?;
    // SAFETY: the slot's handle is its attachment, and the slot stays as it is while `expert` lives.
    let weights = unsafe {
        let registered = expert.attachment(|slot| register(gpu, slot));
        gpu.place(&[gate, up, down], registered.and_then(Option::as_ref))?
    };
    Ok((expert.id() as u32, Arc::new(weights)))
}

pub(crate) fn add_on_gpu(mixture: &mut Mixture<'_>, experts: &[OnGpu]) -> Result<()> {
    let mlps = experts.iter().map(|(id, weights)| {
        (*id, Mlp { gate: weights.matrix(0), up: weights.matrix(1), down: weights.matrix(2) })
    });
    Ok(mixture.add(&mlps.collect::<Vec<_>>())?)
}
