//! Experts on a GPU of either kind.

use std::sync::Arc;

use deltafin_cache::{Expert, ExpertCache};
use deltafin_kernels::{Contents, DeviceWeights, Gpu, Matrix, Mixture, Mlp, RegisteredMemory};

use super::mlp;
use crate::Result;
use crate::exec::pinning::register;

/// An expert's id, and its matrices on a GPU.
pub(crate) type OnGpu = (u32, Arc<DeviceWeights>);

/// An expert's matrices, in the order in which [`add_on_gpu`] takes them.
pub(crate) fn matrices(expert: &Expert, width: usize) -> Result<[Matrix<'_>; 3]> {
    let Mlp { gate, up, down } = mlp(expert, width)?;
    Ok([gate, up, down])
}

/// Opens the expert's slot to `gpu`, once however often the slot is refilled.
pub(crate) fn pin(gpu: &Gpu, expert: &Expert) -> Arc<Option<RegisteredMemory>> {
    // SAFETY: the result is the slot's attachment.
    expert.attachment(|slot| unsafe { register(gpu, slot, Contents::Experts) }).unwrap_or_default()
}

/// The same for all the slots that `cache` may use.
pub(crate) fn pin_all(gpu: &Gpu, cache: &ExpertCache) {
    // SAFETY: the results are the slots' attachments.
    cache.attach(|slots| unsafe { register(gpu, slots, Contents::Experts) });
}

pub(crate) fn add_on_gpu(mixture: &mut Mixture<'_>, experts: &[OnGpu]) -> Result<()> {
    let mlps = experts.iter().map(|(id, weights)| {
        (*id, Mlp { gate: weights.matrix(0), up: weights.matrix(1), down: weights.matrix(2) })
    });
    Ok(mixture.add(&mlps.collect::<Vec<_>>())?)
}
