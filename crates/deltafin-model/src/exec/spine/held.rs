//! One matrix of the spine, in the memory where it is computed on.

use deltafin_kernels::{DeviceWeights, Gpu, Matrix, RegisteredMemory};
use deltafin_storage::SpineMatrix;

use crate::memory::MatrixEntry;
use crate::memory::plan::Residency;
use crate::{Error, Result};

/// A matrix on the host, on a GPU or both. The GPU lets go first, since fields drop in order.
#[derive(Default)]
pub(super) struct Held {
    on_gpu: Option<DeviceWeights>,
    host: Option<SpineMatrix>,
}

/// Takes matrices that have been read to where the plan has put them.
pub(super) struct Holder {
    pub(super) entries: Vec<MatrixEntry>,
    pub(super) residency: Vec<Residency>,
    pub(super) gpu: Option<Gpu>,
}

impl Holder {
    /// `index` is the matrix's place in the catalog.
    pub(super) fn hold(&self, index: usize, host: SpineMatrix) -> Result<Held> {
        let Some(gpu) = &self.gpu else { return Ok(Held { on_gpu: None, host: Some(host) }) };
        let matrix = [matrix_of(&host, &self.entries[index])?];
        if !gpu.shares_memory() && self.residency[index] != Residency::Ram {
            return Ok(Held { on_gpu: Some(gpu.copy(&matrix)?), host: None });
        }
        let registered = register(gpu, &host)?;
        let mut on_gpu = None;
        if gpu.shares_memory() {
            // SAFETY: the bytes neither move nor change, and `Held` drops them after the result.
            on_gpu = Some(unsafe { gpu.place(&matrix, Some(registered)) }?);
        }
        Ok(Held { on_gpu, host: Some(host) })
    }

    /// Starts uploading a matrix that stays in RAM.
    ///
    /// # Safety
    /// `held` must outlive the result.
    pub(super) unsafe fn upload(&self, index: usize, held: &Held) -> Result<Held> {
        let matrix = [held.matrix(&self.entries[index])?];
        // SAFETY: the caller's promise.
        let on_gpu = self.gpu.as_ref().map(|gpu| unsafe { gpu.place(&matrix, None) });
        Ok(Held { on_gpu: on_gpu.transpose()?, host: None })
    }
}

/// Opens the matrix's slot to the GPU, once however often the slot is refilled.
fn register<'a>(gpu: &Gpu, host: &'a SpineMatrix) -> Result<&'a RegisteredMemory> {
    // SAFETY: an attachment is dropped before its slot's pages.
    let attachment = host.bytes.slot().attachment(|slot| unsafe { gpu.register(slot) });
    match attachment {
        Some(Ok(registered)) => Ok(registered),
        Some(Err(error)) => Err(Error::of_tensor(error)),
        None => Err(Error::Internal("a slot of the spine has another's attachment".into())),
    }
}

impl Held {
    pub(super) fn matrix(&self, entry: &MatrixEntry) -> Result<Matrix<'_>> {
        match (&self.on_gpu, &self.host) {
            (Some(weights), _) => Ok(weights.matrix(0)),
            (None, Some(host)) => matrix_of(host, entry),
            (None, None) => {
                Err(Error::Internal(format!("{} was used outside its layer", entry.name)))
            }
        }
    }
}

fn matrix_of<'a>(host: &'a SpineMatrix, entry: &MatrixEntry) -> Result<Matrix<'a>> {
    Ok(match &host.row_scales {
        Some(scales) => Matrix::int8(host.bytes.as_ref(), scales, entry.cols)?,
        None => Matrix::bf16(host.bytes.as_ref(), entry.cols)?,
    })
}
