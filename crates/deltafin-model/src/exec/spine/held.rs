//! One matrix of the spine, in RAM or on a GPU.

use deltafin_kernels::{Contents, DeviceWeights, Gpu, Matrix};
use deltafin_storage::SpineMatrix;

use crate::exec::pinning::register;
use crate::memory::MatrixEntry;
use crate::{Error, Result};

/// Where a matrix is between passes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Residency {
    /// Where it is computed on.
    Device,
    /// In RAM, from which a GPU uploads it.
    Ram,
    Disk,
}

/// A matrix on the host, on a GPU or both. The GPU lets go first, since fields drop in order.
pub(super) struct Held {
    on_gpu: Option<DeviceWeights>,
    host: Option<SpineMatrix>,
    pub(super) residency: Residency,
}

/// Takes matrices that have been read to where they belong.
pub(super) struct Holder {
    pub(super) entries: Vec<MatrixEntry>,
    pub(super) gpu: Option<Gpu>,
}

impl Holder {
    /// `index` is the matrix's place in the catalog.
    pub(super) fn hold(
        &self,
        index: usize,
        host: SpineMatrix,
        residency: Residency,
    ) -> Result<Held> {
        let Some(gpu) = &self.gpu else {
            return Ok(Held { on_gpu: None, host: Some(host), residency });
        };
        let matrix = [matrix_of(&host, &self.entries[index])?];
        if !gpu.shares_memory() && residency == Residency::Device {
            return Ok(Held { on_gpu: Some(gpu.copy(&matrix)?), host: None, residency });
        }
        // SAFETY: an attachment is dropped before its slot's pages.
        let attachment =
            host.bytes.slot().attachment(|slot| unsafe { register(gpu, slot, Contents::Spine) });
        let mut on_gpu = None;
        if gpu.shares_memory() {
            let Some(Some(registered)) = attachment.as_deref() else {
                let reason = "it cannot read the weights where they lie".into();
                return Err(Error::NoDevice { device: "the GPU", reason });
            };
            // SAFETY: the bytes neither move nor change, and `Held` drops them after the result.
            on_gpu = Some(unsafe { gpu.place(&matrix, Some(registered)) }?);
        }
        Ok(Held { on_gpu, host: Some(host), residency })
    }

    /// The GPU, if it has memory of its own.
    pub(super) fn discrete_gpu(&self) -> Option<&Gpu> {
        self.gpu.as_ref().filter(|gpu| !gpu.shares_memory())
    }
}

impl Held {
    pub(super) fn matrix(&self, entry: &MatrixEntry) -> Result<Matrix<'_>> {
        match (&self.on_gpu, &self.host) {
            (Some(weights), _) => Ok(weights.matrix(0)),
            (None, Some(host)) => matrix_of(host, entry),
            (None, None) => Err(Error::Internal(format!("{} is nowhere", entry.name))),
        }
    }
}

fn matrix_of<'a>(host: &'a SpineMatrix, entry: &MatrixEntry) -> Result<Matrix<'a>> {
    Ok(match &host.row_scales {
        Some(scales) => Matrix::int8(host.bytes.as_ref(), scales, entry.cols)?,
        None => Matrix::bf16(host.bytes.as_ref(), entry.cols)?,
    })
}
